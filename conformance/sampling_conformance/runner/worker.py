"""The child process that holds a backend, so that a crash or a hang costs one case."""

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from sampling_core import BackendUnavailable, Capabilities, DeviceInfo

from ..cases._case import Case, Profile
from .case_run import OpenBackend, explain


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """The first message to a worker, which answers `Ready`, `Unavailable` or `Broken`.

    Each later message is a case's name and its time limit, and gets a `CaseResult`. None ends the worker.
    """

    backend: str
    device: str | None
    profile: Profile
    seed: int
    list_cases: Callable[[], list[Case]]
    """Cases hold closures, which cannot be pickled, so a worker lists them for itself."""
    data_folder: Path


@dataclass(frozen=True)
class Ready:
    device: DeviceInfo
    capabilities: Capabilities


@dataclass(frozen=True)
class Unavailable:
    """The backend says that it cannot run here."""

    reason: str


@dataclass(frozen=True)
class Broken:
    """The worker crashed, hung, or met an unexpected error in opening the backend."""

    reason: str


def serve(descriptor: int) -> None:
    """The worker's main function. `descriptor` is its end of the pipe to the parent."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    parent = Connection(descriptor)
    setup: WorkerSetup = parent.recv()
    cases = {case.name: case for case in setup.list_cases()}
    try:
        backend = OpenBackend(setup.backend, setup.device)
    except BackendUnavailable as error:
        parent.send(Unavailable(str(error)))
        return
    except Exception as error:
        parent.send(Broken(explain(error)))
        return
    with contextlib.closing(backend):
        parent.send(Ready(backend.device_info, backend.capabilities))
        for name, limit in iter(parent.recv, None):
            # This needs no GIL, so it shows where even native code is stuck.
            faulthandler.dump_traceback_later(limit, exit=True)
            result = backend.run(cases[name], setup.profile, setup.seed, setup.data_folder)
            faulthandler.cancel_dump_traceback_later()
            parent.send(result)


def _die_with_parent() -> None:
    """The parent writes nothing to our stdin, and it closes however the parent ends."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)

"""The child process that holds a backend, so that a crash or a hang costs one case."""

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
from .case_run import explain, open_anchor, run_beside


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The first message to a worker. Then come pairs of a case's name and its time limit, and None."""

    backend: str
    device: str | None
    profile: Profile
    seed: int
    catalogue: Callable[[], list[Case]]
    """Cases hold closures, so a worker builds its own."""
    data_folder: Path


@dataclass(frozen=True)
class Ready:
    device: DeviceInfo
    capabilities: Capabilities


@dataclass(frozen=True)
class Unavailable:
    reason: str


@dataclass(frozen=True)
class Broken:
    reason: str


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    parent = Connection(descriptor)
    setup: Setup = parent.recv()
    cases = {case.name: case for case in setup.catalogue()}
    try:
        anchor = open_anchor(setup.backend, setup.device)
    except BackendUnavailable as error:
        parent.send(Unavailable(str(error)))
        return
    except Exception as error:
        parent.send(Broken(explain(error)))
        return
    with anchor:
        parent.send(Ready(anchor.device_info, anchor.capabilities))
        for name, limit in iter(parent.recv, None):
            # This needs no GIL, so it shows where even native code is stuck.
            faulthandler.dump_traceback_later(limit, exit=True)
            result = run_beside(anchor, cases[name], setup.profile, setup.seed, setup.data_folder)
            faulthandler.cancel_dump_traceback_later()
            parent.send(result)


def _die_with_parent() -> None:
    """The parent writes nothing to our stdin, and it closes however the parent ends."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)

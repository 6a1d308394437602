"""Fixtures of the host tier."""

import contextlib
import fcntl
import os

import host_chips
import pytest

from sampling_core import _registry


@pytest.fixture(scope="session")
def host_program(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # The one that this run's workers share.
    with (folder / "host-kernels.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return host_chips.build(folder)


@pytest.fixture
def host_mesh(host_program, monkeypatch):
    """Registers the `tt_host` backend, and gives what makes it a mesh of so many shards."""
    offer = _registry._Registration("tt_host", "the tests", host_chips.ENTRY)
    offers = {**_registry._registrations(), "tt_host": [offer]}
    monkeypatch.setattr(_registry, "_registrations", lambda: offers)
    with contextlib.ExitStack() as stack:
        yield lambda shards, **options: stack.enter_context(
            contextlib.closing(host_chips.HostMesh(host_program, shards, **options))
        )

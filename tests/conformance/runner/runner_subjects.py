"""Backends that misbehave, and cases that provoke them. Worker processes import this too."""

import ctypes
import os
import resource
import subprocess
from pathlib import Path

import torch

from sampling_conformance.cases._case import Case, Needs
from sampling_core import BackendEntry, Capabilities, DeviceInfo, Request, SamplingParams, hookimpl
from sampling_torch_ref._backend import TorchRefBackend

ABORTS, HANGS, LEAKS, IS_WRONG = 11, 12, 13, 300
"""The vocabulary sizes at which `unruly` does so."""
COUNTS = ("device_counts",)
"""A backend made from torch_ref must keep this feature, since it takes histories in no other form."""


def abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, b"core 7 \x1b[31mcaught fire\xff\n")
    os.abort()


class Unruly(TorchRefBackend):
    capabilities = Capabilities(bad_words=False, features=COUNTS)

    def step(self, logits, bitmask, out):
        size = self.config.vocab_size
        os.write(1, f"native chatter at {size}\n".encode())
        if size == ABORTS:
            abort()
        if size == LEAKS:
            compiler = subprocess.Popen(["sleep", "600"])
            Path("pids.part").write_text(f"{os.getpid()} {compiler.pid}")
            os.rename("pids.part", "pids")
            compiler.wait()
        if size == HANGS:
            ctypes.PyDLL(None).sleep(600)  # Keeps the GIL, as a stuck driver call may.
        return super().step(-logits if size == IS_WRONG else logits, bitmask, out)


class Plugin:
    def __init__(self, name, probe):
        self.entry = BackendEntry(name=name, interface_version=1, probe=probe, load=lambda: Unruly)

    @hookimpl
    def sampling_core_backend(self):
        return self.entry


unruly = Plugin("unruly", lambda device: DeviceInfo("a toy chip", "simulator"))
unstartable = Plugin("unstartable", lambda device: abort())


def install(folder):
    info = folder / "unruly-4.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: unruly\nVersion: 4.2\n")
    points = [f"{name} = {__name__}:{name}" for name in ("unruly", "unstartable")]
    (info / "entry_points.txt").write_text("\n".join(["[sampling_core]", *points]))


def one_step(name, vocab_size, clause="4.1", **options):
    def run(trial):
        trial.notes.append(f"a note from {name}")
        sampler = trial.open(vocab_size)
        sampler.prepare_step([None, Request("a", SamplingParams(temperature=0), [1])])
        sampler.step(torch.arange(2.0 * vocab_size).reshape(2, -1))

    return Case(name=name, clauses=(clause,), run=run, **options)


def catalogue():
    return [
        one_step("first", 8),
        one_step("abort", ABORTS),
        one_step("hang", HANGS, "10.2"),
        one_step("wrong [it's long]", IS_WRONG),
        one_step("words", 8, "2.6", needs=Needs(features=("bad_words",))),
        one_step("last", 8),
        one_step("leak", LEAKS, profile="full"),
    ]

"""The first seconds of the command, while torch loads."""

import signal
import subprocess
import sys

import pytest

import sampling_core

INTERRUPT_AS_TORCH_LOADS = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "torch":
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
runpy.run_module("sampling_core", run_name="__main__")
"""


def test_ctrl_c_while_torch_loads_ends_quietly():
    process = subprocess.run(
        [sys.executable, "-c", INTERRUPT_AS_TORCH_LOADS, "backends"], capture_output=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (-signal.SIGINT, b"", b"")


def test_the_command_gives_ctrl_c_back(command):
    before = signal.getsignal(signal.SIGINT)
    assert command("--version").status == 0
    assert signal.getsignal(signal.SIGINT) is before


def test_the_package_loads_its_public_names_and_no_others():
    names = {}
    exec("from sampling_core import *", names)
    assert set(sampling_core.__all__) <= set(names) & set(dir(sampling_core))
    with pytest.raises(AttributeError, match="PRESETS"):
        _ = sampling_core.PRESETS

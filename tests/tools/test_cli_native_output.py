"""Stdout holds the generated text alone, whatever a backend's native library prints there."""

import subprocess
import sys

NOISY_COMMAND = """
import atexit, os, sys
from sampling_core import Sampler
from sampling_tools import main

step = Sampler.step
Sampler.step = lambda *arguments: os.write(1, b"in a step") and step(*arguments)
atexit.register(os.write, 1, b"at exit")
sys.exit(main())
"""


def test_prints_to_the_descriptor_go_to_stderr(models, command):
    arguments = ["generate", "Hi", "--model", models["chat"], "--seed", "3", "--max-tokens", "5"]
    arguments += ["--backend", "torch_ref", "--device", "cpu"]
    process = subprocess.run(
        [sys.executable, "-c", NOISY_COMMAND, *arguments], capture_output=True, check=True
    )
    assert process.stdout.decode() == command(*arguments).out
    assert b"in a step" in process.stderr and process.stderr.endswith(b"at exit")

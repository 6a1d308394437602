"""Runs a module in a child process under a time limit, so that a stuck device costs only that child."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The child finds modules where its parent does. At the limit it prints its stack and ends itself, which
# works even if native code holds the GIL, or the parent is gone.
_START = """
import faulthandler, os, runpy, sys
_, seconds, path, *sys.argv = sys.argv
faulthandler.enable()
faulthandler.dump_traceback_later(float(seconds), exit=True)
sys.path[:] = path.split(os.pathsep)
runpy.run_module(sys.argv[0], run_name="__main__")
"""
_SECONDS_TO_END = 10
_MOST_OUTPUT = 8000


@dataclass(frozen=True)
class Ending:
    answer: Any = None
    """What the child wrote as JSON, if it ended well."""
    failure: str = ""
    output: str = ""
    """The end of what a child that failed has printed."""


def run_child(module: str, arguments: Sequence[object], seconds: float) -> Ending:
    """Run `python -m module arguments --json FILE`."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        answer, started = Path(folder, "answer.json"), time.monotonic()
        words = [seconds, os.pathsep.join(sys.path), module, *arguments, "--json", answer]
        child = subprocess.Popen(
            [sys.executable, "-u", "-c", _START, *map(str, words)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(seconds + _SECONDS_TO_END)
        finally:
            child.kill()
            # One that is stuck in a driver may not die, and must not hold up the command.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_END)
        if child.returncode == 0 and answer.exists():
            return Ending(json.loads(answer.read_text(encoding="utf-8")))
        log.seek(0)
        output = log.read().decode(errors="replace").rstrip()
    if len(output) > _MOST_OUTPUT:
        # A line that is cut could begin within a path, which would then not be recognised as private.
        output = "[...]\n" + output[-_MOST_OUTPUT:].partition("\n")[2]
    if time.monotonic() - started >= seconds:
        failure = f"hung: no answer in {seconds:g} s"
    elif child.returncode < 0:
        failure = f"crashed: signal {-child.returncode} ({signal.strsignal(-child.returncode)})"
    else:
        errors = [line.removeprefix("error: ") for line in output.splitlines() if line.startswith("error: ")]
        failure = errors[-1] if errors else f"crashed: exit status {child.returncode}"
    return Ending(failure=failure, output=output)

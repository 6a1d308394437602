"""Runs ttnn in child processes: the environment picks its cluster once, and a fault ends the process."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ADAPTER_TESTS = HERE.parents[1] / "engines/tt_metal"


def require(tier, variable):
    """Skips the calling module where `tier` cannot run, unless scripts/test-tt has set that tier up."""
    missing = [] if importlib.util.find_spec("ttnn") else ["ttnn"]
    missing += [] if os.environ.get(variable) else [variable]
    if missing:
        reason = f"the tt {tier} tier needs {' and '.join(missing)}: see scripts/test-tt"
        assert os.environ.get("SAMPLING_TT_TIER") != tier, reason
        pytest.skip(reason, allow_module_level=True)


def run_python(arguments, environment, folder, seconds):
    """The child's stdout. It must end well, and in time: a stuck kernel never returns."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment | {"OMP_NUM_THREADS": "1"},
            cwd=folder,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            ending = f"status {child.wait(seconds)}"
        except subprocess.TimeoutExpired:
            ending = f"still running after {seconds} s"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        out.seek(0)
        err.seek(0)
        printed = out.read()
        if child.returncode:
            pytest.fail(f"{ending}\n{printed[-12000:]}\n{err.read()[-4000:]}", pytrace=False)
        return printed


def run_checks(file_name, environment, folder, seconds):
    """Runs a file of `checks/`, or a whole path, under pytest, and returns its last line."""
    arguments = ["-m", "pytest", HERE / "checks" / file_name, "-v", "--tb=short", "-p", "no:cacheprovider"]
    # Without --capture=sys, the last words of a simulator that aborts would be lost.
    printed = run_python([*arguments, "--capture=sys"], environment, folder, seconds)
    return next(line for line in reversed(printed.splitlines()) if line.startswith("="))

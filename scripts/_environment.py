"""Keeps the checkout's virtual environment installed. It runs before anything is, on the standard library."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMPS = VENV / "installed"


def run_module(extra, module, arguments):
    """Become `python -m module arguments`, in an environment that has the project and `extra`."""
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("sampling-core needs Python 3.10 or later, and python3 is " + sys.version.split()[0])
    try:
        _ensure_installed(extra)
        command = [str(PYTHON), "-m", module, *arguments]
        if os.name == "nt":  # Its exec returns to the shell at once.
            sys.exit(subprocess.call(command))
        os.execv(PYTHON, command)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"cannot set up {VENV}: {error}")


def install_beside(folder, requirements):
    """Install packages into a folder of their own, which hides the environment's when it is on PYTHONPATH."""
    _ensure_installed("dev")
    shutil.rmtree(folder, ignore_errors=True)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--target", folder]
    _run([*pip, *requirements], "mend that, and run this again")


def _ensure_installed(extra):
    # An editable install points at the checkout, so one that has moved needs installing again too.
    wanted = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not (PYTHON.exists() and (STAMPS / "venv").exists()):
        _create()
    # The dev extra includes the others.
    if wanted in (_stamp(extra), _stamp("dev")):
        return
    print(f"Installing sampling-core[{extra}] into {VENV}; torch is a large download.", file=sys.stderr)
    # Stamps are written last, so that an install that was cut short is made again.
    for name in (extra, "dev"):
        (STAMPS / name).unlink(missing_ok=True)
    _run([PYTHON, "-m", "pip", "install", "--editable", f".[{extra}]"], "mend that, and run this again")
    (STAMPS / extra).write_text(wanted)


def _create():
    print(f"Creating {VENV}", file=sys.stderr)
    shutil.rmtree(STAMPS, ignore_errors=True)
    for link in PYTHON.parent.glob("python*"):
        if not link.exists():  # Its Python is gone, and venv does not replace a dangling link.
            link.unlink()
    # A second Python over the first one's files would leave an environment that is neither's.
    python = PYTHON if PYTHON.exists() else sys.executable
    _run([python, "-m", "venv", VENV], "on Debian and Ubuntu, install python3-venv")
    STAMPS.mkdir()
    (STAMPS / "venv").touch()


def _stamp(extra):
    path = STAMPS / extra
    return path.read_text() if path.exists() else None


def _run(command, advice):
    # Standard input and output belong to the command that follows the set-up.
    if subprocess.call(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        sys.exit(f"set-up failed at `python {' '.join(map(str, command[1:]))}`: {advice}")

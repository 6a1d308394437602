"""Keeps the checkout's virtual environments installed. It runs before that, on the standard library."""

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


def own_environment(folder, recipe, install):
    """Keep an environment for a tier whose packages clash with the main one's, and return its Python.

    `install(pip)` fills it, at first and whenever the project or the file `recipe` has changed.
    """
    python, stamp = folder / PYTHON.relative_to(VENV), folder / STAMPS.name / "recipe"
    wanted = _fingerprint(Path(recipe))
    _ensure_created(folder)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {folder}; this is a large download.", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        pip = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        install(lambda *arguments: _run([*pip, *arguments], "mend that, and run this again"))
        stamp.write_text(wanted)
    return python


def _fingerprint(*files):
    # An editable install points at the checkout, so one that has moved needs installing again too.
    contents = [file.read_bytes() for file in (ROOT / "pyproject.toml", *files)]
    return hashlib.sha256(b"".join([os.fsencode(ROOT), *contents])).hexdigest()


def _ensure_installed(extra):
    wanted = _fingerprint()
    _ensure_created(VENV)
    # The dev extra includes the others.
    if wanted in (_stamp(extra), _stamp("dev")):
        return
    print(f"Installing sampling-core[{extra}] into {VENV}; torch is a large download.", file=sys.stderr)
    # Stamps are written last, so that an install that was cut short is made again.
    for name in (extra, "dev"):
        (STAMPS / name).unlink(missing_ok=True)
    _run([PYTHON, "-m", "pip", "install", "--editable", f".[{extra}]"], "mend that, and run this again")
    (STAMPS / extra).write_text(wanted)


def _ensure_created(folder):
    python, stamps = folder / PYTHON.relative_to(VENV), folder / STAMPS.name
    if python.exists() and (stamps / "venv").exists():
        return
    print(f"Creating {folder}", file=sys.stderr)
    shutil.rmtree(stamps, ignore_errors=True)
    for link in python.parent.glob("python*"):
        if not link.exists():  # Its Python is gone, and venv does not replace a dangling link.
            link.unlink()
    # A second Python over the first one's files would leave an environment that is neither's.
    creator = python if python.exists() else sys.executable
    _run([creator, "-m", "venv", folder], "on Debian and Ubuntu, install python3-venv")
    stamps.mkdir()
    (stamps / "venv").touch()


def _stamp(extra):
    path = STAMPS / extra
    return path.read_text() if path.exists() else None


def _run(command, advice):
    # Standard input and output belong to the command that follows the set-up.
    if subprocess.call(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        sys.exit(f"set-up failed at `python {' '.join(map(str, command[1:]))}`: {advice}")

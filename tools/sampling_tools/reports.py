"""Writes the files that flags such as --json name. A write that fails leaves the earlier file as it was."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from .terminal import FAILURE, CommandError


def check_writable(flag: str, path: Path) -> None:
    """Refuse a path that cannot be written, before the work starts. An existing file is left as it was."""
    existed = os.path.exists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise CommandError(_cannot_write(flag, path, error)) from None
    if not existed:
        path.resolve().unlink()


def write_reports(reports: Iterable[tuple[str, Path, str]]) -> None:
    """Write each flag's text to its path. If one write fails, the others are still made."""
    problems = []
    for flag, path, text in reports:
        try:
            _write(path, text)
        except OSError as error:
            problems.append(_cannot_write(flag, path, error))
    if problems:
        raise CommandError(*problems, status=FAILURE)


def _write(path: Path, text: str) -> None:
    target = path.resolve()
    if (path.exists() and not target.is_file()) or not os.access(target.parent, os.W_OK):
        # A pipe, a device, or a file in a folder that is not ours, cannot be replaced by another.
        path.write_text(text, encoding="utf-8")
        return
    draft = target.with_name(f".sampling-core-{secrets.token_hex(8)}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # Some file systems report a full disk only now.
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _cannot_write(flag: str, path: Path, error: OSError) -> str:
    return f"{flag}: cannot write {path}: {error.strerror}"

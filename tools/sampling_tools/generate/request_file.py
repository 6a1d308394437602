"""Splits a file of requests, JSON Lines or one JSON array, into entries that know their line numbers."""

import bisect
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..terminal import CommandError

# What may lie between requests. Joining files can leave byte-order marks there, and on DOS a final Ctrl-Z.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
# Where reading resumes after a request that is not valid JSON.
_NEXT_REQUEST = re.compile(r"\n(?=\ufeff?\{)|\Z")
_NEWLINE = re.compile(r"\r\n?|\n")


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    item: int | None = None
    """The number of an array's item, from 1. The line would not do, since an array may be all on one."""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" + (f" (item {self.item})" if self.item else "")


@dataclass(frozen=True)
class Entry:
    place: Place
    value: object = None
    fault: str = ""
    """Why the entry could not be parsed, or empty if it could."""


def read_text(path: str) -> str:
    """A file, or standard input for "-", in whichever of UTF-8, UTF-16 and UTF-32 it was saved."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {_name(path)}: {error.strerror or error}") from None
    encoding = json.detect_encoding(data)
    try:
        return _NEWLINE.sub("\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        place = Place(_name(path), len(_NEWLINE.findall(before)) + 1)
        raise CommandError(f"{place}: not valid {error.encoding.upper()}; save the file as UTF-8") from None


def read_entries(path: str) -> Iterator[Entry]:
    """The file's entries in order, the unreadable ones included. Each is parsed only when it is asked for."""
    entries = _Scanner(_name(path), read_text(path)).entries()
    first = next(entries, None)
    if first is None:
        raise CommandError(f'{_name(path)} holds no requests; each line is like {{"prompt": "Hello"}}')
    return itertools.chain([first], entries)


def _name(path: str) -> str:
    return "standard input" if path == "-" else path


class _Scanner:
    """Reads value after value rather than line after line, so that a request may span lines."""

    def __init__(self, file: str, text: str) -> None:
        self._file = file
        self._text = text
        self._newlines = [match.start() for match in re.finditer("\n", text)]
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._offset = 0

    def entries(self) -> Iterator[Entry]:
        if self._peek() == "[":
            yield from self._array()
            return
        while self._peek():
            entry = self._entry()
            yield entry
            if entry.fault:
                self._offset = self._end_of(_NEXT_REQUEST)

    def _array(self) -> Iterator[Entry]:
        self._offset += 1
        item = 0
        while self._peek() not in ("]", ""):
            item += 1
            entry = self._entry(item)
            yield entry
            if entry.fault:
                return
        if not self._peek():
            yield Entry(self._place(), fault="the file ends before the array's closing ]")
            return
        self._offset += 1
        if self._peek():
            yield Entry(self._place(), fault="there is more after the array; a file holds only one")

    def _entry(self, item: int | None = None) -> Entry:
        place = self._place(item)
        try:
            value, self._offset = self._decoder.raw_decode(self._text, self._offset)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, " if error.lineno != place.line else ""
            reason = error.msg.removesuffix(" at")
            return Entry(place, fault=f"not valid JSON: {reason} at {where}column {error.colno}")
        except RecursionError:
            return Entry(place, fault="its objects and arrays are nested too deeply")
        except ValueError as error:
            return Entry(place, fault=str(error))
        return Entry(place, value)

    def _peek(self) -> str:
        """Move to the next value, and return its first character, or nothing at the end."""
        self._offset = self._end_of(_GAP)
        return self._text[self._offset : self._offset + 1]

    def _end_of(self, pattern: re.Pattern[str]) -> int:
        return next(pattern.finditer(self._text, self._offset)).end()

    def _place(self, item: int | None = None) -> Place:
        return Place(self._file, bisect.bisect_left(self._newlines, self._offset) + 1, item)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return members

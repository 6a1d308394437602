"""Takes folders, and the names of the user and the machine, out of a report that is to be sent away."""

import contextlib
import getpass
import os
import re
import socket
import sys
import tempfile
from typing import Any

# These hold only our own words, which must survive a user who is called "tt".
_OUR_OWN = ("backend", "kind", "mode", "outcome", "way")


def without_private_details(report: Any) -> Any:
    """A copy of JSON data in which a path keeps only its file's name."""
    folders, names = _folders(), _names()

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: each if key in _OUR_OWN else clean(each) for key, each in value.items()}
        if isinstance(value, list):
            return [clean(each) for each in value]
        return names.sub("<private>", folders.sub(".../", value)) if isinstance(value, str) else value

    return clean(report)


def _folders() -> re.Pattern[str]:
    # The folders that we know are matched by their text, since they may hold spaces.
    known = {os.path.expanduser("~"), os.getcwd(), tempfile.gettempdir(), sys.prefix, *sys.path}
    known |= {os.path.dirname(value) for name, value in os.environ.items() if name.startswith("TT_")}
    roots = sorted((each for each in known if os.path.isabs(each) and each != "/"), key=len, reverse=True)
    folder = r"""[^\s/'":]+/+"""
    starts = [rf"{re.escape(root)}(?![\w.-])/*" for root in roots]
    # Any other path starts a word, or follows a compiler's -I or -L. Those of devices are the same anywhere.
    starts.append(rf"(?:(?<![\w/])|(?<=-[IL]))(?!/dev/)[~.]{{0,2}}/{folder}")
    return re.compile(rf"(?:{'|'.join(starts)})(?:{folder})*")


def _names() -> re.Pattern[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0], os.path.basename(os.path.expanduser("~"))}
    with contextlib.suppress(KeyError, OSError):  # In a container, a user may have no name.
        names.add(getpass.getuser())
    words = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True)))
    return re.compile(rf"(?<!\w)(?:{words})(?!\w)")

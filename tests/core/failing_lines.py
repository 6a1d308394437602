"""Makes the library fail at any one of its lines."""

import contextlib
import itertools
import sys


@contextlib.contextmanager
def failing_at(line, error):
    """Raises `error` at the library's line of that number, counted in the order of their running."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("sampling_"):
            return None
        if event == "line" and next(lines) == line:
            raise error
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)

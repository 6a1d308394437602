"""The `sampling-core` command. Nothing slow may be imported before `main` runs."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    with _ctrl_c_ends_the_process():
        from .dispatch import run_command
    return run_command(argv)


@contextlib.contextmanager
def _ctrl_c_ends_the_process() -> Iterator[None]:
    """Let Ctrl-C end the process at once, instead of raising KeyboardInterrupt.

    While torch loads, that exception can turn into an ImportError or an abort, or be lost.
    """
    handler = signal.getsignal(signal.SIGINT)
    if handler is not signal.default_int_handler or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)

"""The parent's side of one worker process: starting it, messages with a time limit, its output, its end."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

from .worker import Broken

# The worker finds modules where its parent does, and not in the current folder.
_START = f"""
import sys
sys.path[:] = sys.argv[2:]
from {__package__}.worker import serve
serve(int(sys.argv[1]))
"""
_SECONDS_TO_DUMP_STACK = 2.0
_MOST_OUTPUT_BYTES = 8000


class WorkerProcess:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`kill` closes it)
        self._log_start = 0
        self._asked_at, self._limit = time.monotonic(), 0.0
        with theirs:
            # In a session of its own, Ctrl-C does not reach it, and `kill` reaches its compilers too.
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )

    @property
    def seconds(self) -> float:
        """The time since the last `ask`."""
        return time.monotonic() - self._asked_at

    @property
    def ended_well(self) -> bool:
        return self._process.returncode == 0

    def ask(self, message: object, limit: float) -> None:
        self._log_start = os.fstat(self._log.fileno()).st_size
        self._asked_at, self._limit = time.monotonic(), limit
        with contextlib.suppress(OSError):  # `answer` reports a worker that has died.
            self.connection.send(message)

    def answer(self) -> object:
        """The answer to the last `ask`: None if it is still to come, and `Broken` if it never will."""
        status = self._process.poll()
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._process.wait(0.1)
        if self.seconds >= self._limit + (_SECONDS_TO_DUMP_STACK if status is None else 0):
            return Broken(f"hung: no answer in {self._limit:g} s")
        if status is None:
            return None
        if status < 0:
            return Broken(f"crashed: signal {-status} ({signal.strsignal(-status)})")
        return Broken(f"crashed: exit status {status}")

    def output(self) -> str:
        """The end of what it has printed since the last `ask`."""
        end = os.fstat(self._log.fileno()).st_size
        start = max(self._log_start, end - _MOST_OUTPUT_BYTES)
        text = os.pread(self._log.fileno(), end - start, start).decode(errors="replace").rstrip()
        return text if start == self._log_start else f"[...]{text}"

    def kill(self) -> None:
        # macOS refuses to signal a group of zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # One stuck in a driver may not die at once, and must not hold up the others.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        self.connection.close()
        self._log.close()

"""One run of the suite over any number of backends, with its reports."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from ..cases import all_cases
from ..cases._case import Profile
from .backend_run import BackendRun
from .outcome import BackendResult, Outcome, objections
from .report import print_report
from .report_files import as_json, as_junit
from .selection import select
from .worker import WorkerSetup


class SuiteRun:
    """What `sampling-core conformance` does: choose cases, run them on each backend, and report.

    The arguments are the command's flags. Each of `patterns` is a case's name, part of one, or a glob, and
    one that matches no case raises `InvalidParams`. `cases` holds the choice, each with `name` and `clauses`.
    """

    def __init__(
        self,
        *,
        profile: Profile = "quick",
        seed: int = 0,
        device: str | None = None,
        patterns: Sequence[str] = (),
    ) -> None:
        self.cases = select(all_cases(), profile, patterns)
        self._profile, self._seed, self._device, self._patterns = profile, seed, device, list(patterns)
        self._results: list[BackendResult] = []

    def run(
        self,
        backend: str,
        *,
        required: bool = True,
        jobs: int = 1,
        timeout: float | None = None,
        on_case: Callable[[str, Outcome], None] = lambda name, outcome: None,
    ) -> None:
        """Run the cases on `backend` in `jobs` worker processes, and add the results to the reports.

        A backend that cannot run here fails the run only if it is `required`. `timeout` is in seconds, for
        each case. `on_case` is given each case's name and outcome as soon as it ends.
        """
        result = BackendResult(backend=backend, required=required)
        self._results.append(result)
        with _folder_kept_if_used() as folder:
            setup = WorkerSetup(
                backend=backend,
                device=self._device,
                profile=self._profile,
                seed=self._seed,
                list_cases=all_cases,
                data_folder=folder,
            )
            BackendRun(setup, result, jobs, timeout, on_case).run(self.cases)

    @property
    def passed(self) -> bool:
        """Whether nothing failed, and some case passed: on every backend that is required, if any is."""
        return not objections(self._results)

    def print_report(self) -> None:
        """Print the failures, a table of clauses by backends, the totals and the verdict."""
        chosen = ", chosen cases" if self._patterns else ""
        heading = f"{self._profile} profile, seed {self._seed}{chosen}"
        print_report(self._results, heading, Console(markup=False, emoji=False, highlight=False))

    def as_json(self) -> str:
        return as_json(self._results, self._settings())

    def as_junit(self) -> str:
        return as_junit(self._results, self._settings())

    def _settings(self) -> dict[str, Any]:
        return {
            "profile": self._profile,
            "seed": self._seed,
            "device": self._device,
            "patterns": self._patterns,
        }


@contextlib.contextmanager
def _folder_kept_if_used() -> Iterator[Path]:
    """A folder for long rows of logits. It outlasts the run only if a failure's script loads one from it."""
    folder = Path(tempfile.mkdtemp(prefix="sampling-conformance-"))
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()

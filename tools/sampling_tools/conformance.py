"""Check that backends give the results that the specification asks for."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sampling_core import registered_backends

from .reports import check_writable, write_reports
from .terminal import FAILURE, CommandError, note, stderr_console
from .values import integer

if TYPE_CHECKING:
    from sampling_conformance.runner.outcome import CaseResult

_LONGEST_TIMEOUT = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", action="append", metavar="NAME", help="repeat for more (default: all that are usable)")
    add("--device", help="such as cpu or cuda:1 (default: each backend's own)")
    add("--profile", choices=["quick", "full"], default="quick", help="how much to run (default: quick)")
    add("--seed", type=int, default=0, metavar="N", help="another seed gives other inputs (default: 0)")
    add("--case", action="append", metavar="PATTERN", help="a name, part of one, or a glob; repeat for more")
    add("--list", action="store_true", help="list the cases with their clauses, and run none")
    add("--json", type=Path, metavar="FILE", help="write the report as JSON")
    add("--junit", type=Path, metavar="FILE", help="write the report as JUnit XML")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes for each backend (default: 1)")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="for each case (default: 600, or 3600 for full; 6 times that on a simulator or an interpreter)",
    )


def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    _require_extra()
    # Imported here, so that the other subcommands do not depend on the suite.
    from sampling_conformance.cases import all_cases
    from sampling_conformance.runner.backend_run import BackendRun
    from sampling_conformance.runner.outcome import BackendResult, objections
    from sampling_conformance.runner.report import print_report
    from sampling_conformance.runner.report_files import as_json, as_junit
    from sampling_conformance.runner.selection import select
    from sampling_conformance.runner.worker import Setup

    cases = select(all_cases(), arguments.profile, arguments.case or [])
    if arguments.list:
        print("\n".join(f"{case.name}  ({', '.join(case.clauses)})" for case in cases))
        return 0
    # Only workers probe, since a probe may open the device, or crash.
    names = dict.fromkeys(arguments.backend or registered_backends())
    results = [BackendResult(backend=name, required=bool(arguments.backend)) for name in names]
    settings = {"profile": arguments.profile, "seed": arguments.seed, "device": arguments.device}
    with _folder_kept_if_used() as folder:
        for result in results:
            setup = Setup(backend=result.backend, catalogue=all_cases, data_folder=folder, **settings)
            with _progress(result.backend, len(cases)) as on_case:
                BackendRun(setup, result, arguments.jobs, arguments.timeout, on_case).run(cases)
    patterns = arguments.case or []
    heading = f"{arguments.profile} profile, seed {arguments.seed}" + (", chosen cases" if patterns else "")
    try:
        print_report(results, heading, Console(markup=False, emoji=False, highlight=False))
    finally:
        files = ("--json", arguments.json, as_json), ("--junit", arguments.junit, as_junit)
        described = settings | {"patterns": patterns}
        write_reports((flag, path, render(results, described)) for flag, path, render in files if path)
    return FAILURE if objections(results) else 0


def _check_flags(arguments: argparse.Namespace) -> None:
    integer("--jobs", arguments.jobs, 1)
    integer("--seed", arguments.seed, 0, 2**32 - 1)
    if arguments.timeout is not None and not 0 < arguments.timeout <= _LONGEST_TIMEOUT:
        raise CommandError(
            f"--timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds, got {arguments.timeout:g}"
        )
    for flag, path in (("--json", arguments.json), ("--junit", arguments.junit)):
        if path is not None:
            check_writable(flag, path)
    if arguments.json and arguments.junit and arguments.json.resolve() == arguments.junit.resolve():
        raise CommandError("--json and --junit name the same file")


def _require_extra() -> None:
    missing = [name for name in ("hypothesis", "scipy") if importlib.util.find_spec(name) is None]
    if missing:
        raise CommandError(
            f"the suite needs {' and '.join(missing)}: install the extra, "
            "with pip install '.[conformance]' in a checkout",
            status=FAILURE,
        )


@contextlib.contextmanager
def _folder_kept_if_used() -> Iterator[Path]:
    """For the long rows that reproducers load."""
    folder = Path(tempfile.mkdtemp(prefix="sampling-conformance-"))
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def _progress(backend: str, total: int) -> Iterator[Callable[[CaseResult], None]]:
    """A bar on a terminal; in a log, a line for each tenth. Failures are announced at once."""
    console, done = stderr_console(), 0
    columns = TextColumn(backend, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total)

    def on_case(result: CaseResult) -> None:
        nonlocal done
        done += 1
        bar.advance(task)
        if result.outcome == "failed":
            console.print(f"{backend}: {result.name} failed", style="red", soft_wrap=True)
        if not console.is_terminal and done * 10 // total > (done - 1) * 10 // total:
            note(f"{backend}: {done} of {total} cases")

    with bar if console.is_terminal else contextlib.nullcontext():
        yield on_case

"""Check that backends give the results that the specification asks for."""

import argparse
import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sampling_core import registered_backends

from .reports import check_writable, write_reports
from .terminal import FAILURE, CommandError, note, stderr_console
from .values import integer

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
    # It is imported here, so that the other subcommands do not load the suite.
    from sampling_conformance import SuiteRun

    suite = SuiteRun(
        profile=arguments.profile, seed=arguments.seed, device=arguments.device, patterns=arguments.case or []
    )
    if arguments.list:
        print("\n".join(f"{case.name}  ({', '.join(case.clauses)})" for case in suite.cases))
        return 0
    # Whether a backend is usable is left to its workers to find, since a probe may open the device, or crash.
    for backend in dict.fromkeys(arguments.backend or registered_backends()):
        with _progress(backend, len(suite.cases)) as on_case:
            suite.run(
                backend,
                required=bool(arguments.backend),
                jobs=arguments.jobs,
                timeout=arguments.timeout,
                on_case=on_case,
            )
    try:
        suite.print_report()
    finally:
        files = ("--json", arguments.json, suite.as_json), ("--junit", arguments.junit, suite.as_junit)
        write_reports((flag, path, render()) for flag, path, render in files if path)
    return 0 if suite.passed else FAILURE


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
def _progress(backend: str, total: int) -> Iterator[Callable[[str, str], None]]:
    """Shows a bar on a terminal, and in a log a line for each tenth. Failures are announced at once."""
    console, done = stderr_console(), 0
    columns = TextColumn(backend, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total)

    def on_case(name: str, outcome: str) -> None:
        nonlocal done
        done += 1
        bar.advance(task)
        if outcome == "failed":
            console.print(f"{backend}: {name} failed", style="red", soft_wrap=True)
        if not console.is_terminal and done * 10 // total > (done - 1) * 10 // total:
            note(f"{backend}: {done} of {total} cases")

    with bar if console.is_terminal else contextlib.nullcontext():
        yield on_case

"""Run the suite and the benchmark on all of your Tenstorrent cards, and write one report to send us."""

import argparse
import contextlib
import io
import json
from pathlib import Path
from typing import Any

from sampling_core import registered_backends

from ..bench.command import check_logit_count, check_sizes
from ..bench.workloads import COMMON_MODES, MODES
from ..reports import check_writable, write_reports
from ..terminal import FAILURE, CommandError, note
from ..values import invalid
from . import tenstorrent
from .examination import SECONDS_ON_HARDWARE, Examination, Findings, run_suite
from .report import Report

_MODES = [name for name, mode in MODES.items() if mode.logits != "real"]
_DEFAULT_MODES = [*COMMON_MODES, "full+bitmask", "full+logprobs"]
_DEFAULT_REPORT = Path("sampling-checkup.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", type=Path, default=_DEFAULT_REPORT, metavar="FILE", help="default: %(default)s")
    add("--backend", default=tenstorrent.BACKEND, metavar="NAME", help="default: %(default)s")
    add("--profile", choices=["quick", "full"], default="quick", help="of the suite (default: quick)")
    add("--case", action="append", metavar="PATTERN", help="a name, part of one, or a glob; repeat for more")
    add(
        "--modes",
        nargs="+",
        choices=[*_MODES, "all"],
        default=_DEFAULT_MODES,
        metavar="MODE",
        help=f"all, or any of: {', '.join(_MODES)} (default: {' '.join(_DEFAULT_MODES)})",
    )
    add("--rows", type=int, nargs="+", default=[1, 32], metavar="N", help="default: 1 32")
    add("--vocab-size", type=int, nargs="+", default=[131_072], metavar="N", help="default: 131072")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for each case and each cell (default: {SECONDS_ON_HARDWARE}; more for the full profile's "
        "cases, and off hardware)",
    )


def run(arguments: argparse.Namespace) -> int:
    if "all" in arguments.modes:
        arguments.modes = _MODES
    _check_flags(arguments)
    cards = tenstorrent.card_choices() if arguments.backend == tenstorrent.BACKEND else {}
    # Each card comes alone first, so that a fault in the links between cards costs none of those results.
    choices = cards | {"all devices": ""}
    report = Report(_setting(arguments), [Findings.planned(name, arguments) for name in choices])

    def write() -> None:
        write_reports([("--json", arguments.json, report.as_json())])

    def save_so_far() -> None:
        # A stuck card can take the machine down with it. A pipe, though, must get one report only.
        if arguments.json.is_file() or not arguments.json.exists():
            with contextlib.suppress(CommandError):  # The last write reports a full disk.
                write()

    try:
        for findings in report.findings:
            with tenstorrent.only_visible(choices[findings.name]):
                Examination(arguments, findings, save_so_far).run()
        report.complete = True
    finally:
        try:
            print(report.summary(), flush=True)
        finally:
            write()
        note(f"the report is in {arguments.json}")
    return 0 if report.passed else FAILURE


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.backend not in registered_backends():
        raise invalid("--backend", arguments.backend, f"one of {', '.join(registered_backends())}")
    check_sizes(arguments.rows, arguments.vocab_size)
    check_logit_count(max(arguments.rows), max(arguments.vocab_size))
    check_writable("--json", arguments.json)
    # Listing the cases checks the suite's flags, and that it is installed.
    with contextlib.redirect_stdout(io.StringIO()):
        run_suite(arguments, "--list")


def _setting(arguments: argparse.Namespace) -> dict[str, Any]:
    # It is imported here, so that the other subcommands do not load the suite.
    from sampling_conformance import SuiteRun

    setting = {name: getattr(arguments, name) for name in ("backend", "profile", "case", "timeout")}
    setting["versions"] = json.loads(SuiteRun().as_json())["versions"]
    if arguments.backend == tenstorrent.BACKEND:
        setting["host"] = tenstorrent.host_facts()
    return setting

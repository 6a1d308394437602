"""The report in the terminal."""

import re
import shlex
import textwrap
from collections import Counter

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .outcome import OUTCOMES, BackendResult, CaseResult, Outcome, objections

_STYLES = {"failed": "bold red", "passed": "green", "unsupported": "yellow", "unavailable": "dim"}
_NOT_HARDWARE = {"simulator": "simulated", "interpreter": "interpreted", "mock": "a mock"}
_MOST_FAILURES_IN_FULL = 10


def print_report(results: list[BackendResult], heading: str, console: Console) -> None:
    def say(text: str | Text = "", style: str = "") -> None:
        console.print(text, style=style, soft_wrap=True)  # Wrapping would break a script.

    for result in results:
        for fault in result.faults:
            say(f"FAILED {result.backend}", _STYLES["failed"])
            say(textwrap.indent(fault, "  ") + "\n")
        failures = [case for case in result.cases if case.outcome == "failed"]
        for place, case in enumerate(failures):
            say(failure_heading(result.backend, case), _STYLES["failed"])
            text = failure_text(case) if place < _MOST_FAILURES_IN_FULL else case.message.partition("\n")[0]
            say(text + "\n")
    started = [result for result in results if result.device is not None]
    if started:
        console.print(_clause_table(started))
        say()
    for result in results:
        for line in _summary(result):
            say(line)
    against = objections(results)
    verdict = f"FAILED: {'; '.join(against)}" if against else "PASSED"
    say(f"\n{verdict} ({heading})", _STYLES["failed" if against else "passed"])


def failure_heading(backend: str, case: CaseResult) -> str:
    return f"FAILED {backend}: {case.name} (clauses {', '.join(case.clauses)})"


def command_for(case_name: str, backend: str, device: object, profile: str, seed: int) -> str:
    """The command that runs one case again. It cannot name a device object, such as a mesh."""
    words = ["sampling-core", "conformance", "--backend", backend]
    words += ["--device", str(device)] if device and isinstance(device, str | torch.device) else []
    return shlex.join([*words, "--profile", profile, "--seed", str(seed), "--case", case_name])


def failure_text(case: CaseResult) -> str:
    parts = [case.message, *case.notes]
    if case.output:
        parts += ["The process printed:", textwrap.indent(case.output, "  ")]
    if case.command:
        parts += ["To run this case again:", f"  {case.command}"]
    if case.script:
        parts += ["This script shows it on one row:", "", case.script]
    return "\n".join(parts)


def outcomes_by_clause(result: BackendResult) -> dict[str, Counter[Outcome]]:
    """A case counts under each clause that it cites."""
    cited = {clause for case in result.cases for clause in case.clauses}
    return {
        clause: Counter(case.outcome for case in result.cases if clause in case.clauses)
        for clause in sorted(cited, key=lambda clause: [int(part) for part in re.findall(r"\d+", clause)])
    }


def device_text(result: BackendResult) -> str:
    if result.device is None:
        return "none"
    if result.device.kind == "hardware":
        return result.device.name
    return f"{result.device.name} ({_NOT_HARDWARE.get(result.device.kind, result.device.kind)}, not hardware)"


def _clause_table(results: list[BackendResult]) -> Table:
    columns = [outcomes_by_clause(result) for result in results]
    table = Table("clause", *(result.backend for result in results), box=None, pad_edge=False)
    for clause in columns[0]:
        table.add_row(clause, *(_tally(column[clause]) for column in columns))
    return table


def _tally(counts: Counter[Outcome]) -> Text:
    return Text(", ").join(Text(f"{counts[each]} {each}", _STYLES[each]) for each in OUTCOMES if counts[each])


def _summary(result: BackendResult) -> list[Text]:
    if result.unavailable:
        reason = result.unavailable.removeprefix(f"backend {result.backend!r} cannot run: ")
        return [Text(f"{result.backend} is unavailable: {reason}", "red" if result.required else "dim")]
    if result.device is None:
        return [Text(f"{result.backend} did not start", "red")]
    totals = "  steps: {steps:,}; draws compared: {draws_compared:,}; excused as near-ties: {draws_excused:,}"
    not_run = Counter((c.outcome, c.message) for c in result.cases if c.outcome not in ("passed", "failed"))
    return [
        Text(f"{result.backend} on {device_text(result)}: ") + _tally(result.counts),
        Text(totals.format(**result.totals)),
        *(Text(f"  {count} {outcome}: {why}", _STYLES[outcome]) for (outcome, why), count in not_run.items()),
    ]

"""The suite and the benchmark on one choice of devices. The fields of its results are the report's."""

import argparse
import itertools
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .. import conformance
from ..bench.workloads import MODES
from ..terminal import counted, note
from .child import run_child

SECONDS_ON_HARDWARE = 600
_SLOWDOWN_OFF_HARDWARE = 6
_NOT_REACHED = "the command ended before it"
_NOT_OPEN = "the devices do not open"


@dataclass
class Cell:
    """One figure of the benchmark."""

    mode: str
    vocab_size: int
    rows: int
    way: Literal["eager", "traced"]
    outcome: Literal["passed", "failed", "not run"] = "not run"
    message: str = _NOT_REACHED
    output: str = ""
    method: str = ""
    microseconds: dict[str, float] | None = None
    times_are_meaningless: bool | None = None

    @property
    def name(self) -> str:
        return f"{self.mode}, {self.rows:,} x {self.vocab_size:,}, {self.way}"


@dataclass
class Findings:
    name: str
    cells: list[Cell]
    device: dict[str, Any] | None = None
    faults: list[dict[str, str]] = field(default_factory=list)
    """Failures to open or close the devices, outside any case or cell."""
    conformance: dict[str, Any] | None = None
    """The suite's own report of the backend."""

    @classmethod
    def planned(cls, name: str, flags: argparse.Namespace) -> "Findings":
        # Traces come last, so that if one leaves a chip stuck, the eager figures are there already.
        cells = [
            Cell(mode, size, rows, way)
            for way in ("eager", "traced")
            for size, mode, rows in dict.fromkeys(
                itertools.product(flags.vocab_size, flags.modes, flags.rows)
            )
        ]
        return cls(name, cells)

    @property
    def is_hardware(self) -> bool:
        return self.device is not None and self.device["kind"] in ("card", "hardware")

    def failures(self) -> list[str]:
        found = [fault["message"] for fault in self.faults]
        if self.conformance is not None:
            found += self.conformance["faults"]
            if self.conformance["unavailable"]:
                found.append(self.conformance["unavailable"])
            elif not self._cases("passed", "failed"):
                found.append("no case ran")
        found += [f"{case['name']}: {case['message']}" for case in self._cases("failed")]
        found += [f"{cell.name}: {cell.message}" for cell in self.cells if cell.outcome == "failed"]
        return [each.partition("\n")[0] for each in found]

    def omissions(self) -> list[str]:
        """What did not run, counted by its reason."""
        cases = [case["message"] for case in self._cases("unsupported", "unavailable")]
        cells = [(f"{cell.way} cell", cell.message) for cell in self.cells if cell.outcome == "not run"]
        missed = [*(("case", why) for why in cases), *cells]
        lines = [f"{counted(missed.count(each), each[0])}: {each[1]}" for each in dict.fromkeys(missed)]
        if self.conformance is None:
            lines.insert(0, f"the suite: {_NOT_OPEN if self.faults else _NOT_REACHED}")
        return lines

    def _cases(self, *outcomes: str) -> list[dict[str, Any]]:
        cases = self.conformance["cases"] if self.conformance else []
        return [case for case in cases if case["outcome"] in outcomes]


def run_suite(flags: argparse.Namespace, *more: str) -> None:
    """`sampling-core conformance`, which has worker processes and time limits of its own."""
    words = [f"--backend={flags.backend}", f"--profile={flags.profile}"]
    words += [f"--case={pattern}" for pattern in flags.case or ()]
    words += [] if flags.timeout is None else [f"--timeout={flags.timeout}"]
    parser = argparse.ArgumentParser()
    conformance.add_arguments(parser)
    conformance.run(parser.parse_args([*words, *more]))


class Examination:
    """Fills in `findings`, and calls `save` whenever they have grown."""

    def __init__(self, flags: argparse.Namespace, findings: Findings, save: Callable[[], None]) -> None:
        self._flags, self._findings, self._save = flags, findings, save

    def run(self) -> None:
        findings = self._findings
        if not self._devices_open(findings.cells):
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "suite.json")
            run_suite(self._flags, f"--json={path}")
            (findings.conformance,) = json.loads(path.read_text(encoding="utf-8"))["backends"]
        self._save()
        in_doubt = bool(findings.failures())
        for place, cell in enumerate(findings.cells):
            # A failure may leave a chip stuck, and then each later cell would wait for its whole limit.
            if in_doubt and not self._devices_open(findings.cells[place:]):
                return
            self._time(cell)
            self._save()
            in_doubt = cell.outcome == "failed"

    def _devices_open(self, waiting: Sequence[Cell]) -> bool:
        findings = self._findings
        note(f"{findings.name}: opening")
        # A short limit for cases says nothing of how long a machine of many chips takes to start.
        seconds = max(self._flags.timeout or 0, SECONDS_ON_HARDWARE)
        ending = run_child(f"{__package__}.describe", [self._flags.backend], seconds)
        if ending.failure:
            when = "on opening" if findings.device is None else "on opening again after a failure"
            findings.faults.append({"message": f"{when}: {ending.failure}", "output": ending.output})
            for cell in waiting:
                cell.message = _NOT_OPEN
        else:
            findings.device = ending.answer
        self._save()
        return not ending.failure

    def _time(self, cell: Cell) -> None:
        flags, findings, traced = self._flags, self._findings, cell.way == "traced"
        if traced and not (findings.device or {}).get("can_trace"):
            cell.message = f"backend {flags.backend!r} cannot capture on these devices"
            return
        if traced and MODES[cell.mode].drafts:
            cell.message = "capture records a step, and not verify"
            return
        note(f"{findings.name}: timing {cell.name}")
        words = ["bench", f"--backend={flags.backend}", "--modes", cell.mode, "--rows", cell.rows]
        words += ["--vocab-size", cell.vocab_size, *(["--captured"] if traced else [])]
        seconds = SECONDS_ON_HARDWARE * (1 if findings.is_hardware else _SLOWDOWN_OFF_HARDWARE)
        ending = run_child("sampling_core", words, flags.timeout or seconds)
        cell.message, cell.output = ending.failure, ending.output
        if ending.failure:
            cell.outcome = "failed"
            note(f"{findings.name}: {cell.name} failed", "red")
        else:
            cell.outcome, cell.method = "passed", ending.answer["method"]
            cell.microseconds = ending.answer["results"][0]["microseconds"]
            cell.times_are_meaningless = not findings.is_hardware

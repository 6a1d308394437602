"""A checkup's findings, as the file to send and as a summary in the terminal."""

import dataclasses
import json
from typing import Any

from .examination import Findings
from .privacy import without_private_details


@dataclasses.dataclass
class Report:
    setting: dict[str, Any]
    """The flags, the versions and the host."""
    findings: list[Findings]
    complete: bool = False

    @property
    def passed(self) -> bool:
        return self.complete and not any(each.failures() for each in self.findings)

    def as_json(self) -> str:
        report = {
            "passed": self.passed,
            "complete": self.complete,
            "failures": [f"{each.name}: {line}" for each in self.findings for line in each.failures()],
            "not_run": [f"{each.name}: {line}" for each in self.findings for line in each.omissions()],
            **self.setting,
            "findings": [dataclasses.asdict(each) for each in self.findings],
        }
        return json.dumps(without_private_details(report), indent=1) + "\n"

    def summary(self) -> str:
        lines = [line for each in self.findings for line in _summary_of(each)]
        verdict = "PASSED" if self.passed else "FAILED"
        partly = ", and not everything ran" if any(each.omissions() for each in self.findings) else ""
        return "\n".join([*lines, "", verdict + partly])


def _summary_of(findings: Findings) -> list[str]:
    facts = ", ".join(f"{name} {value}" for name, value in (findings.device or {}).items())
    lines = []
    if findings.conformance is not None:
        counts = findings.conformance["counts"]
        lines.append("cases: " + ", ".join(f"{count} {name}" for name, count in counts.items() if count))
    for cell in findings.cells:
        if cell.microseconds is not None:
            warning = " (meaningless: this is not hardware)" if cell.times_are_meaningless else ""
            lines.append(f"{cell.name}: {cell.microseconds['median']:,.1f} µs{warning}")
    lines += [f"NOT RUN {line}" for line in findings.omissions()]
    lines += [f"FAILED {line}" for line in findings.failures()]
    return ["", f"{findings.name}: {facts or 'not opened'}", *(f"  {line}" for line in lines)]

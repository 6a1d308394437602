"""The report as JSON, and as JUnit XML."""

import contextlib
import dataclasses
import json
import platform
import re
from importlib import metadata
from typing import Any
from xml.etree import ElementTree

from .outcome import OUTCOMES, BackendResult, objections
from .report import device_text, failure_text, outcomes_by_clause

_PACKAGES = ("sampling-core", "torch", "numpy", "triton", "ttnn", "hypothesis", "scipy")
# Native output may hold characters that XML cannot, even escaped.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def as_json(results: list[BackendResult], settings: dict[str, Any]) -> str:
    backends = [
        {
            "counts": {outcome: result.counts[outcome] for outcome in OUTCOMES},
            **result.totals,
            "clauses": outcomes_by_clause(result),
            **dataclasses.asdict(result),
        }
        for result in results
    ]
    against = objections(results)
    report = {"passed": not against, "objections": against, **settings, "versions": _versions()}
    return json.dumps(report | {"backends": backends}, indent=2) + "\n"


def as_junit(results: list[BackendResult], settings: dict[str, Any]) -> str:
    root = ElementTree.Element("testsuites", name="sampling-core conformance")
    shared = settings | _versions()
    for result in results:
        suite = _add(root, "testsuite", name=result.backend, time=_time(*(c.seconds for c in result.cases)))
        _add_properties(suite, shared | {"device": device_text(result)} | result.totals)
        for case in result.cases:
            test = _add(suite, "testcase", classname=result.backend, name=case.name, time=_time(case.seconds))
            if case.outcome == "failed":
                _add(test, "failure", failure_text(case), message=case.message.partition("\n")[0])
            elif case.outcome != "passed":
                _add(test, "skipped", message=f"{case.outcome}: {case.message}")
            elif case.notes:
                _add(test, "system-out", "\n".join(case.notes))
        for fault in result.faults:
            _add_error(suite, "worker process", fault)
    # A reader of this file alone must see every run that fails as failed.
    if objections(results) and root.find(".//failure") is None and root.find(".//error") is None:
        _add_error(_add(root, "testsuite", name="run"), "run", "; ".join(objections(results)))
    for element in [root, *root]:
        tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        element.attrib |= {name: str(len(element.findall(f".//{tag}"))) for name, tag in tags.items()}
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _versions() -> dict[str, str]:
    """Of the interpreter, the libraries that matter, and every distribution that registers a backend."""
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    for distribution in metadata.distributions():
        with contextlib.suppress(Exception):  # Another package's damaged file must not cost the report.
            if distribution.entry_points.select(group="sampling_core"):
                versions.setdefault(distribution.name, distribution.version)
    return versions


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: str) -> ElementTree.Element:
    cleaned = {name: _NOT_XML.sub("\ufffd", value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, cleaned)
    element.text = _NOT_XML.sub("\ufffd", text)
    return element


def _add_properties(suite: ElementTree.Element, values: dict[str, Any]) -> None:
    properties = _add(suite, "properties")
    for name, value in values.items():
        _add(properties, "property", name=name, value=str(value))


def _add_error(suite: ElementTree.Element, name: str, text: str) -> None:
    test = _add(suite, "testcase", classname=suite.attrib["name"], name=name)
    _add(test, "error", text, message=text.partition("\n")[0])


def _time(*seconds: float) -> str:
    return f"{sum(seconds):.3f}"

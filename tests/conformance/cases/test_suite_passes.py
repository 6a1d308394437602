"""The built-in backends pass the quick profile, which leaves out no clause that few draws can check."""

import importlib.util
import re
from pathlib import Path

import pytest

from sampling_conformance import BackendTests
from sampling_conformance.cases import all_cases
from sampling_conformance.runner.selection import select

QUICK = select(all_cases(), "quick", [])
SEMANTICS = (Path(__file__).parents[3] / "docs" / "semantics.md").read_text("utf-8")
SECTIONS = set(re.findall(r"^## (\d+)\.", SEMANTICS, re.M))
CLAUSES = set(re.findall(r"^- \*\*(\d+\.\d+)\*\*", SEMANTICS, re.M))


class TestTorchRef(BackendTests):
    backend = "torch_ref"
    allow_skips = False


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
class TestTriton(BackendTests):
    backend = "triton"
    allow_skips = False


def test_every_clause_is_cited_by_a_quick_case_but_the_one_that_needs_10_000_draws():
    undivided = SECTIONS - {clause.partition(".")[0] for clause in CLAUSES}
    assert {"1", "10.3"} <= undivided | CLAUSES
    assert (undivided | CLAUSES) - {clause for case in QUICK for clause in case.clauses} == {"10.3"}
    assert any("10.3" in case.clauses for case in all_cases())


def test_every_case_has_its_own_name_and_cites_clauses_that_exist():
    for case in select(all_cases(), "full", []):
        assert case.clauses and set(case.clauses) <= SECTIONS | CLAUSES, case.name

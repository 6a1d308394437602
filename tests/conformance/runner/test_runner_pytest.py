"""`BackendTests` as a vendor uses it, in a pytest run of its own, and what the package loads."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import runner_subjects

GUIDE = (Path(__file__).parents[3] / "docs" / "conformance.md").read_text("utf-8")
EXAMPLE = re.search(r"```python\n(from sampling_conformance import BackendTests\n.*?)```", GUIDE, re.S)[1]
CONFTEST = """
import runner_subjects
from sampling_conformance.runner import pytest_entry

harmless = [case for case in runner_subjects.catalogue() if case.name not in ("abort", "hang")]
pytest_entry.all_cases = lambda: harmless
close = runner_subjects.Unruly.close


def logged_close(self):
    with open("closed", "a") as log:
        print(self.config.vocab_size, file=log)
    close(self)


runner_subjects.Unruly.close = logged_close
"""
OTHERS = """
class TestStrict(BackendTests):
    backend, patterns, allow_skips = "unruly", ["words"], False


class TestMisspelt(BackendTests):
    backend, patterns = "unruley", ["first", "last"]


class TestSeeded(BackendTests):
    backend, device, profile, seed, patterns = "unruly", "cpu", "full", 5, ["wrong"]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vendor")


@pytest.fixture(scope="module")
def outcomes(folder):
    """For each class and case, the JUnit element of its failure or its skip, or None if it passed."""
    runner_subjects.install(folder)
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_vendor.py").write_text(EXAMPLE.replace("my_backend", "unruly") + OTHERS)
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--junitxml=report.xml", "--basetemp=temp"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    found = {}
    for test in ElementTree.parse(folder / "report.xml").iter("testcase"):
        case = re.fullmatch(r"test_case\[\w+-(\w+).*", test.get("name"))[1]
        found.setdefault(test.get("classname").rpartition(".")[2], {})[case] = test.find("*")
    return found


def test_the_guides_example_makes_one_test_of_each_case(outcomes):
    tags = {case: getattr(element, "tag", None) for case, element in outcomes["TestMyBackend"].items()}
    assert tags == {"first": None, "wrong": "failure", "words": "skipped", "last": None}


def test_an_unsupported_case_is_skipped_with_its_reason_unless_that_is_forbidden(outcomes):
    reason = "unsupported: request 0: backend 'unruly' does not support bad_words"
    assert outcomes["TestMyBackend"]["words"].get("message") == reason
    assert outcomes["TestStrict"]["words"].tag == "failure"
    assert reason in outcomes["TestStrict"]["words"].text


def test_a_backend_that_cannot_be_opened_fails_every_test(outcomes):
    assert [element.tag for element in outcomes["TestMisspelt"].values()] == ["failure"] * 2
    assert "did you mean 'unruly'" in outcomes["TestMisspelt"]["last"].text


def test_a_failure_has_the_commands_text(outcomes):
    text = outcomes["TestSeeded"]["wrong"].text
    assert text.startswith("FAILED unruly: wrong [it's long] (clauses 4.1)\nclause 4.1: wrong token\n")
    assert "sampling-core conformance --backend unruly --device cpu --profile full --seed 5 --case" in text
    assert Path(re.search(r"torch\.load\('(.*)'\)", text.partition("on one row:")[2])[1]).is_file()


def test_each_class_opens_the_device_once_and_closes_it_last(outcomes, folder):
    # The sampler that owns the device is the only one with a vocabulary of 32.
    closed = (folder / "closed").read_text().split()
    assert (closed.count("32"), closed[-1]) == (3, "32")


def test_the_public_names_need_none_of_the_suites_libraries():
    program = """
import sys
sys.modules.update(hypothesis=None, scipy=None, pytest=None)
from sampling_conformance import Mismatch, ShadowedSampler
assert "sampling_conformance.runner" not in sys.modules
from sampling_conformance import *
"""
    subprocess.run([sys.executable, "-c", program], check=True)

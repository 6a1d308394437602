"""`sampling-core conformance`, with real worker processes."""

import contextlib
import errno
import io
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import runner_subjects

from sampling_conformance import Mismatch
from sampling_conformance.runner import backend_run, suite_run
from sampling_conformance.runner.outcome import BackendResult, CaseResult, objections
from sampling_conformance.runner.report_files import as_junit
from sampling_core import _registry
from sampling_tools import main


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The current folder, which also holds the plugins. The suite has only `runner_subjects`' cases."""
    folder = tmp_path_factory.mktemp("site")
    runner_subjects.install(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.chdir(folder)
        patch.setattr("tempfile.tempdir", str(folder))
        patch.setattr(suite_run, "all_cases", runner_subjects.catalogue)
        patch.delenv("FORCE_COLOR", raising=False)
        _registry._registrations.cache_clear()
        yield folder
    _registry._registrations.cache_clear()


def conformance(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["conformance", *arguments])
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


@pytest.fixture(scope="module")
def run(site):
    """One run with every kind of trouble, since each worker takes seconds to start."""
    send_next_case = backend_run.BackendRun._send_next_case

    def impatient_with_the_hang(self, worker):
        self._timeout = 1 if self._waiting and self._waiting[0].name == "hang" else 600
        send_next_case(self, worker)

    files = "--json report.json --junit report.xml"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend_run.BackendRun, "_send_next_case", impatient_with_the_hang)
        run = conformance(*f"--backend unstartable --backend unruly --seed 5 {files}".split())
    run.report = json.loads((site / "report.json").read_text("utf-8"))
    run.unstartable, run.unruly = run.report["backends"]
    run.cases = {case["name"].split()[0]: case for case in run.unruly["cases"]}
    return run


def test_a_crash_or_a_hang_fails_one_case_and_the_rest_go_on(run):
    outcomes = [case["outcome"] for case in run.cases.values()]
    assert outcomes == ["passed", "failed", "failed", "failed", "unsupported", "passed"]
    assert (run.status, run.report["passed"]) == (1, False)
    assert f"crashed: signal {signal.SIGABRT.value}" in run.cases["abort"]["message"]
    assert "hung: no answer in 1 s" in run.cases["hang"]["message"]
    assert "in step" in run.cases["hang"]["output"]


def test_a_probe_that_aborts_fails_its_backend_alone(run):
    assert "caught fire" in run.unstartable["faults"][0]
    assert run.unstartable["counts"]["unavailable"] == 6
    assert "FAILED: unstartable failed; unruly failed" in run.out


def test_native_output_is_shown_only_with_its_failure(run):
    assert "caught fire" in run.cases["abort"]["output"]
    assert f"native chatter at {runner_subjects.ABORTS}" in run.out
    assert "native chatter at 8" not in run.out + run.err


def test_the_terminal_has_the_table_the_counts_and_the_kind_of_device(run):
    lines = [" ".join(line.split()) for line in run.out.splitlines()]
    table = lines[lines.index("clause unruly") + 1 :][:3]
    assert table == ["2.6 1 unsupported", "4.1 2 failed, 2 passed", "10.2 1 failed"]
    assert "unruly on a toy chip (simulated, not hardware): 3 failed, 2 passed, 1 unsupported" in lines
    assert "steps: 3; draws compared: 3; excused as near-ties: 0" in lines
    assert {"clause 4.1: wrong token", "actual: 0", "expected: 299", "a note from wrong [it's long]"} < {
        *lines
    }
    assert "unruly: 6 of 6 cases" in run.err


def test_the_printed_script_reproduces_the_failure(run):
    script = run.out.partition("on one row:\n\n")[2].partition("\n\n")[0]
    with pytest.raises(Mismatch) as caught:
        exec(script, {})
    assert (caught.value.actual, caught.value.expected) == (0, 299)


def test_the_printed_command_picks_that_case_alone(run):
    command = run.cases["wrong"]["command"]
    assert command in run.out
    assert "--backend unruly --profile quick --seed 5" in command
    assert conformance(*shlex.split(command)[2:], "--list").out == "wrong [it's long]  (4.1)\n"


def test_the_files_give_versions_device_and_seed(run, site):
    assert (run.report["seed"], run.report["versions"]["unruly"]) == (5, "4.2")
    assert run.unruly["device"] == {"name": "a toy chip", "kind": "simulator"}
    root = ElementTree.parse(site / "report.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["13", "3", "1", "7"]
    properties = {each.get("name"): each.get("value") for each in root[1].iter("property")}
    assert (properties["seed"], properties["unruly"]) == ("5", "4.2")
    assert "simulated" in properties["device"]
    assert "caught fire" in root[1].find("testcase[@name='abort']/failure").text


def test_by_default_an_unavailable_backend_is_passed_over(site, monkeypatch):
    monkeypatch.setattr("sampling_tools.conformance.registered_backends", lambda: ["absent", "torch_ref"])
    run = conformance("--jobs", "2", "--device", "cpu", "--timeout", "500")
    assert run.status == 0, run.out
    assert "absent is unavailable: unknown backend" in run.out
    assert "torch_ref on cpu: 6 passed" in run.out


@pytest.mark.parametrize(
    ("required", "unavailable", "outcome", "objection"),
    [
        (True, "no card", "unavailable", "b is unavailable"),
        (False, "no card", "unavailable", "no case ran"),
        (False, "", "unsupported", "no case ran"),
        (True, "", "unsupported", "no case ran on b"),
    ],
)
def test_a_run_that_proved_nothing_fails(required, unavailable, outcome, objection):
    cases = [CaseResult(name="c", clauses=("1",), outcome=outcome)]
    results = [BackendResult(backend="b", required=required, unavailable=unavailable, cases=cases)]
    assert objections(results) == [objection]
    assert ElementTree.fromstring(as_junit(results, {})).find(".//error").text == objection


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--json absent/report.json", "--json: cannot write absent/report.json"),
        ("--junit .", "--junit: cannot write ."),
        ("--json same --junit ./same", "the same file"),
        ("--jobs 0", "--jobs must be"),
        ("--timeout nan", "--timeout must be"),
        ("--seed -1", "--seed must be"),
        ("--case nothing", "no case of the quick profile matches 'nothing'"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(site, arguments, message):
    before = set(site.iterdir())
    run = conformance(*arguments.split())
    assert (run.status, run.out, set(site.iterdir())) == (2, "", before)
    assert message in run.err


def test_a_full_disk_costs_neither_the_printed_report_nor_the_earlier_files(site, monkeypatch, tmp_path):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(backend_run.BackendRun, "run", lambda self, cases: None)
    monkeypatch.setattr("os.fsync", full_disk)
    for name in ("a.json", "a.xml"):
        (tmp_path / name).write_text("earlier")
    run = conformance("--backend", "unruly", f"--json={tmp_path}/a.json", f"--junit={tmp_path}/a.xml")
    assert (run.status, run.err.count("No space left")) == (1, 2) and "unruly" in run.out
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"] * 2


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    run = conformance()
    assert run.status == 1
    assert "needs scipy: install the extra, with pip install '.[conformance]'" in run.err


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


LEAKING_RUN = """
import signal, sys, runner_subjects
from sampling_conformance.runner import suite_run
from sampling_tools import main
signal.signal(signal.SIGINT, signal.default_int_handler)
suite_run.all_cases = runner_subjects.catalogue
sys.exit(main("conformance --backend unruly --profile full --case leak".split()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_process_outlives_the_command(tmp_path, sent, status):
    runner_subjects.install(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", LEAKING_RUN], cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as command:
        wait_until(lambda: (tmp_path / "pids").exists() or command.poll() is not None)
        pids = (tmp_path / "pids").read_text().split()
        assert all(map(is_running, pids))
        command.send_signal(sent)
        assert "Traceback" not in command.stderr.read()
    assert command.returncode == status
    wait_until(lambda: not any(map(is_running, pids)))

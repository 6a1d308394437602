"""What checkup runs and reports. Only the first test starts workers, since each must load torch."""

import json
import os
from pathlib import Path

import pytest

from sampling_core import DeviceInfo
from sampling_tools import conformance
from sampling_tools.checkup import command as checkup_command
from sampling_tools.checkup import examination, tenstorrent
from sampling_tools.checkup.child import Ending, run_child
from sampling_tools.checkup.privacy import without_private_details

SMALL = ["--case", "recording_counts_nothing", "--modes", "greedy", "--rows", 2, "--vocab-size", 100]


@pytest.fixture
def checkup(command, tmp_path):
    def run(*arguments):
        path = tmp_path / "report.json"
        outcome = command("checkup", *SMALL, "--json", path, *arguments)
        return outcome, json.loads(path.read_text()) if path.exists() else None

    return run


def test_a_real_run_reports_the_suite_and_both_ways_of_stepping(checkup):
    outcome, report = checkup("--backend", "torch_ref")
    assert outcome.status == 0 and outcome.out.endswith("\nPASSED\n"), outcome.out + outcome.err
    assert (report["passed"], report["failures"], report["not_run"]) == (True, [], [])
    assert {"python", "sampling-core", "torch"} <= report["versions"].keys()
    (findings,) = report["findings"]
    assert (findings["device"]["kind"], findings["conformance"]["counts"]["passed"]) == ("hardware", 1)
    eager, traced = findings["cells"]
    assert (eager["way"], "replays" in eager["method"]) == ("eager", False)
    assert (traced["way"], "replays" in traced["method"]) == ("traced", True)
    assert traced["microseconds"].keys() == {"median", "slowest"} and not traced["times_are_meaningless"]


class Machine:
    """Stands in for the children and the suite. `failing` maps a run's number in `runs` to its failure."""

    def __init__(self):
        self.device = {"name": "a toy", "kind": "card", "can_trace": True}
        self.case = {"name": "a case", "outcome": "passed", "message": ""}
        self.runs, self.failing = [], {}

    def start(self, what):
        self.runs.append((os.environ.get("TT_VISIBLE_DEVICES"), what))
        failure = self.failing.get(len(self.runs) - 1)
        return failure() if callable(failure) else failure

    def run_child(self, module, words, seconds):
        what = "open" if module.endswith("describe") else "traced" if "--captured" in words else "eager"
        if failure := self.start(what):
            return Ending(failure=failure, output=f"stuck in {Path.home()}/project/model.py")
        timed = {"method": "", "results": [{"microseconds": {"median": 1, "slowest": 2}}]}
        return Ending(self.device if what == "open" else timed)

    def run_suite(self, arguments):
        if not arguments.list:
            self.start("suite")
            found = {"cases": [self.case], "counts": {}, "faults": [], "unavailable": ""}
            arguments.json.write_text(json.dumps({"backends": [found]}))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = Machine()
    monkeypatch.setattr(examination, "run_child", machine.run_child)
    monkeypatch.setattr(conformance, "run", machine.run_suite)
    monkeypatch.setattr(checkup_command, "registered_backends", lambda: ["tt"])
    monkeypatch.setattr(tenstorrent, "probe_backend", lambda name: DeviceInfo("a toy"))
    monkeypatch.setattr(tenstorrent, "_SYSFS", tmp_path / "sys")
    monkeypatch.delenv("TT_VISIBLE_DEVICES", raising=False)
    return machine


@pytest.fixture
def two_cards(tmp_path):
    """The second has two chips."""
    for number, serial in enumerate(["SERIAL-A", "SERIAL-B", "SERIAL-B"]):
        node = tmp_path / f"sys/class/tenstorrent/tenstorrent!{number}"
        node.mkdir(parents=True)
        (node / "device").symlink_to(f"0000:0{number}:00.0")
        (node / "tt_serial").write_text(serial)
        (node / "tt_fw_bundle_ver").write_text("19.1.0.0\n")


def test_each_card_runs_alone_and_then_all_together(checkup, machine, two_cards):
    machine.failing = {0: "no such chip"}
    outcome, report = checkup()
    everything = ["open", "suite", "eager", "traced"]
    assert machine.runs == [
        ("0000:00:00.0", "open"),
        *(("0000:01:00.0,0000:02:00.0", what) for what in everything),
        *((None, what) for what in everything),
    ]
    assert (outcome.status, report["failures"]) == (1, ["card 0: on opening: no such chip"])
    assert report["not_run"][0] == "card 0: the suite: the devices do not open"
    assert report["host"]["pci_devices"] == [{"type": None, "firmware": "19.1.0.0"}] * 3
    assert report["findings"][0]["faults"][0]["output"] == "stuck in .../model.py"
    assert "SERIAL" not in json.dumps(report)


def test_the_owners_choice_of_cards_stands(checkup, machine, two_cards, monkeypatch):
    monkeypatch.setenv("TT_VISIBLE_DEVICES", "1,2")
    assert checkup()[0].status == 0
    assert [cards for cards, _ in machine.runs] == ["1,2"] * 4


def test_a_simulator_without_traces_says_what_did_not_run_and_what_means_nothing(checkup, machine):
    machine.device |= {"kind": "simulator", "can_trace": False}
    outcome, report = checkup()
    assert outcome.status == 0 and outcome.out.endswith("PASSED, and not everything ran\n")
    assert report["not_run"] == ["all devices: 1 traced cell: backend 'tt' cannot capture on these devices"]
    assert report["findings"][0]["cells"][0]["times_are_meaningless"] and "µs (meaningless" in outcome.out


@pytest.mark.parametrize(
    ("failing", "outcomes"),
    [({2: "hung"}, ["failed", "passed"]), ({2: "hung", 3: "hung"}, ["failed", "not run"])],
)
def test_after_a_failure_the_rest_runs_if_the_devices_still_open(checkup, machine, failing, outcomes):
    machine.failing = failing
    outcome, report = checkup()
    assert [cell["outcome"] for cell in report["findings"][0]["cells"]] == outcomes
    assert (outcome.status, report["passed"], len(report["failures"])) == (1, False, len(failing))


@pytest.mark.parametrize(("ending", "failure"), [("failed", "a case: why"), ("unsupported", "no case ran")])
def test_the_suite_must_pass(checkup, machine, ending, failure):
    machine.case |= {"outcome": ending, "message": "why\nand more"}
    outcome, report = checkup()
    assert (outcome.status, report["failures"]) == (1, [f"all devices: {failure}"])
    assert [cell["outcome"] for cell in report["findings"][0]["cells"]] == ["passed", "passed"]


def test_a_run_that_is_cut_short_keeps_what_it_has(checkup, machine, tmp_path):
    on_disk = []

    def interrupt():
        on_disk.append(json.loads((tmp_path / "report.json").read_text()))
        raise KeyboardInterrupt

    machine.failing = {3: interrupt}
    outcome, report = checkup()
    assert (outcome.status, report["passed"], report["complete"]) == (130, False, False)
    assert report["not_run"] == ["all devices: 1 traced cell: the command ended before it"]
    assert on_disk == [report]


@pytest.mark.parametrize(
    ("source", "seconds", "failure", "output"),
    [
        ("import ctypes; ctypes.PyDLL(None).sleep(600)", 1, "hung: no answer in 1 s", "subject.py"),
        ("import os; os.write(1, b'fire\\xff'); os.kill(os.getpid(), 9)", 60, "crashed: signal 9", "fire"),
        ("raise SystemExit('error: no card')", 60, "no card", "no card"),
        ("print('quietly')", 60, "crashed: exit status 0", "quietly"),
    ],
)
def test_a_child_that_fails_is_explained(tmp_path, monkeypatch, source, seconds, failure, output):
    (tmp_path / "subject.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    ending = run_child("subject", [], seconds)
    assert ending.answer is None and ending.failure.startswith(failure) and output in ending.output


def test_paths_and_names_are_taken_out(monkeypatch):
    monkeypatch.setenv("HOME", "/home/my home")
    monkeypatch.setenv("LOGNAME", "tt")
    monkeypatch.setattr("socket.gethostname", lambda: "lab7.example.org")
    cleaned = {
        'File "/home/my home/secret/a.py", line 3': 'File ".../a.py", line 3',
        "in /home/my home": "in .../",
        "g++ -I/data/secret/include ~/secret//b.cpp": "g++ -I.../include .../b.cpp",
        "ttsim (/mnt/secret/libttsim.so)": "ttsim (.../libttsim.so)",
        "[lab7:12] tt@lab7.example.org in ttnn": "[<private>:12] <private>@<private> in ttnn",
    }
    kept = ["/dev/tenstorrent/0", "https://github.com/tenstorrent/sfpi/releases", "1/2 and a / b", 7, None]
    report = {"backend": "tt", "texts": [*cleaned, *kept]}
    assert without_private_details(report) == {"backend": "tt", "texts": [*cleaned.values(), *kept]}


def test_mistakes_are_named_before_anything_runs(checkup, tmp_path):
    for flags, complaint in [
        (["--backend", "auto"], "--backend must be one of"),
        (["--case", "no such case"], "no case of the quick profile"),
        (["--timeout", 0], "--timeout must be"),
        (["--rows", 0], "--rows must be"),
        (["--rows", 2**31], "--rows must be at most"),
        (["--json", tmp_path / "none" / "out.json"], "cannot write"),
    ]:
        outcome, report = checkup(*flags)
        assert (outcome.status, outcome.out, report) == (2, "", None) and complaint in outcome.err

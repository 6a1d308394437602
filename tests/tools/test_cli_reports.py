"""The files that flags name, when the disk is full and when they are not plain files."""

import contextlib
import json
import os
import stat

import pytest

from sampling_tools.reports import write_reports
from sampling_tools.terminal import CommandError

resource = pytest.importorskip("resource")

BENCH = ["bench", "--backend", "torch_ref", "--vocab-size", 100, "--rows", 1, "--modes", "greedy"]


@contextlib.contextmanager
def room_for(size):
    """Writes past this size fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_costs_bench_neither_its_table_nor_the_earlier_report(command, tmp_path):
    report = tmp_path / "report.json"
    assert command(*BENCH, "--json", report).status == 0
    earlier = report.read_text()
    with room_for(50):
        outcome = command(*BENCH, "--json", report)
    assert outcome.status == 1 and f"--json: cannot write {report}" in outcome.err
    assert outcome.out.splitlines()[-1].split()[0] == "greedy"
    assert (list(tmp_path.iterdir()), report.read_text()) == ([report], earlier)


def test_one_report_that_fails_does_not_cost_the_next(tmp_path):
    with room_for(50), pytest.raises(CommandError, match="--json: cannot write"):
        write_reports([("--json", tmp_path / "long", "x" * 51), ("--junit", tmp_path / "short", "x")])
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("short", "x")]


def test_a_report_keeps_its_link_and_its_permissions(command, tmp_path):
    link, target = tmp_path / "link", tmp_path / "target"
    target.touch(0o600)
    link.symlink_to(target)
    assert command(*BENCH, "--json", link).status == 0
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert json.loads(target.read_text())["backend"] == "torch_ref"


def test_a_report_can_go_to_a_pipe(command):
    reader, writer = os.pipe()
    assert command(*BENCH, "--json", f"/dev/fd/{writer}").status == 0
    os.close(writer)
    with open(reader) as pipe:
        assert json.load(pipe)["backend"] == "torch_ref"

"""What bench checks and reports. No test here looks at a time."""

import json

import pytest
import torch

from sampling_tools.bench.workloads import MODES, make_batch
from sampling_torch_ref._backend import TorchRefBackend

SMALL = ["bench", "--backend", "torch_ref", "--vocab-size", 100, "--rows", 1, 9]


def test_every_mode_is_in_the_table_and_in_the_json(command, tmp_path):
    torch.save({"logits": torch.randn(3, 70)}, tmp_path / "logits.pt")
    outcome = command(
        *SMALL, "--modes", "all", "--logits", tmp_path / "logits.pt", "--json", tmp_path / "out.json"
    )
    assert outcome.status == 0, outcome.err
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    expected = [(name, 70 if "real" in name else 100, rows) for name in MODES for rows in (1, 9)]
    assert [(each["mode"], each["vocab_size"], each["rows"]) for each in results] == expected
    assert all(each["microseconds"].keys() == {"median", "slowest"} for each in results)
    assert [line.split()[0] for line in outcome.out.splitlines()[3:]] == list(MODES)


@pytest.mark.parametrize("from_rows", [1, 9])
def test_wrong_tokens_are_never_timed(command, monkeypatch, from_rows):
    step = TorchRefBackend.step

    def wrong_step(backend, logits, bitmask, out):
        return step(backend, logits.roll(1, 1) if len(logits) >= from_rows else logits, bitmask, out)

    monkeypatch.setattr(TorchRefBackend, "step", wrong_step)
    outcome = command(*SMALL, "--modes", "greedy")
    assert (outcome.status, outcome.out) == (1, "")
    assert f"greedy with --rows {from_rows} gives wrong tokens" in outcome.err


def test_a_lack_of_memory_names_the_rows(command, monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda *shape, **options: torch.empty(2**60, dtype=torch.uint8))
    outcome = command(*SMALL, "--modes", "greedy")
    assert outcome.status == 1
    assert "not enough memory for greedy with --rows 1 at a vocabulary of 100" in outcome.err


def test_workloads_are_what_their_names_say():
    def batch(mode):
        return make_batch(MODES[mode], 16, 32_000, torch.device("cpu"))

    best = batch("full").logits.float().softmax(1).amax(1)
    assert best.min() > 0.15 and best.max() < 0.92
    bits = (batch("ten-allowed").bitmask[..., None] >> torch.arange(32)) & 1
    assert bits.sum((1, 2)).tolist() == [10] * 16
    assert len({request.params.temperature for request in batch("mixed").requests}) > 12
    assert len(batch("history-8192").requests[0].output) == 8192


def test_mistakes_are_named(command, tmp_path):
    (tmp_path / "text").write_text("no tensors")
    torch.save(torch.zeros(5), tmp_path / "flat")
    for flags, complaint in [
        (["--modes", "top-p-real"], "give --logits FILE"),
        (["--modes", "top_p"], "invalid choice"),
        (["--modes", "verify", "--captured"], "cannot time the mode verify"),
        (["--rows", 0], "--rows must be"),
        (["--rows", 100_000, "--vocab-size", 128_256], "--rows must be at most 16,743"),
        (["--vocab-size", 8], "--vocab-size must be"),
        (["--logits", tmp_path / "none"], "cannot read"),
        (["--logits", tmp_path / "text"], "not a file of tensors"),
        (["--logits", tmp_path / "flat"], "[rows, vocabulary]"),
        (["--json", tmp_path / "none" / "out.json"], "cannot write"),
    ]:
        outcome = command(*SMALL, *flags)
        assert (outcome.status, outcome.out) == (2, "") and complaint in outcome.err, outcome.err


def test_captured_steps_are_replays_whose_tokens_are_checked(command, monkeypatch):
    capture, replays = TorchRefBackend.capture, []

    def counting(backend, *buffers):
        replay = capture(backend, *buffers)
        return lambda: replays.append(1) or replay()

    monkeypatch.setattr(TorchRefBackend, "capture", counting)
    outcome = command(*SMALL, "--rows", 2, "--modes", "full+bitmask", "--captured")
    assert outcome.status == 0 and "in 16 replays and one copy" in outcome.out, outcome.err
    assert len(replays) == 1 + 9 * 16

    monkeypatch.setattr(
        TorchRefBackend, "capture", lambda backend, logits, *rest: capture(backend, logits.roll(1, 1), *rest)
    )
    outcome = command(*SMALL, "--modes", "greedy", "--captured")
    assert (outcome.status, outcome.out) == (1, "") and "gives wrong tokens" in outcome.err

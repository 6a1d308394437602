"""What bench checks and reports. No test here looks at a time."""

import dataclasses
import json

import pytest
import torch

from sampling_core import Sampler
from sampling_tools.bench.recording import read_recording
from sampling_tools.bench.steps import Bench
from sampling_tools.bench.workloads import COMMON_MODES, MODES, TEXT_MODES, make_batch
from sampling_torch_ref._backend import TorchRefBackend

SMALL = ["bench", "--backend", "torch_ref", "--vocab-size", 100, "--rows", 1, 9]


def record(path, rows=3, width=70):
    """Each history starts with the number of its row."""
    generator = torch.Generator().manual_seed(0)
    histories = [
        [row, *torch.randint(width, (300 + row,), generator=generator).tolist()] for row in range(rows)
    ]
    logits = torch.randn(rows, width, generator=generator).bfloat16()
    torch.save({"logits": logits, "histories": histories}, path)
    return path


def modes_of(outcome):
    assert outcome.status == 0, outcome.err
    return [line.split()[0] for line in outcome.out.splitlines()[3:]]


def test_every_mode_is_in_the_table_and_in_the_json(command, tmp_path):
    logits = record(tmp_path / "logits.pt")
    outcome = command(*SMALL, "--modes", "all", "--logits", logits, "--json", tmp_path / "out.json")
    assert outcome.status == 0, outcome.err
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    expected = [(name, 70 if "real" in name else 100, rows) for name in MODES for rows in (1, 9)]
    assert [(each["mode"], each["vocab_size"], each["rows"]) for each in results] == expected
    assert all(each["microseconds"].keys() == {"median", "slowest"} for each in results)
    assert modes_of(outcome) == list(MODES)


def test_histories_make_the_text_modes_the_default(command, tmp_path):
    flags = [*SMALL, "--rows", 2, "--logits", record(tmp_path / "logits.pt")]
    assert modes_of(command(*flags)) == list(TEXT_MODES)
    assert modes_of(command(*flags, "--modes", *COMMON_MODES)) == list(COMMON_MODES)
    assert modes_of(command(*flags, "--captured")) == list(COMMON_MODES)


@pytest.mark.parametrize("bare", [True, False])
def test_a_released_recording_serves_what_it_did(command, tmp_path, bare):
    logits, path = torch.randn(3, 70), tmp_path / "logits.pt"
    torch.save(logits if bare else {"logits": logits, "tokens": torch.arange(3)}, path)
    flags = [*SMALL, "--rows", 1, "--logits", path]
    assert modes_of(command(*flags)) == list(COMMON_MODES)
    assert modes_of(command(*flags, "--modes", "all")) == [name for name in MODES if "text-" not in name]
    outcome = command(*flags, "--modes", "text-top-p")
    assert outcome.status == 2 and f"text-top-p needs the text before each row, and {path}" in outcome.err


def test_rows_of_text_are_widened_or_cut_and_keep_their_histories(tmp_path):
    recorded = read_recording(record(tmp_path / "logits.pt", width=20_000))
    for size in (10_001, 20_000, 60_001):
        batch = make_batch(MODES["text-full"], 7, size, torch.device("cpu"), recorded)
        for logits, request in zip(batch.logits, batch.requests, strict=True):
            row, history = recorded.logits[request.prompt[0]], recorded.histories[request.prompt[0]]
            assert torch.equal(logits, torch.cat([row, *[row[-16_384:] - 1] * 3])[:size])
            kept = [token for token in history if token < size]
            assert (list(request.prompt), list(request.output)) == (kept[:200], kept[200:])


def test_a_cell_of_one_row_sees_every_text_and_no_two_batches_are_alike(tmp_path):
    recorded = read_recording(record(tmp_path / "logits.pt", rows=128, width=128))
    batches = Bench("torch_ref", "cpu", recorded).batches(MODES["text-full"], 1, 131)
    rows = [batch.requests[0].prompt[0] for batch in batches]
    assert {row % 4 for row in rows} == {row // 32 for row in rows} == {0, 1, 2, 3}
    assert all(batch.logits.data_ptr() % 16 == 0 for batch in batches)
    laps = torch.tensor(recorded.spread(4 * 128)).view(4, 128)
    assert all(len(lap.unique()) == 128 for lap in laps) and len(laps[:, 0].unique()) == 4


def test_text_is_timed_without_appending_to_it(command, monkeypatch, tmp_path):
    for name in ("step", "accumulate_counts"):
        monkeypatch.setattr(Sampler, name, lambda *arguments: pytest.fail("a history has changed"))
    assert command(*SMALL, "--logits", record(tmp_path / "logits.pt")).status == 0


@pytest.mark.parametrize(("mode", "call"), [("text-logprob", "propose"), ("text-score", "score")])
def test_wrong_logprobs_are_never_timed(command, monkeypatch, tmp_path, mode, call):
    right = getattr(Sampler, call)

    def wrong(sampler, logits, *arguments, **options):
        result = right(sampler, logits, *arguments, **options)
        return dataclasses.replace(result, logprobs=result.logprobs - float(len(logits) == 9))

    monkeypatch.setattr(Sampler, call, wrong)
    outcome = command(*SMALL, "--modes", mode, "--logits", record(tmp_path / "logits.pt"))
    assert (outcome.status, outcome.out) == (1, "") and "the batch gave the logprobs" in outcome.err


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
    for name, histories in {"few": [[1]], "past": [[1], [70]], "floats": [[1.0], [1]], "number": 5}.items():
        torch.save({"logits": torch.zeros(2, 70), "histories": histories}, tmp_path / name)
    for flags, complaint in [
        (["--modes", "text-full"], "give --logits FILE"),
        (["--modes", "text-full", "--captured"], "cannot time the mode text-full"),
        (["--logits", tmp_path / "few"], "has 2 rows, but 1 histories"),
        (["--logits", tmp_path / "past"], "history 1 of"),
        (["--logits", tmp_path / "floats"], "must list ids from 0 to 69"),
        (["--logits", tmp_path / "number"], "a list under 'histories'"),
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

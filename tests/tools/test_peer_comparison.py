"""The comparison with the peers, with plain torch in their place. No test here looks at a time."""

import json
import sys

import compare_peers
import pytest
import report_peers
import torch
from peers import loading
from peers.answers import Examiner, WrongAnswer
from peers.engine import Engine
from peers.samplers import WAYS, Answer, Way

from sampling_tools.bench.recording import read_recording
from sampling_tools.bench.workloads import COMMON_MODES, MODES, TEXT_MODES, make_batch

WIDTH = 300


@pytest.fixture
def recording(tmp_path):
    """In each row, penalties on the prompt alone make token 32 overtake token 31."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(6, WIDTH, generator=generator)
    logits[:, 31], logits[:, 32] = 20, 19.5
    rest = [torch.randint(33, WIDTH, (250 + row,), generator=generator).tolist() for row in range(6)]
    torch.save({"logits": logits, "histories": [[31, *ids] for ids in rest]}, tmp_path / "logits.pt")
    return tmp_path / "logits.pt"


@pytest.fixture
def batch_of(recording):
    return lambda mode: make_batch(MODES[mode], 3, WIDTH + 1, torch.device("cpu"), read_recording(recording))


@pytest.fixture
def compare(monkeypatch, recording, tmp_path):
    """Runs the comparison, and returns its exit status and its JSON."""
    (tmp_path / "site").mkdir()
    monkeypatch.setattr(loading, "load", lambda folder, device: None)

    def run(*flags):
        path = tmp_path / "results.json"
        fixed = [tmp_path, "--backend", "torch_ref", "--device", "cpu", "--logits", recording, "--json", path]
        monkeypatch.setattr(sys, "argv", ["compare_peers.py", *map(str, [*fixed, "--rows", 1, 2, *flags])])
        return compare_peers.main(), json.loads(path.read_text())

    return run


def always(token):
    return Way(lambda engine, logits: Answer(torch.full((len(logits),), token)))


def test_real_text_comes_first_and_every_common_mode_has_peers():
    assert list(WAYS)[: len(TEXT_MODES)] == list(TEXT_MODES)
    assert set(COMMON_MODES) <= set(WAYS) <= set(MODES) >= set(compare_peers.OURS_ALONE)


@pytest.mark.parametrize("mode", ["text-full", "full"])
def test_an_engine_counts_the_output_and_marks_the_prompt(batch_of, mode):
    batch = batch_of(mode)
    engine = Engine(batch)
    assert engine.appends == (mode == "full")
    engine.counts += 1
    engine.rewind()
    bits = (engine.in_prompt[..., None] >> torch.arange(32) & 1).flatten(1)
    for row, request in enumerate(batch.requests):
        assert torch.equal(
            engine.counts[row], torch.tensor(request.output).bincount(minlength=WIDTH + 1).int()
        )
        assert bits[row].nonzero()[:, 0].tolist() == sorted(set(request.prompt))


def test_only_tokenspeeds_penalties_may_ignore_the_prompt(batch_of):
    examiner = Examiner([batch_of("text-greedy+penalties")])
    for token, is_tokenspeeds in [(32, False), (31, True)]:
        examiner.check([Answer(torch.full((3,), token))], is_tokenspeeds)
        with pytest.raises(WrongAnswer, match=f"drew {token}, which the filters leave out"):
            examiner.check([Answer(torch.full((3,), token))], not is_tokenspeeds)


def test_wrong_tokens_and_logprobs_are_noticed(batch_of):
    batch, tokens = batch_of("text-top-p"), torch.full((3,), 32)
    examiner, logprobs = Examiner([batch]), batch.logits.float().log_softmax(1)[:, 32]
    examiner.check([Answer(tokens, logprobs)], False)
    for answer, complaint in [
        (Answer(tokens, logprobs - 0.1), "logprobs"),
        (Answer(tokens + 1), "leave out"),
        (Answer(tokens - 33), "from a vocabulary of 301"),
    ]:
        with pytest.raises(WrongAnswer, match=complaint):
            examiner.check([answer], False)


def test_a_failing_peer_is_named_and_costs_no_other_time(compare, monkeypatch, capsys):
    ways = {"Broken": Way(lambda engine, logits: 1 / 0), "Wrong": always(0), "Right": always(31)}
    monkeypatch.setitem(WAYS, "text-top-p", ways)
    flags = "--modes", "text-top-p", "--vocab-size", WIDTH
    status, saved = compare(*flags)
    assert status == 1 and "Broken failed in text-top-p 300 x 2: ZeroDivisionError" in capsys.readouterr().err
    assert [each["sampler"] for each in saved["results"]] == ["torch_ref", "Right"] * 2
    assert [each["sampler"] for each in saved["failures"]] == ["Broken", "Wrong"] * 2

    ways.update(Broken=always(31), Wrong=always(32), Right=Way(lambda *_: pytest.fail("it has its time")))
    status, resumed = compare(*flags, "--resume")
    assert (status, resumed["failures"], resumed["results"][:4]) == (0, [], saved["results"])
    assert len(resumed["results"]) == 8


def test_after_a_crash_a_new_process_goes_on_without_that_peer(compare, monkeypatch):
    monkeypatch.setitem(WAYS, "text-top-p", {"Crashing": Way(lambda *_: 1 / 0), "Right": always(31)})
    monkeypatch.setattr(compare_peers, "_gpu_still_works", lambda bench: False)
    monkeypatch.setattr(compare_peers.os, "execv", lambda program, words: sys.exit(words))
    with pytest.raises(SystemExit) as restart:
        compare("--modes", "text-top-p", "--vocab-size", WIDTH)
    words = restart.value.code
    status, saved = compare(*words[words.index("--modes") :])
    assert status == 1 and [each["sampler"] for each in saved["failures"]] == ["Crashing"]
    assert [each["sampler"] for each in saved["results"]] == ["torch_ref", "Right"] * 2


def test_a_recording_without_histories_is_refused(compare, recording):
    torch.save(torch.zeros(2, WIDTH), recording)
    with pytest.raises(SystemExit, match="text-full needs the text before each row"):
        compare()


def test_the_report_counts_cells_by_their_best_peer(monkeypatch, tmp_path, capsys):
    def write(name, times):
        results = [
            {"sampler": sampler, "mode": "text-full", "vocab_size": 100, "rows": rows}
            | {"microseconds": {"median": time, "slowest": time + 1}}
            for (sampler, rows), time in times.items()
        ]
        (tmp_path / name).write_text(json.dumps({"backend": "triton", "results": results}))
        return str(tmp_path / name)

    ours = {("triton", rows): 10 for rows in (1, 8, 32, 128)}
    peers = {
        ("vLLM", 1): 20,
        ("FlashInfer", 1): 30,
        ("vLLM", 8): 10.01,
        ("vLLM", 32): 11,
        ("TokenSpeed", 32): 9,
    }
    before = write("before", {("triton", 1): 9, ("triton", 8): 9.8})
    monkeypatch.setattr(sys, "argv", ["report_peers.py", write("now", ours | peers), "--before", before])
    report_peers.main()
    report = capsys.readouterr().out
    assert (
        "| 10.0 (11.0), **2.00x** V | 10.0 (11.0), **1.00x** V | 10.0 (11.0), **0.90x** T | 10.0 (11.0) |"
        in report
    )
    assert "Of 3 cells with a peer: 1 won, 1 level, 1 lost." in report
    assert "Of 2 cells in both runs: 1 slower" in report and "with 1 row, 9.00 to 10.00" in report

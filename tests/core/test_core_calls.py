"""The order of calls, the checks on tensors and sizes, results and replays."""

import dataclasses
import pickle

import pytest
import torch
from recording_backend import RecordingBackend

from sampling_core import (
    Capabilities,
    CapacityError,
    InvalidParams,
    Request,
    Sampler,
    SamplingParams,
    Status,
    StepOrderError,
    Unsupported,
)

LOGITS = torch.eye(64)[[5, 6]]
TOKENS = torch.tensor([1, 2])
MASK = torch.full((2, 2), -1, dtype=torch.int32)
BATCH = [Request("a"), Request("b")]

STEPS = {
    "step": lambda sampler: sampler.step(LOGITS),
    "apply_penalties": lambda sampler: sampler.apply_penalties(LOGITS),
    "sample": lambda sampler: sampler.sample(LOGITS),
    "accumulate_counts": lambda sampler: sampler.accumulate_counts(TOKENS),
    "propose": lambda sampler: sampler.propose(LOGITS),
    "verify": lambda sampler: sampler.verify(LOGITS[:, None], TOKENS[:, None][:, :0]),
    "replay": lambda sampler: sampler.capture(LOGITS)(),
}


@pytest.fixture
def ready(recorded):
    sampler, backend = recorded()
    sampler.prepare_step(BATCH)
    return sampler, backend


@pytest.mark.parametrize("name", STEPS)
def test_a_step_needs_a_batch_which_may_be_empty(recorded, name):
    sampler, _ = recorded()
    with pytest.raises(StepOrderError, match="prepare_step"):
        STEPS[name](sampler)
    sampler.prepare_step([])
    STEPS[name](sampler)


@pytest.mark.parametrize(
    "call",
    [
        *STEPS.values(),
        lambda sampler: sampler.prepare_step(BATCH),
        lambda sampler: sampler.seed_of("a"),
        lambda sampler: sampler.release("a"),
        lambda sampler: sampler.release_all(),
        lambda sampler: sampler.from_torch(LOGITS),
        lambda sampler: sampler.to_torch(LOGITS),
        lambda sampler: sampler.__enter__(),
    ],
)
def test_a_closed_sampler_refuses_every_call(ready, call):
    sampler, _ = ready
    sampler.close()
    with pytest.raises(StepOrderError, match="closed"):
        call(sampler)


def test_the_backend_is_closed_once_and_results_outlive_it(ready):
    sampler, backend = ready
    with pytest.raises(KeyError), sampler:
        result = sampler.step(LOGITS)
        raise KeyError
    assert backend.closes == 1
    sampler.close()
    assert backend.closes == 1
    assert result.cpu().tokens.tolist() == [5, 6]


@pytest.mark.parametrize("draw", ["sample", "propose"])
def test_a_result_is_accepted_once(ready, draw):
    sampler, backend = ready
    result, rival = STEPS[draw](sampler), STEPS[draw](sampler)
    sampler.accumulate_counts(result)
    for stale in (result, rival):
        with pytest.raises(StepOrderError, match="already appended"):
            sampler.accumulate_counts(stale)
    assert backend.appended == [[5, 6]]


@pytest.mark.parametrize(
    "change",
    [
        *[STEPS[name] for name in ["step", "accumulate_counts", "verify", "replay"]],
        lambda sampler: sampler.prepare_step(BATCH[::-1]),
        lambda sampler: sampler.prepare_step([Request("a", SamplingParams(top_k=2)), Request("b")]),
        lambda sampler: (sampler.release("a"), sampler.prepare_step(BATCH)),
    ],
)
def test_a_result_lapses_with_its_batch_or_history(ready, change):
    sampler, _ = ready
    result = sampler.sample(LOGITS)
    change(sampler)
    with pytest.raises(StepOrderError):
        sampler.accumulate_counts(result)


def test_a_result_survives_calls_that_change_nothing_of_its_batch(ready):
    sampler, backend = ready
    sampler.prepare_step([Request("resting")])
    sampler.prepare_step(BATCH)
    result = sampler.sample(LOGITS)
    sampler.prepare_step([Request("a"), Request("b")])
    sampler.release("resting")
    sampler.propose(LOGITS, pending=TOKENS)
    sampler.capture(LOGITS)
    backend.failure = MemoryError()
    with pytest.raises(MemoryError):
        sampler.accumulate_counts(result)
    backend.failure = None
    sampler.accumulate_counts(result)
    assert backend.appended == [[5, 6]]


@pytest.mark.parametrize(
    "draw",
    [
        *[STEPS[name] for name in ["step", "verify", "replay"]],
        lambda sampler: sampler.propose(LOGITS, pending=TOKENS),
        lambda sampler: sampler.sample(LOGITS).cpu(),
    ],
)
def test_other_results_are_never_accepted(ready, draw):
    sampler, _ = ready
    result = draw(sampler)
    with pytest.raises(StepOrderError):
        sampler.accumulate_counts(result)


def test_another_samplers_result_is_refused(ready, recorded):
    other, _ = recorded()
    other.prepare_step(BATCH)
    with pytest.raises(StepOrderError):
        ready[0].accumulate_counts(other.sample(LOGITS))


def test_a_result_is_plain_data(ready):
    sampler, backend = ready
    backend.unpicklable = lambda: None
    result = sampler.step(LOGITS)
    assert pickle.loads(pickle.dumps(result)).cpu().tokens.tolist() == [5, 6]
    assert all(value is None or torch.is_tensor(value) for value in dataclasses.asdict(result).values())
    host = result.cpu()
    result.tokens.zero_()
    assert host.tokens.tolist() == [5, 6]


def test_cpu_goes_through_the_backends_conversion(recorded, monkeypatch):
    monkeypatch.setattr(RecordingBackend, "to_torch", lambda self, tensor: tensor.flip(0))
    sampler, _ = recorded()
    sampler.prepare_step(BATCH)
    assert sampler.step(LOGITS).cpu().tokens.tolist() == [6, 5]


def test_out_receives_the_tokens(ready):
    out = torch.zeros(2, dtype=torch.int32)
    assert ready[0].step(LOGITS, out=out).tokens is out
    assert out.tolist() == [5, 6]


def test_a_replay_serves_any_batch_that_fits(recorded):
    sampler, backend = recorded()
    replay = sampler.capture(LOGITS)
    sampler.prepare_step([*BATCH, Request("c")])
    with pytest.raises(CapacityError, match="3 rows, but this replay was captured for 2"):
        replay()
    assert backend.appended == []
    sampler.prepare_step([Request("c")])
    assert replay().status.tolist() == [Status.OK, Status.IDLE]
    sampler.close()
    with pytest.raises(StepOrderError, match="closed"):
        replay()


def test_raw_logprobs_need_the_raw_logits(recorded):
    for mode in ("processed", "raw"):
        sampler, _ = recorded(logprobs_mode=mode)
        sampler.prepare_step([Request("a", SamplingParams(logprobs=0))])
        sampler.sample(LOGITS, raw=None if mode == "processed" else LOGITS)
    with pytest.raises(InvalidParams, match="raw=logits"):
        sampler.sample(LOGITS)
    sampler.prepare_step([Request("b")])
    sampler.sample(LOGITS)


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        ("step", [LOGITS.numpy()], "logits must be a torch.Tensor"),
        ("step", [LOGITS.double()], "got float64"),
        ("step", [LOGITS[0]], r"\[rows, width\]"),
        ("step", [LOGITS[:, :63]], "63 columns"),
        ("step", [LOGITS[:1]], "1 rows, but prepare_step declared 2"),
        ("step", [LOGITS.to("meta")], "is on meta"),
        ("step", [LOGITS.to_sparse()], "dense"),
        ("step", [LOGITS, MASK.bool()], "bitmask must be int32"),
        ("step", [LOGITS, MASK[:1]], r"bitmask must be \[2, words\]"),
        ("step", [LOGITS, None, TOKENS[:1]], r"out must be \[2\]"),
        ("step", [LOGITS, None, TOKENS[:1].expand(2)], "expanded"),
        ("capture", [LOGITS, None, TOKENS.float()], "out must hold token ids"),
        ("sample", [LOGITS, LOGITS.repeat(2, 1)], "as many rows"),
        ("accumulate_counts", [[1, 2]], "tokens must be a torch.Tensor"),
        ("accumulate_counts", [TOKENS[:1]], "1 rows"),
        ("propose", [LOGITS, TOKENS[:, None, None]], "pending must be"),
        ("verify", [LOGITS, TOKENS], r"drafts \+ 1"),
        ("verify", [LOGITS[:, None], TOKENS[:, None]], r"drafts must be \[2, 0\]"),
        ("from_torch", [[1]], "takes a torch.Tensor"),
        ("prepare_step", [Request("a")], "a list"),
    ],
)
def test_a_bad_argument_never_reaches_the_backend(ready, call, arguments, message):
    sampler, backend = ready
    with pytest.raises(InvalidParams, match=message):
        getattr(sampler, call)(*arguments)
    assert backend.appended == []


def test_the_limit_on_pending_tokens(ready):
    sampler, _ = ready
    sampler.propose(LOGITS, torch.ones(2, 112, dtype=torch.int64))
    with pytest.raises(CapacityError, match="113 tokens"):
        sampler.propose(LOGITS, torch.ones(2, 113, dtype=torch.int64))


@pytest.mark.parametrize(
    ("lack", "call"),
    [
        ({"capture": False}, STEPS["replay"]),
        ({"bitmask": False}, lambda sampler: sampler.step(LOGITS, MASK)),
        ({"logit_dtypes": ("bfloat16",)}, STEPS["step"]),
        ({"max_rows": 1}, STEPS["step"]),
        ({"max_rows": 1}, lambda sampler: sampler.prepare_step(BATCH)),
        ({"logprobs": False}, lambda s: s.prepare_step([Request("a", SamplingParams(logprobs=0))])),
        ({"bad_words": False}, lambda s: s.prepare_step([Request("a", SamplingParams(bad_words=[[1]]))])),
        ({"max_vocab_size": 63}, None),
        ({"conventions": ("tt-metal",)}, None),
    ],
)
def test_what_a_backend_lacks_is_refused_with_its_name(recorded, monkeypatch, lack, call):
    monkeypatch.setattr(RecordingBackend, "capabilities", Capabilities(options=("log",), **lack))
    with pytest.raises(Unsupported, match="backend 'recording'"):
        sampler, _ = recorded()
        sampler.prepare_step([])
        call(sampler)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("vocab_size", 0, InvalidParams),
        ("vocab_size", 2**20 + 1, CapacityError),
        ("max_requests", 0, InvalidParams),
        ("max_logprobs", -1, InvalidParams),
        ("max_biased_ids", True, InvalidParams),
        ("conventions", "hf", InvalidParams),
        ("logprobs_mode", None, InvalidParams),
        ("salt_duplicate_seeds", "no", InvalidParams),
        ("backend_options", {"unheard_of": 1}, InvalidParams),
        ("shard_width", 32, Unsupported),
        ("process_group", "world", InvalidParams),
    ],
)
def test_a_bad_constructor_argument_is_named(recorded, name, value, error):
    with pytest.raises(error, match=name):
        Sampler("recording", **{"vocab_size": 64, name: value})


def test_state_that_does_not_fit_names_the_size_to_lower(recorded, monkeypatch):
    monkeypatch.setattr(RecordingBackend, "__init__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(CapacityError, match="max_requests"):
        recorded()

"""The shadow follows a right backend through every call, and notices a wrong output in each."""

import math

import pytest
import torch

from sampling_conformance import ShadowedSampler
from sampling_conformance.spec.mismatch import Mismatch
from sampling_conformance.spec.twin import PRESETS
from sampling_core import InvalidParams, Request, SamplingParams, Status

VOCAB = 40
PENALIZED = SamplingParams(
    top_k=9, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.4, logit_bias={3: 1}, logprobs=3, seed=1
)
BATCH = [
    Request("a", PENALIZED, prompt=[1, 2], output=[2]),
    None,
    Request("b", SamplingParams(temperature=0, presence_penalty=2, logprobs=0), prompt=torch.tensor([5])),
    Request("c", SamplingParams(min_p=0.1, bad_words=[[1, 2]], min_tokens=3, stop_token_ids=[0], seed=-2)),
]


def shadowed(requests=BATCH, vocab_size=VOCAB, **options):
    shadow = ShadowedSampler("torch_ref", vocab_size=vocab_size, device="cpu", **options)
    shadow.prepare_step(requests)
    return shadow


def random_logits(*shape, seed=0):
    return torch.randn(*shape, VOCAB + 3, generator=torch.Generator().manual_seed(seed))


def spoil(monkeypatch, shadow, call, change):
    real = getattr(shadow.sampler, call)

    def spoilt(**arguments):
        result = real(**arguments)
        with torch.inference_mode():
            change(result)
        return result

    monkeypatch.setattr(shadow.sampler, call, spoilt)


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_right_backend_passes_every_call(preset, mode):
    with shadowed(conventions=preset, logprobs_mode=mode) as shadow:
        mask = torch.tensor([[0x5555_5555, 3]] * 5, dtype=torch.int32)
        shadow.step(random_logits(5).bfloat16(), mask, out=torch.zeros(5, dtype=torch.int64))
        shadow.step_in_three_calls(random_logits(5, seed=1), mask)
        shadow.propose(random_logits(4, seed=2), pending=torch.tensor([[1, -1], [2, 2], [7, 7], [VOCAB, 1]]))
        shadow.accumulate_counts(shadow.propose(random_logits(4, seed=3)))
        shadow.accumulate_counts(torch.tensor([4, 4, -1, 4]))
        shadow.release("a")
        shadow.step(random_logits(4, seed=4))
        shadow.prepare_step([Request("c", SamplingParams(frequency_penalty=3)), BATCH[0]])
        shadow.step(random_logits(2, seed=5))
        assert {name: len(live.output) for name, live in shadow.requests.items()} == {"a": 2, "b": 4, "c": 6}
        assert (shadow.draws_compared, shadow.draws_excused) == (16, 0)


def test_verify_follows_each_run_to_its_end():
    params = SamplingParams(temperature=0, frequency_penalty=1, logprobs=1)
    shadow = shadowed([*(Request(name, params) for name in "abc"), None], vocab_size=3)
    logits = torch.tensor([3, 2.5, 0]).repeat(4, 3, 1)
    logits[1, 1, 2] = logits[2, 1] = math.nan
    result = shadow.verify(logits, torch.tensor([[0, 0], [0, 1], [0, 1], [0, 1]]))
    assert [live.output for live in shadow.requests.values()] == [[0, 1], [0, 1, 0], [0]]
    assert result.status.tolist() == [Status.OK, Status.NAN, Status.EMPTY, Status.IDLE]


def test_a_replay_is_judged_on_its_refilled_buffer(monkeypatch):
    shadow = shadowed([Request("a", SamplingParams(temperature=0))], vocab_size=2)
    monkeypatch.setattr(shadow.sampler, "capture", lambda **given: lambda: shadow.sampler.step(**given))
    replay = shadow.capture(torch.tensor([[1.0, 0.0]]))
    replay()
    replay(torch.tensor([[0.0, 1.0]]))
    assert shadow.requests["a"].output == [0, 1]


def test_empty_rows_and_refused_calls_leave_the_history_alone():
    shadow = shadowed()
    shadow.step(torch.full((4, VOCAB), math.nan))
    with pytest.raises(InvalidParams):
        shadow.prepare_step([Request("d"), Request("d")])
    assert {name: live.output for name, live in shadow.requests.items()} == {"a": [2], "b": [], "c": []}
    assert shadow.draws_compared == 0


@pytest.mark.parametrize("call", ["step", "sample", "propose", "verify"])
@pytest.mark.parametrize("field", ["tokens", "status", "logprobs", "ranks", "top_ids", "top_logprobs"])
@pytest.mark.parametrize("index", [0, 1, 3])
def test_a_wrong_output_is_noticed(monkeypatch, call, field, index):
    def change(result):
        values = getattr(result, field)
        values[index] = values[index].clamp(min=-9) + 1

    shadow = shadowed()
    spoil(monkeypatch, shadow, call, change)
    logits = random_logits(4)
    drafted = (random_logits(4, 2), torch.zeros(4, 1, dtype=torch.int64))
    with pytest.raises(Mismatch, match=f"row {index} of {call}"):
        getattr(shadow, call)(*{"sample": (logits, logits), "verify": drafted}.get(call, (logits,)))


@pytest.mark.parametrize("index", [0, 1])
def test_wrong_adjusted_logits_are_noticed(monkeypatch, index):
    shadow = shadowed()
    spoil(monkeypatch, shadow, "apply_penalties", lambda adjusted: adjusted[index].fill_(0))
    with pytest.raises(Mismatch, match=f"row {index} of apply_penalties"):
        shadow.apply_penalties(random_logits(4))


def test_a_write_to_the_padding_is_noticed(monkeypatch):
    shadow, logits = shadowed(), random_logits(4)
    spoil(monkeypatch, shadow, "step", lambda _: logits[:, -1].zero_())
    with pytest.raises(Mismatch, match="written to"):
        shadow.step(logits)


def near_tied_shadow(monkeypatch, **options):
    request = Request("a", SamplingParams(temperature=0, repetition_penalty=2, seed=8), prompt=[0])
    shadow = shadowed([request], vocab_size=2, **options)
    spoil(monkeypatch, shadow, "step", lambda result: result.tokens.fill_(1))
    return shadow


def test_an_excused_draw_is_counted_and_followed(monkeypatch):
    shadow = near_tied_shadow(monkeypatch)
    shadow.step(torch.tensor([[2.0, 1.0]]))
    assert (shadow.draws_compared, shadow.draws_excused, shadow.requests["a"].output) == (1, 1, [1])


def test_a_mismatch_shows_the_clause_both_values_and_the_request(monkeypatch):
    with pytest.raises(Mismatch) as caught:
        near_tied_shadow(monkeypatch, exact=True).step(torch.tensor([[2.0, 1.0]]))
    assert (caught.value.clause, caught.value.actual, caught.value.expected) == ("4.1", 1, 0)
    for shown in ("clause 4.1", "seed 8", "repetition_penalty=2.0", "1 tokens: [0]", "[2.0, 1.0]"):
        assert shown in str(caught.value)

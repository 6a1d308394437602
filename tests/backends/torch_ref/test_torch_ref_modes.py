"""torch's global modes and thread count, and the backend's own slices, change no bit of a result."""

import contextlib
import itertools

import pytest
import torch

from sampling_core import Request, Sampler, SamplingParams, SlotSampler

FIELDS = ("tokens", "status", "logprobs", "ranks", "top_ids", "top_logprobs")
PARAMS = [
    SamplingParams(seed=1, logprobs=3, temperature=0.7),
    SamplingParams(seed=2, logprobs=0, top_k=40, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.2),
    SamplingParams(seed=3, logprobs=2, top_k=60, top_p=0.5, logit_bias={5: 3.0, 6: -float("inf")}),
    SamplingParams(seed=4, logprobs=20, top_p=0.95, bad_words=[[1, 2]]),
    SamplingParams(seed=5, logprobs=1, top_p=0.01, min_tokens=2, stop_token_ids=[0]),
    SamplingParams(seed=6, logprobs=1, min_p=0.05),
    SamplingParams(logprobs=5, temperature=0),
]


def logits_for(rows, vocab_size):
    return (torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0)) * 3).bfloat16()


def prepared(params, vocab_size, **options):
    sampler = Sampler("torch_ref", vocab_size=vocab_size, max_requests=len(params), **options)
    sampler.prepare_step([Request(row, each, prompt=[3, 4], output=[1]) for row, each in enumerate(params)])
    return sampler


def values_of(result):
    return [(getattr(result, name).dtype, getattr(result, name).tolist()) for name in FIELDS]


@contextlib.contextmanager
def setting(change, value, before):
    change(value)
    try:
        yield
    finally:
        change(before)


MODES = {
    "plain": contextlib.nullcontext,
    "inference": torch.inference_mode,
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "bfloat16": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "meta": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.mark.parametrize(
    ("built", "used"), [*itertools.product(["plain"], MODES), *itertools.product(list(MODES)[1:], ["plain"])]
)
def test_modes_change_nothing(built, used):
    logits = logits_for(len(PARAMS), 200).requires_grad_()
    bitmask = torch.full((len(PARAMS), 6), -2, dtype=torch.int32)
    twin = prepared(PARAMS, 200)
    with MODES[built]():
        sampler = prepared(PARAMS, 200)
        out = torch.zeros(len(PARAMS), dtype=torch.int64, device="cpu")
        replay = sampler.capture(logits, bitmask, out)
    with MODES[used]():
        in_parts = sampler.sample(sampler.apply_penalties(logits, bitmask), logits)
        sampler.accumulate_counts(in_parts)
        replayed = replay()
    assert values_of(in_parts) == values_of(twin.step(logits, bitmask))
    assert values_of(replayed) == values_of(twin.step(logits, bitmask))
    assert replayed.tokens is out
    assert not replayed.logprobs.requires_grad


@pytest.mark.parametrize("mode", list(MODES)[1:])
def test_modes_change_nothing_in_the_engine_calls(mode):
    logits, ids = logits_for(len(PARAMS), 200).requires_grad_(), torch.arange(len(PARAMS))
    offsets, temperatures = (
        torch.arange(len(PARAMS) + 1),
        torch.linspace(0.5, 2, len(PARAMS)).requires_grad_(),
    )

    def serve():
        sampler = SlotSampler("torch_ref", vocab_size=200, max_requests=len(PARAMS), min_tokens_yields=True)
        for slot, params in enumerate(PARAMS):
            sampler.admit(slot, params, [-1, 3], ids[:1])
        sampler.prepare_step()
        runs = sampler.verify_packed(logits, ids, ids, offsets, 2, positions=ids)
        scores = sampler.score(logits, ids, temperatures, top=2)
        tensors = [
            runs.reached,
            sampler.kept(logits, ids),
            scores.logprobs,
            scores.top_logprobs,
            scores.entropy,
        ]
        return values_of(runs), [(each.dtype, each.requires_grad, each.tolist()) for each in tensors]

    with MODES[mode]():
        served = serve()
    assert served == serve()
    assert not any(requires_grad for _, requires_grad, _ in served[1])


@pytest.mark.parametrize("logprobs_mode", ["raw", "processed"])
def test_a_row_alone_on_one_thread_equals_that_row_in_a_sliced_batch(logprobs_mode):
    vocab_size, params = 100_003, PARAMS * 2
    logits = logits_for(len(params), vocab_size)
    with setting(torch.set_num_threads, 3, torch.get_num_threads()):
        together = prepared(params, vocab_size, logprobs_mode=logprobs_mode).step(logits.T.contiguous().T)
    with setting(torch.set_num_threads, 1, torch.get_num_threads()):
        for row, each in enumerate(params):
            alone = prepared([each], vocab_size, logprobs_mode=logprobs_mode).step(logits[row : row + 1])
            for name in FIELDS:
                assert torch.equal(getattr(alone, name)[0], getattr(together, name)[row]), (row, name)

"""`warm_up`, and releasing a replay."""

import pytest
import torch

from sampling_core import InvalidParams, Request, Sampler, SamplingParams, SlotSampler, Status, StepOrderError

LOGITS = torch.randn(1, 64, generator=torch.Generator().manual_seed(0))
PARAMS = SamplingParams(seed=1, presence_penalty=1)


def build(kind=Sampler):
    return kind("torch_ref", vocab_size=64, max_requests=2, device="cpu")


def test_a_warm_up_makes_its_calls_on_idle_rows_and_changes_no_token():
    warmed, cold, results = build(), build(), []
    warmed.warm_up(lambda: results.append(warmed.step(LOGITS)))
    assert [result.status.tolist() for result in results] == [[Status.IDLE]]
    for sampler in (warmed, cold):
        sampler.prepare_step([Request("a", PARAMS)])
    assert warmed.step(LOGITS).tokens.tolist() == cold.step(LOGITS).tokens.tolist()


def test_a_warm_up_after_a_request_is_refused_and_leaves_the_batch():
    sampler, slots = build(), build(SlotSampler)
    sampler.prepare_step([Request("a", PARAMS)])
    slots.admit(0, PARAMS)
    for each in (sampler, slots):
        with pytest.raises(StepOrderError, match="before any request"):
            each.warm_up(pytest.fail)
    assert sampler.step(LOGITS).status.tolist() == [Status.OK]


def test_a_warm_up_takes_a_function_and_not_its_result():
    with pytest.raises(InvalidParams, match="calls must be a function"):
        build().warm_up(LOGITS)


def test_a_released_replay_is_refused_and_leaves_the_others():
    sampler = build()
    sampler.prepare_step([Request("a", PARAMS)])
    first, second = sampler.capture(LOGITS), sampler.capture(LOGITS)
    first.release()
    first.release()
    with pytest.raises(StepOrderError, match="released"):
        first()
    assert second().status.tolist() == [Status.OK]
    sampler.close()
    second.release()

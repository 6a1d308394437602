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


TOKEN = torch.tensor([3])
APPENDING = {
    "step": lambda sampler: sampler.step(LOGITS),
    "accumulate_counts": lambda sampler: sampler.accumulate_counts(TOKEN),
    "verify": lambda sampler: sampler.verify(LOGITS.expand(1, 2, 64), TOKEN[None]),
    "verify_packed": lambda sampler: sampler.verify_packed(LOGITS, TOKEN, torch.tensor([0, 1]), 1),
    "replay": lambda sampler: sampler.capture(LOGITS)(),
}


@pytest.mark.parametrize("call", APPENDING)
def test_a_warm_up_after_a_request_may_propose_but_not_append(call):
    warmed, cold = build(), build()
    for sampler in (warmed, cold):
        sampler.prepare_step([Request("a", PARAMS)])
    warmed.warm_up(lambda: warmed.propose(LOGITS))
    with pytest.raises(StepOrderError, match="before any request"):
        warmed.warm_up(lambda: APPENDING[call](warmed))
    for _ in range(4):
        assert warmed.step(LOGITS).tokens.tolist() == cold.step(LOGITS).tokens.tolist()


def test_a_warm_up_does_not_append_to_a_request_that_is_only_staged():
    slots = build(SlotSampler)
    slots.admit(0, PARAMS)
    with pytest.raises(StepOrderError, match="before any request"):
        slots.warm_up(lambda: (slots.prepare_step(), slots.step(LOGITS, [0])))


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

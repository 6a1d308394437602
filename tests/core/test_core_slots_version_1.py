"""`SlotSampler` on a backend that was written for version 1 of the interface."""

import pytest
import torch
from recording_backend import RecordingBackend

from sampling_core import (
    Capabilities,
    InvalidParams,
    SamplingParams,
    SlotSampler,
    StepOrderError,
    Unsupported,
)

PLAIN = SamplingParams(seed=1)
LOGITS, IDS = torch.zeros(1, 64), torch.tensor([0])


@pytest.mark.parametrize(
    ("feature", "call"),
    [
        ("device_rows", lambda sampler: sampler.step(LOGITS, IDS)),
        ("device_rows", lambda sampler: sampler.capture(LOGITS, IDS)),
        ("positions", lambda sampler: sampler.step(LOGITS, [0], IDS)),
        ("verify_packed", lambda sampler: sampler.verify_packed(LOGITS, [0], IDS, torch.arange(2), 1)),
        ("kept", lambda sampler: sampler.kept(LOGITS, [0])),
        ("score", lambda sampler: sampler.score(LOGITS, IDS)),
    ],
)
def test_what_it_lacks_is_refused_by_name_before_it_sees_anything(recorded, feature, call):
    sampler, backend = recorded(kind=SlotSampler)
    with pytest.raises(Unsupported, match=f"backend 'recording' .* lacks the feature '{feature}'"):
        call(sampler)
    assert (backend.plans, backend.appended) == ([], [])


def test_yielding_is_refused_when_the_sampler_is_built(recorded):
    with pytest.raises(Unsupported, match="lacks the feature 'min_tokens_yields'"):
        recorded(kind=SlotSampler, min_tokens_yields=True)


def test_tensors_are_counted_and_checked_on_the_host(recorded):
    sampler, backend = recorded(kind=SlotSampler)
    with pytest.raises(InvalidParams, match="output must be token ids from 0 to 63"):
        sampler.admit(3, PLAIN, output=torch.tensor([64]))
    sampler.admit(3, PLAIN, torch.tensor([5, -1, 64, 2**32 + 6, 5]), torch.tensor([9, 9]))
    sampler.prepare_step()
    history = backend.plans[0].histories[3]
    assert (history.prompt_length, history.prompt_ids.tolist(), history.output_counts.tolist()) == (
        5,
        [5],
        [2],
    )
    assert not any(plan.token_histories for plan in backend.plans)


def test_a_plan_changes_only_slots_that_it_has_rows_for_and_the_batch_stays(recorded, monkeypatch):
    monkeypatch.setattr(RecordingBackend, "capabilities", Capabilities(options=("log",), max_rows=2))
    sampler, backend = recorded(kind=SlotSampler)
    sampler.admit(1, PLAIN)
    sampler.prepare_step()
    sampler.step(LOGITS, [1])
    backend.plans.clear()
    for slot in range(4):
        sampler.admit(slot, PLAIN)
    sampler.prepare_step()
    changes = [(plan.slots, list(plan.histories), list(plan.settings)) for plan in backend.plans]
    assert changes == [((0, 2), [0, 2], [0, 2]), ((3,), [3], [3]), ((1,), [1], [1])]


def test_nothing_is_sent_if_nothing_changed(recorded):
    sampler, backend = recorded(kind=SlotSampler)
    sampler.admit(1, PLAIN)
    sampler.prepare_step()
    logits, rows = LOGITS.repeat(3, 1), [1, 1, 99]
    sampler.step(logits, rows)
    sent = len(backend.plans)
    sampler.update(1, SamplingParams(seed=1))
    sampler.prepare_step()
    sampler.step(logits, rows)
    assert (len(backend.plans), backend.slots) == (sent, (1, -1, -1))


def test_a_prepare_step_that_the_backend_refuses_can_be_made_again(recorded):
    sampler, backend = recorded(kind=SlotSampler)
    sampler.admit(1, PLAIN)
    backend.failure = MemoryError()
    with pytest.raises(MemoryError):
        sampler.prepare_step()
    backend.failure = None
    with pytest.raises(StepOrderError, match="call prepare_step"):
        sampler.step(LOGITS, [1])
    sampler.prepare_step()
    assert [list(plan.histories) for plan in backend.plans] == [[1], []]

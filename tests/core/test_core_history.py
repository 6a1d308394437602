"""Section 7 through the public calls, on the reference backend."""

import pytest
import torch

from sampling_core import Request, Sampler, SamplingParams, Status

COUNTING = SamplingParams(frequency_penalty=1, seed=3)
ZEROS = torch.zeros(1, 8)


def start(params=COUNTING, **history):
    sampler = Sampler("torch_ref", vocab_size=8, max_requests=2, device="cpu")
    sampler.prepare_step([Request("a", params, **history)])
    return sampler


def counts(sampler):
    return (-sampler.apply_penalties(ZEROS)[0]).tolist()


def draw(sampler, steps):
    return [sampler.step(ZEROS).tokens.item() for _ in range(steps)]


def test_warm_up_and_a_cancelled_step_leave_no_trace():
    sampler = start()
    sampler.sample(sampler.apply_penalties(ZEROS))
    sampler.propose(ZEROS, pending=torch.tensor([[1, 1, 2]]))
    assert counts(sampler) == [0] * 8
    assert draw(sampler, 8) == draw(start(), 8)


def test_a_step_in_parts_equals_the_fused_one():
    sampler, tokens = start(), []
    for _ in range(8):
        result = sampler.sample(sampler.apply_penalties(ZEROS), raw=ZEROS)
        sampler.accumulate_counts(result)
        tokens.append(result.tokens.item())
    assert tokens == draw(start(), 8)


@pytest.mark.parametrize("accepted", range(4))
def test_drafts_change_no_token(accepted):
    expected = draw(start(), 6)
    drafts = torch.tensor([expected[:accepted] + [(token + 1) % 8 for token in expected[accepted:3]]])
    sampler = start()
    assert sampler.propose(ZEROS, pending=drafts[:, :accepted]).tokens.item() == expected[accepted]
    result = sampler.verify(torch.zeros(1, 4, 8), drafts).cpu()
    assert result.lengths.tolist() == [accepted + 1]
    assert result.tokens.tolist() == [expected[: accepted + 1] + [-1] * (3 - accepted)]
    assert draw(sampler, 5 - accepted) == expected[accepted + 1 :]


def test_empty_rows_and_ids_outside_the_vocabulary_append_nothing():
    sampler = start()
    result = sampler.sample(ZEROS - torch.inf)
    assert result.status.tolist() == [Status.EMPTY]
    sampler.accumulate_counts(result)
    sampler.accumulate_counts(torch.tensor([[-1, 2, 8, 2]]))
    assert counts(sampler) == [0, 0, 2, 0, 0, 0, 0, 0]


def test_a_penalty_switched_on_later_sees_the_whole_history():
    sampler = start(SamplingParams(), output=[1])
    sampler.accumulate_counts(torch.tensor([1]))
    sampler.prepare_step([Request("other")])
    sampler.step(ZEROS)
    sampler.prepare_step([Request("a", SamplingParams(frequency_penalty=1))])
    assert counts(sampler) == [0, 2, 0, 0, 0, 0, 0, 0]


def test_an_unseeded_request_resumes_from_its_seed_and_output():
    sampler = start(SamplingParams(frequency_penalty=1), prompt=[4])
    output = draw(sampler, 5)
    resumed = start(SamplingParams(frequency_penalty=1, seed=sampler.seed_of("a")), prompt=[4], output=output)
    assert draw(resumed, 8) == draw(sampler, 8)


def test_a_sampler_built_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        sampler = Sampler("torch_ref", vocab_size=8, device="cpu")
    sampler.prepare_step([Request("a", COUNTING)])
    assert draw(sampler, 4) == draw(start(), 4)

"""`sampling_dp` on a simulated mesh, each of whose rows is a group."""

import dataclasses

import pytest
from tt_metal_model import LANES, Job, Model, assert_as_if_alone, three_jobs


@pytest.mark.parametrize("lists_logprobs", [False, True])
def test_each_group_serves_its_own_requests(chips, lists_logprobs):
    chips = dataclasses.replace(chips, groups=2)
    model, (greedy, penalised, plain) = Model(chips, use_topk_logprobs=lists_logprobs), three_jobs()
    other, gap = Job([3], top_k=5, seed=8, frequency_penalty=2), [None] * (LANES - 2)
    model.decode([greedy, plain, *gap, penalised, other], 3)
    # Two requests change groups.
    model.sampling.apply_slot_remap([LANES, *range(1, LANES), 0])
    logprobs = model.decode([penalised, plain, *gap, greedy, other], 3, enable_log_probs=True)
    assert_as_if_alone(greedy, penalised, plain, other)
    if lists_logprobs:
        parts = chips.ttnn.get_device_tensors(logprobs.cpu().topk_indices_host)
        for part, job in ((parts[0], penalised), (parts[-1], greedy)):
            assert job.output[-1] in chips.ttnn.to_torch(part)[0, 0, 0].tolist()
    else:
        assert chips.read(logprobs)[LANES] == pytest.approx(greedy.last_logprob(), abs=1e-4)

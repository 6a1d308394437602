"""Rows that are built from their request's noise, so that they fill or overflow what shards can exchange."""

import pytest
import torch
from shard_cases import bits_of, staircase_row

from sampling_core import Request, Sampler, SamplingParams, Status

VOCAB = 2000
# These ids have noises far enough apart for seed 3. The second shard starts at 1,024.
STAIRCASES = {
    "a full offer": (range(64), False),
    "one more than an offer holds": (range(65), True),
    "as many finalists as there is room for": (range(992, 1056), False),
    "one more finalist": (range(992, 1057), True),
}


@pytest.mark.parametrize("filters", [{"top_p": 0.999}, {"top_k": 100}], ids=str)
@pytest.mark.parametrize("staircase", STAIRCASES)
def test_a_row_that_overflows_says_so_and_disturbs_nothing(host_mesh, staircase, filters):
    tokens, overflows = STAIRCASES[staircase]
    ordinary = torch.randn(2, VOCAB, generator=torch.Generator().manual_seed(0))
    built = torch.stack([staircase_row(tokens, VOCAB, seed=3), ordinary[1]])
    params = SamplingParams(seed=3, logprobs=2, presence_penalty=1, **filters)

    def results_on(shards, first_logits):
        with Sampler("tt_host", vocab_size=VOCAB, max_requests=2, device=host_mesh(shards)) as sampler:
            sampler.prepare_step([Request(row, params, [1999]) for row in range(2)])
            first = sampler.from_torch(first_logits)
            kept = sampler.to_torch(sampler.kept(first)).tolist()
            return kept, bits_of(sampler.step(first)), bits_of(sampler.step(sampler.from_torch(ordinary)))

    if not overflows:
        assert results_on(2, built) == results_on(1, built)
        return
    # But for its status, the row is treated as an empty one is.
    kept, first, second = results_on(1, torch.stack([torch.full((VOCAB,), -torch.inf), ordinary[1]]))
    assert results_on(2, built) == (kept, first | {"status": [Status.OVERFLOW, Status.OK]}, second)


def test_a_row_that_overflows_ends_its_run(host_mesh):
    values = torch.stack([staircase_row(range(65), VOCAB, seed=3), torch.zeros(VOCAB)])[None]
    with Sampler("tt_host", vocab_size=VOCAB, max_requests=1, device=host_mesh(2)) as sampler:
        sampler.prepare_step([Request(0, SamplingParams(seed=3, top_p=0.999), [1999])])
        result = bits_of(sampler.verify(sampler.from_torch(values), sampler.from_torch(torch.tensor([[0]]))))
    assert (result["status"], result["lengths"], result["tokens"]) == ([Status.OVERFLOW], [0], [[-1, -1]])

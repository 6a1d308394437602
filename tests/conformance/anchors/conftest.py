"""What the anchors hold against another project: the twin, and `torch_ref`."""

import numpy as np
import pytest
import torch

from sampling_core import Request, Sampler


def by_specification(row):
    return row.adjusted, row.reported.logprobs


def by_torch_ref(row):
    size = len(row.logits)
    options = {"conventions": row.preset, "logprobs_mode": "processed", "max_logprobs": size}
    with Sampler("torch_ref", vocab_size=size, max_requests=1, device="cpu", **options) as sampler:
        sampler.prepare_step([Request(0, row.params, row.prompt, row.output)])
        logits = torch.from_numpy(row.logits)[None]
        adjusted, result = sampler.apply_penalties(logits), sampler.step(logits)
    listed = result.top_ids[0] >= 0
    logprobs = np.full(size, -np.inf)
    logprobs[result.top_ids[0, listed].numpy()] = result.top_logprobs[0, listed].numpy()
    return adjusted[0].numpy(), logprobs


@pytest.fixture(params=[by_specification, by_torch_ref], ids=["specification", "torch_ref"])
def ours(request):
    """Gives a row's adjusted logits, and the logprobs that its draw follows."""
    return request.param

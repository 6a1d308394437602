import pytest
import torch

from sampling_core import Request, Sampler


@pytest.mark.parametrize(
    ("backend", "phases"), [("torch_ref", ["adjust", "draw", "append"]), ("triton", ["scan", "finish"])]
)
def test_the_phases_of_a_step_are_named_ranges(backend, phases):
    with Sampler(backend, vocab_size=8, max_requests=1) as sampler:
        logits = sampler.from_torch(torch.zeros(1, 8))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            sampler.prepare_step([Request("a")])
            sampler.step(logits)
    names = [event.name for event in profile.events() if event.name.startswith("sampling_core::")]
    assert names == [f"sampling_core::{name}" for name in ["prepare_step", "step", *phases]]

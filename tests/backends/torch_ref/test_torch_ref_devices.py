"""Which devices torch_ref takes, and what it says about the others."""

import pytest
import torch

from sampling_core import BackendUnavailable, CapacityError, Request, Sampler, SamplingParams, Unsupported


@pytest.mark.parametrize("device", [None, "cpu", "cpu:0", torch.device("cpu")])
def test_every_name_of_the_cpu_takes_cpu_tensors(device):
    sampler = Sampler("torch_ref", vocab_size=3, device=device)
    sampler.prepare_step([Request("a", SamplingParams(temperature=0), prompt=[0])])
    assert sampler.device == torch.device("cpu")
    assert sampler.step(torch.tensor([[0.0, 2.0, 1.0]])).tokens.tolist() == [1]


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        (0, "torch.device or its name.*got int"),
        (object(), "torch.device or its name.*got object"),
        ("gpu", "torch.device or its name.*got 'gpu'"),
        ("", "torch.device or its name.*got ''"),
        ("cuda:256", "torch.device or its name.*got 'cuda:256'"),
        ("cuda:99", "'cuda:99' is not present"),
        ("ipu", "'ipu' is not present"),
        ("hpu", "'hpu' is not present"),
        ("meta", "hold no values"),
    ],
)
def test_an_unusable_device_is_refused_with_its_cause(device, cause):
    with pytest.raises(BackendUnavailable, match=f"'torch_ref' cannot run: .*{cause}"):
        Sampler("torch_ref", vocab_size=3, device=device)


def test_a_failed_allocation_names_max_requests():
    with pytest.raises(CapacityError, match="lower max_requests"):
        Sampler("torch_ref", vocab_size=2**20, max_requests=2**30 - 1)


@pytest.mark.gpu
def test_cuda_gains_its_index():
    sampler = Sampler("torch_ref", vocab_size=3, device="cuda")
    assert sampler.device == torch.device("cuda", torch.cuda.current_device())


@pytest.mark.gpu
def test_a_step_inside_a_cuda_graph_is_refused_by_name():
    sampler = Sampler("torch_ref", vocab_size=3, device="cuda")
    sampler.prepare_step([Request("a", SamplingParams(temperature=0, presence_penalty=5), prompt=[0])])
    logits = torch.tensor([[0.0, 2.0, 1.0]], device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = logits * 2
        with pytest.raises(Unsupported, match="'torch_ref' cannot be recorded"):
            sampler.step(doubled)
    assert sampler.step(logits).tokens.tolist() == [1]

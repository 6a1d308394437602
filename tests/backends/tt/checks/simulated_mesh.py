"""Two simulated chips. The simulator has no fabric, so they exchange through the host."""

import pytest
import torch
from shard_cases import bits_of, staircase_row, strained_results
from tt_setting import opened, random_logits, requests, ttnn

from sampling_core import Request, Sampler, SamplingParams, Status, Unsupported

VOCAB = 1100


@pytest.fixture(scope="module", params=[(1, 2), (2, 1)], ids=str)
def mesh(request):
    with opened(*request.param) as mesh:
        yield mesh


@pytest.mark.parametrize("shard_width", [None, 1120], ids=["even", "one_shard_of_padding"])
def test_every_chip_holds_the_tokens_that_one_would_give(mesh, shard_width):
    values = random_logits(3, VOCAB)
    with (
        Sampler("tt", vocab_size=VOCAB, max_requests=8, device=mesh, shard_width=shard_width) as sampler,
        Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as reference,
    ):
        logits = sampler.from_torch(values)
        for kind in ("unfiltered", "min_p", "top_p", "logprobs", "cut"):
            for each in (sampler, reference):
                each.prepare_step(requests("greedy", "top_k", kind))
            chips = ttnn.get_device_tensors(sampler.step(logits).tokens.cpu())
            assert [chip.to_torch().tolist() for chip in chips] == [
                reference.step(values).tokens.tolist()
            ] * 2


def test_two_chips_give_the_results_of_one_bit_for_bit(mesh):
    # This takes minutes, so each shape of the mesh has one kind of logprobs.
    mode = "raw" if mesh.shape[0] == 1 else "processed"

    def results_along(axis):
        sizes = {"vocab_size": 1500, "max_requests": 32, "logprobs_mode": mode}
        with Sampler("tt", device=mesh, backend_options={"vocab_axis": axis}, **sizes) as sampler:
            return list(strained_results(sampler, 1500, seed=mesh.shape[0]))

    # Along one of the mesh's axes there is a single shard.
    assert results_along(0) == results_along(1)


def test_a_row_that_overflows_says_so(mesh):
    # The first row fills an offer, the second overflows one, and the third has one finalist too many.
    values = torch.stack([staircase_row(each, VOCAB, 3) for each in (range(64), range(65), range(544, 609))])
    with Sampler("tt", vocab_size=VOCAB, max_requests=3, device=mesh) as sampler:
        sampler.prepare_step([Request(row, SamplingParams(seed=3, top_p=0.999), [9]) for row in range(3)])
        result = bits_of(sampler.step(sampler.from_torch(values)))
    assert result["status"] == [Status.OK, Status.OVERFLOW, Status.OVERFLOW]
    assert result["tokens"][1:] == [0, 0]


def test_raw_logprobs_of_logits_in_bfloat8_b(mesh):
    mapper = ttnn.ShardTensorToMesh(mesh, dim=3)
    values = random_logits(32, 128)[None, None]
    logits = ttnn.from_torch(values, ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, mesh_mapper=mapper).to(mesh)
    with Sampler("tt", vocab_size=128, max_requests=1, device=mesh) as sampler:
        sampler.prepare_step(requests("logprobs"))
        result = sampler.step(logits).cpu()
        expected = sampler.to_torch(logits)[0].double().log_softmax(0)[result.tokens[0]]
    assert float(result.logprobs[0]) == pytest.approx(float(expected), abs=1e-5)


def test_capture_is_refused_without_the_fabric(mesh):
    with Sampler("tt", vocab_size=VOCAB, max_requests=1, device=mesh) as sampler:
        assert not sampler.capabilities.capture
        with pytest.raises(Unsupported, match="capture"):
            sampler.capture(sampler.from_torch(random_logits(1, VOCAB)))

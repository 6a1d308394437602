"""Two simulated chips. The simulator has no fabric, so they exchange through the host."""

import pytest
from tt_setting import opened, random_logits, requests, ttnn

from sampling_core import Sampler, Unsupported

VOCAB = 1100


@pytest.fixture(scope="module", params=[(1, 2), (2, 1)], ids=str)
def mesh(request):
    with opened(*request.param) as mesh:
        yield mesh


@pytest.mark.parametrize("shard_width", [None, 1120], ids=["even", "one_shard_of_padding"])
def test_every_chip_holds_the_tokens_that_one_would_give(mesh, shard_width):
    values = random_logits(3, VOCAB)
    with (
        Sampler("tt", vocab_size=VOCAB, max_requests=6, device=mesh, shard_width=shard_width) as sampler,
        Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as reference,
    ):
        logits = sampler.from_torch(values)
        for kind in ("unfiltered", "min_p", "top_p", "logprobs"):
            for each in (sampler, reference):
                each.prepare_step(requests("greedy", "top_k", kind))
            chips = ttnn.get_device_tensors(sampler.step(logits).tokens.cpu())
            assert [chip.to_torch().tolist() for chip in chips] == [
                reference.step(values).tokens.tolist()
            ] * 2


def test_raw_logits_in_bfloat8_b_pass_through_the_host_unchanged(mesh):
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

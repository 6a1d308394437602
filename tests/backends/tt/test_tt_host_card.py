"""What a card's grid and network ask of the kernels, which the simulator does not show."""

import pytest
import torch

from sampling_conformance import ShadowedSampler
from sampling_core import Request, Sampler, SamplingParams
from sampling_tools.bench.workloads import MODES, make_batch


def results_on(mesh, logprobs_mode):
    logits = 3 * torch.randn(2, 20_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    params = SamplingParams(seed=1, temperature=1.5, top_p=0.95, repetition_penalty=1.2, logprobs=3)
    with Sampler(
        "tt_host", vocab_size=20_000, max_requests=2, logprobs_mode=logprobs_mode, device=mesh
    ) as sampler:
        sampler.prepare_step(
            [Request(row, each, range(0, 20_000, 7)) for row, each in enumerate(params.fork(2))]
        )
        result = sampler.step(sampler.from_torch(logits)).cpu()
    return [each.tolist() for each in (result.tokens, result.logprobs, result.top_logprobs)]


@pytest.mark.parametrize("logprobs_mode", ["raw", "processed"])
def test_sums_of_weights_do_not_depend_on_how_the_row_is_split(host_mesh, logprobs_mode):
    meshes = [host_mesh(1, cores=cores) for cores in (1, 56, 110, 120)] + [host_mesh(3, cores=64)]
    first, *others = (results_on(mesh, logprobs_mode) for mesh in meshes)
    assert others == [first] * 4


@pytest.mark.parametrize("mode", ["greedy", "full", "top-p"])
def test_a_step_moves_whole_tiles_and_whole_summaries(host_mesh, mode):
    rows, vocab, cores = 32, 131_072, 110
    mesh, batch = host_mesh(1, cores=cores), make_batch(MODES[mode], rows, vocab, torch.device("cpu"))
    with Sampler("tt_host", vocab_size=vocab, max_requests=rows, device=mesh) as sampler:
        sampler.prepare_step(batch.requests)
        logits = sampler.from_torch(batch.logits)
        mesh.chips[0].transfers()
        sampler.step(logits)
        reads, writes = mesh.chips[0].transfers()
    # Top-p has hashes and weights to store too, and reads every tile a second time for the weights.
    summaries, passes = (3, 2) if mode == "top-p" else (1, 1)
    assert writes <= rows * (summaries * cores + 16)
    assert 0 <= reads - passes * vocab // 32 <= 3 * rows * cores


def test_a_result_that_is_held_is_not_handed_out_again_after_the_warm_up(host_mesh):
    values = torch.randn(2, 300, generator=torch.Generator().manual_seed(0))
    with ShadowedSampler("tt_host", vocab_size=300, max_requests=2, device=host_mesh(2)) as shadow:
        sampler, logits = shadow.sampler, shadow.sampler.from_torch(values)
        sampler.warm_up(lambda: sampler.step(logits))
        shadow.prepare_step([Request(row, SamplingParams(seed=row)) for row in range(2)])
        results = [sampler.step(logits) for _ in range(5)]
        for result in results:
            assert not shadow.check_step(result, values).status.any()

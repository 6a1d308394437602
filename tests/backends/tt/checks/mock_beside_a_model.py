"""A mock chip whose memory the sampler shares with a model."""

import pytest
import torch
from tt_setting import (
    KINDS,
    compiling_and_allocating_nothing,
    long_request,
    on_chips,
    opened,
    random_logits,
    requests,
    ttnn,
)

from sampling_core import CapacityError, Request, Sampler, SamplingParams

VOCAB = 1024
ROOM_IN_L1 = 136 * 1024


@pytest.fixture(scope="module")
def mesh():
    with opened(1, 1) as mesh:
        yield mesh


def every_call(sampler, logits):
    tokens = sampler.step(logits).tokens
    return tokens, sampler.apply_penalties(logits), sampler.kept(logits), sampler.score(logits, tokens)


def filling_l1_but(mesh, room):
    view = ttnn.get_memory_view(mesh, ttnn.BufferType.L1)
    pages = (view.largest_contiguous_bytes_free_per_bank - room) // 1024 * view.num_banks
    values = torch.zeros(pages, 256, dtype=torch.int32)
    return on_chips(mesh, values, ttnn.int32, ttnn.ROW_MAJOR_LAYOUT, ttnn.L1_MEMORY_CONFIG)


@pytest.mark.parametrize("dtype", [ttnn.bfloat8_b, ttnn.bfloat16, ttnn.float32], ids=str)
def test_every_call_fits_beside_a_model_that_fills_l1(mesh, dtype):
    logits = on_chips(mesh, random_logits(32, VOCAB)[None, None], dtype, memory=ttnn.L1_MEMORY_CONFIG)
    with Sampler("tt", vocab_size=VOCAB, device=mesh) as sampler:
        sampler.prepare_step(requests(*KINDS))
        model = filling_l1_but(mesh, ROOM_IN_L1)
        tokens, *_ = every_call(sampler, logits)
        ttnn.deallocate(model)
        assert list(tokens.shape) == [32]


def test_too_little_l1_is_refused_by_name(mesh):
    with Sampler("tt", vocab_size=VOCAB, device=mesh) as sampler:
        sampler.prepare_step(requests(*KINDS))
        logits, model = sampler.from_torch(random_logits(32, VOCAB)), filling_l1_but(mesh, 32 * 1024)
        with pytest.raises(CapacityError, match="L1 leave no room"):
            sampler.propose(logits)
        ttnn.deallocate(model)


def test_no_request_compiles_or_allocates_after_the_warm_up(mesh):
    vocab = 262_144
    # This history has more patches than the staging tensor has room for.
    everywhere = Request("everywhere", SamplingParams(presence_penalty=1), output=range(0, vocab, 32))
    with Sampler("tt", vocab_size=vocab, max_requests=8, max_biased_ids=vocab, device=mesh) as sampler:
        logits = sampler.from_torch(random_logits(2, vocab))
        sampler.warm_up(lambda: every_call(sampler, logits))
        with compiling_and_allocating_nothing(mesh):
            for request in [*requests(*KINDS), long_request(vocab), everywhere]:
                sampler.prepare_step([None, request])
                tokens, *_ = every_call(sampler, logits)
                sampler.release(request.id)
        assert list(tokens.shape) == [2]

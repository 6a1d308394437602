"""One simulated chip, against the torch_ref backend: the forms that tensors take in a model."""

import pytest
import torch
from tt_setting import (
    KINDS,
    compiling_and_allocating_nothing,
    cores,
    logit_forms,
    on_chips,
    opened,
    random_logits,
    requests,
    ttnn,
)

from sampling_conformance import ShadowedSampler
from sampling_core import Request, Sampler, Status

VOCAB = 64
FORMS = logit_forms(VOCAB)
BATCH = requests("greedy", "unfiltered", None, "top_k")


@pytest.fixture(scope="module")
def mesh():
    with opened(1, 1) as mesh:
        yield mesh


@pytest.fixture
def sampler(mesh):
    with Sampler("tt", vocab_size=VOCAB, max_requests=4, device=mesh) as sampler:
        sampler.prepare_step(BATCH)
        yield sampler


def expected_tokens(batch, values, steps=1):
    with Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as reference:
        reference.prepare_step(batch)
        return [reference.step(values).tokens.tolist() for _ in range(steps)]


@pytest.mark.parametrize("form", FORMS)
def test_logits_in_each_form(mesh, sampler, form):
    dtype, memory = FORMS[form]
    logits = on_chips(mesh, random_logits(32, VOCAB)[None, None], dtype, memory=memory)
    values = logits.cpu().to_torch()[0, 0].float()
    assert [sampler.step(logits).cpu().tokens.tolist()] == expected_tokens(BATCH, values)
    assert torch.equal(sampler.to_torch(logits).float(), values)


def test_bfloat8_b_is_read_as_it_is(mesh):
    vocab, batch = 1000, requests(*KINDS)
    logits = on_chips(mesh, random_logits(len(KINDS), vocab)[None, None], ttnn.bfloat8_b)
    with ShadowedSampler("tt", vocab_size=vocab, max_requests=len(KINDS), device=mesh) as shadow:
        sampler = shadow.sampler
        sampler.warm_up(lambda: sampler.step(logits))
        shadow.prepare_step(batch)
        with compiling_and_allocating_nothing(mesh):
            result = sampler.step(logits)
        assert not shadow.check_step(result, sampler.to_torch(logits)).status.any()


def test_128_rows(mesh):
    batch = [Request(row, params) for row, params in enumerate(KINDS["top_k"].fork(128))]
    values = random_logits(128, VOCAB)
    with Sampler("tt", vocab_size=VOCAB, max_requests=128, device=mesh) as sampler:
        sampler.prepare_step(batch)
        tokens = sampler.step(sampler.from_torch(values)).cpu().tokens
    assert [tokens.tolist()] == expected_tokens(batch, values)


def test_one_core_serves_every_kind_of_request(mesh):
    vocab, options = 2500, {"sub_core_grids": cores((0, 0, 0, 0))}
    batch, values = requests(*KINDS, None), random_logits(len(KINDS) + 1, vocab)
    with ShadowedSampler(
        "tt", vocab_size=vocab, max_requests=len(KINDS), device=mesh, backend_options=options
    ) as shadow:
        shadow.prepare_step(batch)
        for logits in (values, values.float()):
            assert shadow.step(logits).status.tolist() == [Status.OK] * len(KINDS) + [Status.IDLE]


def test_sub_core_grids_change_no_token(mesh):
    values, options = random_logits(4, VOCAB), {"sub_core_grids": cores((1, 1, 2, 1), (4, 2, 4, 2))}
    with Sampler("tt", vocab_size=VOCAB, max_requests=4, device=mesh, backend_options=options) as sampler:
        sampler.prepare_step(BATCH)
        logits = sampler.from_torch(values)
        tokens = [sampler.step(logits).cpu().tokens.tolist() for _ in range(2)]
    assert tokens == expected_tokens(BATCH, values, 2)


@pytest.mark.parametrize("memory", [None, "DRAM", "L1"], ids=["own", "out_in_dram", "out_in_l1"])
def test_tokens_feed_an_embedding(mesh, sampler, memory):
    values, table, out = random_logits(32, VOCAB), random_logits(VOCAB, 32, seed=1), None
    if memory:
        blank = torch.full((1, 1, 1, 32), 9, dtype=torch.int32)
        config = getattr(ttnn, f"{memory}_MEMORY_CONFIG")
        out = on_chips(mesh, blank, ttnn.uint32, ttnn.ROW_MAJOR_LAYOUT, config)
    result = sampler.step(sampler.from_torch(values), out=out)
    (expected,) = expected_tokens(BATCH, values)
    assert result.cpu().tokens.tolist() == expected
    weights = on_chips(mesh, table, ttnn.bfloat16, ttnn.ROW_MAJOR_LAYOUT)
    embedded = ttnn.embedding(result.tokens if out is None else out, weights)
    assert torch.equal(embedded.cpu().to_torch().reshape(32, 32), table[expected])

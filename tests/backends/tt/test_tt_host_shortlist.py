"""Spare cores share the search for a row's top-k. Their number must change no result."""

import pytest
import torch

from sampling_conformance import ShadowedSampler
from sampling_core import Request, SamplingParams
from sampling_tt._layout import MOST_CANDIDATES

BLOCK = 512  # tokens, which is about what a block has on these grids

TOP_KS = [2, 20, MOST_CANDIDATES, MOST_CANDIDATES + 1]


def spread(row):
    return []


def crowded_in_one_block(row):
    row[BLOCK : BLOCK + 100] += 10
    return []


def tied_across_parts(row):
    row[:: BLOCK // 2] = 9
    return []


def fewer_than_k(row):
    row[:] = -torch.inf
    row[[0, BLOCK, -1]] = torch.tensor([1, 3, 2], dtype=row.dtype)
    return []


def penalised_below_the_first_floor(row):
    prompt = list(range(0, len(row), BLOCK))
    row[prompt] += 12
    return prompt


# Each shapes a row, and returns its prompt.
SHAPES = [spread, crowded_in_one_block, tied_across_parts, fewer_than_k, penalised_below_the_first_floor]


# At the larger size, a part's stride carries it from one window of summaries into the next.
@pytest.mark.parametrize(("vocab", "shards"), [(1500, 1), (140_001, 1), (140_001, 2)])
@pytest.mark.parametrize("parts", [1, 2, 3, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kept_tokens_do_not_depend_on_the_parts(host_mesh, shape, parts, vocab, shards):
    logits = torch.randn(len(TOP_KS), vocab, generator=torch.Generator().manual_seed(parts)).bfloat16()
    # Logprobs show the whole kept set.
    settings = {"temperature": 5, "repetition_penalty": 10, "logprobs": MOST_CANDIDATES + 2}
    requests = [
        Request(top_k, SamplingParams(seed=top_k, top_k=top_k, **settings), shape(row))
        for top_k, row in zip(TOP_KS, logits, strict=True)
    ]
    with ShadowedSampler(
        "tt_host",
        vocab_size=vocab,
        max_requests=len(requests),
        logprobs_mode="processed",
        max_logprobs=MOST_CANDIDATES + 2,
        device=host_mesh(shards, cores=parts * len(requests)),
    ) as shadow:
        shadow.prepare_step(requests)
        for _ in range(2):
            assert not shadow.step(logits).status.any()

"""Rows that are hard to split. `over_ranks` holds every result against the bits of one sampler."""

import math

import numpy as np
import pytest
import torch

from sampling_conformance import ShadowedSampler
from sampling_conformance.spec.noise import noise as specified_noise
from sampling_core import Request, Sampler, SamplingParams, Status, ThinkingMarkers

VOCAB = 9001
# Of three shards. At the first, neighbours share a chunk and a block. At the second, the last is all padding.
WIDTHS = (3001, 4608)
IDS = torch.arange(VOCAB)


def normal(size=VOCAB):
    return torch.randn(size, generator=torch.Generator().manual_seed(1))


ROWS = {
    "flat": normal,
    "equal": lambda: torch.zeros(VOCAB),
    "two values": lambda: (normal() > 0.5).float(),
    "the first shard is banned": lambda: (3 * normal()).where(IDS > 4700, -math.inf),
    "ten tokens left": lambda: normal().where(IDS % 900 == 7, -math.inf),
    "huge": lambda: (normal() * 1e38).clamp(-3e38, 3e38),
    "nan and infinities": lambda: normal().index_put(
        (torch.tensor([5, 4100, 8000, 8999]),), torch.tensor([math.nan, math.inf, -math.inf, math.inf])
    ),
}
DRAWS = [
    {"temperature": 0},
    {"top_k": 64, "top_p": 0.9},
    {"top_k": 65},
    {"top_k": 3500, "top_p": 0.7, "min_p": 0.01},
    {"top_p": 0.6},
    {"top_p": 0.6, "min_p": 0.3},
    {},
]


def requests_for(draws, **shared):
    return [
        Request(i, SamplingParams(**{"seed": i, **shared, **draw}), [3000, 3001])
        for i, draw in enumerate(draws)
    ]


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("row", ROWS)
def test_every_filter_and_its_logprobs(spread, backend, row, mode):
    width = WIDTHS[(list(ROWS).index(row) + (mode == "raw")) % 2]
    options = {"logprobs_mode": mode, "conventions": "vllm" if mode == "raw" else "transformers"}
    with ShadowedSampler(
        spread(backend, 3, lambda *_: width), vocab_size=VOCAB, max_requests=8, **options
    ) as shadow:
        shadow.prepare_step(requests_for(DRAWS, logprobs=3, repetition_penalty=1.5))
        logits = ROWS[row]().expand(len(DRAWS), -1)
        if mode == "raw":
            shadow.kept(logits)
        shadow.step(logits)
    assert shadow.draws_compared >= len(DRAWS)


@pytest.mark.parametrize(("ranks", "vocab_size"), [(2, 30_001), (3, VOCAB), (8, 50), (8, 5)])
def test_scores_and_totals_keep_their_bits_wherever_the_edges_lie(spread, backend, ranks, vocab_size):
    logits = torch.stack(
        [4 * normal(vocab_size), torch.zeros(vocab_size), torch.full((vocab_size,), -math.inf)]
    )
    tokens = torch.tensor([0, vocab_size // ranks, vocab_size - 1, vocab_size, -1]).expand(3, -1)
    with ShadowedSampler(spread(backend, ranks), vocab_size=vocab_size, max_requests=3) as shadow:
        scores = shadow.score(logits.bfloat16(), tokens, 0.7, top=7)
        shadow.prepare_step(
            [Request(row, SamplingParams(seed=row, top_p=0.9, logprobs=2)) for row in range(3)]
        )
        result = shadow.step(logits)
    assert scores.status.tolist() == [Status.OK, Status.OK, Status.EMPTY] and result.logprobs[0] < 0


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_a_list_may_be_longer_than_a_shard(spread, backend, mode):
    with ShadowedSampler(spread(backend, 3), vocab_size=600, max_logprobs=600, logprobs_mode=mode) as shadow:
        shadow.prepare_step(
            [Request(i, SamplingParams(seed=i, top_p=0.8, logprobs=n)) for i, n in enumerate([600, 129])]
        )
        result = shadow.step((2 * normal(600)).round().expand(2, -1) / 4)
    assert (result.top_ids[0] >= 0).sum() > 300


def test_a_shard_lifts_its_stop_ids_only_if_all_are_empty(spread, backend):
    logits = torch.full((3, 90), -math.inf).index_fill(1, torch.tensor([5, 80]), 9.0)
    logits[1, 40] = logits[2, 81] = 0
    params = SamplingParams(seed=1, top_p=0.99, min_tokens=5, stop_token_ids=[5, 80], logprobs=3)
    options = {"min_tokens_yields": True, "logprobs_mode": "processed"}
    with ShadowedSampler(spread(backend, 3), vocab_size=90, **options) as shadow:
        shadow.prepare_step([Request(row, params) for row in range(3)])
        shadow.apply_penalties(logits)
        result = shadow.step(logits)
    assert result.top_ids[:, :2].tolist() == [[5, 80], [40, -1], [81, -1]]


def test_a_breaker_and_a_forced_token_may_belong_to_another_shard(spread, backend):
    dry = {"dry_multiplier": 5.0, "temperature": 0}
    requests = [
        Request(0, SamplingParams(**dry), [80, 81, 3, 80, 81]),
        Request(1, SamplingParams(**dry, dry_breaker_ids=[80]), [80, 81, 3, 80, 81]),
        Request(2, SamplingParams(thinking_token_budget=0, logprobs=1), [7]),
    ]
    logits = (
        torch.zeros(3, 90).index_fill(1, torch.tensor([3]), 1.0).index_fill(1, torch.tensor([50]), -math.inf)
    )
    with ShadowedSampler(spread(backend, 3), vocab_size=90, thinking=ThinkingMarkers([7], [50])) as shadow:
        shadow.prepare_step(requests)
        result = shadow.step(logits)
    assert result.tokens.tolist() == [0, 3, 50] and result.ranks[2] == 90


def noise_of(seed, vocab_size):
    return torch.from_numpy(specified_noise(seed, 0, np.arange(vocab_size)))


def step(name, logits, params, **options):
    with Sampler(name, vocab_size=logits.shape[1], max_requests=len(logits), **options) as sampler:
        sampler.prepare_step([Request(row, each, [0]) for row, each in enumerate(params)])
        return sampler.step(sampler.from_torch(logits)).cpu()


def test_scores_that_nearly_tie_are_settled_against_the_rows_best_logit(spread, backend):
    """The second shard's two tokens beat the row's best, and lie within a few floats of each other."""
    noise = noise_of(0, 600)
    best, (late, early) = noise[:300].argmin(), 300 + noise[300:].topk(2).indices
    logits = torch.full((32, 600), -math.inf)
    logits[:, best], logits[:, early] = 3.7, 0.3
    logits[:, late] = 0.3 + noise[early] - noise[late] + torch.arange(-16, 16) * 4e-8
    tokens = step(spread(backend, 2), logits, [SamplingParams(seed=0, min_p=1e-9)] * 32).tokens
    assert set(tokens.tolist()) == {early.item(), late.item()}


def test_a_winner_at_the_very_end_of_top_p_is_kept_or_dropped_as_by_one_sampler(spread, backend):
    logits = normal()
    winner = (logits + noise_of(0, VOCAB)).argmax()
    share = logits.double().softmax(0)[logits > logits[winner]].sum().item() / (1 - 2**-20)
    params = [SamplingParams(seed=0, top_p=share * (1 + shift * 1e-7)) for shift in range(-4, 5)]
    tokens = step(spread(backend, 3), logits.expand(len(params), -1), params).tokens
    assert tokens[0] != winner and tokens[-1] == winner


def staircase_row(tokens, vocab_size):
    """Each of these tokens beats all that rank before it."""
    logits = torch.full((vocab_size,), -math.inf)
    logits[tokens] = -0.5 * noise_of(0, vocab_size)[tokens].float()
    return logits


@pytest.mark.parametrize("among", [range(300), range(900)], ids=["in one offer", "among the finalists"])
def test_a_row_that_was_built_to_overflow_says_so_and_changes_nothing(spread, backend, among):
    by_noise = noise_of(0, 900)[: len(among)].argsort()[:: len(among) // 65][:65]
    logits = torch.stack([staircase_row(by_noise, 900), staircase_row(by_noise[1:], 900)])
    params = SamplingParams(seed=0, top_p=0.9, logprobs=1)
    with Sampler(spread(backend, 3), vocab_size=900, max_requests=2) as sampler:
        sampler.prepare_step([Request(row, params, [0]) for row in range(2)])
        logits = sampler.from_torch(logits)
        first = sampler.propose(logits).cpu()
        sampler.prepare_step([Request(0, params)])
        # Had either call appended a token, the position and so the noise would have moved.
        run = sampler.verify(
            logits[:1, None].expand(-1, 2, -1), sampler.from_torch(torch.tensor([[0]]))
        ).cpu()
        statuses = [sampler.step(logits[:1]).cpu().status.item() for _ in range(2)]
    assert first.status.tolist() == [Status.OVERFLOW, Status.OK]
    assert (first.tokens[0], first.logprobs[0], first.ranks[0]) == (0, -math.inf, 0)
    assert first.tokens[1] == step(backend, logits[1:].cpu(), [params]).tokens[0]
    assert run.lengths.item() == 0 and [run.status.item(), *statuses] == [Status.OVERFLOW] * 3

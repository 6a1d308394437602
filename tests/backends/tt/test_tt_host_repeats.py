"""The search for repeats goes in stretches, passes over loops, and lists in rounds. None of it may show."""

import numpy as np
import pytest
import torch

from sampling_conformance import ShadowedSampler
from sampling_core import Request, SamplingParams

STRETCH, ROUND = 2048, 4096  # as in matches.hpp and repeats.hpp


def loops(random, length, vocab):
    """Loops of many periods and lengths, each of which comes back, with a stray token here and there."""
    phrases = [random.integers(3, size=period) for period in (1, 2, 3, 7, 127, 129, 300)]
    parts = []
    while sum(map(len, parts)) < length:
        loop = np.resize(phrases[random.integers(len(phrases))], random.choice([5, 130, 260, 700, 2500]))
        parts += [random.integers(vocab, size=random.integers(3)), loop]
    return np.concatenate(parts)[-length:].tolist()


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_loops_that_cross_stretches_give_every_repeat(host_mesh, seed, shards):
    random, vocab, window = np.random.default_rng(seed), 64, 3 * STRETCH + 5
    texts = [loops(random, int(random.integers(window - 200, 2 * window)), vocab) for _ in range(24)]
    requests = [
        Request(
            row,
            SamplingParams(
                dry_multiplier=0.125 * (row % 2),
                dry_base=1.03125,
                dry_allowed_length=int(random.choice([1, 2, 100])),
                dry_window=int(random.choice([window, STRETCH + 1, STRETCH + 129, 700])),
                no_repeat_ngram_size=0 if row % 2 else int(random.choice([2, 3, 9, 128])),
                no_repeat_ngram_window=int(random.choice([window, 2 * STRETCH, 300])),
            ),
            text[:-4],
        )
        for row, text in enumerate(texts)
    ]
    logits = torch.zeros(len(requests), vocab)
    with ShadowedSampler(
        "tt_host", vocab_size=vocab, max_requests=24, history_window=window, device=host_mesh(shards)
    ) as shadow:
        shadow.prepare_step(requests)
        for place in range(-4, 0):
            assert shadow.apply_penalties(logits).any()
            shadow.accumulate_counts(torch.tensor([text[place] for text in texts]))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("top_p", [1, 0.9])
def test_more_repeats_than_a_round_holds_are_all_listed(host_mesh, top_p, shards):
    random, vocab = np.random.default_rng(0), 5 * ROUND + 3
    # Token 0 stands before each of the others, and ends the history.
    followers = random.integers(1, vocab, size=2 * vocab)
    history = [*np.column_stack([0 * followers, followers]).ravel().tolist(), 0]
    common = {"seed": 1, "top_p": top_p, "logprobs": 3}
    dry = {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_breaker_ids": range(1, vocab, 11)}
    ban = {"no_repeat_ngram_size": 1, "no_repeat_ngram_exempt_ids": range(0, vocab, 7)}
    stages = [dry, ban, dry | ban]
    logits = torch.randn(len(stages), vocab, generator=torch.Generator().manual_seed(0))
    with ShadowedSampler(
        "tt_host",
        vocab_size=vocab,
        max_requests=len(stages),
        history_window=len(history),
        logprobs_mode="processed",
        device=host_mesh(shards),
    ) as shadow:
        shadow.prepare_step(
            [Request(row, SamplingParams(**common, **each), history) for row, each in enumerate(stages)]
        )
        adjusted = shadow.apply_penalties(logits)
        assert ((adjusted != logits).sum(1) > 3 * ROUND).all()
        for _ in range(2):
            assert not shadow.step(logits).status.any()

"""Clauses 4.1 to 4.4: greedy rows, scores, noise and positions."""

import numpy as np

from sampling_core import Request, SamplingParams

from ..spec.mismatch import require_equal
from ..spec.noise import token_hash
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import decode, seeded
from ._examples import Example, ExampleBatch, greedy, probes
from ._expect import require_different, require_tokens
from ._inputs import FLOAT32_MAX, INF, as_logits, spikes
from ._seeds import EMPTY_HISTORY_POSITION, seed_favouring, seed_with_hash

CASES = CaseList()

_FLAT_VOCAB = 131_072
_FLAT_ROWS = 40


@CASES.add("4.1", needs=Needs(vocab_size=4, rows=5))
def greedy_rows_take_the_first_ranked(trial: Trial) -> None:
    examples = [
        Example([1, 3, 3, 2], greedy(), 1),
        Example([-1, -0.0, 0.0], greedy(), 1),
        Example([-INF, -3, -2, -2], greedy(top_k=3, top_p=0.5, min_p=0.5), 2),
        *probes([5, INF, INF, 0], SamplingParams(), {1}, [2]),
        *probes([5, INF, INF, 0], SamplingParams(top_k=3, top_p=0.9, min_p=0.1), {1}, [2]),
    ]
    ExampleBatch(trial, "4.1", examples).step()


@CASES.add("4.2", needs=Needs(vocab_size=65_536, rows=4))
def ids_keep_more_than_16_bits(trial: Trial) -> None:
    params = SamplingParams(top_k=2, top_p=0.6, seed=1)
    examples = [Example(spikes(65_536, {token: 9}), params, token) for token in (3, 32_767, 32_768, 65_535)]
    ExampleBatch(trial, "4.2", examples).step()


@CASES.add("1", "4.2", needs=Needs(logit_dtype="float16", vocab_size=3, rows=2), variant="float16")
def tiny_temperatures_do_not_overflow(trial: Trial) -> None:
    _check_tiny_temperatures(trial, "float16")


@CASES.add("1", "4.2", needs=Needs(vocab_size=3, rows=2))
def tiny_temperatures_give_the_best(trial: Trial) -> None:
    _check_tiny_temperatures(trial, None)


def _check_tiny_temperatures(trial: Trial, dtype: str | None) -> None:
    examples = [
        probes([20, 24, -8], SamplingParams(temperature=temperature), {1}, [0])[0]
        for temperature in (0.0002, 1e-38)
    ]
    ExampleBatch(trial, "4.2", examples, dtype).step()


@CASES.add("4.2", needs=Needs(logit_dtype="float32", vocab_size=2, rows=4))
def huge_logits_neither_overflow_nor_swallow_the_noise(trial: Trial) -> None:
    examples = [
        *probes([1e37, 2e37], SamplingParams(temperature=0.01), {1}, [0]),
        *probes([1e30, 1e30], SamplingParams(), {0, 1}, [0, 1]),
        # The difference overflows float32, yet over this temperature it is only 2.
        *probes([FLOAT32_MAX, -FLOAT32_MAX], SamplingParams(temperature=FLOAT32_MAX), {0, 1}, [1]),
    ]
    ExampleBatch(trial, "4.2", examples, "float32").step()


@CASES.add("4.2", "4.3", needs=Needs(vocab_size=3, rows=7))
def extreme_hashes_give_finite_noise(trial: Trial) -> None:
    examples = [
        Example([0, -60, -INF], SamplingParams(seed=seed_with_hash(extreme, token)), 0)
        for extreme in (0, 2**32 - 1)
        for token in (1, 2)
    ]
    unlucky = SamplingParams(seed=seed_with_hash(2**32 - 1, 1))
    examples += [
        Example([-60, 0, -INF], unlucky, 1),
        # The highest noise is 22.9: enough for the first of these gaps, and not for the second.
        *probes([0, -21, -INF], SamplingParams(), {0, 1}, [1]),
        *probes([0, -26, -INF], SamplingParams(), {0}, [1]),
    ]
    ExampleBatch(trial, "4.3", examples).step()


@CASES.add("4.3", needs=Needs(vocab_size=_FLAT_VOCAB, rows=3))
def noise_is_precise_where_it_wins(trial: Trial) -> None:
    """At these seeds the two lowest hashes share their first 24 bits, and the lower has the higher id."""
    flat = spikes(_FLAT_VOCAB, {})
    winners = {2359: 56_789, 2308: 89_442, 4990: 106_201}
    examples = [Example(flat, SamplingParams(seed=seed), token) for seed, token in winners.items()]
    ExampleBatch(trial, "4.3", examples).step()


@CASES.add("4.3", needs=Needs(vocab_size=_FLAT_VOCAB, rows=_FLAT_ROWS), profile="full")
def the_lowest_hash_wins_a_flat_row(trial: Trial) -> None:
    # The hash alone judges these draws, at a tenth of the cost of the whole specification.
    shadow = trial.open(_FLAT_VOCAB, _FLAT_ROWS)
    sampler, ids = shadow.sampler, np.arange(_FLAT_VOCAB, dtype=np.uint32)
    logits = sampler.from_torch(as_logits(trial, np.zeros((_FLAT_ROWS, _FLAT_VOCAB))))
    for first in range(0, 5000, _FLAT_ROWS):
        seeds = range(first, first + _FLAT_ROWS)
        sampler.release_all()
        sampler.prepare_step(seeded(seeds))
        lowest = [int(token_hash(seed, EMPTY_HISTORY_POSITION, ids).argmin()) for seed in seeds]
        shadow.draws_compared += len(seeds)
        require_equal(
            "4.3", f"tokens of the seeds in {seeds}", sampler.step(logits).cpu().tokens.tolist(), lowest
        )


@CASES.add("4.4", needs=Needs(vocab_size=1001, rows=5))
def position_counts_prompt_and_output(trial: Trial) -> None:
    shadow = trial.open(1001, 5, exact=True)
    lengths = [(0, 0), (1, 0), (0, 1), (5, 3), (70_000, 300)]
    # Each seed favours token 777 at the request's second step.
    shadow.prepare_step(
        Request(row, SamplingParams(seed=seed_favouring(777, prompt + output)), [1] * prompt, [2] * output)
        for row, (prompt, output) in enumerate(lengths)
    )
    logits = as_logits(trial, np.zeros((5, 1001)))
    shadow.step(logits)
    require_tokens("4.4", shadow.step(logits), [777] * 5)


@CASES.add("4.3", "4.4", needs=Needs(vocab_size=4, rows=2))
def rows_and_steps_have_their_own_noise(trial: Trial) -> None:
    shadow, steps = trial.open(4, 2, exact=True), 64 if trial.profile == "full" else 4
    logits = as_logits(trial, [[0] * 4] * 2)
    streams = decode(shadow, seeded([5, 6]), logits, steps)
    require_different("4.3", "tokens of seeds 5 and 6", *streams)
    for stream in streams:
        require_different("4.4", "tokens at successive steps", stream[1:], stream[:-1])
    require_equal("4.3", "tokens of a second run", decode(shadow, seeded([5, 6]), logits, steps), streams)


@CASES.add("4.3", "4.5", needs=Needs(vocab_size=8, rows=2))
def each_row_reads_its_own_seed(trial: Trial) -> None:
    shadow, steps = trial.open(8, 2, exact=True), 64 if trial.profile == "full" else 3
    logits = as_logits(trial, [[0] * 8] * 2)
    first, changed, swapped = (
        decode(shadow, seeded(seeds), logits, steps) for seeds in ((4, 9), (4, 10), (9, 4))
    )
    require_equal("4.5", "tokens of row 0 beside another seed", changed[0], first[0])
    require_different("4.3", "tokens of row 1 under seeds 9 and 10", first[1], changed[1])
    require_equal("4.5", "tokens with the seeds swapped", swapped, first[::-1])


@CASES.add("4.5", needs=Needs(vocab_size=1001, rows=2))
def equal_seeds_give_equal_tokens(trial: Trial) -> None:
    shadow, steps = trial.open(1001, 2, exact=True), 64 if trial.profile == "full" else 2
    logits = as_logits(trial, np.zeros((2, 1001)))
    alone = decode(shadow, seeded([21]), logits[:1], steps)
    require_equal("4.5", "tokens together", decode(shadow, seeded([21, 21]), logits, steps), alone * 2)

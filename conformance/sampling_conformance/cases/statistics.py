"""Draws follow the right distribution, and are independent between steps and between neighbouring seeds.

The probabilities come from sections 2 and 3 alone. The noise plays no part in them, so these cases judge
the specification's own way of drawing as much as the backend.

False alarms: a case fails a perfect sampler for about 1 choice of seeds in 10,000, shared evenly between
its tests, and the ten cases of `full` together for about 1 in 1,000. The seeds are fixed, whatever `--seed`
says, so a backend gets the same verdict on every run.

Power: `quick` pools 250 draws. It notices gross faults only, such as a doubled temperature or noise that
two steps or seeds share, and never reaches the far tail. `full` makes 360,448 more. It notices a temperature
that is 5% off, one draw in 20 that repeats its neighbour, and the loss of tokens of probability 1e-7.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats

from sampling_core import Request, SamplingParams

from ..spec.mismatch import Mismatch
from ..spec.twin import Floats, Ids, Row
from ._case import Case, Needs, Trial

FALSE_ALARM_RATE = 1e-4
VOCAB_SIZE = 256
TAIL_VOCAB_SIZE = 4096
REQUESTS = 512
STEPS = 64
# Chi-squared is only near its limiting distribution where the expected counts are large.
LEAST_EXPECTED_COUNT = 50

FILTERS = {
    "cold": (SamplingParams(temperature=0.7), ("4.2",)),
    "hot": (SamplingParams(temperature=1.5), ("4.2",)),
    "min-p": (SamplingParams(temperature=1.2, min_p=0.02), ("3.1", "4.2")),
    "top-k": (SamplingParams(top_k=40), ("3.2", "4.2")),
    "top-p": (SamplingParams(top_p=0.9), ("3.3", "4.2")),
    "all-filters": (SamplingParams(temperature=1.3, min_p=0.03, top_k=50, top_p=0.85), ("3.1", "3.2", "3.3")),
    "bias": (SamplingParams(logit_bias={3: 4.0, 77: 2.5, 200: -np.inf}), ("2.3", "4.2")),
}
# How many tokens lie how far below the best one.
TAIL_TIERS = {10: 32, 12: 160, 14: 900, 16: 3003}


def zipf_logits() -> Floats:
    """Shaped like a model's, in no order, and exact in every logit type."""
    logits = np.round(-1.1 * np.log(np.arange(1, VOCAB_SIZE + 1)) * 32) / 32
    return np.random.RandomState(0).permutation(logits)


def tail_logits() -> Floats:
    gaps = np.repeat([0, *TAIL_TIERS], [1, *TAIL_TIERS.values()])
    return np.random.RandomState(0).permutation(4.0 - gaps)


def probabilities(logits: Floats, params: SamplingParams) -> Floats:
    return np.exp(Row(logits, params, logprobs_mode="processed").reported.logprobs)


def draw(trial: Trial, logits: Floats, requests: Sequence[SamplingParams], steps: int) -> Ids:
    """`[requests, steps]` tokens, straight from the sampler: judging each one would take far longer."""
    offered = trial.capabilities
    dtype = getattr(torch, "bfloat16" if "bfloat16" in offered.logit_dtypes else offered.logit_dtypes[0])
    width = min(len(requests), offered.max_rows or len(requests))
    sampler = trial.open(len(logits), max_requests=width).sampler
    batches = []
    for start in range(0, len(requests), width):
        batch = requests[start : start + width]
        sampler.prepare_step([Request(row, params, prompt=[0]) for row, params in enumerate(batch)])
        rows = sampler.from_torch(torch.from_numpy(logits).to(dtype).repeat(len(batch), 1))
        batches.append(torch.stack([sampler.step(rows).cpu().tokens for _ in range(steps)], dim=1))
        sampler.release_all()
    return torch.cat(batches).numpy()


def with_seeds(params: SamplingParams, seeds: Sequence[int]) -> list[SamplingParams]:
    return [replace(params, seed=seed) for seed in seeds]


def require_possible(tokens: Ids, expected: Floats) -> None:
    impossible = np.setdiff1d(tokens, np.flatnonzero(expected))
    if len(impossible):
        raise Mismatch("3", "tokens drawn", impossible[:20].tolist(), "only tokens that the filters keep")


def uniforms(tokens: Ids, expected: Floats, jitter: np.random.RandomState) -> Floats:
    """The probability integral transform, likeliest token first: right draws become uniform on [0, 1]."""
    require_possible(tokens, expected)
    order = np.argsort(-expected, kind="stable")
    up_to = np.empty_like(expected)
    up_to[order] = expected[order].cumsum()
    spread: Floats = up_to[tokens] - expected[tokens] * jitter.random_sample(tokens.shape)
    return spread


def p_of_counts(tokens: Ids, expected: Floats) -> float:
    """Chi-squared, with rare tokens pooled into cells of at least `LEAST_EXPECTED_COUNT`."""
    order = np.argsort(expected, kind="stable")
    means = expected[order] * tokens.size
    starts, filled = [0], 0.0
    for place, mean in enumerate(means):
        if filled >= LEAST_EXPECTED_COUNT:
            starts.append(place)
            filled = 0.0
        filled += mean
    counts = np.bincount(tokens.ravel(), minlength=len(expected))[order]
    return float(stats.chisquare(np.add.reduceat(counts, starts), np.add.reduceat(means, starts)).pvalue)


def p_of_mean(values: Floats) -> float:
    """Whether uniforms lean to the likely tokens or away from them, as a wrong temperature makes them."""
    return _p_of_normal((values - 0.5).mean() * np.sqrt(12 * values.size))


def p_of_correlation(first: Floats, second: Floats) -> float:
    return _p_of_normal(((first - 0.5) * (second - 0.5)).mean() * 12 * np.sqrt(first.size))


def p_of_frequency(hits: NDArray[np.bool_], probability: float) -> float:
    return float(stats.binomtest(int(hits.sum()), hits.size, probability).pvalue)


def _p_of_normal(deviations: float) -> float:
    return float(2 * stats.norm.sf(abs(deviations)))


def require_p_values(trial: Trial, clause: str, draws: int, p_values: Mapping[str, float]) -> None:
    trial.checks += len(p_values)
    level = FALSE_ALARM_RATE / len(p_values)
    listed = ", ".join(f"{name} {p_value:.2g}" for name, p_value in p_values.items())
    trial.notes.append(f"p-values from {draws:,} draws, each to be at least {level:.1e}: {listed}")
    for name, p_value in p_values.items():
        if not p_value >= level:
            raise Mismatch(clause, f"statistics ({name})", f"p = {p_value:.2g}", f"p >= {level:.1e}")


def check_pooled(trial: Trial) -> None:
    """Five filters with two neighbouring seeds each, for 25 steps."""
    logits, jitter = zipf_logits(), np.random.RandomState(1)
    filters = [FILTERS[name][0] for name in ("cold", "min-p", "top-k", "top-p", "all-filters")]
    requests = [replace(filters[row // 2], seed=row) for row in range(2 * len(filters))]
    tokens = draw(trial, logits, requests, steps=25)
    pairs = zip(tokens, requests, strict=True)
    values = np.stack([uniforms(drawn, probabilities(logits, params), jitter) for drawn, params in pairs])
    p_values = {
        "distribution": float(stats.kstest(values.ravel(), "uniform").pvalue),
        "mean": p_of_mean(values),
        "next step": p_of_correlation(values[:, :-1], values[:, 1:]),
        "next seed": p_of_correlation(values[0::2], values[1::2]),
    }
    require_p_values(trial, "4.2", tokens.size, p_values)


def check_filter(trial: Trial, params: SamplingParams, first_seed: int) -> None:
    logits = zipf_logits()
    expected = probabilities(logits, params)
    tokens = draw(trial, logits, with_seeds(params, range(first_seed, first_seed + REQUESTS)), STEPS)
    values = uniforms(tokens, expected, np.random.RandomState(1))
    require_p_values(
        trial, "4.2", tokens.size, {"counts": p_of_counts(tokens, expected), "mean": p_of_mean(values)}
    )


def check_far_tail(trial: Trial) -> None:
    """Each tier is expected 22 to 95 times. Coarse noise, or a cap on the candidates, loses the last ones."""
    logits, params = tail_logits(), SamplingParams()
    expected, gaps = probabilities(logits, params), logits.max() - logits
    tokens = draw(trial, logits, with_seeds(params, range(2**63, 2**63 + REQUESTS)), 2 * STEPS)
    require_possible(tokens, expected)
    p_values = {
        f"{gap} below the best": p_of_frequency(gaps[tokens] == gap, expected[gaps == gap].sum())
        for gap in TAIL_TIERS
    }
    require_p_values(trial, "4.3", tokens.size, p_values)


def check_independence(trial: Trial) -> None:
    logits, params, half = zipf_logits(), FILTERS["hot"][0], REQUESTS // 2
    expected = probabilities(logits, params)
    seeds = [high * 2**32 + low for high in (1, 2) for low in range(half)]
    tokens = draw(trial, logits, with_seeds(params, seeds), 2 * STEPS)
    values = uniforms(tokens, expected, np.random.RandomState(1))
    # No draw is in two pairs of one kind, which makes the number of equal pairs binomial.
    neighbours = {
        "next step": (np.s_[:, 0::2], np.s_[:, 1::2]),
        "next seed": (np.s_[0::2, :], np.s_[1::2, :]),
        "seed + 2^32": (np.s_[:half, :], np.s_[half:, :]),
        # A backend that seeds its noise with the sum of seed and position makes these pairs equal.
        "next seed, a step earlier": (np.s_[0::2, 1:], np.s_[1::2, :-1]),
    }
    p_values = {}
    for name, (first, second) in neighbours.items():
        p_values[f"{name}: correlation"] = p_of_correlation(values[first], values[second])
        p_values[f"{name}: repeats"] = p_of_frequency(tokens[first] == tokens[second], (expected**2).sum())
    require_p_values(trial, "4.3", tokens.size, p_values)


CASES = [
    Case(
        name="statistics/pooled", clauses=("4.2", "4.3"), run=check_pooled, needs=Needs(vocab_size=VOCAB_SIZE)
    ),
    *(
        Case(
            name=f"statistics/{name}",
            clauses=clauses,
            run=partial(check_filter, params=params, first_seed=(index + 1) * REQUESTS),
            needs=Needs(vocab_size=VOCAB_SIZE),
            profile="full",
        )
        for index, (name, (params, clauses)) in enumerate(FILTERS.items())
    ),
    Case(
        name="statistics/far-tail",
        clauses=("4.2", "4.3"),
        run=check_far_tail,
        needs=Needs(vocab_size=TAIL_VOCAB_SIZE),
        profile="full",
    ),
    Case(
        name="statistics/independence",
        clauses=("4.3", "4.4"),
        run=check_independence,
        needs=Needs(vocab_size=VOCAB_SIZE),
        profile="full",
    ),
]

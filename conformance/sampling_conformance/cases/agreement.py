"""Section 10: how close a backend must come to float64."""

import numpy as np

from sampling_core import Request, SamplingParams

from ..spec.mismatch import Mismatch
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import PENALTIES, assorted_requests
from ._examples import Example, ExampleBatch, greedy
from ._inputs import as_logits, bell_curve, coarse
from ._seeds import seed_favouring

CASES = CaseList()


@CASES.add("10.1", needs=Needs(logit_dtype="float32", vocab_size=1001, rows=3))
def adjusted_logits_have_float32_precision(trial: Trial) -> None:
    """The logits span the whole range of float32, and in one row the penalties cancel them."""
    random = np.random.default_rng(trial.seed % 2**64)
    output = random.integers(0, 1001, 3000)
    cancelling = (0.4 * np.bincount(output, minlength=1001) + 0.3) * 1.3
    any_size = random.choice([-1, 1], 1001) * 2 ** random.uniform(-149, 127, 1001)
    bias = dict(enumerate(random.normal(0, 5, 500).tolist()))
    settings = [greedy(**PENALTIES), greedy(repetition_penalty=0.7), greedy(logit_bias=bias, **PENALTIES)]
    shadow = trial.open(1001, 3)
    shadow.prepare_step(
        Request(row, params, range(0, 1001, 2), output) for row, params in enumerate(settings)
    )
    shadow.apply_penalties(as_logits(trial, [cancelling, any_size, random.normal(0, 5, 1001)], "float32"))


@CASES.add("10.2", needs=Needs(vocab_size=5003, rows=3))
def twins_rank_by_id_and_small_leads_hold(trial: Trial) -> None:
    """Twins, here, are tokens with the same logit and the same adjustments."""
    # The penalties round, but alike for every token, in whichever block it lies.
    everything = range(5003)
    cut_after_1 = SamplingParams(top_k=2, seed=seed_favouring(5002, position=5002), **PENALTIES)
    examples = [
        Example([0.75] * 5003, greedy(**PENALTIES), 0, output=everything),
        Example([0.75] * 5003, cut_after_1, {0, 1}, output=everything),
        # This lead is ten times the error that a near-tie may have.
        Example([1, 1], greedy(logit_bias={1: 1e-5}), 1),
    ]
    ExampleBatch(trial, "10.2", examples).step()


@CASES.add("10.2", "10.3", needs=Needs(vocab_size=1001, rows=8), profile="full")
def excused_draws_are_rare(trial: Trial) -> None:
    """It makes 10,240 draws, since fewer could not show a share of 1 in 10,000.

    The logits fall off as a model's do. They are fixed, so that no seed raises a false alarm.
    """
    shadow = trial.open(1001, 8)
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(1, 1002), (8, 1)), axis=1)
    values = coarse(18 - 1.6 * np.log(ranks) + bell_curve(0, 8, 1001, spread=0.3))
    logits = as_logits(trial, values)
    for seed in range(0, 8 * 40, 8):
        shadow.release_all()
        shadow.prepare_step(assorted_requests(values, seed))
        for _ in range(32):
            shadow.step(logits)
    if shadow.draws_excused * 10_000 >= shadow.draws_compared:
        excused = f"{shadow.draws_excused} of {shadow.draws_compared}"
        raise Mismatch("10.3", "share of excused draws", excused, "under 1 in 10,000")

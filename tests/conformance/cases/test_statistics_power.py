"""The statistical cases pass right draws, and reject the faults that their module says they do."""

from dataclasses import replace

import numpy as np
import pytest

from sampling_conformance.cases import statistics
from sampling_conformance.cases._case import Trial
from sampling_conformance.spec.mismatch import Mismatch
from sampling_conformance.spec.near_ties import NearTies
from sampling_conformance.spec.twin import Row
from sampling_core import Capabilities, DeviceInfo

CASES = {case.name.removeprefix("statistics/"): case for case in statistics.CASES}


def run(name, **capabilities):
    trial = Trial("torch_ref", "cpu", DeviceInfo("CPU"), Capabilities(**capabilities), "full", seed=0)
    CASES[name].run(trial)
    return trial.notes


@pytest.fixture
def draw_with_numpy(monkeypatch):
    """Puts numpy's generator, with the given faults, in the backend's place."""

    def install(params=lambda params: params, logits=lambda logits: logits, tokens=lambda tokens: tokens):
        generator = np.random.RandomState(5)

        def draw(trial, row, requests, steps):
            odds = (statistics.probabilities(logits(row), params(request)) for request in requests)
            return tokens(np.stack([generator.choice(len(row), steps, p=each) for each in odds]))

        monkeypatch.setattr(statistics, "draw", draw)

    return install


def hotter(factor):
    return lambda params: replace(params, temperature=params.temperature * factor)


def copying(shift, share):
    """Replaces a share of the tokens with those `shift` = (requests, steps) before them."""

    def copy(tokens):
        chosen = np.random.RandomState(6).random_sample(tokens.shape) < share
        return np.where(chosen, np.roll(tokens, shift, axis=(0, 1)), tokens)

    return copy


@pytest.mark.parametrize("name", CASES)
def test_an_unrelated_generator_passes(name, draw_with_numpy):
    draw_with_numpy()
    assert "p-values" in run(name)[0]


@pytest.mark.parametrize("name", ["pooled", "all-filters", "independence"])
def test_a_real_backend_passes(name):
    assert "p-values" in run(name)[0]


def test_a_narrow_backend_makes_the_same_draws():
    assert run("pooled", max_rows=3, logit_dtypes=("float16",)) == run("pooled")


@pytest.mark.parametrize("name", statistics.FILTERS)
def test_no_filter_ends_on_a_near_tie(name):
    row = Row(statistics.zipf_logits(), statistics.FILTERS[name][0])
    assert NearTies(row).kept_sizes.tolist() == [len(row.kept)]


@pytest.mark.parametrize("factor", [0.95, 1.05])
@pytest.mark.parametrize("name", statistics.FILTERS)
def test_a_slightly_wrong_temperature_is_rejected(name, factor, draw_with_numpy):
    draw_with_numpy(params=hotter(factor))
    with pytest.raises(Mismatch):
        run(name)


@pytest.mark.parametrize(("top_k", "complaint"), [(39, "counts"), (41, "tokens drawn")])
def test_a_filter_that_is_one_token_out_is_rejected(top_k, complaint, draw_with_numpy):
    draw_with_numpy(params=lambda params: replace(params, top_k=top_k))
    with pytest.raises(Mismatch, match=complaint):
        run("top-k")


def test_a_lost_far_tail_is_rejected(draw_with_numpy):
    draw_with_numpy(logits=lambda logits: np.where(logits < logits.max() - 15, -np.inf, logits))
    with pytest.raises(Mismatch, match="16 below the best"):
        run("far-tail")


@pytest.mark.parametrize(
    ("shift", "complaint"),
    [((0, 1), "next step:"), ((1, 0), "next seed:"), ((256, 0), "2\\^32"), ((1, -1), "a step earlier")],
)
def test_occasional_repeats_are_rejected(shift, complaint, draw_with_numpy):
    draw_with_numpy(tokens=copying(shift, share=0.05))
    with pytest.raises(Mismatch, match=complaint):
        run("independence")


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"params": hotter(0.5)}, "distribution"),
        ({"params": hotter(2)}, "tokens drawn"),
        ({"tokens": lambda tokens: tokens[:, np.arange(tokens.shape[1]) // 2]}, "next step"),
        ({"tokens": lambda tokens: np.repeat(tokens[0::2], 2, axis=0)}, "next seed"),
    ],
)
def test_the_quick_case_rejects_gross_faults(fault, complaint, draw_with_numpy):
    draw_with_numpy(**fault)
    with pytest.raises(Mismatch, match=complaint):
        run("pooled")

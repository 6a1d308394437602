"""Clause 2.7 against llama.cpp's own DRY sampler. scripts/test-llama-cpp installs it, and runs this."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from anchor_rows import random_row, repetitive_history

from sampling_conformance.spec.judge import Judge
from sampling_conformance.spec.twin import FLOAT32_MAX, Row
from sampling_core import SamplingParams

PREFIX = os.environ.get("SAMPLING_LLAMA_CPP")
VOCAB_SIZE = 40

pytestmark = pytest.mark.skipif(not PREFIX, reason="needs llama.cpp: run scripts/test-llama-cpp")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Gives llama.cpp's adjusted logits for each of some rows."""
    program, source = tmp_path_factory.mktemp("llama") / "dry", Path(__file__).with_name("llama_cpp_dry.cpp")
    linking = [f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib", "-lllama"]
    subprocess.run(["g++", "-std=c++17", f"-I{PREFIX}/include", source, *linking, "-o", program], check=True)

    def run(rows):
        given = "\n".join(" ".join(map(str, as_numbers(row))) for row in rows)
        lines = subprocess.run(program, input=given, capture_output=True, text=True, check=True).stdout
        return [np.array(line.split(), dtype=np.float32) for line in lines.splitlines()]

    return run


def as_numbers(row):
    params = row.params
    yield from (params.dry_multiplier, params.dry_base, params.dry_allowed_length)
    yield params.dry_window or row.history_window
    for values in (params.dry_breaker_ids or (), [*row.prompt, *row.output], row.logits.tolist()):
        yield from (len(values), *values)


def random_request(rng):
    """Its repeats stay within the 128 tokens that 2.7 counts, and its losses within float32."""
    history = repetitive_history(rng, VOCAB_SIZE, int(rng.choice([0, 3, 6, 20, 50, 100, 200, 600, 3000])))
    params = SamplingParams(
        dry_multiplier=float(rng.choice([0.1, 0.8, 3])),
        dry_base=float(rng.choice([1, 1.1, 1.75])),
        dry_allowed_length=int(rng.choice([1, 2, 2, 3, 10])),
        dry_window=[None, None, None, None, 3, 8, 64][rng.integers(7)],
        dry_breaker_ids=rng.choice(history or [0], rng.choice([0, 0, 1, 2])).tolist(),
    )
    cut = rng.integers(len(history) + 1)
    return Row(random_row(rng, VOCAB_SIZE), params, history[:cut], history[cut:])


def test_adjusted_logits_are_theirs(ours, theirs):
    rng = np.random.default_rng(0)
    rows = [random_request(rng) for _ in range(2000)]
    penalized = 0
    for row, expected in zip(rows, theirs(rows), strict=True):
        adjusted = ours(row)[0]
        Judge(row).check_adjusted(expected)
        Judge(row).check_adjusted(adjusted)
        assert np.array_equal(adjusted != row.logits, expected != row.logits)
        penalized += (expected != row.logits).any()
    print(f"{penalized} of {len(rows)} rows had a token penalized")
    assert penalized > len(rows) // 5


def run_of_zeros(length, **params):
    return Row(np.zeros(2, np.float32), SamplingParams(dry_allowed_length=1, **params), [0] * length)


def test_they_count_a_repeat_past_128_tokens(ours, theirs):
    rows = [run_of_zeros(length, dry_multiplier=1, dry_base=1.25) for length in (129, 200)]
    assert [adjusted[0] for adjusted in theirs(rows)] == pytest.approx([-(1.25**127), -(1.25**198)])
    assert [ours(row)[0][0] for row in rows] == pytest.approx([-(1.25**127)] * 2)


def test_they_cap_the_power_and_let_the_loss_overflow(ours, theirs):
    # The power is 10^48 here, and the greatest that float32 holds is 10^38.
    rows = [run_of_zeros(50, dry_multiplier=multiplier, dry_base=10) for multiplier in (1e-20, 4)]
    assert [adjusted[0] for adjusted in theirs(rows)] == pytest.approx([-1e18, -np.inf])
    assert [ours(row)[0][0] for row in rows] == pytest.approx([-1e28, -FLOAT32_MAX])

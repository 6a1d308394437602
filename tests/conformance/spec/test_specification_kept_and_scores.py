"""The judge excuses a kept set only by a near-tie, and holds `score` to its tolerance and no further."""

import math

import numpy as np
import pytest
import torch

from sampling_conformance import Judge, Mismatch, Row
from sampling_conformance.spec.twin import scored_row
from sampling_core import SamplingParams

# The penalty brings token 0 to within rounding of token 1.
NEAR_TIED = {"logits": [2, 1, 3, 0], "params": SamplingParams(repetition_penalty=2, top_k=2), "prompt": [0]}


def accepted_sets(logits, params, exact=False, **history):
    judge, accepted = Judge(Row(np.array(logits, np.float32), params, **history)), []
    # One bit more than the vocabulary has stands for the padding of the last word.
    for bits in range(2 ** (len(logits) + 1)):
        tokens = [token for token in range(len(logits) + 1) if bits >> token & 1]
        try:
            judge.check_kept(np.array(tokens, np.int64), exact)
        except Mismatch:
            continue
        accepted.append(tokens)
    return accepted


@pytest.mark.parametrize(
    ("row", "accepted"),
    [
        (NEAR_TIED, [[0, 2], [1, 2]]),
        (NEAR_TIED | {"exact": True}, [[0, 2]]),
        ({"logits": [1, 1, 3, 0], "params": SamplingParams(top_k=2)}, [[0, 2]]),
        ({"logits": [0, 0, 0, 0], "params": SamplingParams(top_p=0.5)}, [[0, 1], [0, 1, 2]]),
        ({"logits": [0, 0, 0, 0], "params": SamplingParams(top_p=0.6)}, [[0, 1, 2]]),
        ({"logits": [0, -1, -1, -2], "params": SamplingParams(min_p=math.exp(-1))}, [[0], [0, 1, 2]]),
        ({"logits": [0, -math.inf, 1], "params": SamplingParams()}, [[0, 2]]),
        ({"logits": [0, math.inf, math.inf], "params": SamplingParams()}, [[1]]),
        ({"logits": [1, 1, 0], "params": SamplingParams(temperature=0)}, [[0]]),
        ({"logits": [math.nan, -math.inf], "params": SamplingParams()}, [[]]),
    ],
)
def test_of_all_sets_only_those_of_a_near_tie_are_accepted(row, accepted):
    assert accepted_sets(**row) == accepted


def test_scores_agree_with_torchs_own_distribution():
    logits = torch.randn(50, generator=torch.Generator().manual_seed(0))
    theirs = torch.distributions.Categorical(logits=logits.double() / 0.5)
    ours = scored_row(logits.numpy(), 0.5, None).reported
    np.testing.assert_allclose([ours.entropy, *ours.logprobs], [theirs.entropy(), *theirs.logits], rtol=1e-12)


@pytest.mark.parametrize("error", [-1.1e-4, 1.1e-4, math.nan])
def test_a_logprob_or_an_entropy_just_past_the_tolerance_is_wrong(error):
    judge, half = Judge(scored_row(np.zeros(2, np.float32), 1.0, None)), math.log(0.5)
    judge.check_scored(1, half + 0.9e-4, 2)
    judge.check_score_summary(1, [0], [half - 0.9e-4], 0.9e-4 - half)
    with pytest.raises(Mismatch, match="logprob of token 1"):
        judge.check_scored(1, half + error, 2)
    with pytest.raises(Mismatch, match="top-n logprobs"):
        judge.check_score_summary(1, [0], [half + error], -half)
    with pytest.raises(Mismatch, match="entropy"):
        judge.check_score_summary(1, [0], [half], error - half)

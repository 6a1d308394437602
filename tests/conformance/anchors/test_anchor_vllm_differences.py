"""The comparison with vLLM must excuse what it says it does, and nothing else. These need no wheel."""

import numpy as np
import pytest
from vllm_differences import COARSE_CUT, TIE_AT_CUT, UNEXPLAINED, explain

from sampling_conformance.spec.twin import Row
from sampling_core import SamplingParams


def reasons(logits, their_kept, their_position=0, **params):
    """Why a sampler that keeps `their_kept` differs, over many seeds."""
    logits = np.array(logits, dtype=np.float32)
    ours = Row(logits, SamplingParams(**params), prompt=[0])
    theirs = Row(logits, SamplingParams(allowed_token_ids=their_kept))
    kept, seeds = theirs.adjusted > -np.inf, range(100)
    draws = zip(
        seeds, ours.tokens(seeds).tolist(), theirs.tokens(seeds, [their_position]).tolist(), strict=True
    )
    return {explain(ours, seed, other, kept) for seed, token, other in draws if other != token}


@pytest.mark.parametrize(
    ("third_logit", "their_kept", "reason"),
    [
        (1.0, [0, 1, 2], TIE_AT_CUT),
        (1.0, [0], TIE_AT_CUT),
        (1.0 - 2e-6, [0, 1, 2], COARSE_CUT),
        (0.99, [0, 1, 2], UNEXPLAINED),
        (1.0, [0, 1, 2, 3], UNEXPLAINED),
    ],
)
def test_only_tokens_at_top_ps_cut_may_be_disputed(third_logit, their_kept, reason):
    assert reasons([2.0, 1.0, third_logit, 0.0], their_kept, top_p=0.6) == {reason}


def test_a_tie_at_top_ks_cut_is_no_excuse():
    assert reasons([2.0, 1.0, 1.0, 0.0], [0, 1, 2], top_k=2) == {UNEXPLAINED}


def test_other_noise_is_not_hidden_by_a_tie():
    assert UNEXPLAINED in reasons([2.0, 1.0, 1.0, 0.0], [0, 1, 2], their_position=1, top_p=0.6)

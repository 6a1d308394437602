"""Why a token of vLLM's differs from the specification's. docs/anchors.md describes the reasons."""

import dataclasses

import numpy as np

from sampling_conformance.spec.judge import Judge
from sampling_conformance.spec.near_ties import NearTies

EQUAL = "equal"
NEAR_TIE = "near-tie (10.2)"
TIE_AT_CUT = "equal logits at top-p's cut"
COARSE_CUT = "top-p's search ended early"
UNEXPLAINED = "unexplained"
OUTCOMES = (EQUAL, NEAR_TIE, TIE_AT_CUT, COARSE_CUT, UNEXPLAINED)

# vLLM halves the range of weights, 0 to 1, at most 18 times.
SEARCH_RESOLUTION = 2.0**-18


def explain(row, seed, token, kept):
    """`token` is vLLM's and not the specification's. `kept` masks the tokens that vLLM's filters left."""
    if Judge(row).accepts(token, seed):
        return NEAR_TIE
    if row.filters.top_p_cut is None or not _is_drawn_from(kept, row, seed, token):
        return UNEXPLAINED
    weights = np.exp((row.adjusted - row.best) / row.filters.temperature)
    ranking = np.argsort(-weights, kind="stable")
    # Each filter's cut may move by a near-tie before the reasons below come into it.
    sizes = NearTies(row).kept_sizes
    disputed = np.concatenate(
        [
            np.setdiff1d(ranking[: sizes[0]], np.flatnonzero(kept)),
            ranking[sizes[-1] :][kept[ranking[sizes[-1] :]]],
        ]
    )
    last_kept = weights[ranking[sizes - 1]]
    distances = np.abs(weights[disputed] - np.clip(weights[disputed], last_kept.min(), last_kept.max()))
    if not len(disputed) or distances.max() > SEARCH_RESOLUTION:
        return UNEXPLAINED
    return COARSE_CUT if distances.any() else TIE_AT_CUT


def _is_drawn_from(kept, row, seed, token):
    """Whether section 4 draws `token` too, once it is given vLLM's kept set."""
    unfiltered = dataclasses.replace(row.params, top_k=0, top_p=1.0, min_p=0.0)
    narrowed = dataclasses.replace(row, params=unfiltered, logits=np.where(kept, row.logits, -np.inf))
    return Judge(narrowed).accepts(token, seed)

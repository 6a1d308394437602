"""Clause 8.2 of docs/semantics.md at one place of a run: its float64 twin, and what 10.2 excuses there."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .judge import Judge
from .mismatch import Mismatch
from .near_ties import NEAR_TIE, UNDERFLOW_ERROR
from .noise import noise, token_hash, uniform_of_hash
from .twin import Distribution, Floats, Row, float32

PROBABILITY_ERROR = 1e-4
ACCEPTANCE_ID = 2**20
RESIDUAL_IDS = 2**21


class GivenProbs(NamedTuple):
    """One row of a call's `draft_probs`, without padding. With a temperature, it holds logits."""

    values: NDArray[np.floating[Any]]
    temperature: float | None = None


class Outcome(NamedTuple):
    token: int
    goes_on: bool


def distribution_of(given: GivenProbs) -> Floats | None:
    """q, or None if what is given is no distribution."""
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
        values = given.values.astype(np.float64)
    if given.temperature is None:
        return values if ((values >= 0) & (values <= 1)).all() else None
    temperature = float(float32(given.temperature))
    if not (np.isfinite(values.max()) and float32(1e-5) <= temperature < np.inf):
        return None
    return np.exp(Distribution(values, np.flatnonzero(values > -np.inf), temperature).logprobs)


def drawn_from(row: Row) -> Floats:
    """p, the distribution that `step` draws from."""
    p = np.zeros(len(row.adjusted))
    if len(row.kept) == 1:
        p[row.kept] = 1.0
    elif len(row.kept):
        p = np.exp(Distribution(row.adjusted, row.kept, row.filters.temperature).logprobs)
    return p


def bounds_on_p(judge: Judge) -> tuple[Floats, Floats]:
    """The least and the most that a backend may take each token's probability to be."""
    row, ties = judge.row, judge.near_ties
    if not np.isfinite(row.best):
        return drawn_from(row), drawn_from(row)
    # numpy orders complex numbers by their real parts first, so these sort as the ranking does.
    ids, alive = np.arange(len(row.adjusted)), row.adjusted > -np.inf
    earliest, latest = (-np.where(alive, logits, -1e300) + 1j * ids for logits in (ties.high, ties.low))
    fewest, most = ties.kept_sizes[[0, -1]]
    may_be_kept = alive & (np.searchsorted(np.sort(latest), earliest) < most)
    must_be_kept = alive & (np.searchsorted(np.sort(earliest), latest, side="right") <= fewest)
    if most == 1:
        return must_be_kept * 1.0, may_be_kept * 1.0
    (lightest, heaviest), (least_sums, most_sums) = ties.log_weights(ids), ties.weight_sums
    low, high = np.exp(lightest) / most_sums[most], np.exp(heaviest) / least_sums[fewest]
    return _widened(low * must_be_kept)[0], _widened(high)[1] * may_be_kept


def check_probs(judge: Judge, actual: NDArray[np.floating[Any]]) -> None:
    """What `propose` writes to `probs_out` for a row."""
    low, high = bounds_on_p(judge)
    outside = ~((low <= actual) & (actual <= high))
    if outside.any():
        token = int(outside.argmax())
        raise Mismatch("8.2", f"probability of token {token}", actual[token], drawn_from(judge.row)[token])


class DraftJudge:
    """Judges what became of a draft for which 8.2 applies. `of` makes one where that is so."""

    def __init__(self, judge: Judge, q: Floats, draft: int, seed: int, is_computed: bool) -> None:
        self._judge, self._q, self._draft, self._seed = judge, q, draft, seed
        # A backend that computes q in float32 may find it to be 0.
        self._may_follow_8_1 = is_computed and q[draft] <= UNDERFLOW_ERROR
        self._u = uniform_of_hash(token_hash(seed, judge.row.position, ACCEPTANCE_ID))[0]

    @classmethod
    def of(cls, judge: Judge, given: GivenProbs | None, draft: int, seed: int) -> "DraftJudge | None":
        """A greedy row gets none, since 8.1 and 8.2 give it the same token."""
        q = None if given is None or judge.row.greedy else distribution_of(given)
        if given is None or q is None or not 0 <= draft < len(q) or q[draft] == 0:
            return None
        return cls(judge, q, draft, seed, given.temperature is not None)

    @cached_property
    def outcome(self) -> Outcome:
        p, q = drawn_from(self._judge.row), self._q
        if self._u < p[self._draft] / q[self._draft]:
            return Outcome(self._draft, True)
        if not (p > q).any():
            return Outcome(self._judge.row.token(self._seed), False)
        return Outcome(int(self._residual_scores(p, q).argmax()), False)

    def check(self, actual: Outcome, exact: bool) -> bool:
        """Returns True if `actual` is right only by 10.2. With `exact`, it is then wrong."""
        if actual == self.outcome:
            return False
        if not exact and any(self._excuses(actual)):
            return True
        p, q = drawn_from(self._judge.row)[self._draft], self._q[self._draft]
        subject = f"outcome for draft {self._draft} (p {p:.6g}, q {q:.6g}, u {self._u:.6g})"
        raise Mismatch("8.2", subject, actual, self.outcome)

    def _excuses(self, actual: Outcome) -> Iterator[bool]:
        (p_low, p_high), (q_low, q_high) = bounds_on_p(self._judge), _widened(self._q)
        token, draft = actual.token, self._draft
        if self._may_follow_8_1:
            yield actual.goes_on == (token == draft) and self._judge.accepts(token, self._seed)
        if actual.goes_on:
            yield token == draft and self._u * q_low[draft] < p_high[draft]
        elif self._u * q_high[draft] >= p_low[draft] and 0 <= token < len(p_low):
            to_beat = self._residual_scores(p_low, q_high).max()
            yield to_beat == -np.inf and self._judge.accepts(token, self._seed)
            yield self._residual_scores(p_high, q_low)[token] > to_beat - NEAR_TIE

    def _residual_scores(self, p: Floats, q: Floats) -> Floats:
        ids, scores = np.flatnonzero(p > q), np.full(len(p), -np.inf)
        scores[ids] = np.log((p - q)[ids]) + noise(self._seed, self._judge.row.position, ids + RESIDUAL_IDS)
        return scores


def _widened(probabilities: Floats) -> tuple[Floats, Floats]:
    error = PROBABILITY_ERROR * probabilities + UNDERFLOW_ERROR
    return np.maximum(probabilities - error, 0.0), probabilities + error

"""What rounding leaves open in a row: each logit's error (10.1), its ranking and its kept set (10.2).

A backend works in float32, so its adjusted logit for a token lies anywhere between a `low` and a `high`. A
ranking is *possible* if some such logits give it. Every filter keeps a prefix of the ranking. So a kept set
is possible when it is a prefix of a possible ranking, and its size is one of the possible sizes.

*Lookalikes* are tokens with the same logit and the same adjustments. They go through the same arithmetic and
round alike, so they always rank by id.
"""

from functools import cached_property

import numpy as np

from .twin import PRESETS, Floats, Ids, Mask, Row, penalize_repetition, saturate

RELATIVE_ERROR = 1e-6
UNDERFLOW_ERROR = 2.0**-126
NEAR_TIE = 1e-5


def error_bounds(row: Row) -> Floats:
    """How far each adjusted logit may be from the float64 value (10.1)."""
    terms = row.adjustments
    loss = terms.frequency + terms.presence
    operands = [terms.logit, terms.bias, terms.frequency, terms.presence, loss]
    error = RELATIVE_ERROR * np.abs([*operands, terms.dry, *terms.after.values()]).max(axis=0)
    if PRESETS[row.preset].clause_order[-1] == "2.4":
        # Here the repetition penalty scales the terms of 2.5, even those that cancelled, and their error.
        earlier = RELATIVE_ERROR * np.abs([*operands, terms.after["2.3"], terms.after["2.5"]]).max(axis=0)
        earlier[(terms.frequency == 0) & (terms.presence == 0)] = 0.0
        for edge in (terms.after["2.5"] - earlier, terms.after["2.5"] + earlier):
            scaled = saturate(penalize_repetition(saturate(edge), terms.repetition))
            error = np.maximum(error, np.abs(scaled - terms.after["2.4"]))
    errors = np.zeros(len(row.adjusted))
    errors[terms.ids] = np.maximum(error, UNDERFLOW_ERROR)
    errors[row.adjusted == -np.inf] = 0.0
    return errors


class NearTies:
    """The rankings and kept sets that reversing a row's near-ties can yield."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.error = error_bounds(row)
        # Only the tokens that 2.3 to 2.5 or 2.7 acted on have an error.
        self.inexact: Ids = np.flatnonzero(self.error)
        self.low, self.high = row.adjusted.copy(), row.adjusted.copy()
        self.low[self.inexact] = saturate(row.adjusted[self.inexact] - self.error[self.inexact])
        self.high[self.inexact] = saturate(row.adjusted[self.inexact] + self.error[self.inexact])

    @cached_property
    def first_lookalike(self) -> Ids:
        """For each token, the lowest id among its lookalikes. A token without error gets its own id."""
        terms = self.row.adjustments
        inexact = self.error[terms.ids] > 0
        columns = [terms.logit, terms.bias, terms.repetition, terms.frequency, terms.presence, terms.dry]
        keys = np.stack(columns, axis=1)[inexact] + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        first_lookalike = np.arange(len(self.error), dtype=np.int64)
        if len(keys):
            _, first, group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
            first_lookalike[self.inexact] = self.inexact[first[group.ravel()]]
        return first_lookalike

    def lookalikes(self, token: int) -> Mask:
        """The tokens whose error is bound to be that of `token`."""
        lookalikes: Mask = self.first_lookalike == self.first_lookalike[token]
        return lookalikes

    def before(self, token: int) -> Mask:
        """The tokens that come before `token` in every possible ranking."""
        before: Mask = self.low > self.high[token]
        before[:token] |= (self.low[:token] == self.high[token]) | self.lookalikes(token)[:token]
        return before

    def after(self, tokens: Ids) -> Mask:
        """The tokens that come after one of `tokens`, which ascend, in every possible ranking."""
        if not len(tokens):
            return np.zeros(len(self.low), dtype=np.bool_)
        leader = tokens[self.low[tokens].argmax()]
        after: Mask = self.high < self.low[leader]
        after[leader + 1 :] |= self.high[leader + 1 :] == self.low[leader]
        inexact = tokens[self.error[tokens] > 0]
        # A token also comes after any lookalike of lower id.
        lowest_id = np.full(len(after), len(after))
        np.minimum.at(lowest_id, self.first_lookalike[inexact], inexact)
        after[self.inexact] |= self.inexact > lowest_id[self.first_lookalike[self.inexact]]
        return after

    def places(self, token: int) -> range:
        """The places that `token` can have in the ranking, from 1."""
        last = len(self.low) - int(self.after(np.array([token])).sum())
        return range(1 + int(self.before(token).sum()), last + 1)

    @cached_property
    def kept_sizes(self) -> Ids:
        """Every number of tokens that section 3 can keep, in ascending order."""
        alive = int((self.row.adjusted > -np.inf).sum())
        _, _, top_k, top_p_cut = self.row.filters
        by_top_k = min(alive, top_k or alive)
        if by_top_k <= 1:
            return np.array([by_top_k])
        sizes: Ids = np.unique(np.minimum(self._min_p_sizes(alive), by_top_k))
        if top_p_cut is None:
            return sizes
        # For each size so far, this is how many tokens' weights top-p takes its share of.
        summed = np.full_like(sizes, by_top_k) if PRESETS[self.row.preset].min_p_after_top_p else sizes
        least, most = self.weight_sums
        fewest = np.minimum(sizes, _top_p_size(top_p_cut - NEAR_TIE, summed, ahead=most, behind=least))
        widest = np.minimum(sizes, _top_p_size(top_p_cut + NEAR_TIE, summed, ahead=least, behind=most))
        # The sizes are the union of the ranges from `fewest` to `widest`. With +1 where a range begins and -1
        # after its end, a running sum is positive exactly inside them.
        edges = np.bincount(fewest, minlength=alive + 2) - np.bincount(widest + 1, minlength=alive + 2)
        return np.flatnonzero(np.cumsum(edges))

    def may_pass_min_p(self, tokens: Ids) -> bool:
        min_p = self.row.filters.min_p
        return not min_p or bool((self.log_weights(tokens)[1] >= np.log(min_p) - NEAR_TIE).all())

    def log_weights(self, tokens: Ids) -> tuple[Floats, Floats]:
        """The least and the most that these tokens' log-weights can be."""
        return self._log_weights(self.low[tokens], self.high[tokens])

    @cached_property
    def weight_sums(self) -> tuple[Floats, Floats]:
        """The least and the most that the first n tokens can weigh together, for n from 0."""
        least, most = (np.cumsum(np.exp(bound)) for bound in self._log_weights_by_place)
        return np.concatenate([[0.0], least]), np.concatenate([[0.0], most])

    def _min_p_sizes(self, alive: int) -> Ids:
        """Every number of tokens that min-p can keep, of the `alive` that are above -inf."""
        if not self.row.filters.min_p:
            return np.array([alive])
        least, most = self._log_weights_by_place
        low, high = self._logits_by_place
        threshold = np.log(self.row.filters.min_p)
        may_end_here = most >= threshold - NEAR_TIE
        # Equal logits have equal weights, so min-p cannot part them.
        may_end_here[:-1] &= (least[1:] <= threshold + NEAR_TIE) & (low[1:] < high[:-1])
        # Nor can it part lookalikes, whose places are known when no other token is near them.
        leaders, counts = np.unique(self.first_lookalike[self.inexact], return_counts=True)
        starts = np.searchsorted(-low, -self.high[leaders], side="left")
        stops = np.searchsorted(-high, -self.low[leaders], side="right")
        alone = (counts > 1) & (stops - starts == counts)
        for start, stop in zip(starts[alone], stops[alone], strict=True):
            may_end_here[start : stop - 1] = False
        return np.flatnonzero(may_end_here) + 1

    @cached_property
    def _logits_by_place(self) -> tuple[Floats, Floats]:
        """The least and the most that the logit at each place of the ranking can be."""
        alive = self.row.adjusted > -np.inf
        low = np.sort(self.low[alive])[::-1]
        return low, np.sort(self.high[alive])[::-1] if len(self.inexact) else low

    @cached_property
    def _log_weights_by_place(self) -> tuple[Floats, Floats]:
        least, most = self._log_weights(*self._logits_by_place)
        least[0] = 0.0  # Whichever token is first weighs 1.
        return least, most

    def _log_weights(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        temperature = self.row.filters.temperature
        return (low - self.high.max()) / temperature, np.minimum((high - self.low.max()) / temperature, 0.0)


def _top_p_size(cut: float, summed: Ids, ahead: Floats, behind: Floats) -> Ids:
    """How many tokens 3.3 keeps of each count in `summed`, at least 1.

    Whether a token is kept depends on the weight ranked before it, and on the weight of the rest. The first
    comes from the running sums `ahead` and the second from `behind`. So heavy sums ahead and light ones
    behind give the fewest tokens that rounding allows, and the reverse gives the most.
    """
    if cut >= 1:
        return summed
    cut = max(cut, 0.0)
    # Of n tokens, the one after the first r is kept if ahead[r] < cut * (ahead[r] + behind[n] - behind[r]).
    # With the terms in r moved to the left, that side ascends with r, so a binary search finds the last.
    sizes: Ids = np.maximum(np.searchsorted((1 - cut) * ahead + cut * behind, cut * behind[summed]), 1)
    return sizes

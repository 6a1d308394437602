"""Section 10 of docs/semantics.md: whether a backend's outputs for one row agree with the specification."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sampling_core import Status

from .mismatch import Mismatch, require_equal
from .near_ties import NEAR_TIE, RELATIVE_ERROR, NearTies
from .noise import noise
from .twin import FLOAT32_MAX, Floats, Ids, Logprobs, Mask, Row

LOGPROB_ERROR = 1e-4


class Judge:
    """Judges a backend's outputs for `row`. Each `check_` method raises `Mismatch` at a wrong one.

    An output is compared with the float64 result first. Only if it differs are the near-ties worked out, to
    see whether rounding can explain it. A `position` of None stands for the request's own.
    """

    def __init__(self, row: Row) -> None:
        self.row = row

    @cached_property
    def near_ties(self) -> NearTies:
        return NearTies(self.row)

    def check_adjusted(self, actual: NDArray[np.floating[Any]]) -> None:
        """Section 2's result, to within 10.1."""
        ties, expected, values = self.near_ties, self.row.adjusted, actual.astype(np.float64)
        require_equal("2.1", "shape of the adjusted logits", values.shape, expected.shape)
        outside = ~((ties.low <= values) & (values <= ties.high))
        if outside.any():
            token = int(outside.argmax())
            clause = self.row.deciding_clause(token) or ("10.1" if np.isfinite(values[token]) else "2")
            wanted = f"{expected[token]} +- {ties.error[token]:.3g}"
            raise Mismatch(clause, f"adjusted logit of token {token}", float(values[token]), wanted)
        unlike = values != values[ties.first_lookalike]
        if unlike.any():
            token = int(unlike.argmax())
            first = ties.first_lookalike[token]
            wanted = f"{values[first]}, as for token {first}, which has the same logit and adjustments"
            raise Mismatch("10.2", f"adjusted logit of token {token}", float(values[token]), wanted)

    def check_token(self, token: int, seed: int, position: int | None = None, exact: bool = False) -> bool:
        """Returns True if `token` is right only by a near-tie (10.2). With `exact`, such a token is wrong."""
        expected = self.row.token(seed, position)
        if token == expected:
            return False
        if self.row.status == Status.EMPTY:
            raise Mismatch("5", "token of an EMPTY row", token, expected)
        if not exact and self.accepts(token, seed, position):
            return True
        if 0 <= token < len(self.row.adjusted) and self.row.adjusted[token] == -np.inf:
            clause, subject = self.row.deciding_clause(token) or "3", "token (its logit is -inf)"
        elif self.row.greedy:
            clause, subject = "4.1", "token"
        elif token in self.row.kept:
            clause, subject = "4.2", "token"
        else:
            clause, subject = "3", f"token (not among the {len(self.row.kept)} kept)"
        others = set() if exact else set(itertools.islice(self._accepted(seed, position), 20)) - {expected}
        wanted = f"{expected}, or by a near-tie one of {sorted(others)}" if others else expected
        raise Mismatch(clause, subject, token, wanted)

    def accepts(self, token: int, seed: int, position: int | None = None) -> bool:
        """Whether `token` is among `accepted_tokens`, in time linear in the vocabulary after one sort."""
        if self.row.status == Status.EMPTY:
            return token == 0
        if not 0 <= token < len(self.row.adjusted) or self.row.adjusted[token] == -np.inf:
            return False
        if self.row.greedy:
            return not self.near_ties.before(token).any()
        return len(self._sizes_that_draw(token, self._noises(seed, position))) > 0

    def accepted_tokens(self, seed: int, position: int | None = None) -> set[int]:
        """The float64 token, and those that reversing near-ties yields (10.2)."""
        return set(self._accepted(seed, position))

    def check_logprobs(
        self, actual: Logprobs, token: int, seed: int | None, position: int | None = None
    ) -> None:
        """Section 6's outputs for a right `token`. Without a `seed`, it is one that 8.2 chose."""
        row, expected = self.row, self.row.logprobs(token)
        if row.params.logprobs is None or row.status == Status.EMPTY:
            require_equal("6.4", "logprobs of a row that has none", actual, expected)
        elif row.logprobs_mode == "raw" or row.best == np.inf:
            self._check_exactly_ranked(actual, expected, token)
        elif not (
            (token in row.kept if seed is None else token == row.token(seed, position))
            and self._is_float64_result(actual, expected, token)
        ):
            self._check_near_tied_order(actual, expected, token)
            self._check_near_tied_values(actual, expected, token, seed, position)

    def check_kept(self, tokens: Ids, exact: bool = False) -> None:
        """Clause 6.6. `tokens` ascend. With `exact`, no near-tie excuses a difference."""
        expected = self.row.kept
        if np.array_equal(tokens, expected) or (not exact and self._may_be_kept(tokens)):
            return
        extra, missing = (
            np.setdiff1d(*pair)[:20].tolist() for pair in ((tokens, expected), (expected, tokens))
        )
        actual = f"{len(tokens)} tokens, with {extra} and without {missing}"
        raise Mismatch("6.6", "kept set", actual, f"{len(expected)} tokens")

    def check_scored(self, token: int, logprob: float, rank: int) -> None:
        """Clause 6.5 for one of the given ids. The row is a `scored_row`, as it is for the next method."""
        reported = self.row.reported
        if not 0 <= token < len(reported.logits) or reported.logprobs[token] == -np.inf:
            require_equal("6.5", f"logprob and rank of id {token}", (logprob, rank), (-np.inf, 0))
            return
        require_equal("6.5", f"rank of token {token}", rank, reported.rank(token))
        if not self._close_to_float64([token], [logprob]).all():
            raise Mismatch("6.5", f"logprob of token {token}", logprob, reported.logprobs[token])

    def check_score_summary(self, top: int, ids: list[int], logprobs: list[float], entropy: float) -> None:
        """The rest of clause 6.5: the list of the `top` best, without its unused places, and the entropy."""
        reported = self.row.reported
        require_equal("6.5", "top-n ids", ids, reported.top(top).tolist())
        if not self._close_to_float64(ids, logprobs).all():
            raise Mismatch("6.5", "top-n logprobs", logprobs, reported.logprobs[ids].tolist())
        slack = self._logprob_slack(np.array([reported.logits.argmax()]))[0]
        if not abs(entropy - reported.entropy) <= slack:
            raise Mismatch("6.5", "entropy", entropy, f"{reported.entropy} +- {slack:.3g}")

    def _may_be_kept(self, tokens: Ids) -> bool:
        """Whether `tokens` are the head of a possible ranking, and of a size that the filters can give."""
        ties, alive = self.near_ties, np.flatnonzero(self.row.adjusted > -np.inf)
        if len(tokens) not in ties.kept_sizes or not np.isin(tokens, alive).all():
            return False
        return ties.may_pass_min_p(tokens) and not ties.after(np.setdiff1d(alive, tokens))[tokens].any()

    def _accepted(self, seed: int, position: int | None) -> Iterator[int]:
        """Yields `accepted_tokens` one by one, so that a message can stop after a few."""
        ties, row = self.near_ties, self.row
        if row.status == Status.EMPTY:
            yield 0
        elif row.greedy:
            leaders = np.flatnonzero(ties.high >= ties.low.max())
            yield from leaders[~ties.after(leaders)[leaders]].tolist()
        else:
            noises = self._noises(seed, position)
            scores = (row.adjusted - row.best) / row.filters.temperature + noises
            undecided = row.adjusted > -np.inf
            # Highest score first: a token rules out those that it beats and that are never kept without it.
            while undecided.any():
                token = int(np.where(undecided, scores, -np.inf).argmax())
                if len(self._sizes_that_draw(token, noises)):
                    yield token
                always_kept = ties.places(token)[-1] <= ties.kept_sizes[0]
                beaten = self._score_leads(token, noises, ties.high - ties.low[token]) < -NEAR_TIE
                undecided &= ~(beaten if always_kept else beaten & ties.after(np.array([token])))
                undecided[token] = False

    def _noises(self, seed: int, position: int | None) -> Floats:
        position = self.row.position if position is None else position % 2**32
        return noise(seed % 2**64, position, np.arange(len(self.row.adjusted)))

    def _score_leads(self, token: int, noises: Floats, logit_leads: Floats) -> Floats:
        """How far each token's score is above that of `token`, given how far its logit is.

        Scores are not formed and then subtracted: far below the best logit, rounding would lose the noise.
        """
        logit_leads = np.where(self.near_ties.lookalikes(token), 0.0, logit_leads)
        leads: Floats = logit_leads / self.row.filters.temperature + (noises - noises[token])
        return leads

    def _sizes_that_draw(self, token: int, noises: Floats) -> Ids:
        """The sizes of the possible kept sets that hold `token` and no token that surely beats it."""
        ties = self.near_ties
        sizes = ties.kept_sizes
        if not ties.may_pass_min_p(np.array([token])):
            return sizes[:0]
        rivals = self._score_leads(token, noises, ties.low - ties.high[token]) > NEAR_TIE
        # A kept set is a prefix of the ranking, so leaving a rival out leaves out all that rank after it.
        shut_out = rivals | ties.after(np.flatnonzero(rivals))
        if shut_out[token]:
            return sizes[:0]
        drawing: Ids = sizes[(ties.places(token)[0] <= sizes) & (sizes <= (~shut_out).sum())]
        return drawing

    def _check_exactly_ranked(self, actual: Logprobs, expected: Logprobs, token: int) -> None:
        """For a distribution whose order no rounding can change, such as that of the raw logits."""
        require_equal("6.3", "rank", actual.rank, expected.rank)
        require_equal("6.3", "top-n ids", actual.top_ids, expected.top_ids)
        clause = "6.4" if self.row.reported.best == np.inf else "6.1"
        close = self._close_to_float64([token, *actual.top_ids], [actual.logprob, *actual.top_logprobs])
        if not close[0]:
            raise Mismatch(clause, f"logprob of token {token}", actual.logprob, expected.logprob)
        if not close.all():
            raise Mismatch(clause, "top-n logprobs", actual.top_logprobs, expected.top_logprobs)

    def _is_float64_result(self, actual: Logprobs, expected: Logprobs, token: int) -> bool:
        same_order = (actual.rank, actual.top_ids) == (expected.rank, expected.top_ids)
        tokens, logprobs = [token, *actual.top_ids], [actual.logprob, *actual.top_logprobs]
        return same_order and bool(self._close_to_float64(tokens, logprobs).all())

    def _close_to_float64(self, ids: list[int], logprobs: list[float]) -> Mask:
        """Whether each token's logprob is within 10.1's error."""
        tokens = np.array(ids, dtype=np.int64)
        expected, slack = self.row.reported.logprobs[tokens], self._logprob_slack(tokens)
        return _within(np.array(logprobs), expected - slack, expected + slack)

    def _logprob_slack(self, tokens: Ids) -> Floats:  # 10.1
        reported = self.row.reported
        largest = np.maximum(np.abs(reported.logits[tokens]), abs(reported.best))
        return (
            LOGPROB_ERROR + RELATIVE_ERROR * np.where(largest < np.inf, largest, 0.0) / reported.temperature
        )

    def _check_near_tied_order(self, actual: Logprobs, expected: Logprobs, token: int) -> None:
        """One possible ranking must give both the list and the rank."""
        ties, listed = self.near_ties, actual.top_ids
        unlisted = self.row.adjusted > -np.inf
        for entry in listed:
            if not (0 <= entry < len(unlisted) and unlisted[entry]) or (ties.before(entry) & unlisted).any():
                raise Mismatch("6.3", "top-n ids", listed, expected.top_ids)
            unlisted[entry] = False
        if token in listed:
            places = range(listed.index(token) + 1, listed.index(token) + 2)
        else:
            first = len(listed) + 1 + int((ties.before(token) & unlisted).sum())
            places = range(first, ties.places(token).stop)
        if actual.rank not in places or (self.row.greedy and actual.rank != 1):
            raise Mismatch("6.3", f"rank (the list is {listed})", actual.rank, expected.rank)

    def _check_near_tied_values(
        self, actual: Logprobs, expected: Logprobs, token: int, seed: int | None, position: int | None
    ) -> None:
        """One possible kept set must give the token, the list's length and every value."""
        row, ties = self.row, self.near_ties
        if row.greedy:
            sizes = np.array([len(row.reported.support)])
        elif seed is None:
            sizes = ties.kept_sizes
        else:
            sizes = self._sizes_that_draw(token, self._noises(seed, position))
        sizes = sizes[np.minimum(sizes, row.params.logprobs or 0) == len(actual.top_ids)]
        if not len(sizes):
            raise Mismatch("6.3", "length of the top-n list", actual.top_ids, expected.top_ids)
        sizes = sizes[sizes >= actual.rank]
        if not len(sizes):
            raise Mismatch("6.3", "rank", actual.rank, expected.rank)
        tokens = np.array([token, *actual.top_ids])
        (least, most), slack = ties.log_weights(tokens), self._logprob_slack(tokens)
        lightest, heaviest = ties.weight_sums
        for index, value in enumerate([actual.logprob, *actual.top_logprobs]):
            low = least[index] - np.log(heaviest[sizes]) - slack[index]
            high = most[index] - np.log(lightest[sizes]) + slack[index]
            sizes = sizes[_within(np.array(value), low, high)]
            if not len(sizes) and index == 0:
                raise Mismatch("6.2", f"logprob of token {token}", actual.logprob, expected.logprob)
            if not len(sizes):
                raise Mismatch("6.2", "top-n logprobs", actual.top_logprobs, expected.top_logprobs)


def _within(values: Floats, low: Floats, high: Floats) -> Mask:
    """A logprob below float32's range is reported as -inf."""
    within: Mask = (np.where(low < -FLOAT32_MAX, -np.inf, low) <= values) & (values <= high)
    return within

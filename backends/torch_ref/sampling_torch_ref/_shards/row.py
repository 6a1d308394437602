"""Sections 3 to 6 for one row, from its offers on."""

from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core.backend import BackendConfig, Exchanges, Status

from .._keys import ids_of
from .._weights import top_p_limit
from .cut import find_cut
from .keys import first_keys, padded, possible, sum_before
from .lockstep import Talk, exchange
from .offers import Offers, OwnRow, exchange_offers, staircase
from .softmax import Softmax

_NO_LIMIT = 2**63 - 1


class Report(NamedTuple):
    logprob: Tensor
    rank: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class Outcome(NamedTuple):
    status: Status
    token: int
    report: Report | None
    kept_ids: Tensor
    """This shard's own. They are right only if the exchanges were those of `kept`."""


class _Sums(NamedTuple):
    """Over all shards. The last three have an entry for each finalist."""

    total: Tensor
    raw_total: Tensor
    counts_before: Tensor
    weights_before: Tensor
    raw_counts_before: Tensor


class ShardedRow:
    """A row that cannot be drawn still makes every exchange, since the other rows need them."""

    def __init__(self, row: OwnRow, offers: Offers, config: BackendConfig) -> None:
        assert config.shard is not None
        self._row, self._offers, self._config, self._rank = row, offers, config, config.shard.rank
        self._settings = settings = row.settings
        self._softmax = row.softmax(offers.candidates)
        self._raw_softmax = Softmax(offers.raw_first, torch.ones_like(self._softmax.temperature))
        # Each filter narrows this shard's keys once its end is known.
        self._keys = offers.own_keys
        self._limit = _NO_LIMIT
        self._is_short = settings.keeps_at_most(Exchanges.candidates)
        self._finalists = self._draw_short() if self._is_short else self._find_finalists()

    def settle(self, exchanges: Exchanges) -> Talk[Outcome]:
        finalists, status = self._finalists, self._offers.status
        if len(finalists) > Exchanges.candidates:
            finalists, status = finalists[:0], Status.OVERFLOW
        if exchanges.top_k_cut:
            ones, k = torch.ones_like(self._keys), self._settings.top_k or _NO_LIMIT
            self._keys = (yield from find_cut(self._keys, ones, k, self._rank)).kept
        nothing = torch.zeros_like(finalists)
        sums = _Sums(nothing.sum(), nothing.sum(), nothing, nothing, nothing)
        if exchanges.sums:
            sums = yield from self._exchange_sums(finalists)
            if not self._is_short:
                self._limit = self._top_p_limit(sums.total)
        self._keys, total = self._within_min_p(self._keys), sums.total
        if exchanges.top_p_cut:
            total = yield from self._cut_by_top_p()
        if status > Status.NAN:
            return Outcome(status, 0, None, finalists[:0])

        winner = int(self._keeps(finalists, sums.counts_before, sums.weights_before).nonzero()[0])
        key = finalists[winner, None]
        is_one_token = self._settings.greedy or self._softmax.is_certain
        kept = self._keys[self._keys == key] if is_one_token else self._keys
        report = None
        if exchanges.sums and self._settings.logprobs is not None:
            report = self._report(key, winner, sums, total)
        return Outcome(status, int(ids_of(key)), report, ids_of(kept))

    def _draw_short(self) -> Tensor:
        """All of the top k are among the candidates, so every filter is settled here."""
        head = first_keys(self._offers.candidates, self._settings.top_k or 1)
        self._limit = self._top_p_limit(self._softmax.weights(self._summed(head)).sum())
        kept = self._kept_start(head)
        if self._settings.top_k and len(kept):
            self._keys = self._keys[self._keys >= kept[-1]]
        return self._row.by_score(self._softmax, kept)[:1]

    def _find_finalists(self) -> Tensor:
        keys = (
            self._softmax.first if self._softmax.is_certain else self._within_min_p(self._offers.candidates)
        )
        if not (self._settings.top_k or self._settings.top_p_cut < 1):
            return self._row.by_score(self._softmax, keys)[:1]
        return self._row.by_score(self._softmax, staircase(keys, self._row.scores(self._softmax, keys), 0))

    def _exchange_sums(self, finalists: Tensor) -> Talk[_Sums]:
        keys, raw_keys, room = self._keys, self._row.raw_keys, Exchanges.candidates
        parts = yield from exchange(
            self._softmax.weights(self._summed(keys)).sum()[None],
            self._raw_softmax.weights(possible(raw_keys)).sum()[None],
            padded(sum_before(keys, torch.ones_like(keys), finalists), room),
            padded(sum_before(keys, self._softmax.weights(keys), finalists), room),
            padded(sum_before(raw_keys, torch.ones_like(raw_keys), self._raw_keys_of(finalists)), room),
        )
        return _Sums._make(part[:, : max(len(finalists), 1)].sum(0) for part in parts)

    def _cut_by_top_p(self) -> Talk[Tensor]:
        """Returns the weight that is kept."""
        cut = yield from find_cut(self._keys, self._softmax.weights(self._keys), self._limit, self._rank)
        self._keys, total = cut.kept, cut.above
        if cut.ties:
            tie = cut.ties if self._softmax.is_certain else int(self._softmax.weights(cut.last))
            total += -((cut.above - self._limit) // tie) * tie
        return cut.last.new_tensor([total])

    def _report(self, key: Tensor, winner: int, sums: _Sums, total: Tensor) -> Report:
        softmax, top, counts_before = self._softmax, self._offers.top, sums.counts_before
        length = self._settings.logprobs or 0
        if self._config.processed_logprobs:
            top = self._kept_start(first_keys(top, length))
        else:
            softmax, key, total = self._raw_softmax, self._raw_keys_of(key), sums.raw_total
            counts_before = sums.raw_counts_before
        return Report(
            softmax.logprobs(key, total), counts_before[winner] + 1, *softmax.top_list(top, length, total)
        )

    def _raw_keys_of(self, keys: Tensor) -> Tensor:
        places = (keys[:, None] == self._offers.candidates).nonzero()[:, 1]
        return self._offers.candidate_raw_keys[places]

    def _within_min_p(self, keys: Tensor) -> Tensor:
        return keys[self._row.passes_min_p(self._softmax, keys)]

    def _summed(self, keys: Tensor) -> Tensor:
        """Those of top-k's keys that top-p's total takes in. Without top-p, that of processed logprobs."""
        sums_more = self._config.conventions.min_p_after_top_p and self._settings.top_p_cut < 1
        return keys if sums_more else self._within_min_p(keys)

    def _top_p_limit(self, total: Tensor) -> int:
        if self._settings.top_p_cut == 1:
            return _NO_LIMIT
        return int(top_p_limit(total, self._softmax.temperature.new_tensor(self._settings.top_p_cut)))

    def _keeps(self, keys: Tensor, counts_before: Tensor, weights_before: Tensor) -> Tensor:
        in_top_k = counts_before < (self._settings.top_k or _NO_LIMIT)
        return self._row.passes_min_p(self._softmax, keys) & in_top_k & (weights_before < self._limit)

    def _kept_start(self, ranked: Tensor) -> Tensor:
        """What the filters keep of the row's first keys."""
        weights, places = self._softmax.weights(ranked), torch.arange(len(ranked), device=ranked.device)
        return ranked[self._keeps(ranked, places, weights.cumsum(0) - weights)]


def settle_row(row: OwnRow, exchanges: Exchanges, config: BackendConfig) -> Talk[Outcome]:
    offers = yield from exchange_offers(row, exchanges, config)
    return (yield from ShardedRow(row, offers, config).settle(exchanges))

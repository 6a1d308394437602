"""The first exchange, after which every shard knows the row's best logit and all that could be drawn."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core.backend import BackendConfig, Exchanges, Settings, Status

from .._keys import ids_of, keys_of, logits_of
from .._noise import gumbel_noise
from .keys import NO_KEY, first_keys, padded, possible
from .lockstep import Talk, exchange
from .softmax import Softmax

_EMPTY, _ONLY_STOP_IDS, _ORDINARY = range(3)


@dataclass(frozen=True)
class OwnRow:
    """One shard of one row."""

    settings: Settings
    seed: int
    position: int
    keys: Tensor
    """Those of the adjusted logits above -inf, in the order of their ids."""
    raw_keys: Tensor
    """Those of all raw logits in that order, if the row reports raw logprobs, and else none."""
    had_nan: bool
    is_lifted: bool

    def softmax(self, keys: Tensor) -> Softmax:
        """The one that is drawn from, if the best of `keys` is the row's."""
        return Softmax(first_keys(keys, 1), keys.new_tensor([self.settings.temperature], dtype=torch.float32))

    def passes_min_p(self, softmax: Softmax, keys: Tensor) -> Tensor:
        floor = math.log(self.settings.min_p) if self.settings.min_p else -math.inf
        return softmax.log_weights(keys) >= softmax.temperature.new_tensor(floor)

    def scores(self, softmax: Softmax, keys: Tensor) -> Tensor:
        return (
            softmax.log_weights(keys)
            + gumbel_noise([self.seed], [self.position], ids_of(keys).int()[None])[0]
        )

    def by_score(self, softmax: Softmax, keys: Tensor) -> Tensor:
        """The winner first (4.2)."""
        return keys[keys_of(self.scores(softmax, keys), ids_of(keys)).argsort(descending=True)]


class Offers(NamedTuple):
    """Those of all shards, merged."""

    status: Status
    own_keys: Tensor
    """`OwnRow.keys`, or none if this shard does not count."""
    candidates: Tensor
    candidate_raw_keys: Tensor
    raw_first: Tensor
    top: Tensor


def staircase(keys: Tensor, scores: Tensor, margin: float, steps: int = Exchanges.candidates + 1) -> Tensor:
    """The tokens that no earlier one beats by more than `margin`, down to so many steps from the highest."""
    found = [keys[:0]]
    while len(keys) and len(found) <= steps:
        highest = scores.max()
        is_earlier = keys > keys[scores == highest].max()
        found.append(keys[~is_earlier & (scores >= highest - margin)])
        keys, scores = keys[is_earlier], scores[is_earlier]
    return torch.cat(found)


def _own_candidates(row: OwnRow) -> Tensor:
    settings, softmax = row.settings, row.softmax(row.keys)
    if settings.greedy or softmax.is_certain:
        return softmax.first
    if settings.keeps_at_most(Exchanges.candidates):
        return first_keys(row.keys, settings.top_k)
    keys = row.keys[row.passes_min_p(softmax, row.keys)]
    scores = row.scores(softmax, keys)
    if settings.top_k or settings.min_p or settings.top_p_cut < 1:
        return staircase(keys, scores, Exchanges.margin)
    highest = staircase(keys, scores, Exchanges.margin, steps=1)
    return torch.cat([softmax.first, highest[highest != softmax.first]])


def exchange_offers(row: OwnRow, exchanges: Exchanges, config: BackendConfig) -> Talk[Offers]:
    assert config.shard is not None
    own, room = _own_candidates(row), Exchanges.candidates
    top = min(exchanges.top, config.shard.width)
    own_raw = row.raw_keys[ids_of(own) - config.shard.tokens.start] if len(row.raw_keys) else own[:0]
    standing = _EMPTY if not len(own) else _ONLY_STOP_IDS if row.is_lifted else _ORDINARY
    header, candidates, raw_keys, raw_firsts, tops = yield from exchange(
        own.new_tensor([standing, row.had_nan, len(own) > room]),
        padded(own, room),
        padded(own_raw, room),
        padded(first_keys(row.raw_keys, 1), 1),
        padded(first_keys(row.keys if config.processed_logprobs else row.raw_keys, top), top),
    )
    standings, nans, overflows = header.T
    counts = standings == standings.max()
    is_candidate = counts[:, None] & (candidates != NO_KEY)
    candidates = candidates[is_candidate]
    status = Status.EMPTY if not len(candidates) else Status.NAN if nans.any() else Status.OK
    if overflows[counts].any() and logits_of(candidates).max() < math.inf:
        status = Status.OVERFLOW
    return Offers(
        status,
        row.keys if counts[config.shard.rank] else row.keys[:0],
        candidates,
        raw_keys[is_candidate],
        first_keys(raw_firsts, 1),
        possible(tops[counts] if config.processed_logprobs else tops),
    )

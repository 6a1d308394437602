"""Lists a ranking's first keys in order: those of one shard, and those of all shards' lists together."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..cutoff import count_keys_above, find_cutoff
from ..floors import MAX_RANK_BY_GROUPS, floor_by_chunks, floor_by_groups, group_bests
from ..gather import candidates, gather_few, gather_range, read_candidates
from ..keys import HIGHEST_KEY, LOWEST_KEY, NO_KEY
from ..layout import FEW, UPPER_BOUNDS
from ..logprobs import PAGE
from ..numerics import INF, count
from ..row import Row
from ..summaries import Ranking
from ..top_k import rank_to_gather
from .messages import Received, read, read_counted


class Lists(NamedTuple):
    """Where each offer has a list of keys."""

    start: tl.tensor
    room: tl.tensor
    count_word: tl.tensor
    standing: tl.tensor  # the least with which a shard's list counts


@triton.jit
def _write_in_order(
    target: tl.tensor, row: Row, length: tl.tensor, keys: tl.tensor, wanted: tl.tensor
) -> None:
    places = count_keys_above(row, length, keys)
    tl.store(target + places, keys, mask=(keys > NO_KEY) & (places < wanted))


@triton.jit(noinline=True)
def _write_in_pages(target: tl.tensor, ranking: Ranking, wanted: tl.tensor) -> tl.tensor:
    written, end, high = tl.zeros_like(wanted), tl.zeros_like(wanted), tl.full((), HIGHEST_KEY, tl.int64)
    while (written == end) & (end < wanted):
        end, floor = tl.minimum(wanted, end + PAGE), tl.full((), LOWEST_KEY, tl.int64)
        if (ranking.row.flags & UPPER_BOUNDS) == 0:
            floor = floor_by_chunks(ranking, end)
        low = find_cutoff(ranking, floor, end.to(tl.int64), BY_WEIGHT=False)
        length = gather_range(ranking, low, high)
        keys = read_candidates(ranking.row, length, FEW)
        _write_in_order(target + written, ranking.row, length, keys, end - written)
        written, high = written + count(keys > NO_KEY, 0), low - 1
    return written


@triton.jit
def write_first_keys(target: tl.tensor, ranking: Ranking, wanted: tl.tensor) -> tl.tensor:
    """Returns how many of the `wanted` keys the shard has. It may not be empty."""
    row, written = ranking.row, tl.full((), -1, tl.int32)
    rank = rank_to_gather(ranking, wanted)
    while (written < 0) & (rank <= MAX_RANK_BY_GROUPS):
        tl.debug_barrier()
        floor = floor_by_groups(group_bests(ranking), rank, INF)
        length, keys = gather_few(ranking, floor)
        found = count(keys > NO_KEY, 0)
        if (length <= FEW) & ((found >= wanted) | (floor == LOWEST_KEY)):
            _write_in_order(target, row, length, keys, wanted)
            written = tl.minimum(found, wanted)
        # Too few tokens may have reached a floor that came from upper bounds, so the lowest is tried too.
        rank = tl.where((length <= FEW) & (rank < MAX_RANK_BY_GROUPS), MAX_RANK_BY_GROUPS, FEW)
    if written < 0:
        written = _write_in_pages(target, ranking, wanted)
    return written


@triton.jit
def read_listed(
    offers: Received, lists: Lists, shards: tl.tensor, places: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The keys at these places of these shards' lists, or NO_KEY."""
    keys = read(offers, shards, places + lists.start, mask & (places < lists.room), NO_KEY)
    return tl.where(places < read_counted(offers, shards, lists.count_word, lists.standing, 0), keys, NO_KEY)


@triton.jit
def merge_first_keys(
    row: Row,
    offers: Received,
    lists: Lists,
    wanted: tl.tensor,  # up to PAGE
    high: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Find the first keys up to `high` of the shards' ordered lists. Returns their address and number.

    The *entries* are each shard's first key, then each one's second, and so on. A page of them at a time
    competes with the keys found so far. A shard's next entry has a chance only if its last one has got in.
    """
    places, found, length = tl.arange(0, FEW), candidates(row) + FEW, tl.zeros((), tl.int32)
    first_entry, end_entry = tl.zeros((), tl.int32), offers.shard_count.to(tl.int32)
    while first_entry < end_entry:
        is_new = (places >= length) & (places < length + PAGE)
        entries = tl.where(is_new, first_entry + places - length, 0)
        new = read_listed(offers, lists, entries % offers.shard_count, entries // offers.shard_count, is_new)
        keys = tl.load(found + places, mask=places < length, other=NO_KEY)
        keys = tl.where(is_new & (new <= high), new, keys)
        tl.store(candidates(row) + places, keys)
        tl.debug_barrier()
        ranks = count_keys_above(row, length + PAGE, keys)
        stays = (keys > NO_KEY) & (ranks < wanted)
        tl.store(found + ranks, keys, mask=stays)
        ends = tl.maximum(
            tl.where(is_new & (stays | (new > high)), entries + offers.shard_count + 1, 0), end_entry
        )
        length, end_entry = tl.split(tl.max(tl.join(tl.where(stays, ranks + 1, 0), ends), 0))
        first_entry += PAGE
        tl.debug_barrier()
    return found, length

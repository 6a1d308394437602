"""Gathers the keys in a range as the row's candidates, from the chunks that may hold any."""

import triton
import triton.language as tl

from .layout import BIASED, CANDIDATES, CHUNK, FEW, FEW_LOGITS, MAX_CANDIDATES, PENALISED, PIECE
from .numerics import NO_KEY, count_bits, key_token, key_value, least_reaching
from .row import PICKS, Row, allowed_words, load_logits, marked_words, pick, read_keys
from .summaries import THREADS, Ranking, extend_list, list_chunks, listed_chunks

# Many candidates are adjusted so many at a time.
WIDE_TILE = tl.constexpr(1024)
# The places that may go to ties in the chunks of a range's two ends.
SPARE_PLACES = tl.constexpr(2 * CHUNK.value)


@triton.jit
def candidates(row: Row) -> tl.tensor:
    return (row.scratch + CANDIDATES).to(tl.pointer_type(tl.int64))


@triton.jit
def read_candidates(row: Row, held: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, SIZE)
    return tl.load(candidates(row) + places, mask=places < held, other=NO_KEY)


@triton.jit
def _lanes_within(
    row: Row, chunks: tl.tensor, low: tl.tensor, high: tl.tensor, sifts: tl.tensor, SHARE: tl.constexpr
) -> tl.tensor:
    """A bit for each token that may lie in the range, among this thread's SHARE tokens of its chunk."""
    first_lanes = tl.arange(0, THREADS) * SHARE % CHUNK
    lanes = tl.arange(0, SHARE // PIECE)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]
    tokens = (chunks * CHUNK + first_lanes)[:, None, None] + lanes
    values = load_logits(row.logits, tokens, (chunks >= 0)[:, None, None]).to(tl.float32)
    allowed = allowed_words(row, chunks, chunks >= 0)
    if SHARE < CHUNK:
        allowed &= ((tl.full((), 1, tl.int32) << SHARE) - 1) << first_lanes
    least = least_reaching(low, chunks <= key_token(low) >> 5)[:, None]
    inside = values >= least[:, :, None]
    if high is not None:
        too_high = least_reaching(high, chunks < key_token(high) >> 5)[:, None]
        inside &= ~(values >= too_high[:, :, None])
    found = (tl.sum(tl.sum(tl.where(inside, 1 << lanes, 0), 2), 1) << first_lanes) & allowed
    if ((row.flags & (PENALISED | BIASED)) != 0) & sifts:
        seen, biased = marked_words(row, chunks, chunks >= 0)
        marked = (seen | biased) & allowed
        found &= ~marked
        left = tl.max(count_bits(marked))
        while left > 0:
            picks, ids, marked = pick(row, chunks, marked, seen, biased)
            picked = picks >= least
            if high is not None:
                picked &= ~(picks >= too_high)
            found |= tl.sum(tl.where(picked, 1 << (ids & 31), 0), 1)
            left -= PICKS
    return found


@triton.jit
def _list_tokens(
    ranking: Ranking,
    low: tl.tensor,
    high: tl.tensor,
    sifts: tl.tensor,
    room: tl.constexpr,
    SHARE: tl.constexpr,
) -> tl.tensor:
    """List the tokens that may lie in the range, where their keys will be. Over `room`, they did not fit.

    `high` may be None. Tokens are listed by their raw logits. With `sifts`, marked ones are listed by their
    adjusted logits, which is needed unless those can only fall and `high` is None.
    """
    row = ranking.row
    listed = list_chunks(ranking, low, row.pitch, high is not None)
    held, start = 0, 0
    while (listed > start) & (held <= room):
        chunks = listed_chunks(row, start + tl.arange(0, THREADS) * SHARE // CHUNK, listed)
        lanes = _lanes_within(row, chunks, low, high, sifts, SHARE)
        held = extend_list(candidates(row), held, room, chunks * CHUNK, lanes, 1, 2)
        start += THREADS * SHARE // CHUNK
    tl.debug_barrier()
    return held


@triton.jit
def _read_listed(row: Row, places: tl.tensor, held: tl.tensor) -> tl.tensor:
    tokens = tl.load(candidates(row) + places, mask=places < held, other=0).to(tl.int32)
    return read_keys(row, tokens, places < held)


@triton.jit
def gather_few(ranking: Ranking, floor: tl.tensor, sifts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The places that the keys from `floor` up take among NO_KEYs, and if those are FEW at most, the keys."""
    row, places = ranking.row, tl.arange(0, FEW)
    held = _list_tokens(ranking, floor, None, sifts, FEW, CHUNK // 2)
    keys = _read_listed(row, places, tl.where(held <= FEW, held, 0))
    keys = tl.where(keys >= floor, keys, NO_KEY)
    tl.store(candidates(row) + places, keys)
    tl.store(row.scratch + FEW_LOGITS + places, key_value(keys).to(tl.int32, bitcast=True))
    tl.debug_barrier()
    return held, keys


@triton.jit(noinline=True)
def gather_many(ranking: Ranking, low: tl.tensor, high: tl.tensor, sifts: tl.tensor) -> tl.tensor:
    """The places that the keys from `low` to `high` take. If MAX_CANDIDATES at most, they are stored."""
    tl.debug_barrier()
    held = _list_tokens(ranking, low, high, sifts, MAX_CANDIDATES, CHUNK)
    start = 0
    while (held <= MAX_CANDIDATES) & (held > start):
        places = start + tl.arange(0, WIDE_TILE)
        keys = _read_listed(ranking.row, places, held)
        tl.store(candidates(ranking.row) + places, tl.where((keys >= low) & (keys <= high), keys, NO_KEY))
        start += WIDE_TILE
    tl.debug_barrier()
    return held

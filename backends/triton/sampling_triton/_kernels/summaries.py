"""What the scan's summaries tell about a row, and which chunks they say are worth reading again."""

from typing import NamedTuple

import triton
import triton.language as tl

from .layout import CHUNK, CHUNK_HASH, CHUNK_LIST, SCAN_HASHES
from .numerics import (
    CHUNK_WEIGHT_ONE,
    INF,
    LOWEST_KEY,
    NO_KEY,
    WEIGHT_ONE,
    as_float,
    key_token,
    key_value,
    log_weight,
    make_key,
    noise_ceiling,
    ordered,
)
from .row import Row, array, read_chunks

# Summaries are read SEGMENT at a time, shared among THREADS: all at once, up to a vocabulary of 131,072.
SEGMENT = tl.constexpr(4096)
THREADS = tl.constexpr(256)
GROUPS = tl.constexpr(128)
# Listed chunks are read again TILE at a time.
TILE = tl.constexpr(64)


class Ranking(NamedTuple):
    """One distribution over a row: the raw one, or the one that is drawn from."""

    row: Row
    bests: tl.tensor  # the array of each chunk's best logit
    best: tl.tensor
    scale: tl.tensor


@triton.jit
def segment_chunks(start: tl.tensor) -> tl.tensor:
    """The hint keeps loads narrow, so that each thread has a row of these to itself and sums it alone."""
    firsts = tl.multiple_of(start + tl.arange(0, THREADS), 1)
    return firsts[:, None] + tl.arange(0, SEGMENT // THREADS)[None, :] * THREADS


@triton.jit
def read_bests(row: Row, bests: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    return as_float(tl.load(bests + chunks, mask=chunks < row.pitch, other=-0x800000))


@triton.jit
def group_bests(row: Row, bests: tl.tensor) -> tl.tensor:
    """The best logit of each of GROUPS disjoint sets of chunks.

    A group takes chunks from all over the row, since a model's likely tokens crowd at low ids.
    """
    found = tl.full((THREADS,), -INF, tl.float32)
    start = 0
    while start < row.pitch:
        found = tl.maximum(found, tl.max(read_bests(row, bests, segment_chunks(start)), 1))
        start += SEGMENT
    return tl.max(tl.reshape(found, (GROUPS, THREADS // GROUPS)), 1)


@triton.jit
def top_k_floor(ranking: Ranking, groups: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A key that the first k tokens all reach, and usually not many more.

    If k disjoint sets each hold a logit of at least x, so does the k-th token.
    """
    if k <= GROUPS:
        reached = tl.sum((groups[:, None] >= groups[None, :]).to(tl.int32), 0)
        floor = ordered(tl.max(tl.where(reached >= k, groups, -INF))).to(tl.int64)
    else:
        # The sets are the chunks themselves. Sixteen leading bits make a close enough floor.
        floor = tl.full((), -(2**31), tl.int64)
        step = tl.full((), 2**31, tl.int64)
        while (step >= 2**16) & (k <= ranking.row.pitch):
            hits = tl.zeros((THREADS,), tl.int32)
            start = 0
            while start < ranking.row.pitch:
                bests = read_bests(ranking.row, ranking.bests, segment_chunks(start))
                hits += tl.sum((ordered(bests) >= (floor + step).to(tl.int32)).to(tl.int32), 1)
                start += SEGMENT
            floor += tl.where(tl.sum(hits) >= k, step, 0)
            step >>= 1
    return tl.maximum(floor << 32, LOWEST_KEY)


@triton.jit
def total_weight(ranking: Ranking, weights: tl.tensor) -> tl.tensor:
    """The weight of the whole row, from the scan's weight of each chunk."""
    sums = tl.zeros((THREADS,), tl.int64)
    start = 0
    while start < ranking.row.pitch:
        chunks = segment_chunks(start)
        own = tl.load(weights + chunks, mask=chunks < ranking.row.pitch, other=0).to(tl.float32)
        lead = log_weight(read_bests(ranking.row, ranking.bests, chunks), ranking.best, ranking.scale)
        sums += tl.sum((own * (WEIGHT_ONE / CHUNK_WEIGHT_ONE) * tl.exp(lead)).to(tl.int64), 1)
        start += SEGMENT
    return tl.sum(sums)


@triton.jit
def score_ceilings(ranking: Ranking, chunks: tl.tensor, floor: tl.tensor, log_min_p: tl.tensor) -> tl.tensor:
    """More than any score in each chunk; -inf if no token there can reach `floor` and min-p."""
    row = ranking.row
    bests = read_bests(row, ranking.bests, chunks)
    hashed = (chunks < row.pitch) & ((row.flags & SCAN_HASHES) != 0)
    least_hash = tl.load(array(row, CHUNK_HASH) + chunks, mask=hashed, other=0)
    lead = log_weight(bests, ranking.best, ranking.scale)
    reaches = (make_key(bests, chunks * CHUNK) >= floor) & (lead >= log_min_p)
    return tl.where(reaches, lead + noise_ceiling(least_hash), -INF)


@triton.jit
def extend_list(row: Row, listed: tl.tensor, chunks: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Add the wanted chunks to a list of length `listed`, and return its new length."""
    ones = wanted.to(tl.int32)
    per_thread = tl.sum(ones, 1)
    places = (listed + tl.cumsum(per_thread, 0) - per_thread - 1)[:, None] + tl.cumsum(ones, 1)
    tl.store(array(row, CHUNK_LIST) + places, chunks, mask=wanted)
    return listed + tl.sum(per_thread)


@triton.jit
def list_chunks(ranking: Ranking, floor: tl.tensor, log_min_p: tl.tensor) -> tl.tensor:
    """List the chunks that may hold a token that reaches `floor` and min-p, and return how many."""
    tl.debug_barrier()
    listed = 0
    start = 0
    while start < ranking.row.pitch:
        chunks = segment_chunks(start)
        bests = read_bests(ranking.row, ranking.bests, chunks)
        wanted = make_key(bests, chunks * CHUNK) >= floor
        if log_min_p > -INF:
            wanted &= log_weight(bests, ranking.best, ranking.scale) >= log_min_p
        listed = extend_list(ranking.row, listed, chunks, wanted)
        start += SEGMENT
    tl.debug_barrier()
    return listed


@triton.jit
def read_listed(row: Row, start: tl.tensor, listed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits and ids of TILE listed chunks."""
    places = start + tl.arange(0, TILE)[:, None]
    chunks = tl.load(array(row, CHUNK_LIST) + places, mask=places < listed, other=0)
    values, tokens = read_chunks(row, chunks, places < listed)
    return values, tokens


@triton.jit
def read_keys(row: Row, chunk: tl.tensor) -> tl.tensor:
    """The keys of one chunk."""
    chunks = tl.zeros((1, 1), tl.int32) + chunk
    values, tokens = read_chunks(row, chunks, chunks < row.pitch)
    return make_key(values, tokens)


@triton.jit
def leading_chunk(row: Row, bests: tl.tensor) -> tl.tensor:
    """The first chunk that has the highest entry in `bests`."""
    found = tl.full((THREADS,), NO_KEY, tl.int64)
    start = 0
    while start < row.pitch:
        chunks = segment_chunks(start)
        found = tl.maximum(found, tl.max(make_key(read_bests(row, bests, chunks), chunks), 1))
        start += SEGMENT
    leader = tl.max(found)
    return tl.where(key_value(leader) > -INF, key_token(leader), 0)

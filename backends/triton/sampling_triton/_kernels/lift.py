"""Lifts the ban on stop ids from a row that has nothing else left (2.9).

That a row is empty is known only after the scan. The program that finds it so gives the row its own bans, in
which the stop ids are allowed. Every other token is still -inf, so only the stop ids' blocks change.
"""

import triton
import triton.language as tl

from .history import load_stop_ids, write_own_bans
from .layout import BLOCK_BEST, BLOCK_CHUNKS, CHUNK, CHUNK_BEST, MAX_BLOCKS, MIN_TOKENS, MOVING_BANS
from .numerics import INF
from .row import Row, scratch_array, with_own_bans
from .scan import store_block, summarise_in_parts
from .summaries import Ranking, best_of_blocks


@triton.jit
def bans_stop_ids(row: Row, output_length: tl.tensor) -> tl.tensor:
    return ((row.flags & MOVING_BANS) != 0) & (output_length < tl.load(row.slot + MIN_TOKENS))


@triton.jit
def allow_stop_ids(row: Row) -> None:
    """The row must have its own bans."""
    write_own_bans(row, tl.zeros_like(row.chunk_count), row.chunk_count, ALLOWS_STOP_IDS=True)


@triton.jit(noinline=True)
def _scan_again_with_stop_ids(row: Row, scale: tl.tensor, stream: tl.tensor) -> None:
    allow_stop_ids(row)
    stop_ids = load_stop_ids(row.slot)
    blocks = tl.where(stop_ids >= 0, stop_ids // (BLOCK_CHUNKS * CHUNK), MAX_BLOCKS)
    block = tl.min(blocks)
    while block < MAX_BLOCKS:
        bests, weights = summarise_in_parts(row, block * BLOCK_CHUNKS, scale, stream)
        store_block(row, block, bests, weights, tl.zeros_like(bests), scale)
        block = tl.min(tl.where(blocks > block, blocks, MAX_BLOCKS))
    tl.debug_barrier()


@triton.jit
def rank_row(
    row: Row, scale: tl.tensor, stream: tl.tensor, output_length: tl.tensor, YIELDS: tl.constexpr
) -> tuple[Ranking, tl.tensor]:
    """The distribution that a scanned row is drawn from, and whether the row has a NaN."""
    best, has_nan = best_of_blocks(row, BLOCK_BEST)
    if YIELDS:
        lifts = (best == -INF) & bans_stop_ids(row, output_length)
        row = with_own_bans(row, lifts)
        if lifts:
            _scan_again_with_stop_ids(row, scale, stream)
            best = best_of_blocks(row, BLOCK_BEST)[0]
    return Ranking(row, scratch_array(row, CHUNK_BEST), best, scale), has_nan

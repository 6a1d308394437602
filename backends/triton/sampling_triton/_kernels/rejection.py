"""Rejection sampling (8.2): it accepts a position's next draft, or draws the token that replaces it.

p and q are both multiplied by p's total weight here, which moves all scores alike. A token's residual is then
at most its weight. So a chunk's best logit and its highest noise bound its scores, and few chunks are read.
"""

import triton
import triton.language as tl

from .adjust import read_chunks, read_tokens
from .distribution import Distribution, distribution_of, kept_weights
from .drafted import ACCEPTANCE_ID, RESIDUAL_IDS, Draft
from .filters import Drawn, Filters
from .keys import NO_KEY, key_token, key_value, make_key
from .layout import BLOCK_BEST, CHUNK_SCORE_BOUND
from .lists import list_segment, listed_chunks
from .noise import noise, uniform
from .numerics import INF, as_float
from .row import load_logits, scratch_array
from .summaries import SEGMENT, Ranking, best_of_blocks, may_reach, read_bests, read_segment, row_weight
from .weights import WEIGHT_ONE, log_weight

CHUNKS_PER_ROUND = tl.constexpr(32)
# No float32 residual has a lower score than this, whatever its noise.
LEAST_SCORE = tl.constexpr(-128.0)


@triton.jit
def _q_of(draft: Draft, q: Distribution, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = load_logits(draft.row.logits, tokens, mask).to(tl.float32)
    return tl.where(draft.scale == 0, values, tl.exp(log_weight(values, q.best, draft.scale)) / q.total)


@triton.jit
def _list_contenders(ranking: Ranking, p: Distribution, draft: Draft, least: tl.tensor) -> tl.tensor:
    """List the chunks that may hold a kept token with a score of `least` or more. Returns their number."""
    row, length, start = ranking.row, 0, 0
    tl.debug_barrier()
    while start < row.chunk_count:
        bests = read_bests(row, ranking.chunk_bests, start)
        noises = as_float(read_segment(row, scratch_array(draft.row, CHUNK_SCORE_BOUND), start, 0))
        bounds = log_weight(bests, p.best, ranking.scale) + noises
        length = list_segment(
            row, length, row.chunk_count, start, may_reach(bests, start, p.floor) & (bounds >= least)
        )
        start += SEGMENT
    tl.debug_barrier()
    return length


@triton.jit
def _draw_replacement(
    ranking: Ranking, p: Distribution, draft: Draft, q: Distribution, stream: tl.tensor
) -> tl.tensor:
    """The token with the highest score among those with a residual, or -1 if there is none.

    Each round scores the chunks that may reach some score. That starts near where the winner's usually lies,
    and is lowered until a token does reach it.
    """
    row, winner = ranking.row, tl.full((), NO_KEY, tl.int64)
    start_score, drop = tl.log(p.total) + 1.0, tl.full((), 2.0, tl.float32)
    reached = tl.full((), INF, tl.float32)
    while (key_value(winner) < reached) & (reached > LEAST_SCORE):
        reached = tl.maximum(start_score - drop, key_value(winner))
        length, start = _list_contenders(ranking, p, draft, reached), 0
        while length > start:
            chunks = listed_chunks(row, start + tl.arange(0, CHUNKS_PER_ROUND), length)[:, None]
            values, tokens = read_chunks(row, chunks, chunks >= 0)
            weights = kept_weights(p, ranking.scale, values, tokens)
            residuals = weights - _q_of(draft, q, tokens, chunks >= 0) * p.total
            scores = tl.log(residuals) + noise(stream, tokens + RESIDUAL_IDS)
            keys = tl.where((weights > 0) & (residuals > 0), make_key(scores, tokens), NO_KEY)
            winner = tl.maximum(winner, tl.max(keys))
            start += CHUNKS_PER_ROUND
        drop *= 2
    return tl.where(winner == NO_KEY, -1, key_token(winner))


@triton.jit(noinline=True)
def judge(
    ranking: Ranking, filters: Filters, drawn: Drawn, draft: Draft, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The token that the position emits, and 1 if its draft is rejected. `drawn` has the token of a step."""
    q_best, is_broken = best_of_blocks(draft.row, BLOCK_BEST)
    q_total = tl.full((), 1.0, tl.float32)
    if draft.scale != 0:
        q_ranking = Ranking(draft.row, ranking.chunk_bests, q_best, draft.scale)
        q_total = row_weight(q_ranking, BLOCK_BEST).to(tl.float32) * (1 / WEIGHT_ONE)
    q, tokens = Distribution(drawn.floor, q_best, q_total), tl.zeros((1,), tl.int32) + draft.token
    q_draft = tl.max(_q_of(draft, q, tokens, tokens >= 0))
    token, is_rejected = drawn.token, 0
    if ~is_broken & (tl.abs(q_best) < INF) & (q_draft > 0):
        p = distribution_of(ranking, filters, drawn)
        values = read_tokens(ranking.row, tokens >> 5, tokens & 31, tokens >= 0)
        weight = tl.max(kept_weights(p, ranking.scale, values, tokens))
        # A quotient, because u times a tiny q could round to 0.
        if uniform(stream, tl.full((), ACCEPTANCE_ID, tl.int32)) < tl.div_rn(weight, q_draft * p.total):
            token = draft.token
        else:
            replacement, is_rejected = _draw_replacement(ranking, p, draft, q, stream), 1
            token = tl.where(replacement >= 0, replacement, token)
    return token, is_rejected

"""A row's filters (section 3), as floors and as a limit on the weight."""

from typing import NamedTuple

import triton
import triton.language as tl

from .keys import to_order
from .layout import LOG_MIN_P, MIN_P_AFTER_TOP_P, MIN_P_HALF_GAP, TOP_K, TOP_P_CUT
from .numerics import INF, as_float
from .summaries import Ranking
from .weights import log_weight


class Filters(NamedTuple):
    top_k: tl.tensor  # 0 is off
    top_p_cut: tl.tensor  # 1 is off
    log_min_p: tl.tensor  # -inf is off


class Drawn(NamedTuple):
    """A draw's token, and what it learned about the filters, which processed logprobs need again."""

    token: tl.tensor  # -1 until one is found
    # The floor of top-k and min-p, which top-p may have raised part of the way. For a top-k up to
    # MAX_GATHERED_K, all ties with the k-th token reach it.
    floor: tl.tensor
    weight_limit: tl.tensor  # as `top_p_limit` gives it


@triton.jit
def load_filters(slot: tl.tensor) -> Filters:
    return Filters(
        top_k=tl.load(slot + TOP_K),
        top_p_cut=as_float(tl.load(slot + TOP_P_CUT)),
        log_min_p=as_float(tl.load(slot + LOG_MIN_P)),
    )


@triton.jit
def top_p_limit(filters: Filters, total: tl.tensor) -> tl.tensor:
    """Top-p keeps a token while the weight before it is under this. It is never 0, so the first stays."""
    return tl.maximum((total.to(tl.float32) * filters.top_p_cut).to(tl.int64), 1)


@triton.jit
def apply_min_p(
    ranking: Ranking, filters: Filters, best: tl.tensor, top_k_floor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the floor of top-k and min-p together, and the floor from which top-p sums the weights.

    The two differ under the conventions that apply min-p after top-p (section 9).
    """
    floor = top_k_floor
    if filters.log_min_p > -INF:
        # This is the logit whose weight is min_p. If rounding left it too light, the next float is taken.
        least = tl.minimum((best * 0.5 + as_float(tl.load(ranking.row.slot + MIN_P_HALF_GAP))) * 2.0, best)
        rounded_down = (log_weight(least, best, ranking.scale) < filters.log_min_p) & (least < best)
        floor = tl.maximum(floor, (to_order(least).to(tl.int64) + rounded_down.to(tl.int64)) << 32)
    return floor, tl.where((ranking.row.flags & MIN_P_AFTER_TOP_P) != 0, top_k_floor, floor)

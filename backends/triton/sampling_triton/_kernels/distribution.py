"""The distribution that a row is drawn from (6.2). A draw does without it, but 8.2 and `probs_out` cannot."""

from typing import NamedTuple

import triton
import triton.language as tl

from .adjust import read_key
from .cutoff import kept_floor
from .filters import Drawn, Filters
from .keys import HIGHEST_KEY, make_key
from .layout import BLOCK_BEST, DRAWN_FROM, GREEDY, SCAN_WEIGHTS
from .measure import measure
from .numerics import INF, as_float
from .row import Row
from .summaries import Ranking, row_weight
from .weights import WEIGHT_ONE, log_weight


class Distribution(NamedTuple):
    floor: tl.tensor  # Just the kept tokens reach it.
    best: tl.tensor
    total: tl.tensor  # the kept tokens' weight as a float, where the best weighs 1


@triton.jit
def weigh_kept(ranking: Ranking, filters: Filters, drawn: Drawn) -> tuple[tl.tensor, tl.tensor]:
    """The floor of all filters, and the weight that reaches it. The row may not have UPPER_BOUNDS."""
    floor = kept_floor(ranking, filters, drawn)
    if (filters.top_p_cut == 1) & ((ranking.row.flags & SCAN_WEIGHTS) != 0):
        total = row_weight(ranking, BLOCK_BEST)
    else:
        total = measure(ranking, floor, BY_WEIGHT=True)
    return floor, total


@triton.jit(noinline=True)
def distribution_of(ranking: Ranking, filters: Filters, drawn: Drawn) -> Distribution:
    """That of a row which is not empty, and was opened `for_weighing`."""
    floor, total = read_key(ranking.row, drawn.token), tl.full((), WEIGHT_ONE, tl.float32).to(tl.int64)
    if ((ranking.row.flags & GREEDY) == 0) & (ranking.best < INF):
        floor, total = weigh_kept(ranking, filters, drawn)
    return Distribution(floor, ranking.best, total.to(tl.float32) * (1 / WEIGHT_ONE))


@triton.jit
def no_distribution() -> Distribution:
    return Distribution(
        tl.full((), HIGHEST_KEY, tl.int64), tl.zeros((), tl.float32), tl.full((), 1, tl.float32)
    )


@triton.jit
def kept_weights(p: Distribution, scale: tl.tensor, values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """These tokens' probabilities times `p.total`."""
    weights = tl.where(p.best == INF, 1.0, tl.exp(log_weight(values, p.best, scale)))
    return tl.where(make_key(values, tokens) >= p.floor, weights, 0.0)


@triton.jit
def store_distribution(row: Row, p: Distribution) -> None:
    words = row.scratch + DRAWN_FROM
    tl.store(words.to(tl.pointer_type(tl.int64)), p.floor)
    tl.store(words + 2, p.best.to(tl.int32, bitcast=True))
    tl.store(words + 3, p.total.to(tl.int32, bitcast=True))


@triton.jit
def load_distribution(row: Row) -> Distribution:
    words = row.scratch + DRAWN_FROM
    floor = tl.load(words.to(tl.pointer_type(tl.int64)))
    return Distribution(floor, as_float(tl.load(words + 2)), as_float(tl.load(words + 3)))

"""Draws among gathered candidates, without sorting them.

A reduction across a program's threads costs far more than the arithmetic within each, so the steps here make
one reduction answer two questions wherever they can.
"""

import triton
import triton.language as tl

from .filters import Drawn, Filters, apply_min_p, top_p_limit
from .keys import LOWEST_KEY, NO_KEY, from_order, key_token, key_value, make_key, orders_of
from .layout import FEW, MAX_CANDIDATES
from .noise import noise
from .numerics import INF, INT32_MIN
from .summaries import Ranking
from .warps import highest_key, total_of
from .weights import fixed_weight, log_weight

# A *tally* is an int64 with a number of candidates from this bit up and their weight below it, so that one
# sum both counts and weighs. The weight cannot carry into the count: 2^11 candidates of 2^40 weigh 2^51.
COUNT_SHIFT = tl.constexpr(52)
ONE_CANDIDATE = tl.constexpr(2**COUNT_SHIFT.value)
WEIGHT_BITS = tl.constexpr(ONE_CANDIDATE.value - 1)


@triton.jit
def _best_logit_and_kth_floor(keys: tl.tensor, in_top_k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The candidates' best logit, and the floor that the k-th of them and all its ties reach.

    Inverting an integer's bits reverses its order and cannot overflow. So the lowest order in the top k is
    found as the highest inverted one, in the same reduction as the best.
    """
    orders = orders_of(keys)
    inverted = tl.where(in_top_k & (keys > NO_KEY), ~orders, INT32_MIN)
    best_order, inverted_kth = tl.split(tl.max(tl.join(orders, inverted), 0))
    return from_order(best_order), tl.maximum((~inverted_kth).to(tl.int64) << 32, LOWEST_KEY)


@triton.jit
def _log_weights_from(floor: tl.tensor, keys: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(keys >= floor, log_weight(key_value(keys), best, scale), -INF)


@triton.jit
def _tallies_from(floor: tl.tensor, keys: tl.tensor, log_weights: tl.tensor) -> tl.tensor:
    return tl.where(keys >= floor, fixed_weight(log_weights) + ONE_CANDIDATE, 0)


@triton.jit
def _count_in(tally: tl.tensor) -> tl.tensor:
    """A count of 2^11 lands on the sign bit, which the shift spreads, so the count is masked."""
    return (tally >> COUNT_SHIFT) & 0xFFF


@triton.jit
def _score_keys_from(
    floor: tl.tensor, keys: tl.tensor, log_weights: tl.tensor, stream: tl.tensor
) -> tl.tensor:
    """Keys that order the candidates by score (4.2), and that also tell where each lies in the list.

    In place of the token id stands `id * MAX_CANDIDATES + place`. That still sends equal scores to the lower
    id, and it fits in 31 bits, since ids are under 2^20.
    """
    ids_with_places = key_token(keys) * MAX_CANDIDATES + tl.arange(0, keys.shape[0])
    return tl.where(
        keys >= floor, make_key(log_weights + noise(stream, key_token(keys)), ids_with_places), NO_KEY
    )


@triton.jit
def _sum_tallies(tallies: tl.tensor) -> tl.tensor:
    return total_of(tallies) if tallies.shape[0] == FEW else tl.sum(tallies)


@triton.jit
def _find_kept_winner(
    filters: Filters,
    keys: tl.tensor,
    score_keys: tl.tensor,
    tallies: tl.tensor,
    surplus_ties: tl.tensor,
    weight_limit: tl.tensor,
) -> tl.tensor:
    """Take winners until one is kept, as draw.py explains. The tally before a winner tells whether it is."""
    token = -1
    while token < 0:
        id_with_place = key_token(highest_key(score_keys) if keys.shape[0] == FEW else tl.max(score_keys))
        token = id_with_place // MAX_CANDIDATES
        if (filters.top_p_cut < 1) | (surplus_ties > 0):
            place = tl.zeros(keys.shape, tl.int32) + (id_with_place & (MAX_CANDIDATES - 1))
            is_before = keys > tl.gather(keys, place, 0)
            score_keys, before = (
                tl.where(is_before, score_keys, NO_KEY),
                _sum_tallies(tl.where(is_before, tallies, 0)),
            )
            in_nucleus = ((before & WEIGHT_BITS) < weight_limit) | (filters.top_p_cut == 1)
            token = tl.where(in_nucleus & (before >> COUNT_SHIFT < filters.top_k), token, -1)
    return token


@triton.jit
def draw_among(
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
    keys: tl.tensor,  # the list of candidates, which holds every token that reaches some floor
    in_top_k: tl.tensor,  # where a candidate is among the first k, or ties with the k-th
    is_complete: tl.tensor,  # whether the caller knows that every kept token is a candidate
) -> Drawn:
    """Draw under a top-k. This fails if a kept token may be missing, as the candidates are fewer than k."""
    best, top_k_floor = _best_logit_and_kth_floor(keys, in_top_k)
    floor, summed_floor = apply_min_p(ranking, filters, best, top_k_floor)
    log_weights = _log_weights_from(summed_floor, keys, best, ranking.scale)
    tallies = _tallies_from(top_k_floor, keys, log_weights)
    score_keys = _score_keys_from(floor, keys, log_weights, stream)
    tally = _sum_tallies(tallies)
    surplus_ties, weight = _count_in(tally) - filters.top_k, tally & WEIGHT_BITS
    # The candidates past the k-th tie with it, so each weighs the same, and it does not matter which they
    # are: taking their weight off leaves exactly that of the first k.
    tie_weight = fixed_weight(_log_weights_from(summed_floor, top_k_floor, best, ranking.scale))
    token, weight_limit = -1, top_p_limit(filters, weight - tl.maximum(surplus_ties, 0) * tie_weight)
    if is_complete | (surplus_ties >= 0):
        token = _find_kept_winner(filters, keys, score_keys, tallies, surplus_ties, weight_limit)
    return Drawn(token, floor, weight_limit)

"""The last kernel for trees, which follows each request's run once every node has drawn (8.1)."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .arguments import Outputs, Rows, Slots, Trees
from .bans import update_moving_bans
from .batch import PAST_L1, program_of_row, slot_at, slot_of
from .history import append_tokens
from .layout import FLAGS, IDLE, LOGPROBS, NAN
from .numerics import INF, INT32_MAX
from .recent import load_end
from .trees import inputs_of, parents_of, rows_of_tree

# A program is one warp, which follows a run without any barrier. It takes this many nodes at a time.
NODES = tl.constexpr(32)


@triton.jit
def _emit(
    outputs: Outputs,
    draws: Outputs,
    trees: Trees,
    first_row: tl.tensor,
    node_count: tl.tensor,
    slot: tl.tensor,
    slots: Slots,
    OVERLAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store and append the tokens of one run. Returns its status and its length.

    A node comes after its parent, so one pass over the nodes meets the run's in their order.
    """
    first_place, end, flags = (
        tl.program_id(0).to(tl.int64) * trees.max_length,
        load_end(slot),
        tl.load(slot + FLAGS),
    )
    last_node, depth, emitted, status, start = 0, 0, 0, 0, 0
    while node_count > start:
        nodes = start + tl.arange(0, NODES)
        parents = parents_of(trees, first_row, nodes, nodes < node_count)
        inputs = inputs_of(trees, first_row, nodes, nodes < node_count)
        if OVERLAPS:
            gdc_wait()  # All of the above can run beside the scan and the finish, which write none of it.
        tokens = tl.load(draws.tokens + first_row + nodes, mask=nodes < node_count, cache_modifier=PAST_L1)
        statuses = tl.load(
            draws.statuses + first_row + nodes, mask=nodes < node_count, cache_modifier=PAST_L1
        )
        above = first_row + parents
        parent_tokens = tl.load(draws.tokens + above, mask=parents >= 0, other=0, cache_modifier=PAST_L1)
        parent_statuses = tl.load(
            draws.statuses + above, mask=parents >= 0, other=IDLE, cache_modifier=PAST_L1
        )
        is_drawn = (parent_statuses <= NAN) & (parent_tokens == inputs)
        parents = tl.where(is_drawn, parents, -1)

        depths = tl.where(nodes == 0, 0, -1)  # Nodes that the run does not reach keep their -1.
        child = tl.min(tl.where(parents == last_node, nodes, INT32_MAX))
        while (child != INT32_MAX) & (trees.max_length > depth + 1):
            last_node, depth = child, depth + 1
            depths = tl.where(nodes == child, depth, depths)
            child = tl.min(tl.where(parents == last_node, nodes, INT32_MAX))
        status = tl.maximum(status, tl.max(tl.where(depths >= 0, statuses, 0)))
        emits = (depths >= 0) & (statuses <= NAN)
        tl.store(outputs.tokens + first_place + depths, tokens, mask=emits)
        tl.store(outputs.reached + first_place + depths, first_row + nodes, mask=emits)
        count = depth + (status <= NAN).to(tl.int32) - emitted
        end = append_tokens(slot, slots, end, tokens.to(tl.int32), depths - emitted, emits, count)
        emitted += count
        start += NODES
    update_moving_bans(slot, slots, flags, end)
    return status, emitted


@triton.jit
def _fill(targets: tl.tensor, count: tl.tensor, blank: tl.constexpr) -> None:
    """Blank this request's `count` entries."""
    count, start = count.to(tl.int64), tl.zeros((), tl.int64)
    while count > start:
        entries = start + tl.arange(0, NODES)
        tl.store(targets + tl.program_id(0) * count + entries, blank, mask=entries < count)
        start += NODES


@triton.jit
def _blank(outputs: Outputs, max_length: tl.tensor) -> None:
    _fill(outputs.tokens, max_length, -1)
    _fill(outputs.reached, max_length, -1)
    if outputs.has_reports != 0:
        _fill(outputs.logprobs, max_length, -INF)
        _fill(outputs.ranks, max_length, 0)
        _fill(outputs.top_ids, max_length.to(tl.int64) * outputs.max_logprobs, -1)
        _fill(outputs.top_logprobs, max_length.to(tl.int64) * outputs.max_logprobs, -INF)
    tl.debug_barrier()


@triton.jit
def _copy_reports(
    targets: tl.tensor,  # [requests, max_length, width]
    sources: tl.tensor,  # [rows, width]
    width: tl.tensor,
    outputs: Outputs,
    first_place: tl.tensor,
    emitted: tl.tensor,
) -> None:
    """Give each place of this request's run what its row has reported."""
    count, start = emitted.to(tl.int64) * width, tl.zeros((), tl.int64)
    while count > start:
        entries = start + tl.arange(0, NODES)
        rows = tl.load(outputs.reached + first_place + entries // width, mask=entries < count, other=0)
        pointers = sources + rows.to(tl.int64) * width + entries % width
        values = tl.load(pointers, mask=entries < count, cache_modifier=PAST_L1)
        tl.store(targets + first_place * width + entries, values, mask=entries < count)
        start += NODES


@triton.jit
def follow(
    outputs: Outputs, draws: Outputs, trees: Trees, rows: Rows, slots: Slots, OVERLAPS: tl.constexpr
) -> None:
    """The grid is (requests,). `draws` are what `finish` has written for each row of logits."""
    if OVERLAPS:
        gdc_launch_dependents()
    request = tl.program_id(0)
    # Blanking every place now costs nothing, since the finish still runs.
    _blank(outputs, trees.max_length)
    first_row, node_count = rows_of_tree(trees, request)
    slot_number = slot_of(rows, slots, program_of_row(request))
    status, emitted = tl.full((), IDLE, tl.int32), tl.zeros((), tl.int32)
    if (slot_number >= 0) & (node_count > 0):
        slot = slot_at(slots, slot_number)
        has_logprobs = tl.load(slot + LOGPROBS) >= 0
        status, emitted = _emit(outputs, draws, trees, first_row, node_count, slot, slots, OVERLAPS)
        if has_logprobs:
            first_place, top = request.to(tl.int64) * trees.max_length, outputs.max_logprobs
            _copy_reports(outputs.logprobs, draws.logprobs, 1, outputs, first_place, emitted)
            _copy_reports(outputs.ranks, draws.ranks, 1, outputs, first_place, emitted)
            _copy_reports(outputs.top_ids, draws.top_ids, top, outputs, first_place, emitted)
            _copy_reports(outputs.top_logprobs, draws.top_logprobs, top, outputs, first_place, emitted)
    elif OVERLAPS:
        gdc_wait()  # Without this, the next launch could start while the finish still runs.
    tl.store(outputs.statuses + request, status)
    tl.store(outputs.lengths + request, emitted)

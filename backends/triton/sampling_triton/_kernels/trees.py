"""How a program finds its place in the trees of `verify_packed` (8.1).

The host does not know how large a tree is, so there is a program for each row of logits. It draws as
`propose` would, with the drafts that lead to its row as pending tokens. A *node* is a row, counted from the
root of its tree.
"""

import triton
import triton.language as tl

from .arguments import Pending, Trees
from .batch import Program, load_integers
from .numerics import as_mask

# A program of the scan has this many threads, so each looks at one request.
REQUESTS_SEARCHED = tl.constexpr(128)


@triton.jit
def _own_rows(trees: Trees, requests: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the requests' rows start and end, judged by their own two offsets. Both are 0 for bad ones."""
    places, is_there = requests.to(tl.int64) * trees.offset_stride, as_mask(requests < trees.request_count)
    first = load_integers(trees.offsets, places, trees.offset_words, is_there)
    end = load_integers(trees.offsets, places + trees.offset_stride, trees.offset_words, is_there)
    is_sound = (first >= 0) & (first < end) & (end <= trees.row_count)
    return tl.where(is_sound, first, 0), tl.where(is_sound, end, 0)


@triton.jit
def rows_of_tree(trees: Trees, request: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The request's first row and its number of nodes, which is 0 if it is idle for its offsets."""
    first, end = _own_rows(trees, request)
    earlier_ends, start = tl.zeros((REQUESTS_SEARCHED,), tl.int32), 0
    while request > start:
        others = start + tl.arange(0, REQUESTS_SEARCHED)
        earlier_ends = tl.maximum(earlier_ends, tl.where(others < request, _own_rows(trees, others)[1], 0))
        start += REQUESTS_SEARCHED
    return first.to(tl.int64), tl.where(first >= tl.max(earlier_ends), end - first, 0)


@triton.jit
def _first_request_past(trees: Trees, row: tl.tensor) -> tl.tensor:
    """Trees share no rows, so only the first request that ends after a row can own it."""
    found, start = trees.request_count, 0
    while found > start:
        requests = start + tl.arange(0, REQUESTS_SEARCHED)
        found = tl.min(tl.where(_own_rows(trees, requests)[1] > row, requests, found))
        start += REQUESTS_SEARCHED
    return found


@triton.jit
def parents_of(trees: Trees, first_row: tl.tensor, nodes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Negative for a bad parent, and where `mask` is off."""
    given = load_integers(trees.parents, (first_row + nodes) * trees.parent_stride, trees.parent_words, mask)
    return tl.where(given < nodes, given, -1)


@triton.jit
def inputs_of(trees: Trees, first_row: tl.tensor, nodes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_integers(trees.inputs, (first_row + nodes) * trees.input_stride, trees.input_words, mask)


@triton.jit
def in_its_tree(trees: Trees, program: Program) -> Program:
    """The program with its request as `row`. That is all that most scans need to know."""
    request = _first_request_past(trees, program.number)
    positions, zero = tl.where(request < trees.request_count, 1, 0), tl.zeros((), tl.int32)
    return Program(
        program.number, request.to(tl.int64), program.source_row, program.position, positions, zero, zero
    )


@triton.jit
def with_path(trees: Trees, pending: Pending, program: Program) -> Program:
    """The program with the drafts that lead to its node as pending tokens, or with no positions if none do.

    The walk goes up from the node, so it writes them from the end of their room backwards. All the row's
    programs that walk write the same values.
    """
    first_row, node_count = rows_of_tree(trees, program.row.to(tl.int32))
    node = (program.number - first_row).to(tl.int32)
    node, first = tl.where(node < node_count, node, -1), trees.max_length
    while (node > 0) & (first > 1):
        first -= 1
        token = inputs_of(trees, first_row, node, as_mask(node > 0))
        node = parents_of(trees, first_row, node, as_mask(node > 0))
        tl.store(pending.start + program.number * pending.row_stride + first, token)
    tl.debug_barrier()
    positions, depth = tl.where(node == 0, 1, 0), tl.where(node == 0, trees.max_length - first, 0)
    return Program(program.number, program.row, program.source_row, program.position, positions, first, depth)

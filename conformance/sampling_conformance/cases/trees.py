"""Clause 8.1 with `parents`: trees of drafts."""

from typing import Any

import numpy as np
import torch

from sampling_core import Request, SamplingParams, Status
from sampling_core.backend import backend_of

from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._decoding import admit, assorted_requests
from ._examples import greedy
from ._expect import part_of, require_reached, require_same_bits, require_statuses, require_tokens
from ._fences import Fences
from ._graphs import recorded
from ._inputs import NAN, as_logits, bell_curve, bitmask_of, guards, ids_of, padded, strided, view_of

CASES = CaseList()

# Under this request and these logits, decoding gives 0, 1, 0, 1 and so on.
_COUNTING = greedy(frequency_penalty=1)
_LOGITS = [3, 2.5, 0]


@CASES.add("8.1", needs=Needs(features=("trees",), vocab_size=3, rows=12))
def a_run_takes_the_first_child_that_matches_and_sees_its_ancestors_alone(trial: Trial) -> None:
    shadow = trial.open(3, 3, exact=True)
    shadow.prepare_step(Request(row, _COUNTING) for row in range(3))
    logits = padded(as_logits(trial, [_LOGITS] * 12), 8)
    # In the first tree, two children of the root match, and the rows between hold tokens of other branches.
    # The second request has no rows, and the third has a run that is longer than `max_length`.
    inputs, parents = [9, 1, 0, 0, 1, 1, 1, 2, 9, 0, 1, 0], [-1, 0, 0, 0, 1, 3, 2, 2, -1, 0, 1, 2]
    result = shadow.verify_packed(logits, ids_of(inputs), ids_of([0, 8, 8, 12]), 3, parents=ids_of(parents))
    require_tokens("8.1", result, [[0, 1, 0], [-1, -1, -1], [0, 1, 0]])
    require_reached(result, [[0, 2, 6], [-1, -1, -1], [8, 9, 10]])
    shadow.apply_penalties(logits[:3])


@CASES.add(
    *("2.6", "5", "6.1", "8.1"),
    needs=Needs(features=("trees", "bitmask", "logprobs", "bad_words"), vocab_size=3, rows=7),
)
def only_the_rows_reached_give_statuses_and_logprobs(trial: Trial) -> None:
    shadow = trial.open(3, 2, exact=True)
    shadow.prepare_step([Request(0, greedy(logprobs=2, bad_words=[[0, 0]])), Request(1, greedy())])
    good, nan = [2, 1, 0], [2, 1, NAN]
    logits = as_logits(trial, [good, nan, [4, 1, 2], nan, nan, good, good])
    masks = bitmask_of([[0], [0], [0, 1, 2], [], [1], [0], []], 1)
    inputs, parents = ids_of([0, 1, 0, 1, 0, 0, 1]), ids_of([-1, 0, 0, 2, -1, 0, 0])
    result = shadow.verify_packed(logits, inputs, ids_of([0, 4, 7]), 3, masks, parents=parents)
    require_tokens("8.1", result, [[0, 2, -1], [1, -1, -1]])
    require_statuses("8.1", result, [Status.OK, Status.EMPTY])


@CASES.add("5", "8.1", needs=Needs(features=("trees",), vocab_size=3, rows=8))
def any_parents_and_offsets_are_harmless(trial: Trial) -> None:
    # The first tree's children name no parent, themselves and a later row, and its last row descends from
    # one of those. The third request would share a row with the first. The last has a parent at its root.
    hostile = [([0, 5, 4, 6, 6, 8], [-1, -1, 2, 4, 1, 0, 1, 0])]
    if trial.profile == "full":
        hostile += [([0, 9, 0, 4, 4, 8], [0, 2**32, 2**32 + 1, 0, -(2**63), 2**31, 0, 2])]
        hostile += [([4, 8, 0, 4, 2**32 + 4, 8], [-1, 0, 1, 2] * 2), ([-1, 2, 2, 3, 8, 3], [7] * 8)]
    real = as_logits(trial, [_LOGITS] * 8)
    for offsets, parents in hostile:
        with Fences() as fences:
            shadow = trial.open(3, 5, exact=True)
            shadow.prepare_step(Request(row, _COUNTING) for row in range(5))
            _, logits = view_of(shadow, torch.cat([guards(real[:1], 3), real, real[:1]]), slice(1, 9))
            _, inputs = view_of(shadow, ids_of([0] * 10), slice(1, 9))
            given = [strided(shadow, torch.tensor(each)) for each in (offsets, parents)]
            result = shadow.verify_packed(logits, inputs, given[0], 2, parents=given[1])
        fences.require_intact("verify_packed")
        if offsets is hostile[0][0]:
            require_reached(result, [[0, -1], [-1, -1], [-1, -1], [-1, -1], [6, 7]])
        shadow.apply_penalties(real[:5])


@CASES.add("5", "8.1", needs=Needs(features=("trees",), vocab_size=3, rows=2), profile="full")
def there_may_be_no_logits_or_no_requests(trial: Trial) -> None:
    shadow, logits = trial.open_slots(3, 2, exact=True), as_logits(trial, [_LOGITS] * 2)
    admit(shadow, [Request(0, greedy()), Request(1, greedy())])
    none, two = ids_of([]), ids_of([0, 0])
    result = shadow.verify_packed(logits[:0], none, ids_of([0, 0, 1]), 2, parents=none, rows=[0, 1])
    require_statuses("8.1", result, [Status.IDLE] * 2)
    require_tokens("8.1", shadow.verify_packed(logits, two, ids_of([0]), 2, parents=two, rows=[]), [])
    result = shadow.verify_packed(logits, two, ids_of([0, 2, 2]), 1, parents=two, rows=[0, 1])
    require_tokens("8.1", result, [[0], [-1]])


@CASES.add("2.6", "8.1", needs=Needs(features=("trees", "bad_words"), vocab_size=5, rows=279), profile="full")
def a_tree_may_be_deeper_than_any_pending_tokens(trial: Trial) -> None:
    shadow = trial.open(5, 2, exact=True)
    params = greedy(frequency_penalty=0.25, bad_words=[[1, 2], [0, 4, 3]], min_tokens=99, stop_token_ids=[0])
    logits = as_logits(trial, [[2, 1.5, 1, 0.5, 0]] * 279)
    shadow.prepare_step([Request("plain", params)])
    tokens = [int(shadow.step(logits[:1]).tokens[0]) for _ in range(140)]
    shadow.prepare_step([Request("tree", params)])
    # Every row on the path has a wrong child before its right one.
    inputs = [0, *(each for token in tokens[:-1] for each in ((token + 1) % 5, token))]
    parents = [-1, *(2 * depth for depth in range(139) for _ in range(2))]
    result = shadow.verify_packed(logits, ids_of(inputs), ids_of([0, 279]), 141, parents=ids_of(parents))
    require_tokens("8.1", result, [[*tokens, -1]])
    shadow.apply_penalties(logits[:1])


def _declare(mode: str, size: int) -> None:
    @CASES.add(
        *("4.5", "6.1" if mode == "raw" else "6.2", "8.1"),
        needs=Needs(features=("trees", "logprobs"), vocab_size=size, rows=56),
        variant=mode,
        profile="full",
    )
    def trees_emit_the_results_of_plain_decoding(trial: Trial) -> None:
        shadow, values = trial.open(size, 8, logprobs_mode=mode), bell_curve(trial.seed, 8, size)
        requests = assorted_requests(values, trial.seed, logprobs=5)
        by_depth = as_logits(trial, values)[:, None] + as_logits(
            trial, bell_curve(1, 8, 3, size, spread=0.25)
        )
        shadow.prepare_step(requests)
        plain = [shadow.step(by_depth[:, depth].contiguous()) for depth in range(3)]
        # These are full binary trees. Each request's path takes other turns, and all other drafts are wrong.
        depths, parents = [0, 1, 1, 2, 2, 2, 2], [-1, 0, 0, 1, 1, 2, 2]
        leaves = 3 + np.arange(8) % 4
        inputs = [
            int(plain[depths[node] - 1].tokens[row]) + (node not in (leaf, parents[leaf]))
            for row, leaf in enumerate(leaves)
            for node in range(7)
        ]
        shadow.release_all()
        shadow.prepare_step(requests)
        logits, offsets = by_depth[:, depths].flatten(0, 1), ids_of(range(0, 57, 7))
        result = shadow.verify_packed(logits, ids_of(inputs), offsets, 4, parents=ids_of(parents * 8))
        for row, depth in np.ndindex(8, 3):
            subject = f"request {row} at depth {depth}"
            require_same_bits("8.1", subject, part_of(result, row, depth), part_of(plain[depth], row))
        shadow.apply_penalties(by_depth[:, 0].contiguous())


_declare("raw", 9001)
_declare("processed", 5003)


@CASES.add(
    "4.5", "8.1", needs=Needs(features=("trees", "device_rows"), vocab_size=33, rows=8), profile="full"
)
def a_callers_graph_serves_later_trees(trial: Trial) -> None:
    shadow, fences = trial.open_slots(33, 3), Fences()
    contents = {
        "logits": as_logits(trial, [[8, 7.5, 7, *[0] * 30]] * 8),
        "inputs": ids_of([0, 1, 0, 1, 0, 0, 1, 0]),
        "parents": ids_of([-1] * 8),
        "offsets": ids_of([0] * 4),
        "rows": ids_of([-1] * 3),
    }
    buffers: dict[str, Any] = {name: shadow.sampler.from_torch(tensor) for name, tensor in contents.items()}
    shadow.verify_packed(**contents, max_length=3)
    replay = recorded(shadow, fences, lambda: shadow.sampler.verify_packed(**buffers, max_length=3))
    logprobs = 3 if offers(trial.capabilities, "logprobs") else None
    params = SamplingParams(temperature=0.1, top_p=0.9, frequency_penalty=0.4, logprobs=logprobs, seed=1)
    turns = [
        {"rows": [0, 1, 2], "offsets": [0, 5, 7, 8], "parents": [-1, 0, 0, 2, 2, -1, 0, -1]},
        {"rows": [2, 2, 0], "offsets": [0, 1, 3, 8], "parents": [-1, -1, 0, -1, 0, 0, 1, 1]},
    ]
    for turn in turns:
        admit(shadow, (Request(slot, params) for slot in range(3)))
        for name, values in turn.items():
            backend_of(shadow.sampler).copy_into(shadow.sampler.from_torch(ids_of(values)), buffers[name])
        for _ in range(2):
            held = {name: shadow.sampler.to_torch(buffer) for name, buffer in buffers.items()}
            shadow.check_packed(replay(), **held, max_length=3)
    fences.require_intact("a recorded verify_packed")

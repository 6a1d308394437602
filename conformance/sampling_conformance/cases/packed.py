"""Clause 8.1: chains of any lengths, end to end in one tensor of logits."""

import itertools
from typing import Any

import numpy as np
import torch

from sampling_core import Request, SamplingParams, Status

from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._decoding import admit, assorted_requests
from ._examples import greedy
from ._expect import part_of, require_reached, require_same_bits, require_statuses, require_tokens
from ._fences import Fences
from ._graphs import recorded
from ._inputs import INF, NAN, as_logits, bell_curve, bitmask_of, guards, ids_of, padded, strided, view_of

CASES = CaseList()

_PACKED = ("verify_packed",)


@CASES.add("8", "8.1", needs=Needs(features=_PACKED, vocab_size=3, rows=10))
def chains_of_any_lengths_see_their_own_drafts(trial: Trial) -> None:
    shadow = trial.open(3, 5, exact=True)
    counting = greedy(frequency_penalty=1)
    shadow.prepare_step(Request(row, counting) for row in range(5))
    logits = padded(as_logits(trial, [[3, 2.5, 0]] * 10), 8)
    # Every request would draw 0, 1, 0, 1. The first has no draft, though the next row's input is its token.
    # The second has no rows, the third has more than `max_length`, and the fourth's second draft is wrong.
    inputs, offsets = ids_of([2, 0, 0, 1, 0, 2, 0, 2, -1, 0]), ids_of([0, 1, 1, 5, 8, 10])
    result = shadow.verify_packed(logits, inputs, offsets, 3)
    require_tokens("8.1", result, [[0, -1, -1], [-1, -1, -1], [0, 1, 0], [0, 1, -1], [0, 1, -1]])
    require_reached(result, [[0, -1, -1], [-1, -1, -1], [1, 2, 3], [5, 6, -1], [8, 9, -1]])
    shadow.apply_penalties(logits[:5])


@CASES.add(
    "2.6", "5", "6.1", "8.1", needs=Needs(features=(*_PACKED, "bitmask", "logprobs"), vocab_size=3, rows=7)
)
def each_row_has_its_own_bitmask_and_status(trial: Trial) -> None:
    shadow = trial.open(3, 3, exact=True)
    shadow.prepare_step(Request(row, greedy(logprobs=2)) for row in range(3))
    good, nan = [2, 1, 0], [2, 1, NAN]
    logits = padded(as_logits(trial, [good, nan, good, good, good, good, nan]), 8)
    masks = bitmask_of([[2], [1], [1, 2], [], [0], [0], [0]], 1)
    result = shadow.verify_packed(logits, ids_of([0, 2, 0, 1, 0, 0, 1]), ids_of([0, 2, 5, 7]), 3, masks)
    require_tokens("8.1", result, [[2, 1, -1], [1, -1, -1], [0, -1, -1]])
    require_statuses("8.1", result, [Status.NAN, Status.EMPTY, Status.OK])


@CASES.add("5", "8.1", needs=Needs(features=_PACKED, vocab_size=3, rows=6))
def any_offsets_are_harmless(trial: Trial) -> None:
    # These requests begin before the logits, are sound, descend, overlap the second, and end past the logits.
    hostile = [[-1, 1, 3, 0, 2, 4]]
    if trial.profile == "full":
        hostile += [[3, 2, 1, 0, -1, -2], [0, 3, 0, 3, 0, 3], [2**32, 2**32 + 2, 0, 2**32 + 1, 2, 3], [3] * 6]
        hostile += [[-(2**63), 2**63 - 1, 0, 2**31, -(2**31), 1], [2**63 - 2, 2**63 - 1, 1, 2, 3, 3]]
    real = as_logits(trial, [[3, 2.5, 0]] * 3)
    for offsets in hostile:
        with Fences() as fences:
            shadow = trial.open(3, 5, exact=True)
            shadow.prepare_step(Request(row, greedy(frequency_penalty=1)) for row in range(5))
            # The rows on either side would be accepted, and would spoil the run.
            _, logits = view_of(shadow, torch.cat([guards(real, 3), real, guards(real, 3)]), slice(3, 6))
            _, inputs = view_of(shadow, ids_of([0] * 9), slice(3, 6))
            result = shadow.verify_packed(logits, inputs, strided(shadow, torch.tensor(offsets)), 2)
        fences.require_intact("verify_packed")
        if offsets is hostile[0]:
            require_reached(result, [[-1, -1], [1, 2], [-1, -1], [0, 1], [-1, -1]])
        shadow.apply_penalties(real[:1].repeat(5, 1))


@CASES.add("4.5", "8.1", needs=Needs(features=(*_PACKED, "device_rows"), vocab_size=3, rows=5))
def rows_on_the_device_name_the_requests(trial: Trial) -> None:
    shadow = trial.open_slots(3, 3, exact=True)
    admit(shadow, [Request(2, greedy(frequency_penalty=1))])
    logits = as_logits(trial, [[3, 2.5, 0]] * 5)
    # The first slot holds nothing, the third comes again, and the offsets have a request more than the rows.
    result = shadow.verify_packed(logits, ids_of([0] * 5), ids_of([0, 1, 3, 4, 5]), 2, rows=ids_of([0, 2, 2]))
    require_tokens("8.1", result, [[-1, -1], [0, 1], [-1, -1], [-1, -1]])
    shadow.apply_penalties(logits[:1], rows=[2])


@CASES.add("5", "8.1", needs=Needs(features=_PACKED, vocab_size=3, rows=2), profile="full")
def there_may_be_no_logits_or_no_requests(trial: Trial) -> None:
    shadow, logits = trial.open_slots(3, 2, exact=True), as_logits(trial, [[0, 1, 0], [-INF] * 3])
    admit(shadow, [Request(0, greedy()), Request(1, greedy())])
    result = shadow.verify_packed(logits[:0], ids_of([]), ids_of([0, 0, 1]), 2, rows=[0, 1])
    require_statuses("8.1", result, [Status.IDLE] * 2)
    require_tokens("8.1", shadow.verify_packed(logits, ids_of([0, 0]), ids_of([0]), 2, rows=[]), [])
    result = shadow.verify_packed(logits, ids_of([0, 0]), ids_of([0, 1, 2]), 1, rows=[0, 1])
    require_statuses("8.1", result, [Status.OK, Status.EMPTY])


@CASES.add(
    "2.6", "8.1", needs=Needs(features=(*_PACKED, "bad_words"), vocab_size=5, rows=303), profile="full"
)
def a_chain_may_be_longer_than_any_pending_tokens(trial: Trial) -> None:
    shadow = trial.open(5, 3, exact=True)
    params = greedy(frequency_penalty=0.25, bad_words=[[1, 2], [0, 4, 3]], min_tokens=200, stop_token_ids=[0])
    logits = as_logits(trial, [[2, 1.5, 1, 0.5, 0]] * 303)
    shadow.prepare_step([Request("plain", params)])
    tokens = [int(shadow.step(logits[:1]).tokens[0]) for _ in range(300)]
    shadow.prepare_step([Request("short", params), Request("long", params)])
    inputs = ids_of([0, *tokens[:2], 0, *tokens[:-1]])
    result = shadow.verify_packed(logits, inputs, ids_of([0, 3, 303]), 310)
    require_tokens("8.1", result, [tokens[:3] + [-1] * 307, tokens + [-1] * 10])
    shadow.apply_penalties(logits[:2])


def _declare(mode: str, size: int) -> None:
    @CASES.add(
        *("4.5", "6.1" if mode == "raw" else "6.2", "8.1"),
        needs=Needs(features=(*_PACKED, "logprobs"), vocab_size=size, rows=40),
        variant=mode,
        profile="full",
    )
    def chains_emit_the_results_of_plain_decoding(trial: Trial) -> None:
        shadow, values = trial.open(size, 8, logprobs_mode=mode), bell_curve(trial.seed, 8, size)
        requests = assorted_requests(values, trial.seed, logprobs=5)
        # Each place has logits of its own, which still favour the tokens of the request's history.
        places = as_logits(trial, values)[:, None] + as_logits(trial, bell_curve(1, 8, 5, size, spread=0.25))
        shadow.prepare_step(requests)
        plain = [shadow.step(places[:, place].contiguous()) for place in range(5)]
        for turn in range(4):
            lengths = np.roll([5, 1, 0, 3, 2, 5, 4, 1], 3 * turn).tolist()
            offsets = [0, *itertools.accumulate(lengths)]
            owners = [(row, place) for row, length in enumerate(lengths) for place in range(length)]
            # Every other request has a wrong third draft.
            wrong = [(row + turn) % 2 == 0 and place == 3 for row, place in owners]
            inputs = torch.stack([plain[place - 1].tokens[row] for row, place in owners]) + torch.tensor(
                wrong
            )
            logits = padded(torch.stack([places[owner] for owner in owners]), size + 7 * turn)
            shadow.release_all()
            shadow.prepare_step(requests)
            result = shadow.verify_packed(logits, strided(shadow, inputs), ids_of(offsets), 5)
            for row, place in owners:
                if place < 3 or (row + turn) % 2:
                    subject = f"request {row} at place {place}"
                    require_same_bits("8.1", subject, part_of(result, row, place), part_of(plain[place], row))
            shadow.apply_penalties(places[:, 0].contiguous())


_declare("raw", 9001)
_declare("processed", 5003)


@CASES.add(
    "4.5", "8.1", needs=Needs(features=(*_PACKED, "device_rows"), vocab_size=33, rows=9), profile="full"
)
def a_callers_graph_serves_later_chains(trial: Trial) -> None:
    shadow, fences = trial.open_slots(33, 4), Fences()
    sampler, logits = shadow.sampler, as_logits(trial, [[8, 7.5, 7, *[0] * 30]] * 9)
    contents = {
        "logits": logits,
        "inputs": ids_of([0] * 9),
        "offsets": ids_of([0] * 5),
        "rows": ids_of([-1] * 4),
    }
    buffers: dict[str, Any] = {name: sampler.from_torch(tensor) for name, tensor in contents.items()}
    shadow.verify_packed(**buffers, max_length=4)
    replay = recorded(shadow, fences, lambda: sampler.verify_packed(**buffers, max_length=4))
    logprobs = 3 if offers(trial.capabilities, "logprobs") else None
    params = SamplingParams(temperature=0.1, top_p=0.9, frequency_penalty=0.2, logprobs=logprobs, seed=1)
    for rows, offsets in (([0, 1, 2, 3], [0, 4, 5, 7, 9]), ([3, -1, 0, 3], [0, 1, 2, 8, 9])):
        admit(shadow, (Request(slot, params) for slot in range(4)))
        buffers["rows"].copy_(ids_of(rows))
        buffers["offsets"].copy_(ids_of(offsets))
        for _ in range(2):
            shadow.check_packed(replay(), **buffers, max_length=4)
    fences.require_intact("a recorded verify_packed")

"""Clause 2.9: `min_tokens` gives way where nothing else is left."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from sampling_core import Request, SamplingParams, Status

from ..spec.mismatch import require_equal
from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._decoding import PENALTIES, admit
from ._examples import Example, ExampleBatch, greedy
from ._expect import require_same_bits, require_statuses, require_tokens
from ._inputs import INF, NAN, as_logits, bell_curve, bitmask_of, ids_of, tokens_in
from ._seeds import seed_favouring

CASES = CaseList()

_YIELDS = ("min_tokens_yields",)


def _waiting(*stop_ids: int, **params: Any) -> SamplingParams:
    return greedy(min_tokens=9, stop_token_ids=stop_ids, **params)


@CASES.add("2.9", needs=Needs(features=_YIELDS, vocab_size=3, rows=6))
def the_ban_is_lifted_only_if_nothing_else_is_left(trial: Trial) -> None:
    drawing = SamplingParams(min_tokens=1, stop_token_ids=[0, 2], seed=seed_favouring(2))
    examples = [
        Example([9, -1024, -INF], _waiting(0), 1, adjusted=[-INF, -1024]),
        Example([3, -INF, 0], drawing, 2, adjusted=[3, -INF, 0]),
        Example([NAN, 1, -INF], _waiting(1), 1, status=Status.NAN),
        # The penalties still apply to the stop ids, and so do all other bans.
        Example([9, 2, 1], _waiting(1, 2, allowed_token_ids=[1, 2], presence_penalty=2), 2, output=[1]),
        Example([9, 2, -INF], _waiting(0, 1, logit_bias={0: -INF}), 1, adjusted=[-INF, 2]),
        Example([-INF] * 3, _waiting(1), 0, status=Status.EMPTY),
    ]
    ExampleBatch(trial, "2.9", examples, min_tokens_yields=True).step()


@CASES.add("2.6", "2.9", needs=Needs(vocab_size=2))
def it_is_off_by_default(trial: Trial) -> None:
    ExampleBatch(trial, "2.9", [Example([-INF, 1], _waiting(1), 0, status=Status.EMPTY)]).step()


@CASES.add("2.6", "2.9", "8", needs=Needs(features=(*_YIELDS, "bitmask", "bad_words"), vocab_size=4, rows=2))
def a_finished_grammar_can_end(trial: Trial) -> None:
    shadow = trial.open(4, 2, exact=True, min_tokens_yields=True)
    shadow.prepare_step(Request(row, _waiting(2, 3, bad_words=[[1, 3]])) for row in range(2))
    logits = as_logits(trial, [[0, 1, 2, 3]] * 2)
    # The pending token makes the bad word ban stop id 3 in the first row.
    masks = bitmask_of([[2, 3], [2, 3]], 1)
    require_tokens("2.9", shadow.propose(logits, ids_of([1, 0]), masks), [2, 3])
    # The ban is back at the place after it was lifted.
    masks = torch.stack([bitmask_of([[2], [1, 3], [3]], 1), bitmask_of([[0, 3], [3], []], 1)])
    result = shadow.verify(logits[:, None].repeat(1, 3, 1), ids_of([[2, 1], [0, 3]]), masks)
    require_tokens("2.9", result, [[2, 1, -1], [0, 3, -1]])
    require_statuses("2.9", result, [Status.EMPTY] * 2)


@CASES.add("2.9", "6.6", needs=Needs(features=(*_YIELDS, "kept"), vocab_size=4, rows=2))
def kept_holds_the_stop_ids_then(trial: Trial) -> None:
    shadow = trial.open(4, 2, exact=True, min_tokens_yields=True)
    params = SamplingParams(min_tokens=1, stop_token_ids=[1, 2, 3], top_k=2)
    shadow.prepare_step(Request(row, params) for row in range(2))
    kept = shadow.kept(as_logits(trial, [[-INF, 1, 0, 2], [-9, 1, 0, 2]]))
    require_equal("2.9", "kept tokens", tokens_in(kept), [[1, 3], [0]])


_FILTERS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"top_k": 3},
    {"top_p": 0.7},
    {"min_p": 0.2, "temperature": 2},
    {"top_k": 100, "top_p": 0.9, **PENALTIES},
    {"top_k": 5000, "logit_bias": {0: 3}},
    {"temperature": 0, **PENALTIES},
]


def _declare(mode: str, size: int, stop_count: int) -> None:
    @CASES.add(
        *("2.9", "6.1" if mode == "raw" else "6.2", "7.3"),
        needs=Needs(features=(*_YIELDS, "bitmask", "logprobs"), vocab_size=size, rows=8),
        variant=f"{mode}-{size}",
        profile="full",
    )
    def distant_stop_ids_under_every_filter(trial: Trial) -> None:
        shadow = trial.open_slots(size, 8, logprobs_mode=mode, min_tokens_yields=True)
        stops, rows = np.linspace(0, size - 1, stop_count).astype(int).tolist(), list(range(8))
        common: dict[str, Any] = {"min_tokens": 99, "stop_token_ids": stops, "logprobs": 8}
        admit(
            shadow,
            (
                Request(slot, SamplingParams(seed=slot, **common, **filters), stops[:2], stops[1:3])
                for slot, filters in enumerate(_FILTERS)
            ),
        )
        values, words = bell_curve(trial.seed, 8, size), -(-size // 32)
        only_stops = np.where(np.isin(np.arange(size), stops), values, -INF)
        # In the last two, one other token is left, first beside a stop id and then away from them.
        inputs: list[tuple[Any, Iterable[int]]] = [(values, stops), (values, stops[1:]), (values, [])]
        inputs += [(only_stops, range(size)), (values, [*stops, size - 2]), (values, [*stops, size // 8 + 1])]
        for row_values, allowed in inputs:
            logits, mask = as_logits(trial, row_values), bitmask_of([allowed], words).repeat(8, 1)
            in_parts = shadow.sample(shadow.apply_penalties(logits, mask, rows=rows), logits, rows=rows)
            if offers(trial.capabilities, "kept"):
                shadow.kept(logits, mask, rows=rows)
            shadow.propose(logits, ids_of([stops[-1]] * 8), mask, rows=rows)
            require_same_bits("7.3", "the fused step", shadow.step(logits, mask, rows=rows), in_parts)
            runs, masks = (each[:, None].repeat(1, 2, 1) for each in (logits, mask))
            shadow.verify(
                runs, shadow.propose(logits, None, mask, rows=rows).tokens[:, None], masks, rows=rows
            )


for _mode in ("raw", "processed"):
    _declare(_mode, 20_001, 5)
    _declare(_mode, 70_001, 128)

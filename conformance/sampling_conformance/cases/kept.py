"""Clause 6.6: the set that a step would draw from."""

from typing import Any

import numpy as np
import torch

from sampling_core import Request, SamplingParams

from ..spec.mismatch import require_equal
from ..spec.twin import PRESETS
from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._decoding import PENALTIES, admit
from ._examples import greedy
from ._expect import require_close, require_drawn_from, require_tokens
from ._fences import Fences
from ._graphs import recorded
from ._inputs import INF, NAN, as_logits, bell_curve, bitmask_of, ids_of, log_of, padded, strided, tokens_in

CASES = CaseList()

_KEPT = ("kept",)


@CASES.add("3.1", "3.2", "3.3", "6.6", needs=Needs(features=_KEPT, vocab_size=35, rows=10))
def every_filter_cuts_the_ranking(trial: Trial) -> None:
    halving: dict[int, float] = {34: 3, 31: 2, 0: 1, 32: 0}
    examples: list[tuple[dict[int, float], SamplingParams, list[int]]] = [
        (halving | {5: NAN, 6: -1024}, SamplingParams(), [0, 6, 31, 32, 34]),
        (halving | {33: 2, 1: 2}, SamplingParams(top_k=3), [1, 31, 34]),
        (halving, SamplingParams(top_p=0.8), [31, 34]),
        (halving, SamplingParams(min_p=0.3, temperature=2), [0, 31, 34]),
        (halving, SamplingParams(top_k=2, presence_penalty=4), [0, 31]),
        (halving | {33: 3}, greedy(), [33]),
        (halving | {33: 3}, SamplingParams(top_p=0), [33]),
        (halving | {7: INF, 9: INF}, SamplingParams(), [7]),
        ({}, SamplingParams(), []),
    ]
    # The last row is idle.
    values = np.full((10, 35), -INF)
    for row, heights in enumerate([heights for heights, _, _ in examples] + [halving]):
        values[row, list(heights)] = list(heights.values())
    with Fences() as fences:
        shadow = trial.open(35, 9, exact=True)
        shadow.prepare_step(Request(row, params, output=[34]) for row, (_, params, _) in enumerate(examples))
        kept = shadow.kept(padded(as_logits(trial, values), 40))
    fences.require_intact("kept")
    require_equal("6.6", "kept tokens", tokens_in(kept), [*(tokens for _, _, tokens in examples), []])


@CASES.add("6.6", "7.1", needs=Needs(features=(*_KEPT, "bitmask"), vocab_size=4, rows=2))
def it_sees_the_bitmask_and_pending_tokens_and_changes_nothing(trial: Trial) -> None:
    shadow, logits = trial.open_slots(4, 2, exact=True), as_logits(trial, [[3, 2, 1, 0]] * 2)
    admit(shadow, [Request(0, greedy(presence_penalty=4)), Request(1, SamplingParams(top_k=2))])
    rows = ids_of([1, 0]) if offers(trial.capabilities, "device_rows") else [1, 0]
    kept = shadow.kept(
        logits, bitmask_of([[0, 2, 3], range(4)], 1), pending=ids_of([[0, 0], [0, 1]]), rows=rows
    )
    require_equal("6.6", "kept tokens", tokens_in(kept), [[0, 2], [2]])
    require_tokens("7.1", shadow.step(logits[:1], rows=[0]), [0])


_FILTERS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"top_k": 1},
    *({"top_k": count} for count in (2, 50, 64, 65, 1000, 4097, 2**31)),
    *({"top_p": share} for share in (1e-6, 0.5, 0.95, 0.9999)),
    *({"min_p": share, "temperature": 0.8} for share in (1e-9, 0.05, 1)),
    {"top_k": 40, "top_p": 0.9, "temperature": 0.7},
    {"top_k": 3000, "top_p": 0.99, "temperature": 3},
    {"top_p": 0.8, "min_p": 0.02},
    {"top_k": 500, "top_p": 0.7, "min_p": 0.1, "temperature": 2},
    {"temperature": 1e-5, "top_p": 0.9},
]


def _requests(values: Any, seed: int, **common: Any) -> list[Request]:
    """A request for each of `_FILTERS`, whose history holds its row's best tokens."""
    requests = []
    for slot, filters in enumerate(_FILTERS):
        best = np.argsort(-values[slot], kind="stable")[:200].tolist()
        params = SamplingParams(seed=(seed + slot) % 2**63, **filters, **common)
        requests.append(Request(slot, params, best[::3], best[:60:2] + best[:4]))
    return requests


def _declare(preset: str, size: int) -> None:
    needs = Needs(features=(*_KEPT, "bitmask"), conventions=preset, vocab_size=size, rows=len(_FILTERS))

    @CASES.add("6.6", "9", "10.2", needs=needs, variant=preset, profile="full")
    def long_rows_keep_what_steps_draw_from(trial: Trial) -> None:
        shadow = trial.open_slots(size, len(_FILTERS), conventions=preset)
        rows, curve = list(range(len(_FILTERS))), bell_curve(trial.seed, len(_FILTERS), size)
        mask = strided(shadow, bitmask_of([range(row % 3, size, 3) for row in rows], size // 32))
        raising = {"repetition_penalty": 0.7, "frequency_penalty": -1, "logit_bias": {size - 1: 9}}
        # Whole numbers tie in their thousands, so that every cut falls among equal logits.
        settings: list[tuple[Any, dict[str, Any], Any]] = [
            *((curve, common, None) for common in ({}, PENALTIES, raising)),
            *((np.round(curve), common, mask) for common in ({}, PENALTIES)),
            (np.zeros_like(curve), {}, None),
        ]
        for values, common, bitmask in settings:
            admit(shadow, _requests(values, trial.seed, **common))
            logits = padded(as_logits(trial, values), size + 3)
            for pending in (None, torch.from_numpy(np.argsort(-values)[:, 1:6].copy())):
                kept = shadow.kept(logits, bitmask, pending=pending, rows=rows)
                require_drawn_from(kept, shadow.propose(logits, pending, bitmask, rows=rows))

    @CASES.add(
        "6.6",
        "9",
        needs=Needs(features=_KEPT, conventions=preset, vocab_size=4),
        variant=preset,
        profile="full",
    )
    def min_p_comes_where_the_preset_says(trial: Trial) -> None:
        shadow = trial.open(4, 1, exact=True, conventions=preset)
        shadow.prepare_step([Request(0, SamplingParams(min_p=0.3, top_p=0.6))])
        kept = shadow.kept(as_logits(trial, [log_of([0.5, 0.3, 0.1, 0.1])]))
        expected = [0, 1] if preset in ("transformers", "tokenspeed") else [0]
        require_equal("9", "kept tokens", tokens_in(kept), [expected])


for _preset, _size in zip(PRESETS, (70_001, 9001, 5003, 8192), strict=True):
    _declare(_preset, _size)


@CASES.add(
    *("6.2", "6.5", "6.6"),
    needs=Needs(
        features=(*_KEPT, "score", "bitmask", "logprobs"),
        logit_dtype="float32",
        vocab_size=9001,
        rows=len(_FILTERS),
    ),
    profile="full",
)
def score_within_it_gives_the_processed_logprobs(trial: Trial) -> None:
    shadow, values = (
        trial.open(9001, len(_FILTERS), logprobs_mode="processed"),
        bell_curve(trial.seed, len(_FILTERS), 9001),
    )
    requests, logits = _requests(values, trial.seed, logprobs=20, **PENALTIES), as_logits(trial, values)
    shadow.prepare_step(requests)
    adjusted, kept, drawn = shadow.apply_penalties(logits), shadow.kept(logits), shadow.step(logits)
    temperatures = torch.tensor([float(request.params.temperature) for request in requests])
    kept[temperatures == 0] = -1
    scores = shadow.score(adjusted, drawn.tokens, temperatures, kept, top=20)
    require_equal("6.6", "ranks", scores.ranks.tolist(), drawn.ranks.tolist())
    require_equal("6.6", "top-n ids", scores.top_ids.tolist(), drawn.top_ids.tolist())
    for row, (scored, reported) in enumerate(zip(scores.logprobs, drawn.logprobs, strict=True)):
        # Each of the two may be off by 10.1's error.
        require_close("6.6", f"logprob of row {row}", float(scored), float(reported), 2e-4)


@CASES.add(
    "4.5", "6.6", needs=Needs(features=(*_KEPT, "device_rows"), vocab_size=5003, rows=6), profile="full"
)
def a_callers_graph_serves_later_requests(trial: Trial) -> None:
    shadow, fences = trial.open_slots(5003, len(_FILTERS)), Fences()
    sampler, values = shadow.sampler, bell_curve(trial.seed, len(_FILTERS), 5003)
    logits, rows = sampler.from_torch(as_logits(trial, values[:6])), sampler.from_torch(ids_of([-1] * 6))
    shadow.kept(logits, rows=rows)
    replay = recorded(shadow, fences, lambda: sampler.kept(logits, rows))
    admit(shadow, _requests(values, trial.seed, **PENALTIES))
    # The result is refilled, so a larger set must not show through a smaller one.
    for slots in ([0, 7, 8, 12, 13, 14], [1, 3, 3, -1, 99, 17]):
        rows.copy_(ids_of(slots))
        shadow.check_kept(replay(), logits, rows=rows)
    fences.require_intact("a recorded kept")

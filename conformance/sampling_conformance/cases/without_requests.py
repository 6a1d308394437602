"""Clause 4.6: `draw`, whose rows are no requests."""

from typing import Any

import numpy as np
import torch

from sampling_core import Request, SamplingParams, Status
from sampling_core.backend import backend_of

from ..spec.mismatch import require_equal
from ._case import Needs, Profile, Trial
from ._declare import CaseList
from ._decoding import PENALTIES
from ._expect import part_of, require_same_bits, require_statuses, require_tokens
from ._fences import Fences
from ._graphs import recorded
from ._inputs import INF, NAN, as_logits, bell_curve, bitmask_of, ids_of, padded, strided

CASES = CaseList()

_DRAW = ("draw",)
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_KINDS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    {"temperature": 0.7, "top_p": 0.95},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 9e-6, "top_p": 0.1},
    {"temperature": 3.0, "top_k": 2000, "top_p": 0.6, "min_p": 0.3},
    {"temperature": 4.0, "top_p": 0.0},
    {"top_k": -1, "top_p": 0.5, "min_p": 0.2},
]


def _columns(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The parameters of some rows, as `draw` takes them."""
    return {
        name: torch.tensor(
            [row.get(name, default) for row in rows], dtype=torch.int32 if name == "top_k" else torch.float32
        )
        for name, default in _DEFAULTS.items()
    }


def _declare(conventions: str, size: int, profile: Profile) -> None:
    @CASES.add(
        *("3", "4.5", "4.6", "9"),
        needs=Needs(features=_DRAW, conventions=conventions, vocab_size=size, rows=8),
        variant=f"{conventions}-{size}",
        profile=profile,
    )
    def a_row_draws_what_a_request_with_its_parameters_would(trial: Trial) -> None:
        shadow = trial.open(size, 8, conventions=conventions)
        logits = padded(as_logits(trial, bell_curve(trial.seed, 8, size)), size + 5)
        seeds = [0, 1, 2**32, -2, -(2**63), 2**63 - 1, 2**31, 7]
        shadow.prepare_step(
            Request(row, SamplingParams(seed=seeds[row], **kind), [0] * row)
            for row, kind in enumerate(_KINDS)
        )
        for step in range(1 if profile == "quick" else 8):
            drawn = shadow.draw(logits, torch.tensor(seeds), torch.arange(8) + step - 1, **_columns(_KINDS))
            require_tokens("4.6", drawn, shadow.step(logits).tokens.tolist())


_declare("vllm", 131, "quick")
_declare("vllm", 9001, "full")
_declare("transformers", 70_001, "full")


@CASES.add("1", "4.6", "5", needs=Needs(features=_DRAW, vocab_size=3, rows=16))
def a_row_with_a_refused_value_is_invalid(trial: Trial) -> None:
    refused: list[dict[str, Any]] = [{"temperature": each} for each in (-1e-40, INF, NAN)] + [{"top_k": -2}]
    refused += [{name: each} for name in ("top_p", "min_p") for each in (-0.5, 1 + 2**-23, NAN)]
    accepted: list[dict[str, Any]] = [{"temperature": -0.0}, {"top_p": -0.0}, {"min_p": 1.0}]
    accepted += [{"top_k": 2**31 - 1, "top_p": 1e-45}, {"temperature": 0}, {}]
    logits = as_logits(trial, [[-INF] * 3, *[[1, 2, 1]] * 13, [NAN, 2, 1], [-INF] * 3])
    seeds, positions = torch.arange(16), ids_of([5] * 16)
    result = trial.open(3, 3, exact=True).draw(logits, seeds, positions, **_columns(refused + accepted))
    require_statuses("4.6", result, [Status.INVALID] * 10 + [Status.OK] * 4 + [Status.NAN, Status.EMPTY])
    require_tokens("4.6", result, [0] * 10 + [1] * 5 + [0])


@CASES.add("1", "4.6", needs=Needs(features=_DRAW, vocab_size=40, rows=6))
def a_top_k_is_read_as_widely_as_the_backends_tensor_holds_it(trial: Trial) -> None:
    shadow, logits = trial.open(40, 2), as_logits(trial, bell_curve(1, 6, 40, spread=0.1))
    given = torch.tensor([2**31, 2**32 - 2, 2**32 + 1, 2**63 - 1, -(2**32), 3 - 2**32])
    held = shadow.sampler.to_torch(shadow.sampler.from_torch(given)).cpu()
    shadow.draw(logits, torch.arange(6), ids_of([5] * 6), top_k=held)


@CASES.add("2.6", "4.6", "7.1", needs=Needs(features=(*_DRAW, "bitmask"), vocab_size=40, rows=5))
def requests_are_left_alone_and_minus_1_is_a_seed(trial: Trial) -> None:
    shadow, logits = trial.open(40, 2), as_logits(trial, bell_curve(1, 5, 40, spread=0.5))
    shadow.prepare_step(
        Request(row, SamplingParams(seed=row, top_k=3, **PENALTIES), [1, 2]) for row in (0, 1)
    )
    shadow.step(logits[:2])
    masks = bitmask_of([range(40), range(33, 40), [], range(0, 40, 2), [39]], 2)
    seeds, positions = (
        strided(shadow, torch.tensor([-1] * 5)),
        strided(shadow, torch.tensor([-1, 0, 1, 2, 3])),
    )
    with Fences() as fences:
        result = shadow.draw(logits, seeds, positions, masks)
    fences.require_intact("draw")
    words = torch.full((1, 2), -1, dtype=torch.int32)
    alone = shadow.draw(logits[3:4], words, ids_of([2]), masks[3:4])
    require_same_bits("4.6", "a row that is drawn alone", part_of(alone, 0), part_of(result, 3))
    shadow.step(logits[:2])


@CASES.add("4.6", needs=Needs(features=_DRAW, vocab_size=33, rows=8), profile="full")
def a_callers_graph_serves_later_parameters(trial: Trial) -> None:
    shadow, fences = trial.open(33, 1), Fences()
    sampler, logits = shadow.sampler, as_logits(trial, bell_curve(trial.seed, 8, 33))
    words = ids_of([[row, -row] for row in range(8)])
    contents = {"logits": logits, "seeds": words, "positions": ids_of(range(8)), **_columns(_KINDS)}
    empty = shadow.draw(**{name: tensor[:0] for name, tensor in contents.items()})
    require_equal("4.6", "tokens of no rows", empty.tokens.tolist(), [])
    shadow.draw(**contents)
    buffers = {name: sampler.from_torch(tensor.clone()) for name, tensor in contents.items()}
    replay = recorded(shadow, fences, lambda: sampler.draw(**buffers))
    for turn in range(3):
        contents |= _columns(np.roll(np.array([*_KINDS[1:], {"min_p": 2}]), turn).tolist())
        for name in _DEFAULTS:
            backend_of(sampler).copy_into(sampler.from_torch(contents[name]), buffers[name])
        shadow.check_drawn(replay(), **contents)
    fences.require_intact("a recorded draw")

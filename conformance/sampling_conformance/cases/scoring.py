"""Clause 6.5: `score`. The shadowed sampler judges every value; the ranks and lists are also written out."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from sampling_core import Request, ScoreResult, Status

from ..spec.mismatch import require_equal
from ._case import Needs, Trial
from ._declare import CaseList
from ._examples import greedy
from ._expect import require_close, require_same_bits, require_tokens
from ._fences import Fences
from ._graphs import recorded
from ._inputs import (
    FLOAT32_MAX,
    INF,
    LOGIT_DTYPES,
    NAN,
    as_logits,
    bell_curve,
    bitmask_of,
    ids_of,
    padded,
    spikes,
    strided,
)

CASES = CaseList()

_SCORE = ("score",)


@CASES.add("6.3", "6.4", "6.5", "10.1", needs=Needs(features=_SCORE, vocab_size=4, rows=5))
def ties_infinities_and_empty_rows(trial: Trial) -> None:
    shadow = trial.open(4, 1)
    rows = [
        [-0.0, 0.0, -INF, 0.0],
        [0, INF, 1, INF],
        [NAN, 1, 1, 2],
        [NAN, -INF, -INF, -INF],
        [0, -1024, 1, 2],
    ]
    tokens = torch.tensor([[3, 1, 2, -1, 4, 2**32 + 1]] * 5)
    with Fences() as fences:
        scores = shadow.score(padded(as_logits(trial, rows), 8), tokens, top=5)
    fences.require_intact("score")
    ranks = [[3, 2, 0], [0, 1, 0], [1, 2, 3], [0, 0, 0], [1, 4, 2]]
    require_equal("6.5", "ranks", scores.ranks.tolist(), [[*each, 0, 0, 0] for each in ranks])
    lists = [[0, 1, 3, -1], [1, -1, -1, -1], [3, 1, 2, -1], [-1] * 4, [3, 2, 0, 1]]
    require_equal("6.5", "top-n ids", scores.top_ids.tolist(), [[*each, -1] for each in lists])
    statuses = [Status.OK, Status.OK, Status.NAN, Status.EMPTY, Status.OK]
    require_equal("6.5", "statuses", scores.status.tolist(), statuses)
    for row, entropy in enumerate([math.log(3), 0, 0.97533, 0, 0.83240]):
        require_close("6.5", f"entropy of row {row}", float(scores.entropy[row]), entropy, 1.1e-4)


@CASES.add("6.5", needs=Needs(features=(*_SCORE, "bitmask"), vocab_size=33, rows=4))
def temperature_and_bitmask_come_before_the_softmax(trial: Trial) -> None:
    shadow = trial.open(33, 1)
    logits, tokens = as_logits(trial, [spikes(33, {0: 2, 1: 1, 5: INF, 32: 9})] * 4), ids_of([1] * 4)
    # The mask ends before token 32. A greedy temperature counts as 1, and in a tensor so does a NaN.
    mask = bitmask_of([[0, 1, 2]] * 4, 1)
    by_tensor = shadow.score(logits, tokens, torch.tensor([0.5, 1, 0, NAN]), mask)
    by_number = [shadow.score(logits[:1], tokens[:1], each, mask[:1], top=1).logprobs[0] for each in (0.5, 0)]
    expected = [-2.1429, -1.4076, -1.4076, -1.4076, -2.1429, -1.4076]
    for actual, logprob in zip([*by_tensor.logprobs, *by_number], expected, strict=True):
        require_close("6.5", "logprob of token 1", float(actual), logprob, 2e-4)


@CASES.add("6.5", "7.1", needs=Needs(features=_SCORE, vocab_size=3, rows=3), profile="full")
def it_uses_no_request_and_changes_none(trial: Trial) -> None:
    shadow, logits = trial.open(3, 1, exact=True), as_logits(trial, [[2, 1, 0]] * 3)
    shadow.prepare_step([Request("a", greedy(presence_penalty=4, logit_bias={2: -INF}))])
    shadow.score(logits, ids_of([0, 0, 2]), top=3)
    shadow.score(logits[:0], ids_of([]), top=3)
    shadow.score(logits, ids_of([[]] * 3), top=1)
    require_tokens("6.5", shadow.step(logits[:1]), [0])


def _long_rows(trial: Trial, size: int) -> Any:
    values = bell_curve(trial.seed, 8, size)
    values[1] = spikes(size, {size - 1: 1, size // 2: 1})
    values[2] = np.round(values[2])
    values[3, 1 : size - 2] = -INF
    values[4, [size // 3, size - 1]] = INF
    values[5, ::7] = NAN
    values[6] = np.sort(values[6])
    return values


def _declare(dtype: str, size: int) -> None:
    needs = Needs(features=(*_SCORE, "bitmask"), logit_dtype=dtype, vocab_size=size, rows=8)

    @CASES.add("2.1", "6.3", "6.5", "10.1", needs=needs, variant=dtype, profile="full")
    def long_rows_with_lists_of_every_length(trial: Trial) -> None:
        shadow, random = trial.open(size, 1), np.random.default_rng(trial.seed % 2**64)
        logits = padded(as_logits(trial, _long_rows(trial, size), dtype), size + 5)
        temperatures = torch.tensor([0.7, 1e-5, 100, 9e-6, 2, -1, INF, 0.05])
        mask = torch.from_numpy(random.integers(-(2**31), 2**31, (8, size // 32), dtype=np.int32))
        for top, count in ((0, 1), (1, 2), (20, 33), (65, 1), (300, 130), (min(size + 3, 5006), 3)):
            tokens = torch.from_numpy(random.integers(-1, size + 1, (8, count)))
            tokens[:, -1] = size - 1
            with Fences() as fences:
                shadow.score(logits, tokens, top=top)
                shadow.score(logits, tokens[:, 0].int(), temperatures, mask, top)
            fences.require_intact("score")

    @CASES.add("4.5", "6.5", needs=needs, variant=dtype, profile="full")
    def no_bit_depends_on_the_batch_or_the_strides(trial: Trial) -> None:
        shadow, logits = trial.open(size, 1), as_logits(trial, _long_rows(trial, size), dtype)
        tokens, temperatures = ids_of([[0, size - 1, 77]] * 8), torch.linspace(0.5, 2, 8)
        mask = bitmask_of([range(row % 2, size, 1 + row % 3) for row in range(8)], math.ceil(size / 32))
        whole = shadow.score(logits, tokens, temperatures, mask, top=7)
        views = [strided(shadow, each, filler=64) for each in (logits, tokens, temperatures, mask)]
        require_same_bits(
            "4.5", "strided inputs", shadow.score(views[0], views[1], views[2], views[3], top=7), whole
        )
        for row in range(8):
            own = slice(row, row + 1)
            alone = shadow.score(logits[own], tokens[own], float(temperatures[row]), mask[own], top=7)
            part = ScoreResult(**{name: values[own] for name, values in dataclasses.asdict(whole).items()})
            require_same_bits("4.5", f"row {row} alone", alone, part)


for _dtype, _size in zip(LOGIT_DTYPES, (151_936, 20_001, 5003), strict=True):
    _declare(_dtype, _size)


@CASES.add(
    "6.5", "10.1", needs=Needs(features=_SCORE, logit_dtype="float32", vocab_size=3, rows=4), profile="full"
)
def extreme_logits_and_temperatures(trial: Trial) -> None:
    shadow, top = trial.open(3, 1), FLOAT32_MAX
    logits = as_logits(
        trial, [[top, -top, 0], [-top] * 3, [1e-45, 0, -1e-45], [1000, 1000.001, 999]], "float32"
    )
    for temperature in (1e-5, 1.0, top):
        # A token whose logprob only overflows keeps its rank and its place in the list.
        scores = shadow.score(logits, ids_of([[0, 1, 2]] * 4), temperature, top=3)
        require_equal("6.5", "ranks", scores.ranks.tolist(), [[1, 3, 2], [1, 2, 3], [1, 2, 3], [2, 1, 3]])


@CASES.add("5", "6.5", needs=Needs(features=_SCORE, vocab_size=33, rows=1500), profile="full")
def a_callers_graph_may_score_more_rows_than_any_batch_has(trial: Trial) -> None:
    shadow, fences = trial.open(33, 1), Fences()
    sampler, tokens = shadow.sampler, torch.arange(1500) % 33
    logits, ids = sampler.from_torch(as_logits(trial, np.zeros((1500, 33)))), sampler.from_torch(tokens)
    sampler.score(logits, ids, 0.5, top=2)
    replay = recorded(shadow, fences, lambda: sampler.score(logits, ids, 0.5, top=2))
    contents = as_logits(trial, bell_curve(trial.seed, 1500, 33))
    logits.copy_(contents)
    shadow.check_score(replay(), contents, tokens, 0.5, top=2)
    fences.require_intact("a recorded score")

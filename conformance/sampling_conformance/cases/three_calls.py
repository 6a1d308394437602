"""Clause 7.3: the fused step equals its three calls, bit for bit."""

from typing import Any

import torch

from sampling_core import Request, SamplingParams, Status

from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import assorted_requests
from ._examples import greedy
from ._expect import require_same_bits, require_statuses, require_tokens
from ._inputs import INF, NAN, as_logits, bell_curve, bitmask_of, padded

CASES = CaseList()

_VOCAB = 5003


@CASES.add("7.3", needs=Needs(vocab_size=_VOCAB, rows=3))
def equal_the_fused_step(trial: Trial) -> None:
    _compare(trial, rows=3, steps=2)


@CASES.add("2.6", "7.3", needs=Needs(features=("bitmask",), vocab_size=_VOCAB, rows=8), profile="full")
def equal_the_fused_step_under_a_grammar(trial: Trial) -> None:
    _compare(trial, rows=8, steps=2, bitmask=bitmask_of([range(row, _VOCAB, 3) for row in range(8)], 157))


@CASES.add("6.1", "7.3", needs=Needs(features=("logprobs",), vocab_size=_VOCAB, rows=2))
def keep_raw_logprobs_raw(trial: Trial) -> None:
    _compare(trial, rows=2, steps=1, logprobs=5)


@CASES.add("6.2", "7.3", needs=Needs(features=("logprobs",), vocab_size=_VOCAB, rows=2))
def give_the_same_processed_logprobs(trial: Trial) -> None:
    _compare(trial, rows=2, steps=1, mode="processed", logprobs=5)


def _compare(
    trial: Trial, rows: int, steps: int, mode: str = "raw", bitmask: torch.Tensor | None = None, **common: Any
) -> None:
    shadow = trial.open(_VOCAB, rows, logprobs_mode=mode)
    for round_ in range(8 if trial.profile == "full" else 1):
        values = bell_curve(trial.seed + round_, 8 + rows, _VOCAB)
        # Each round starts at another kind of parameters.
        chosen = slice(round_, round_ + rows)
        requests = assorted_requests(values, trial.seed, **common)[chosen]
        logits = as_logits(trial, values[chosen])
        shadow.release_all()
        shadow.prepare_step(requests)
        fused = [shadow.step(logits, bitmask) for _ in range(steps)]
        shadow.release_all()
        shadow.prepare_step(requests)
        for step, expected in enumerate(fused):
            # Processed logprobs need no raw logits.
            in_parts = shadow.sample(
                shadow.apply_penalties(logits, bitmask), logits if mode == "raw" else None
            )
            shadow.accumulate_counts(in_parts)
            require_same_bits("7.3", f"step {step} in three calls", in_parts, expected)


@CASES.add("2.1", "2.2", "5", "7.3", needs=Needs(vocab_size=3, rows=4))
def sample_takes_edited_logits_as_they_are(trial: Trial) -> None:
    shadow = trial.open(3, 4, exact=True)
    penalized = greedy(presence_penalty=9, logit_bias={1: -9})
    drawing = SamplingParams(seed=1)
    shadow.prepare_step([Request(0, penalized, output=[1]), *(Request(row, drawing) for row in (1, 2, 3))])
    edited = torch.tensor([[1, 1.0001, 0], [NAN, -INF, 0], [-INF, 0, -INF], [-INF] * 3], dtype=torch.float32)
    raw = as_logits(trial, [[2, 1, 0], [2, 1, 0], [2, 1, NAN], [2, 1, 0]])
    result = shadow.sample(padded(edited, 5), padded(raw, 5))
    require_tokens("7.3", result, [1, 2, 1, 0])
    require_statuses("5", result, [Status.OK, Status.NAN, Status.NAN, Status.EMPTY])

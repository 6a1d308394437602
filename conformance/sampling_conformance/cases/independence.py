"""Clause 4.5: a request's results do not depend on its row, slot or neighbours, nor on an eviction."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from sampling_core import Request

from ..spec.result_checks import HostResult
from ..spec.shadow import ShadowedSampler
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import assorted_requests
from ._examples import greedy
from ._expect import part_of, require_same_bits, require_tokens
from ._inputs import INF, NAN, as_logits, bell_curve, spikes

CASES = CaseList()

_VOCAB = 9001


@CASES.add("4.5", "7.4", needs=Needs(vocab_size=_VOCAB, rows=5))
def tokens_survive_moves_and_evictions(trial: Trial) -> None:
    shadow = trial.open(_VOCAB, 4)
    for kind in range(8) if trial.profile == "full" else (0,):
        _compare_with_alone(trial, shadow, kind)


@CASES.add("4.5", "6.1", needs=Needs(features=("logprobs",), vocab_size=_VOCAB, rows=5))
def logprobs_survive_moves_and_evictions(trial: Trial) -> None:
    shadow = trial.open(_VOCAB, 4)
    for kind in range(8) if trial.profile == "full" else (3,):
        _compare_with_alone(trial, shadow, kind, logprobs=5)


def _compare_with_alone(trial: Trial, shadow: ShadowedSampler, kind: int, **common: Any) -> None:
    values = bell_curve(trial.seed, 8, _VOCAB)
    requests = assorted_requests(values, trial.seed, **common)
    subject, left, right = requests[kind], requests[kind - 1], requests[kind - 4]
    rows = {request.id: as_logits(trial, row) for request, row in zip(requests, values, strict=True)}
    spoilt = as_logits(trial, spikes(_VOCAB, {1: NAN, 2: INF}))
    rows[right.id] = spoilt

    def step(batch: Sequence[Request | None]) -> HostResult:
        """The result of the last row, which is the subject's."""
        shadow.prepare_step(batch)
        logits = torch.stack([spoilt if request is None else rows[request.id] for request in batch])
        return part_of(shadow.step(logits), -1)

    shadow.release_all()
    alone = [step([subject]) for _ in range(3)]
    shadow.release_all()
    require_same_bits("4.5", "a step among others", step([left, None, right, None, subject]), alone[0])
    require_same_bits("4.5", "a step in another row", step([None, subject]), alone[1])
    resumed = _evict(shadow, subject)
    # A newcomer takes the freed slot first.
    require_same_bits("4.5", "a step after an eviction", step([requests[kind - 2], resumed]), alone[2])


def _evict(shadow: ShadowedSampler, request: Request) -> Request:
    params = dataclasses.replace(request.params, seed=shadow.sampler.seed_of(request.id))
    output = list(shadow.requests[request.id].output)
    shadow.release(request.id)
    return Request(request.id, params, request.prompt, output)


@CASES.add("1", "4.5", needs=Needs(vocab_size=_VOCAB))
def an_unseeded_request_resumes_by_its_seed(trial: Trial) -> None:
    shadow, logits = trial.open(_VOCAB, 1), as_logits(trial, [[0] * _VOCAB])
    request = Request("a", prompt=[5])
    shadow.prepare_step([request])
    shadow.step(logits)
    upcoming = shadow.propose(logits)
    shadow.prepare_step([_evict(shadow, request)])
    require_same_bits("4.5", "a step after an eviction", shadow.step(logits), upcoming)


@CASES.add("2.6", "4.5", needs=Needs(features=("bad_words",), vocab_size=3))
def a_bad_word_spans_an_eviction(trial: Trial) -> None:
    shadow, logits = trial.open(3, 1, exact=True), as_logits(trial, [[2, 1, 0]])
    request = Request("a", greedy(bad_words=[[0, 0, 0]]))
    shadow.prepare_step([request])
    require_tokens("2.6", shadow.step(logits), [0])
    shadow.prepare_step([_evict(shadow, request)])
    for token in (0, 1):
        require_tokens("4.5", shadow.step(logits), [token])

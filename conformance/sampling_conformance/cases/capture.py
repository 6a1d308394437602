"""Clause 4.5 for captured steps: a replay is an eager step, whatever has changed since the recording."""

import dataclasses
from typing import Any

import torch

from sampling_core import Request

from ..spec.result_checks import HostResult
from ..spec.shadow import ShadowedSampler
from ..spec.shadowed_calls import ShadowedReplay
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import assorted_requests
from ._examples import greedy
from ._expect import require_same_bits, require_tokens
from ._inputs import as_logits, bell_curve, bitmask_of

CASES = CaseList()

_VOCAB = 1001


@CASES.add("4.5", "7.4", needs=Needs(features=("capture",), vocab_size=3))
def a_replay_sees_a_new_penalty(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    shadow.prepare_step([Request("a", greedy(), prompt=[0])])
    replay = shadow.capture(as_logits(trial, [[0, 0, 9]]))
    shadow.prepare_step([Request("a", greedy(repetition_penalty=2), prompt=[0])])
    require_tokens("4.5", replay(as_logits(trial, [[4, 3, 0]])), [1])


@CASES.add("4.5", "7.1", needs=Needs(features=("capture",), vocab_size=3))
def recording_counts_nothing(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    shadow.prepare_step([Request("a", greedy(presence_penalty=4))])
    logits = as_logits(trial, [[2, 1, 0]])
    replay = shadow.capture(logits.clone(), out=torch.zeros(1, dtype=torch.int64))
    require_tokens("7.1", replay(), [0])
    # Eager steps and replays share one history.
    require_tokens("4.5", shadow.step(logits), [1])
    require_tokens("4.5", replay(), [2])


@CASES.add("2.6", "4.5", needs=Needs(features=("capture", "bitmask"), vocab_size=3))
def a_replay_reads_its_bitmask_anew(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    shadow.prepare_step([Request("a", greedy())])
    replay = shadow.capture(as_logits(trial, [[2, 1, 0]]), bitmask_of([[0, 1, 2]], 1))
    for allowed in ([2], [1, 2]):
        require_tokens("2.6", replay(bitmask=bitmask_of([allowed], 1)), allowed[:1])


@CASES.add("2.6", "4.5", needs=Needs(features=("capture", "bad_words"), vocab_size=3))
def a_replay_sees_new_bad_words(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    shadow.prepare_step([])
    replay = shadow.capture(as_logits(trial, [[2, 1, 0]]))
    shadow.prepare_step([Request("a", greedy(bad_words=[[0, 0]]))])
    for token in (0, 1, 0):
        require_tokens("2.6", replay(), [token])


@CASES.add("4.5", "6.1", needs=Needs(features=("capture", "logprobs"), vocab_size=3))
def a_replay_reports_logprobs_once_asked(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    shadow.prepare_step([Request("a", greedy())])
    replay = shadow.capture(as_logits(trial, [[1, 2, 0]]))
    # The result is refilled, so a longer list must not show through a shorter one.
    for count in (3, 1, None):
        shadow.prepare_step([Request("a", greedy(logprobs=count))])
        require_tokens("6.1", replay(), [1])


@CASES.add("4.5", "7.4", needs=Needs(features=("capture",), vocab_size=_VOCAB, rows=4))
def replays_equal_eager_steps_as_requests_change(trial: Trial) -> None:
    _compare_with_eager(trial)


@CASES.add(
    "4.5", "6.1", needs=Needs(features=("capture", "logprobs"), vocab_size=_VOCAB, rows=4), profile="full"
)
def replays_equal_eager_steps_in_their_logprobs(trial: Trial) -> None:
    _compare_with_eager(trial, logprobs=5)


def _compare_with_eager(trial: Trial, **common: Any) -> None:
    shadow = trial.open(_VOCAB, 4)
    # It is recorded for the simplest batch, one greedy row, so any shortcut that it keeps will show.
    shadow.prepare_step([Request("warm-up", greedy())])
    replay = shadow.capture(as_logits(trial, [[0] * _VOCAB] * 4))
    replayed, eager = (_serve(trial, shadow, recording, common) for recording in (replay, None))
    for step, results in enumerate(zip(replayed, eager, strict=True)):
        require_same_bits("4.5", f"replay {step}", *results)


def _serve(
    trial: Trial, shadow: ShadowedSampler, replay: ShadowedReplay | None, common: dict[str, Any]
) -> list[HostResult]:
    """Requests come, move, sit out, change their parameters and go."""
    values = bell_curve(trial.seed, _VOCAB)
    a, b, c, d, e, f = assorted_requests(values[None].repeat(6, 0), trial.seed, **common)
    changed_c = dataclasses.replace(c, params=dataclasses.replace(a.params, seed=c.params.seed))
    script: list[tuple[list[Request], list[Request | None]]] = [
        ([], [a, b, c]),
        ([], [c, None, d, a]),
        ([d], [e, changed_c]),
        ([e], [b, f, a, changed_c]),
    ]
    shadow.release_all()
    results = []
    for step, (leaving, batch) in enumerate(script):
        for request in leaving:
            shadow.release(request.id)
        shadow.prepare_step(batch)
        logits = as_logits(trial, [values] * 4).roll(step // 3, dims=1)
        results.append(shadow.step(logits) if replay is None else replay(logits))
    return results

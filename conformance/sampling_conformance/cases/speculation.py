"""Section 8, and `propose` with pending tokens (7.1)."""

import dataclasses
from typing import Any

import torch

from sampling_core import Request, SamplingParams, Status

from ..spec.mismatch import require_equal
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import assorted_requests
from ._examples import greedy
from ._expect import part_of, require_close, require_same_bits, require_statuses, require_tokens
from ._inputs import INF, NAN, as_logits, bell_curve, bitmask_of, ids_of, padded
from ._seeds import seed_favouring

CASES = CaseList()

# Rows of eight columns start on a 16-byte boundary at every position, as a model's do.
_WIDTH = 8


@CASES.add("8", needs=Needs(vocab_size=3, rows=4))
def penalties_and_bans_see_the_drafts(trial: Trial) -> None:
    shadow = trial.open(3, 4, exact=True)
    counting, waiting = greedy(frequency_penalty=1), greedy(min_tokens=2, stop_token_ids=[0])
    shadow.prepare_step(Request(row, params) for row, params in enumerate([counting] * 3 + [waiting]))
    logits = padded(as_logits(trial, [[[3, 2.5, 0]] * 3] * 4), _WIDTH)
    result = shadow.verify(logits, ids_of([[0, 0], [0, 1], [1, 0], [1, 1]]))
    require_tokens("8", result, [[0, 1, -1], [0, 1, 0], [0, -1, -1], [1, 1, 0]])
    # The history holds what was emitted, and no rejected draft.
    shadow.apply_penalties(logits[:, 0].contiguous())


@CASES.add("5", "8", needs=Needs(vocab_size=3, rows=7))
def a_run_ends_and_reports_as_specified(trial: Trial) -> None:
    shadow = trial.open(3, 6, exact=True)
    shadow.prepare_step([*(Request(row, greedy(frequency_penalty=0.25)) for row in range(6)), None])
    good, nan, empty = [0, 2, 0], [NAN, 2, 0], [-INF] * 3
    runs = [
        ([good, good, good], [1, -1], [1, 1, -1], Status.OK),
        ([good, nan, empty], [-1, -1], [1, -1, -1], Status.OK),
        ([nan, good, good], [1, 1], [1, 1, 1], Status.NAN),
        ([nan, empty, good], [1, 0], [1, -1, -1], Status.EMPTY),
        ([empty, good, good], [0, 1], [-1, -1, -1], Status.EMPTY),
        ([good, nan, good], [2, 1], [1, -1, -1], Status.OK),
        ([good, good, good], [0, 0], [-1, -1, -1], Status.IDLE),
    ]
    rows, drafts, tokens, statuses = zip(*runs, strict=True)
    logits = padded(as_logits(trial, rows), _WIDTH)
    result = shadow.verify(logits, ids_of(drafts))
    require_tokens("8", result, tokens)
    require_statuses("8", result, statuses)
    shadow.apply_penalties(as_logits(trial, [good] * 7))


@CASES.add("2.6", "7.1", "8", needs=Needs(features=("bitmask",), vocab_size=3, rows=2))
def each_position_has_its_own_bitmask(trial: Trial) -> None:
    shadow = trial.open(3, 2, exact=True)
    shadow.prepare_step([Request(0, greedy()), Request(1, greedy())])
    logits = padded(as_logits(trial, [[[2, 1, 0]] * 3] * 2), _WIDTH)
    masks = torch.stack([bitmask_of([[2], [1, 2], [0, 2]], 1), bitmask_of([[1], [], [0]], 1)])
    proposed = shadow.propose(logits[:, 0].contiguous(), ids_of([0, 0]), masks[:, 0].contiguous())
    require_tokens("7.1", proposed, [2, 1])
    require_tokens("8", shadow.verify(logits, ids_of([[2, 1], [1, 0]]), masks), [[2, 1, 0], [1, -1, -1]])


@CASES.add("2.6", "7.1", "8", needs=Needs(features=("bad_words",), vocab_size=3, rows=2))
def bad_words_see_drafts_and_pending_tokens(trial: Trial) -> None:
    shadow = trial.open(3, 2, exact=True)
    params = greedy(bad_words=[[2, 0, 0], [0, 1, 0]])
    shadow.prepare_step([Request(0, params, output=[2]), Request(1, params, output=[2, 0])])
    logits = padded(as_logits(trial, [[[2, 1, 0]] * 3] * 2), _WIDTH)
    # Pending tokens bring a ban to row 0 and lift that of row 1; neither lasts.
    proposed = shadow.propose(logits[:, 0].contiguous(), ids_of([[0, -1], [2, 2]]))
    require_tokens("7.1", proposed, [1, 0])
    require_tokens("8", shadow.verify(logits, ids_of([[0, 1], [1, 0]])), [[0, 1, 1], [1, 1, -1]])


@CASES.add("4.4", "7.1", needs=Needs(vocab_size=8, rows=3))
def propose_draws_as_if_pending_were_appended(trial: Trial) -> None:
    shadow = trial.open(8, 3, exact=True)
    settings = [
        greedy(frequency_penalty=0.5, repetition_penalty=2),
        greedy(min_tokens=2, stop_token_ids=[0]),
        SamplingParams(seed=seed_favouring(7, position=111)),
    ]
    shadow.prepare_step(Request(row, params) for row, params in enumerate(settings))
    logits = as_logits(trial, [[4, 3, 2, 0, 0, 0, 0, 0]] * 3)
    longest = ids_of([[0, -1, 1] + [3] * 109, [5, 8, 5] + [-1] * 109, [6] * 112])
    require_tokens("7.1", shadow.propose(logits, longest), [2, 0, 7])
    shadow.propose(logits, ids_of([0, 5, -1]))
    shadow.apply_penalties(logits)
    require_equal("7.1", "tokens after the proposals", shadow.step(logits).tokens[:2].tolist(), [0, 1])


@CASES.add("8", needs=Needs(vocab_size=1000, rows=4))
def verify_emits_the_tokens_of_plain_decoding(trial: Trial) -> None:
    _compare_with_plain_decoding(trial)


@CASES.add("6.1", "8", needs=Needs(features=("logprobs",), vocab_size=1000, rows=4), profile="full")
def verify_reports_the_logprobs_of_plain_decoding(trial: Trial) -> None:
    _compare_with_plain_decoding(trial, logprobs=5)


def _compare_with_plain_decoding(trial: Trial, **common: Any) -> None:
    shadow = trial.open(1000, 4)
    values = bell_curve(trial.seed, 4, 1000)
    requests, logits = assorted_requests(values, trial.seed, **common), as_logits(trial, values)
    shadow.prepare_step(requests)
    plain = [shadow.step(logits) for _ in range(3)]
    drafts = torch.stack([step.tokens for step in plain[:2]], dim=1)
    drafts[1, 1] = (drafts[1, 1] + 1) % 1000
    drafts[3, 0] = (drafts[3, 0] + 1) % 1000

    shadow.release_all()
    shadow.prepare_step(requests)
    verified = shadow.verify(torch.stack([logits] * 3, dim=1), drafts)
    for row, length in enumerate([3, 2, 3, 1]):
        for place in range(length):
            subject = f"row {row} of verify at place {place}"
            require_same_bits("8", subject, part_of(verified, row, place), part_of(plain[place], row))


@CASES.add("6.1", "8", needs=Needs(features=("logprobs",), vocab_size=3))
def raw_logprobs_are_reported_under_speculation(trial: Trial) -> None:
    _check_speculated_logprobs(trial, "6.1", "raw", -0.408)


@CASES.add("6.2", "8", needs=Needs(features=("logprobs",), vocab_size=3))
def processed_logprobs_are_reported_under_speculation(trial: Trial) -> None:
    _check_speculated_logprobs(trial, "6.2", "processed", -0.143)


def _check_speculated_logprobs(trial: Trial, clause: str, mode: str, logprob: float) -> None:
    shadow = trial.open(3, 1, exact=True, logprobs_mode=mode)
    params = SamplingParams(temperature=0.5, logprobs=2, seed=1)
    shadow.prepare_step([Request("a", params)])
    logits = padded(as_logits(trial, [[[2, 1, 0]] * 3]), _WIDTH)
    result = shadow.verify(logits, ids_of([[0, 0]]))
    require_tokens("8", result, [[0, 0, 0]])
    for place, actual in enumerate(result.logprobs[0].tolist()):
        require_close(clause, f"logprob at place {place}", actual, logprob, tolerance=0.0005)
    shadow.prepare_step([Request("a", dataclasses.replace(params, frequency_penalty=0.25))])
    shadow.verify(logits, ids_of([[0, 0]]))

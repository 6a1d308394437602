"""Section 7: what changes a request's history, and what must not."""

import torch

from sampling_core import Request, SamplingParams, StepOrderError

from ..spec.mismatch import Mismatch
from ._case import Needs, Trial
from ._declare import CaseList
from ._examples import greedy
from ._expect import require_same_bits, require_tokens
from ._inputs import INF, as_logits, ids_of
from ._seeds import seed_favouring

CASES = CaseList()


@CASES.add("4.5", "7.4", needs=Needs(vocab_size=3, rows=4))
def history_follows_the_request_not_the_row(trial: Trial) -> None:
    shadow = trial.open(3, 2, exact=True)
    params = greedy(presence_penalty=1)
    a, b = Request("A", params, output=[0]), Request("B", params, output=[1])
    logits = as_logits(trial, [[2, 1.5, 0]] * 4)
    shadow.prepare_step([None, a, None, b])
    require_tokens("7.4", shadow.propose(logits), [0, 1, 0, 0])
    shadow.prepare_step([None, b, None, a])
    require_tokens("7.4", shadow.step(logits), [0, 0, 0, 1])
    shadow.prepare_step([a, b])
    shadow.apply_penalties(logits)


@CASES.add("7.4", needs=Needs(vocab_size=3))
def a_released_request_leaves_nothing_behind(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    logits = as_logits(trial, [[5, 1, 0]])
    penalized = greedy(repetition_penalty=8, frequency_penalty=8)
    in_turn = [
        (Request("B", greedy(allowed_token_ids=[2])), 2),
        (Request("C", greedy()), 0),
        (Request("D", greedy(logit_bias={2: 9}, min_tokens=9, stop_token_ids=[0]), [0], [0]), 2),
        # An id may return as a new request.
        (Request("D", penalized), 0),
        (Request("E", SamplingParams(seed=seed_favouring(2))), 2),
    ]
    for request, token in in_turn:
        shadow.prepare_step([request])
        require_tokens("7.4", shadow.step(logits), [token])
        shadow.release(request.id)


@CASES.add("7.4", needs=Needs(vocab_size=3, rows=2))
def a_request_that_sits_out_keeps_its_state(trial: Trial) -> None:
    shadow = trial.open(3, 3, exact=True)
    a, b, c = (Request(name, greedy(presence_penalty=4)) for name in "abc")
    logits = as_logits(trial, [[2, 1, 0]] * 2)
    script: list[tuple[list[Request | None], list[int]]] = [
        ([a, b], [0, 0]),
        ([None, b], [0, 1]),
        ([c], [0, 0]),
        ([b, a], [2, 1]),
    ]
    for batch, tokens in script:
        shadow.prepare_step(batch)
        require_tokens("7.4", shadow.step(logits), tokens)


@CASES.add("7.4", needs=Needs(vocab_size=4, rows=3))
def parameters_changed_later_see_the_whole_history(trial: Trial) -> None:
    shadow = trial.open(4, 3, exact=True)
    logits = as_logits(trial, [[4, 3, 2, 1]] * 3)
    plain = [greedy()] * 3
    penalties = [greedy(repetition_penalty=4), greedy(frequency_penalty=0.75), greedy(presence_penalty=2)]
    bans = [
        greedy(logit_bias={3: 9}),
        greedy(allowed_token_ids=[2]),
        greedy(min_tokens=5, stop_token_ids=[0]),
    ]
    script = [(plain, [0] * 3), (plain, [0] * 3), (penalties, [2, 1, 1]), (bans, [3, 2, 1]), (plain, [0] * 3)]
    for settings, tokens in script:
        shadow.prepare_step(Request(row, params, prompt=[1]) for row, params in enumerate(settings))
        require_tokens("7.4", shadow.step(logits), tokens)


@CASES.add("2.6", "7.4", needs=Needs(features=("bad_words",), vocab_size=3))
def bad_words_changed_later_see_the_whole_history(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    logits = as_logits(trial, [[2, 1, 0]])
    script = [(None, 0), ([[2, 0, 0]], 1), ([[2, 0, 1, 0], [1, 1]], 2), ([[1, 2, 1]], 0), ([[0, 0]], 1)]
    for words, token in script:
        shadow.prepare_step([Request("a", greedy(bad_words=words), output=[2])])
        require_tokens("7.4", shadow.step(logits), [token])
    # The next request in this slot has neither these words nor this output.
    shadow.release("a")
    shadow.prepare_step([Request("b", greedy(bad_words=[[1, 0]]))])
    require_tokens("7.4", shadow.step(logits), [0])


@CASES.add("7.1", needs=Needs(vocab_size=1001, rows=2))
def warm_up_and_cancelled_steps_leave_no_trace(trial: Trial) -> None:
    shadow = trial.open(1001, 2, exact=True)
    counting = greedy(presence_penalty=1, min_tokens=1, stop_token_ids=[0])
    shadow.prepare_step([Request(0, counting), Request(1, SamplingParams(seed=seed_favouring(500)))])
    logits = as_logits(trial, [[0] * 1001] * 2)
    proposed = shadow.propose(logits)
    require_tokens("7.1", proposed, [1, 500])
    require_same_bits("7.1", "sample", shadow.sample(shadow.apply_penalties(logits), logits), proposed)
    shadow.propose(logits, pending=ids_of([[1, 2], [3, 4]]))
    require_same_bits("7.1", "the step that follows", shadow.step(logits), proposed)


@CASES.add("7.2", needs=Needs(vocab_size=4, rows=4))
def forced_tokens_are_appended(trial: Trial) -> None:
    shadow = trial.open(4, 3, exact=True)
    counting = greedy(frequency_penalty=1)
    waiting = greedy(min_tokens=3, stop_token_ids=[0])
    drawing = SamplingParams(seed=seed_favouring(3, position=1))
    shadow.prepare_step([Request(0, counting), None, Request(2, waiting), Request(3, drawing)])
    shadow.accumulate_counts(ids_of([0, 1, -1, 4]))
    shadow.accumulate_counts(ids_of([[0, 0, 1], [2, 2, 2], [1, -1, 1], [-7, 0, 2**31 - 1]]))
    shadow.accumulate_counts(torch.tensor([2**32 + 1, 2, 2**32, 1], dtype=torch.int64))
    logits = as_logits(trial, [[3, 2.5, 1, 0]] * 4)
    shadow.apply_penalties(logits)
    require_tokens("7.2", shadow.step(logits), [1, 0, 1, 3])


@CASES.add("7.2", needs=Needs(vocab_size=3))
def a_result_is_appended_once(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    shadow.prepare_step([Request("a", greedy(frequency_penalty=1))])
    logits = as_logits(trial, [[3, 1.5, -INF]])
    accepted, stale = shadow.propose(logits), shadow.propose(logits)
    shadow.accumulate_counts(accepted)
    for name, result in {"a second time": accepted, "from an earlier history": stale}.items():
        try:
            shadow.accumulate_counts(result)
        except StepOrderError:
            continue
        raise Mismatch("7.2", f"answer to a result {name}", "accepted", "StepOrderError")
    require_tokens("7.2", shadow.step(logits), [0])
    require_tokens("7.2", shadow.step(logits), [1])

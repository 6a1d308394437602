"""Section 5: each row's status, and what EMPTY and IDLE rows leave alone."""

from sampling_core import Request, SamplingParams, Status

from ._case import Needs, Trial
from ._declare import CaseList
from ._examples import Example, ExampleBatch, greedy
from ._expect import require_statuses, require_tokens
from ._inputs import INF, NAN, as_logits, spikes
from ._seeds import seed_favouring

CASES = CaseList()


@CASES.add("2.2", "5", needs=Needs(vocab_size=3, rows=9))
def nan_and_empty_rows_are_flagged(trial: Trial) -> None:
    favouring_0 = SamplingParams(seed=seed_favouring(0), top_p=0.9)
    examples = [
        Example([NAN, NAN, NAN], greedy(), 0, status=Status.EMPTY),
        Example([NAN, 5, 1], greedy(), 1, status=Status.NAN),
        Example([0, 5, 1], greedy(), 1),
        Example([NAN, 5, -NAN], favouring_0, 1, status=Status.NAN),
        Example([-INF, -INF, -INF], favouring_0, 0, status=Status.EMPTY),
        Example([1, NAN, INF], favouring_0, 2, status=Status.NAN),
        # A NaN counts even where it is banned, and EMPTY takes precedence over it.
        Example([NAN, 5, 1], greedy(allowed_token_ids=[2]), 2, status=Status.NAN),
        Example([1, NAN, 5], greedy(allowed_token_ids=[1]), 0, status=Status.EMPTY),
        Example(
            [1, 2, 5], greedy(allowed_token_ids=[2], min_tokens=1, stop_token_ids=[2]), 0, status=Status.EMPTY
        ),
    ]
    ExampleBatch(trial, "5", examples).step()


@CASES.add("2.2", "5", needs=Needs(vocab_size=9001, rows=3))
def one_nan_is_found_anywhere_in_a_long_row(trial: Trial) -> None:
    examples = [
        Example(spikes(9001, {2000: 1, place: NAN}), greedy(), 2000, status=Status.NAN)
        for place in (0, 4096, 9000)
    ]
    ExampleBatch(trial, "5", examples).step()


@CASES.add("5", "7.2", needs=Needs(vocab_size=3, rows=5))
def only_ok_and_nan_rows_append(trial: Trial) -> None:
    shadow = trial.open(3, 3, exact=True)
    params = greedy(presence_penalty=4)
    # The last row of the logits is past those declared.
    batch = [Request("empty", params), None, Request("nan", params), Request("ok", params)]
    hostile = as_logits(trial, [[-INF] * 3, [NAN, 9, INF], [2, NAN, 0], [2, 1, 0], [0, 9, NAN]])
    for step in (shadow.step, shadow.step_in_three_calls):
        shadow.release_all()
        shadow.prepare_step(batch)
        result = step(hostile)
        require_statuses("5", result, [Status.EMPTY, Status.IDLE, Status.NAN, Status.OK, Status.IDLE])
        require_tokens("5", result, [0] * 5)
        require_tokens("7.2", shadow.step(as_logits(trial, [[2, 1, 0]] * 5)), [0, 0, 1, 1, 0])


@CASES.add("5", needs=Needs(vocab_size=3, rows=2))
def a_batch_may_have_no_requests(trial: Trial) -> None:
    shadow = trial.open(3, 1, exact=True)
    logits = as_logits(trial, [[0, 1, 2]] * 2)
    shadow.prepare_step([])
    require_statuses("5", shadow.step(logits), [Status.IDLE] * 2)
    shadow.prepare_step([None, Request("a", greedy())])
    require_tokens("5", shadow.step(logits), [0, 2])
    shadow.release("a")
    require_statuses("5", shadow.step(logits), [Status.IDLE] * 2)

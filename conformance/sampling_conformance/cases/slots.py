"""`SlotSampler` with its rows as a list, which every backend serves."""

from sampling_core import Request, SamplingParams, Status

from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import admit, assorted_requests
from ._examples import greedy
from ._expect import require_same_bits, require_statuses, require_tokens
from ._inputs import as_logits, bell_curve, ids_of
from ._seeds import seed_favouring

CASES = CaseList()


@CASES.add("7.4", needs=Needs(vocab_size=3))
def admission_replaces_all_that_a_slot_held(trial: Trial) -> None:
    shadow = trial.open_slots(3, 2, exact=True)
    logits = as_logits(trial, [[5, 1, 0]])
    in_turn = [
        (Request(1, greedy(allowed_token_ids=[1, 2], logit_bias={2: 9}), [0], [0, 0]), 2),
        (Request(1, greedy(repetition_penalty=8, frequency_penalty=8)), 0),
        (Request(1, SamplingParams(seed=seed_favouring(2))), 2),
    ]
    for request, token in in_turn:
        # Of two admissions before one `prepare_step`, the later holds.
        admit(shadow, [Request(1, greedy(allowed_token_ids=[1]), output=[0]), request])
        require_tokens("7.4", shadow.step(logits, rows=[1]), [token])


@CASES.add("2.6", "7.4", needs=Needs(vocab_size=3, rows=2))
def a_slot_may_change_while_it_sits_out(trial: Trial) -> None:
    shadow = trial.open_slots(3, 3, exact=True)
    logits = as_logits(trial, [[2, 1, 0]] * 2)
    admit(shadow, [Request(0, greedy()), Request(2, greedy(min_tokens=1, stop_token_ids=[0]))])
    require_tokens("7.4", shadow.step(logits[:1], rows=[0]), [0])
    require_tokens("2.6", shadow.step(logits[:1], rows=[2]), [1])
    # An update keeps the history. Slot 0 has no row now, and slot 2 has one.
    shadow.update(0, greedy(presence_penalty=4, min_tokens=2, stop_token_ids=[1]))
    shadow.update(2, greedy(presence_penalty=-4))
    shadow.prepare_step()
    require_tokens("7.4", shadow.step(logits, rows=[2, 0]), [1, 2])


@CASES.add("4.5", "5", needs=Needs(vocab_size=3, rows=6))
def rows_without_a_request_of_their_own_are_idle(trial: Trial) -> None:
    shadow = trial.open_slots(3, 3, exact=True)
    admit(shadow, [Request(1, greedy(frequency_penalty=1))])
    logits = as_logits(trial, [[0, 1.5, 3]] * 6)
    result = shadow.step(logits, rows=[-1, 0, 2**32 + 1, 1, 1])
    require_statuses("4.5", result, [*[Status.IDLE] * 3, Status.OK, *[Status.IDLE] * 2])
    # Had the token been counted twice, token 1 would lead.
    require_tokens("4.5", shadow.step(logits[:1], rows=[1]), [2])


@CASES.add("4.4", "7.5", needs=Needs(vocab_size=4, rows=2))
def placeholders_count_for_the_position_alone(trial: Trial) -> None:
    shadow = trial.open_slots(4, 2, exact=True)
    prompt = [-1, 4, 2**32 + 3, -(2**31), 2, 2**20]
    drawing = SamplingParams(seed=seed_favouring(1, position=5))
    admit(shadow, [Request(0, greedy(repetition_penalty=8), prompt), Request(1, drawing, prompt)])
    logits = as_logits(trial, [[4, -4, 6, 5]] * 2)
    shadow.apply_penalties(logits[:1], rows=[0])
    require_tokens("7.5", shadow.step(logits, rows=[0, 1]), [3, 1])


@CASES.add("4.5", needs=Needs(features=("capture",), vocab_size=3), profile="full")
def a_replay_keeps_its_listed_rows(trial: Trial) -> None:
    shadow = trial.open_slots(3, 2, exact=True)
    logits = as_logits(trial, [[2, 1, 0]])
    replay = shadow.capture(logits.clone(), rows=[1])
    require_statuses("5", replay(), [Status.IDLE])
    admit(shadow, [Request(0, greedy()), Request(1, greedy(presence_penalty=4))])
    for token in range(3):
        require_tokens("4.5", shadow.step(logits, rows=[0]), [0])
        require_tokens("4.5", replay(), [token])


@CASES.add("4.5", "7.1", "7.2", "7.3", "8", needs=Needs(vocab_size=1001, rows=8), profile="full")
def every_call_equals_that_of_a_sampler(trial: Trial) -> None:
    by_id, by_slot = trial.open(1001, 8), trial.open_slots(1001, 8)
    values = bell_curve(trial.seed, 8, 1001)
    requests = assorted_requests(values, trial.seed)
    admit(by_slot, requests)
    for rows in ([7, 6, 5, 4, 3, 2, 1, 0], [3, -1, 0], [5, 1, 4, 7, -1, 2]):
        by_id.prepare_step(requests[slot] if slot >= 0 else None for slot in rows)
        logits = as_logits(trial, values[rows])
        drafts = ids_of(values[rows].argmax(1)[:, None].tolist())
        calls = {
            "step": (logits,),
            "step_in_three_calls": (logits,),
            "propose": (logits, drafts),
            "verify": (logits[:, None].repeat(1, 2, 1), drafts),
        }
        for call, inputs in calls.items():
            actual = getattr(by_slot, call)(*inputs, rows=rows)
            require_same_bits("4.5", call, actual, getattr(by_id, call)(*inputs))

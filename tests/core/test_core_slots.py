"""`SlotSampler` as an engine meets it: bad input, the order of calls, and failures half way."""

import contextlib
import itertools
import pickle
import weakref

import numpy as np
import pytest
import torch
from failing_lines import failing_at

from sampling_core import (
    CapacityError,
    DraftProbs,
    InvalidParams,
    Sampler,
    SamplingParams,
    SlotSampler,
    Status,
    StepOrderError,
)

COUNTING = SamplingParams(temperature=0, frequency_penalty=1, seed=7)
BIASED = SamplingParams(temperature=0, frequency_penalty=1, logit_bias={3: 50})
LOGITS = torch.tensor([[9.0, 1, 0, 0]] * 2)
ROWS, ZEROS, OFFSETS = torch.tensor([2, 0]), torch.tensor([0, 0]), torch.tensor([0, 2, 2])
PROBS = torch.full((2, 2, 4), 0.25)


def ready(**options):
    sampler = SlotSampler("torch_ref", vocab_size=4, max_requests=3, **options)
    sampler.admit(0, COUNTING, output=[1])
    sampler.admit(2, COUNTING)
    sampler.prepare_step()
    return sampler


def state(sampler):
    sampler.prepare_step()
    return sampler.apply_penalties(LOGITS[[0, 0, 0]], [0, 1, 2]).tolist()


def packed(sampler, **changes):
    arguments = {"rows": ROWS, "inputs": ZEROS, "offsets": OFFSETS, "max_length": 2}
    return sampler.verify_packed(LOGITS, **arguments | changes)


def sampled(sampler, draft_probs):
    return sampler.verify(LOGITS[:, None].expand(2, 3, 4), ROWS, ZEROS.expand(2, 2), draft_probs=draft_probs)


BAD_CALLS = [
    (lambda s: s.admit(3, COUNTING), InvalidParams, "slot must be an integer from 0 to 2, got 3"),
    (lambda s: s.admit(-1, COUNTING), InvalidParams, "slot must be an integer from 0 to 2, got -1"),
    (lambda s: s.admit(True, COUNTING), InvalidParams, "slot must be an integer"),
    (lambda s: s.admit(0, {"top_k": 2}), InvalidParams, "slot 0: params must be a SamplingParams"),
    (lambda s: s.admit(0, BIASED, "text"), InvalidParams, "slot 0: prompt must be a list"),
    (lambda s: s.admit(0, BIASED, None), InvalidParams, "slot 0: prompt must be a list"),
    (lambda s: s.admit(0, BIASED, [1, 1.5]), InvalidParams, r"prompt\[1\] must be an integer"),
    (lambda s: s.admit(0, BIASED, [1, None]), InvalidParams, r"prompt\[1\] must be an integer"),
    (lambda s: s.admit(0, BIASED, [True]), InvalidParams, r"prompt\[0\] must be an integer"),
    (lambda s: s.admit(0, BIASED, ZEROS[None]), InvalidParams, r"prompt .* one axis, got shape \[1, 2\]"),
    (lambda s: s.admit(0, BIASED, [], [4]), InvalidParams, "output must be token ids from 0 to 3"),
    (lambda s: s.admit(0, SamplingParams(logprobs=21)), CapacityError, "slot 0: logprobs .*max_logprobs"),
    (lambda s: s.admit(0, BIASED, seed=2**64), InvalidParams, "slot 0: seed must be an integer in"),
    (lambda s: s.admit(0, BIASED, seed="7"), InvalidParams, "slot 0: seed must be an integer in"),
    (lambda s: s.admit(0, BIASED, seed=True), InvalidParams, "slot 0: seed must be an integer in"),
    (lambda s: s.update(1, BIASED), InvalidParams, "slot 1 holds no request"),
    (lambda s: s.update(0, None), InvalidParams, "slot 0: params must be a SamplingParams"),
    (lambda s: s.update(0, SamplingParams(seed=8)), InvalidParams, "seed 7, not 8; .* new request, admit it"),
    (lambda s: s.update(0, SamplingParams(logit_bias={4: 1})), InvalidParams, "slot 0: logit_bias"),
    (lambda s: s.seed_of(1), InvalidParams, "slot 1 holds no request"),
    (lambda s: s.step(LOGITS, None), InvalidParams, "rows must be a torch.Tensor, got NoneType"),
    (lambda s: s.step(LOGITS, [0, None]), InvalidParams, "rows must be a slot's number"),
    (lambda s: s.step(LOGITS, [0.5]), InvalidParams, "rows must be a slot's number"),
    (lambda s: s.step(LOGITS, np.array(0)), InvalidParams, "rows must be a slot's number"),
    (lambda s: s.step(LOGITS, np.array([[0, 2]])), InvalidParams, "rows must be a slot's number"),
    (lambda s: s.step(LOGITS, ROWS.float()), InvalidParams, "rows must hold integers .* got float32"),
    (lambda s: s.step(LOGITS, ROWS[None]), InvalidParams, "rows must have one slot for each row"),
    (lambda s: s.step(LOGITS, ROWS.to("meta")), InvalidParams, "rows is on meta"),
    (lambda s: s.step(LOGITS, [0, 1, 2]), InvalidParams, "logits has 2 rows, but rows has 3"),
    (lambda s: s.step(LOGITS[:1], ROWS), InvalidParams, "logits has 1 rows, but rows has 2"),
    (lambda s: s.step(LOGITS, range(10**12)), CapacityError, "room for 1024: raise .* max_requests"),
    (lambda s: s.step(LOGITS, torch.zeros(1025).int()), CapacityError, "room for 1024"),
    (lambda s: s.step(LOGITS, ROWS, ZEROS[:1]), InvalidParams, r"positions must be \[2\]"),
    (lambda s: s.step(LOGITS, ROWS, [0, 0]), InvalidParams, "positions must be a torch.Tensor"),
    (lambda s: s.step(LOGITS, ROWS, ZEROS.float()), InvalidParams, "positions must hold integers"),
    (lambda s: s.accumulate_counts(ZEROS[:1], ROWS), InvalidParams, "tokens has 1 rows, but rows has 2"),
    (lambda s: packed(s, parents=ZEROS[:1]), InvalidParams, r"parents must be \[2\]"),
    (lambda s: packed(s, parents=ZEROS.float()), InvalidParams, "parents must hold integers"),
    (lambda s: packed(s, parents=ZEROS, draft_probs=PROBS), InvalidParams, "draft_probs is for chains"),
    (lambda s: packed(s, draft_probs=PROBS[0, :1]), InvalidParams, r"n, width\] or \[2, width\] here"),
    (lambda s: sampled(s, PROBS[0]), InvalidParams, r"must be \[at least 2, at least 2, width\]"),
    (lambda s: sampled(s, PROBS[:1]), InvalidParams, r"draft_probs must be .* got shape \[1, 2, 4\]"),
    (lambda s: sampled(s, PROBS[:, :1]), InvalidParams, r"draft_probs must be .* got shape \[2, 1, 4\]"),
    (lambda s: sampled(s, PROBS[..., :3]), InvalidParams, "draft_probs has 3 columns, but vocab_size is 4"),
    (lambda s: sampled(s, PROBS.half()), InvalidParams, "got float16; give logits as DraftProbs"),
    (lambda s: sampled(s, PROBS.tolist()), InvalidParams, "draft_probs must be a torch.Tensor"),
    (lambda s: sampled(s, DraftProbs(PROBS.int(), 1)), InvalidParams, "draft_probs must be one of"),
    (lambda s: sampled(s, DraftProbs(PROBS, -1)), InvalidParams, "temperature of draft_probs must be"),
    (lambda s: sampled(s, DraftProbs(PROBS, torch.ones(3))), InvalidParams, r"number or float32 \[2\]"),
    (lambda s: sampled(s, DraftProbs(PROBS, by_slot="no")), InvalidParams, "by_slot must be"),
    (lambda s: s.propose(LOGITS, ROWS, probs_out=PROBS[0, :1]), InvalidParams, "probs_out must be float32"),
    (lambda s: s.propose(LOGITS, ROWS, probs_out=LOGITS[:, :3]), InvalidParams, r"\[2, at least 4\]"),
    (lambda s: s.propose(LOGITS, ROWS, probs_out=LOGITS.half()), InvalidParams, "got float16"),
    (lambda s: s.propose(LOGITS, ROWS, probs_out=LOGITS[0].expand(2, 4)), InvalidParams, "expanded tensor"),
    (lambda s: s.draw(LOGITS, [1, 2], ZEROS), InvalidParams, "seeds must be a torch.Tensor"),
    (lambda s: s.draw(LOGITS, ZEROS.int(), ZEROS), InvalidParams, r"seeds must be int64 \[2\]"),
    (lambda s: s.draw(LOGITS, ZEROS, None), InvalidParams, "positions must be a torch.Tensor"),
    (lambda s: s.draw(LOGITS, ZEROS, ZEROS[:1]), InvalidParams, r"positions must be \[2\]"),
    (lambda s: s.draw(LOGITS, ZEROS, ZEROS, 0.7), InvalidParams, "temperature must be a torch.Tensor"),
    (lambda s: s.draw(LOGITS, ZEROS, ZEROS, torch.ones(2, 1)), InvalidParams, r"got float32 \[2, 1\]"),
    (lambda s: s.draw(LOGITS, ZEROS, ZEROS, top_k=ZEROS.float()), InvalidParams, "top_k must hold integers"),
    (lambda s: s.draw(LOGITS, ZEROS, ZEROS, top_k=ZEROS.to(torch.uint32)), InvalidParams, "top_k .* uint32"),
    (lambda s: s.draw(LOGITS, ZEROS, ZEROS, top_p=ZEROS), InvalidParams, r"top_p must be float32 \[2\]"),
    (lambda s: s.draw(LOGITS[:, :3], ZEROS, ZEROS), InvalidParams, "3 columns, but vocab_size is 4"),
    (lambda s: packed(s, inputs=ZEROS[:1]), InvalidParams, r"inputs must be \[2\]"),
    (
        lambda s: packed(s, offsets=ZEROS),
        InvalidParams,
        "offsets must have an entry for each request and one",
    ),
    (lambda s: packed(s, offsets=[0, 1, 2]), InvalidParams, "offsets must be a torch.Tensor"),
    (lambda s: packed(s, max_length=0), InvalidParams, "max_length must be an integer from 1 to 1024"),
    (lambda s: packed(s, max_length=1025), InvalidParams, "max_length must be an integer from 1 to 1024"),
    (lambda s: packed(s, bitmask=ZEROS[None].int()), InvalidParams, r"bitmask must be \[2, words\]"),
    (lambda s: s.kept(LOGITS, ROWS, pending=torch.zeros(2, 113).int()), CapacityError, "limit is 112"),
    (lambda s: s.score(LOGITS, ZEROS[:1]), InvalidParams, r"tokens must be \[2\] or \[2, m\]"),
    (lambda s: s.score(LOGITS[:, :3], ZEROS), InvalidParams, "3 columns, but vocab_size is 4"),
    (lambda s: s.score(LOGITS, ZEROS, -1), InvalidParams, "temperature must be a finite number >= 0"),
    (lambda s: s.score(LOGITS, ZEROS, [1, 1]), InvalidParams, "temperature must be a finite number"),
    (lambda s: s.score(LOGITS, ZEROS, torch.ones(3)), InvalidParams, r"a number or float32 \[2\]"),
    (lambda s: s.score(LOGITS, ZEROS, torch.ones(2).double()), InvalidParams, "got float64"),
    (lambda s: s.score(LOGITS, ZEROS, top=-1), InvalidParams, "top must be an integer from 0"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_a_bad_call_names_its_cause_and_changes_nothing(call, error, message):
    sampler = ready()
    with pytest.raises(error, match=message):
        call(sampler)
    # Nothing is staged either, or this call would be refused.
    assert sampler.propose(LOGITS, ROWS).status.tolist() == [Status.OK] * 2
    assert state(sampler) == state(ready())


def test_a_refused_change_leaves_the_staged_ones_as_they_were():
    sampler = ready()
    sampler.admit(1, BIASED)
    for change in (sampler.admit, sampler.update):
        with pytest.raises(InvalidParams, match="slot 1: stop_token_ids"):
            change(1, SamplingParams(stop_token_ids=[4]))
    assert state(sampler)[1] == [9, 1, 0, 50]


@pytest.mark.parametrize("rows", [[2, 0], (2, 0), range(2, -1, -2), np.array([2, 0]), list(ROWS), ROWS.int()])
def test_rows_may_come_in_any_usual_form(rows):
    assert ready().apply_penalties(LOGITS, rows).tolist() == [[9, 1, 0, 0], [9, 0, 0, 0]]


def test_the_callers_lists_are_copied_when_they_are_given():
    sampler, output, rows = ready(), np.array([1], np.int32), [1]
    sampler.admit(np.int64(1), COUNTING, output=output)
    output[0] = 2
    sampler.prepare_step()
    replay = sampler.capture(LOGITS, rows)
    rows[0] = 0
    replay()
    assert state(sampler) == [[9, 0, 0, 0], [8, 0, 0, 0], [9, 1, 0, 0]]


CALLS = {
    "step": lambda sampler: sampler.step(LOGITS, [0, 2], ZEROS),
    "accumulate_counts": lambda sampler: sampler.accumulate_counts(ZEROS, ROWS),
    "verify_packed": packed,
    "tree": lambda sampler: packed(sampler, parents=ZEROS),
    "sampled_drafts": lambda sampler: sampled(sampler, PROBS),
    "kept": lambda sampler: sampler.kept(LOGITS, ROWS, pending=ZEROS),
}


@pytest.mark.parametrize("change", [lambda s: s.admit(1, BIASED), lambda s: s.update(0, BIASED)])
def test_a_staged_change_must_be_sent_before_any_call_on_rows(change):
    sampler = ready()
    replay = sampler.capture(LOGITS, ROWS)
    change(sampler)
    for call in [*CALLS.values(), lambda sampler: replay()]:
        with pytest.raises(StepOrderError, match="call prepare_step after admit or update"):
            call(sampler)
    assert sampler.score(LOGITS, ZEROS).ranks.tolist() == [1, 1]
    sampler.prepare_step()
    assert replay().status.tolist() == [Status.OK] * 2


def test_a_step_needs_no_prepare_step_if_nothing_was_admitted():
    with SlotSampler("torch_ref", vocab_size=4) as sampler:
        assert sampler.step(LOGITS, ROWS).status.tolist() == [Status.IDLE] * 2
    for call in [*CALLS.values(), lambda s: s.admit(0, BIASED), lambda s: s.score(LOGITS, ZEROS)]:
        with pytest.raises(StepOrderError, match="closed"):
            call(sampler)


def test_an_update_before_prepare_step_keeps_the_admitted_history_and_seed():
    sampler = ready()
    sampler.admit(0, SamplingParams(), output=[2])
    seed = sampler.seed_of(0)
    sampler.update(0, BIASED)
    assert (state(sampler)[0], sampler.seed_of(0)) == ([9, 1, -1, 50], seed)


def test_an_update_can_be_taken_back_before_it_is_sent():
    sampler = ready()
    sampler.update(0, BIASED)
    sampler.update(0, COUNTING)
    assert state(sampler) == state(ready())


def test_a_salted_seed_is_free_again_once_its_slot_is_admitted_to():
    sampler = ready(salt_duplicate_seeds=True)
    salted = sampler.seed_of(2)
    assert sampler.seed_of(0) == 7 != salted
    for _ in range(2):
        sampler.admit(0, COUNTING)
    sampler.admit(2, BIASED)
    sampler.prepare_step()
    sampler.admit(1, COUNTING)
    assert (sampler.seed_of(0), sampler.seed_of(1)) == (7, salted)


def test_a_result_is_appended_once_and_only_for_the_rows_that_it_was_drawn_for():
    sampler = ready()
    drawn = sampler.propose(LOGITS, [2, 0])
    for other_rows in ([0, 2], ROWS):
        with pytest.raises(StepOrderError, match="not drawn from this sampler's present batch"):
            sampler.accumulate_counts(drawn, other_rows)
    sampler.accumulate_counts(drawn, [2, 0])
    stale = sampler.propose(LOGITS, [2, 0])
    sampler.admit(2, COUNTING)
    sampler.prepare_step()
    for result in (drawn, stale):
        with pytest.raises(StepOrderError, match="already appended"):
            sampler.accumulate_counts(result, [2, 0])
    assert [row[0] for row in state(sampler)[::2]] == [8, 9]


def test_a_result_is_not_appended_for_a_longer_tensor_of_rows():
    sampler = ready()
    drawn = sampler.propose(LOGITS[:1], ROWS[:1])
    with pytest.raises(InvalidParams, match="tokens has 1 rows, but rows has 2"):
        sampler.accumulate_counts(drawn, ROWS)


def test_sample_needs_raw_logits_if_any_request_that_the_rows_may_name_asks_for_them():
    sampler = ready()
    sampler.admit(1, SamplingParams(logprobs=0))
    sampler.prepare_step()
    assert sampler.sample(LOGITS, [2, 0]).tokens.tolist() == [0, 0]
    for rows in ([1], ROWS):
        with pytest.raises(InvalidParams, match="sample needs raw=logits"):
            sampler.sample(LOGITS, rows)


def test_the_new_results_can_be_pickled():
    sampler = ready()
    scores, runs = pickle.loads(pickle.dumps([sampler.score(LOGITS, ZEROS, top=1), packed(sampler)]))
    assert (scores.cpu().top_ids.tolist(), runs.cpu().reached.tolist()) == ([[0], [0]], [[0, 1], [-1, -1]])


def test_a_sampler_scores_and_draws_before_any_batch():
    with Sampler("torch_ref", vocab_size=4) as sampler:
        assert sampler.score(LOGITS, ZEROS + 1).ranks.tolist() == [2, 2]
        assert sampler.draw(LOGITS, ZEROS, ZEROS, top_k=ZEROS + 1).tokens.tolist() == [0, 0]


def test_a_sampler_refuses_draft_probs_by_slot_since_it_hides_its_slots():
    with Sampler("torch_ref", vocab_size=4) as sampler:
        sampler.prepare_step([None, None])
        with pytest.raises(InvalidParams, match="by_slot"):
            sampler.verify_packed(LOGITS, ZEROS, OFFSETS, 2, draft_probs=DraftProbs(PROBS, by_slot=True))


def admit_and_send(sampler):
    sampler.admit(0, BIASED, [1])
    sampler.prepare_step()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("call", [*CALLS.values(), admit_and_send], ids=[*CALLS, "admit"])
def test_wherever_a_call_fails_the_state_is_whole_or_the_sampler_refuses(call, error):
    done = ready(salt_duplicate_seeds=True)
    call(done)
    # An admission that was staged before the failure is sent by the next `prepare_step`.
    whole, refusals = [state(ready()), *[state(done)] * (call is admit_and_send)], 0
    for line in itertools.count(step=1 if call is admit_and_send else 3):
        sampler = ready(salt_duplicate_seeds=True)
        with contextlib.suppress(error), failing_at(line, error):
            call(sampler)
            break
        try:
            assert state(sampler) in whole, line
        except StepOrderError as refusal:
            assert f"was cut short by {error.__name__}" in str(refusal)
            assert sampler.seed_of(2) == done.seed_of(2)
            refusals += 1
    assert 0 < refusals < line


def test_requests_share_settings_only_if_they_differ_in_their_seed_alone():
    logits = torch.tensor([[2.0, 1.0]])
    with SlotSampler("torch_ref", vocab_size=2, max_requests=1, device="cpu") as sampler:
        for turn in [*range(300), *range(300)]:
            bias = {1: 0.5} if turn % 7 == 0 else None
            sampler.admit(0, SamplingParams(presence_penalty=turn, logit_bias=bias, seed=turn), output=[0])
            sampler.prepare_step()
            assert sampler.apply_penalties(logits, [0]).tolist() == [[2 - turn, 1.5 if bias else 1]]


@pytest.mark.parametrize("salts", [False, True])
@pytest.mark.parametrize("own_seed", [None, 3])
def test_a_seed_given_at_admission_acts_as_that_of_the_parameters(own_seed, salts):
    seeds, shared = [0, 0, -2, 2**64 - 1, np.int64(9)], SamplingParams(seed=own_seed)
    rows, logits = range(len(seeds)), torch.zeros(len(seeds), 1000)
    given, plain = (SlotSampler("torch_ref", vocab_size=1000, salt_duplicate_seeds=salts) for _ in range(2))
    for slot, seed in enumerate(seeds):
        given.admit(slot, shared, seed=seed)
        plain.admit(slot, SamplingParams(seed=seed))
    for sampler in (given, plain):
        sampler.update(1, SamplingParams(top_k=900, seed=0))
        sampler.prepare_step()
    assert [given.seed_of(slot) for slot in rows] == [plain.seed_of(slot) for slot in rows]
    assert given.step(logits, rows).tokens.tolist() == plain.step(logits, rows).tokens.tolist()


def test_a_seed_of_minus_one_at_admission_leaves_it_to_the_os():
    sampler = ready()
    for slot in range(3):
        sampler.admit(slot, COUNTING, seed=-1)
    assert len({COUNTING.seed, *map(sampler.seed_of, range(3))}) == 4


def test_a_sampler_keeps_few_past_parameters_and_none_with_lists():
    sampler, past = ready(), []
    for turn in range(1000):
        params = SamplingParams(presence_penalty=turn, allowed_token_ids=[1] if turn < 100 else None)
        past.append(weakref.ref(params))
        sampler.admit(0, params)
        sampler.prepare_step()
        if turn == 99:
            assert [each() for each in past if each()] == [params]
    assert sum(each() is not None for each in past) <= 257

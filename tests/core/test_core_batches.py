"""Requests joining, changing and leaving: ids, slots and seeds."""

import math
import sys

import pytest
import torch

from sampling_core import CapacityError, InvalidParams, Request, Sampler, SamplingParams, Status


def seeded(name, seed, **params):
    return Request(name, SamplingParams(seed=seed, **params))


def test_reordering_moves_no_state_and_an_unchanged_batch_uploads_nothing(recorded):
    sampler, backend = recorded()
    sampler.prepare_step([Request("a", prompt=[1]), None, Request("b")])
    a, idle, b = backend.slots
    assert idle == -1
    sampler.prepare_step(iter([Request("a", prompt=torch.tensor([1])), None, Request("b")]))
    assert len(backend.plans) == 1
    sampler.prepare_step([Request("b")])
    sampler.prepare_step([Request("b"), Request("a")])
    assert [(plan.slots, plan.histories, plan.settings) for plan in backend.plans[1:]] == [
        ((b,), {}, {}),
        ((b, a), {}, {}),
    ]


def test_changed_parameters_take_effect_and_keep_the_history_and_seed(recorded):
    sampler, backend = recorded()
    sampler.prepare_step([seeded("a", 5)])
    for params in [SamplingParams(top_k=3, seed=5), SamplingParams(top_k=4), SamplingParams(seed=5)]:
        sampler.prepare_step([Request("a", params)])
        assert [settings.top_k for settings in backend.plans[-1].settings.values()] == [params.top_k]
        assert not backend.plans[-1].histories
        assert sampler.seed_of("a") == 5


@pytest.mark.parametrize(
    ("last_rows", "error", "message"),
    [
        ([Request("c", prompt=[64])], InvalidParams, "request 'c': prompt"),
        ([Request("c", {"top_k": 1})], InvalidParams, "from_dict"),
        ([Request("known", torch.ones(2))], InvalidParams, "from_dict"),
        ([Request("c", SamplingParams(logprobs=21))], CapacityError, "max_logprobs"),
        ([Request("c"), Request("d")], CapacityError, "max_requests"),
        ([None] * 1024, CapacityError, "max_requests"),
        ([Request("b")], InvalidParams, "'b' is in the batch twice"),
        ([Request("known"), Request("known")], InvalidParams, "'known' is in the batch twice"),
        ([Request("known", prompt=[1])], InvalidParams, "prompt of 2 tokens, not 1.*release"),
        ([Request("known", prompt=torch.tensor([1]))], InvalidParams, "prompt of 2 tokens, not 1"),
        ([seeded("known", 2)], InvalidParams, "live with seed.*release"),
        ([Request(["c"])], InvalidParams, "hashable"),
        ([Request(torch.tensor(1))], InvalidParams, r"\.item\(\)"),
        ([Request(math.nan)], InvalidParams, "id must be"),
        (["c"], InvalidParams, "a Request"),
        ([], MemoryError, "from the backend"),
    ],
)
def test_a_refused_batch_changes_nothing(recorded, last_rows, error, message):
    sampler, backend = recorded(salt_duplicate_seeds=True)
    sampler.prepare_step([Request("a"), Request("known", prompt=[1, 2])])
    result = sampler.propose(torch.zeros(2, 64))
    first_rows = [Request("a", SamplingParams(top_k=2)), seeded("b", 9)]

    backend.failure = None if last_rows else MemoryError("from the backend")
    with pytest.raises(error, match=message):
        sampler.prepare_step(first_rows + last_rows)
    backend.failure = None

    assert len(backend.plans) == 1
    sampler.accumulate_counts(result)
    with pytest.raises(InvalidParams, match="unknown"):
        sampler.seed_of("b")
    sampler.prepare_step([*first_rows, Request("c"), Request("known")])
    assert sorted(backend.slots) == [0, 1, 2, 3]
    assert backend.plans[-1].settings[backend.slots[0]].top_k == 2
    assert sampler.seed_of("b") == 9


def test_a_release_that_the_backend_fails_keeps_the_request(recorded):
    sampler, backend = recorded()
    sampler.prepare_step([seeded("a", 1)])
    backend.failure = MemoryError()
    with pytest.raises(MemoryError):
        sampler.release("a")
    assert sampler.seed_of("a") == 1


def test_a_released_id_and_slot_start_afresh(recorded):
    sampler, backend = recorded(max_requests=1)
    sampler.prepare_step([Request("a", SamplingParams(allowed_token_ids=[2], seed=1), [1], [2])])
    sampler.release("a")
    assert backend.slots == (-1,)
    sampler.prepare_step([seeded("a", 2)])
    plan = backend.plans[-1]
    assert (plan.settings[0].allowed, plan.histories[0].output_length, plan.histories[0].seed) == (None, 0, 2)


def test_a_request_that_sits_out_holds_its_slot_until_released(recorded):
    sampler, backend = recorded(max_requests=2)
    sampler.prepare_step([Request("a"), Request("b")])
    sampler.prepare_step([Request("a")])
    with pytest.raises(CapacityError, match="release"):
        sampler.prepare_step([Request("c")])
    sampler.release_all()
    sampler.prepare_step([Request("c"), Request("d")])
    assert sorted(backend.slots) == [0, 1]


@pytest.mark.parametrize("request_id", ["never", ["unhashable"]])
def test_an_unknown_id_is_refused(recorded, request_id):
    sampler, _ = recorded()
    for call in (sampler.release, sampler.seed_of):
        with pytest.raises(InvalidParams, match="unknown"):
            call(request_id)


def test_unseeded_requests_get_their_own_seeds_which_resume_them(recorded):
    sampler, _ = recorded()
    sampler.prepare_step([seeded(0, None), seeded(1, None), seeded(2, -1), seeded(3, -1)])
    seeds = [sampler.seed_of(name) for name in range(4)]
    assert len(set(seeds)) == 4
    sampler.prepare_step([seeded(0, seeds[0])])
    sampler.release(0)
    sampler.prepare_step([seeded(0, seeds[0])])
    assert sampler.seed_of(0) == seeds[0]


def test_equal_seeds_stay_equal_by_default(recorded):
    sampler, _ = recorded()
    sampler.prepare_step([seeded("a", 0), seeded("b", 0)])
    assert sampler.seed_of("a") == sampler.seed_of("b") == 0


def test_salted_seeds_differ_and_do_not_depend_on_how_requests_arrive(recorded):
    requests = [seeded(name, 21) for name in range(4)]
    together, backend = recorded(salt_duplicate_seeds=True)
    together.prepare_step(requests)
    seeds = [together.seed_of(name) for name in range(4)]
    assert seeds[0] == 21
    assert len(set(seeds)) == 4
    assert [backend.plans[0].histories[slot].seed for slot in backend.slots] == seeds

    singly, _ = recorded(salt_duplicate_seeds=True)
    for request in requests:
        singly.prepare_step([request])
    assert [singly.seed_of(name) for name in range(4)] == seeds


def test_a_salted_seed_lasts_and_a_released_one_is_free_again(recorded):
    sampler, _ = recorded(salt_duplicate_seeds=True)
    sampler.prepare_step([seeded("a", 21), seeded("b", 21)])
    salted = sampler.seed_of("b")
    sampler.release("a")
    sampler.prepare_step([seeded("b", 21, top_k=2), seeded("c", 21)])
    assert (sampler.seed_of("b"), sampler.seed_of("c")) == (salted, 21)


@pytest.mark.parametrize("backend", ["torch_ref", "triton"])
def test_a_release_runs_the_same_lines_however_long_the_batch_is(backend):
    def lines_of_a_release(rows):
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        with Sampler(backend, vocab_size=2, max_requests=rows) as sampler:
            sampler.prepare_step([Request(row) for row in range(rows)])
            sys.settrace(trace)
            sampler.release(1)
            sys.settrace(None)
            statuses = sampler.step(sampler.from_torch(torch.zeros(rows, 2))).status.tolist()
        assert statuses == [Status.OK, Status.IDLE, *[Status.OK] * (rows - 2)]
        return len(lines)

    assert lines_of_a_release(3) == lines_of_a_release(12)

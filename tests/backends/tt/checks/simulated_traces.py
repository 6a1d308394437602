"""Traces on one simulated chip, against torch_ref. ttnn's allocation tracker watches every replay."""

import pytest
import torch
from tt_setting import (
    bytes_in_use,
    compiling_and_allocating_nothing,
    logit_forms,
    long_request,
    on_chips,
    opened,
    random_logits,
    recording,
    requests,
    ttnn,
)

from sampling_core import Request, Sampler, SamplingParams, SlotSampler, StepOrderError

VOCAB, ROWS = 1024, 4
# Requests move, sit out, join and leave. The logits repeat, so that penalties and positions decide.
BATCHES = [
    requests("greedy", "top_k"),
    requests("greedy", "top_k"),
    requests("top_k", None, "unfiltered", "greedy"),
    [*requests("min_p", "top_p", "logprobs"), long_request(VOCAB)],
    requests("greedy", "unfiltered", "top_k", "min_p"),
]


@pytest.fixture(scope="module")
def mesh():
    with opened(1, 1) as mesh:
        yield mesh


@pytest.fixture
def sampler(mesh):
    with Sampler("tt", vocab_size=VOCAB, max_requests=8, device=mesh) as sampler:
        yield sampler


def assert_replays_equal_eager_steps(sampler, logits, replay):
    with Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as reference:
        for step, batch in enumerate(BATCHES):
            if step == len(BATCHES) - 1:
                fresh = random_logits(ROWS, VOCAB, seed=1)[None, None]
                ttnn.copy_host_to_device_tensor(
                    ttnn.from_torch(fresh, logits.dtype, layout=logits.layout), logits
                )
                for each in (sampler, reference):
                    each.release("top_k")
            for each in (sampler, reference):
                each.prepare_step(batch)
            got, expected = replay().cpu(), reference.step(sampler.to_torch(logits))
            assert got.tokens.tolist() == expected.tokens.tolist(), step
            assert got.status.tolist() == expected.status.tolist(), step
            assert got.top_ids.tolist() == expected.top_ids.tolist(), step
        values = sampler.to_torch(logits)
        torch.testing.assert_close(
            sampler.to_torch(sampler.apply_penalties(logits)), reference.apply_penalties(values)
        )


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b], ids=str)
def test_capture_counts_nothing_and_follows_the_requests(mesh, sampler, dtype):
    logits = on_chips(mesh, random_logits(ROWS, VOCAB)[None, None], dtype)
    sampler.prepare_step(BATCHES[0])
    assert_replays_equal_eager_steps(sampler, logits, sampler.capture(logits))


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b], ids=str)
def test_a_step_in_the_callers_trace_follows_the_requests(mesh, sampler, dtype):
    logits = on_chips(mesh, random_logits(ROWS, VOCAB)[None, None], dtype)
    sampler.warm_up(lambda: sampler.step(logits))
    with recording(mesh) as trace:
        result = sampler.step(logits)

    def replay():
        ttnn.execute_trace(mesh, trace)
        return result

    try:
        assert_replays_equal_eager_steps(sampler, logits, replay)
    finally:
        ttnn.release_trace(mesh, trace)


def test_speculation_makes_no_host_transfer(mesh, sampler):
    values = random_logits(ROWS * 3, VOCAB).reshape(ROWS, 3, VOCAB)
    guesses = values[:, :2].argmax(2)
    logits, first, drafts = (sampler.from_torch(each) for each in (values, values[:, 0], guesses))

    def speculate():
        return sampler.propose(first, drafts), sampler.verify(logits, drafts)

    sampler.warm_up(speculate)
    sampler.prepare_step(BATCHES[-1])
    # ttnn refuses every read and write of the host's while it records.
    with recording(mesh) as trace:
        results = speculate()
        with pytest.raises(RuntimeError, match="trace capture"):
            results[0].tokens.cpu()
    ttnn.execute_trace(mesh, trace)
    got = [result.cpu().tokens.tolist() for result in results]
    ttnn.release_trace(mesh, trace)
    with Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as reference:
        reference.prepare_step(BATCHES[-1])
        assert got[0] == reference.propose(values[:, 0], guesses).tokens.tolist()
        assert got[1] == reference.verify(values, guesses).tokens.tolist()


def test_a_replay_refuses_logits_that_were_freed(sampler):
    logits = sampler.from_torch(random_logits(ROWS, VOCAB))
    sampler.prepare_step(BATCHES[0])
    replay = sampler.capture(logits)
    ttnn.deallocate(logits)
    with pytest.raises(StepOrderError, match="deallocated"):
        replay()


def test_close_frees_the_traces(mesh):
    logits = on_chips(mesh, random_logits(ROWS, VOCAB)[None, None], ttnn.bfloat8_b)

    def capture_and_close():
        with Sampler("tt", vocab_size=VOCAB, max_requests=8, device=mesh) as sampler:
            sampler.capture(logits)
        return sampler

    capture_and_close()  # ttnn keeps the programs that it caches in DRAM.
    before = bytes_in_use(mesh)
    _closed_but_not_collected = capture_and_close()
    assert bytes_in_use(mesh) == before


def test_the_tracker_is_on(mesh, sampler):
    replay = sampler.capture(sampler.from_torch(random_logits(ROWS, VOCAB)))
    sampler.prepare_step([])
    _allocated_behind_the_trace = sampler.from_torch(random_logits(ROWS, VOCAB))
    with pytest.raises(RuntimeError, match="corrupt"):
        replay()


def test_eager_steps_and_new_requests_may_come_between_replays(mesh, sampler):
    values = random_logits(ROWS, VOCAB)
    logits = sampler.from_torch(values)
    sampler.warm_up(lambda: sampler.step(logits))
    replay = sampler.capture(logits)
    with (
        Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as reference,
        compiling_and_allocating_nothing(mesh),
    ):
        for batch in BATCHES[2:]:
            for each in (sampler, reference):
                each.prepare_step(batch)
            eager, replayed = sampler.step(logits), replay()
            for result in (eager, replayed):
                assert result.cpu().tokens.tolist() == reference.step(values).tokens.tolist()


def test_a_replay_on_sharded_logits_leaves_an_eager_result_alone(mesh, sampler):
    values, memory = random_logits(32, VOCAB).float(), logit_forms(VOCAB)["l1_sharded"][1]
    logits, other = (
        on_chips(mesh, values[None, None], ttnn.float32, memory=memory),
        sampler.from_torch(-values),
    )
    sampler.warm_up(lambda: (sampler.step(logits), sampler.apply_penalties(other)))
    with recording(mesh) as trace:
        result = sampler.step(logits)
    try:
        with compiling_and_allocating_nothing(mesh):
            sampler.prepare_step([Request("a", SamplingParams(temperature=0))])
            adjusted = sampler.apply_penalties(other)
            ttnn.execute_trace(mesh, trace)
    finally:
        ttnn.release_trace(mesh, trace)
    assert result.cpu().tokens[0] == values[0].argmax()
    assert torch.equal(sampler.to_torch(adjusted)[0], -values[0])


def test_a_released_replay_frees_its_trace_and_is_refused(mesh, sampler):
    logits = sampler.from_torch(random_logits(ROWS, VOCAB))
    sampler.prepare_step(BATCHES[0])
    before = bytes_in_use(mesh)[2]
    replay = sampler.capture(logits)
    assert bytes_in_use(mesh)[2] > before
    replay.release()
    assert bytes_in_use(mesh)[2] == before
    with pytest.raises(StepOrderError, match="released"):
        replay()


def test_the_engine_calls_make_no_host_transfer(mesh):
    values = random_logits(5, VOCAB)
    given = {
        "logits": values,
        "rows": torch.tensor([3, 0], dtype=torch.int32),
        "five_rows": torch.tensor([0, -1, 3, 3, 99], dtype=torch.int32),
        "positions": torch.arange(10, 15, dtype=torch.int32),
        "inputs": values.argmax(1).roll(1).int(),
        "offsets": torch.tensor([0, 3, 5], dtype=torch.int32),
        "parents": torch.tensor([-1, 0, 0, -1, 0], dtype=torch.int32),
        "seeds": torch.arange(10, dtype=torch.int32).view(5, 2),
        "top_p": torch.tensor([1, 0.9, 0.5, 0, 2]),
    }

    def calls(sampler, logits, rows, five_rows, positions, inputs, offsets, parents, seeds, top_p):
        return (
            sampler.kept(logits, five_rows),
            sampler.score(logits, inputs, top=2).ranks,
            sampler.step(logits, five_rows, positions).tokens,
            sampler.verify_packed(logits, rows, inputs, offsets, 3).tokens,
            sampler.verify_packed(logits, rows, inputs, offsets, 3, parents).reached,
            sampler.draw(logits, seeds, positions, top_p=top_p).tokens,
        )

    def admit(sampler):
        for slot, request in zip((3, 0), requests("greedy", "top_p"), strict=True):
            sampler.admit(slot, request.params, request.prompt)
        sampler.prepare_step()

    with SlotSampler("tt", vocab_size=VOCAB, max_requests=8, device=mesh) as sampler:
        on_chip = {name: sampler.from_torch(each) for name, each in given.items()}
        sampler.warm_up(lambda: calls(sampler, **on_chip))
        with recording(mesh) as trace:
            results = calls(sampler, **on_chip)
        try:
            admit(sampler)
            ttnn.execute_trace(mesh, trace)
        finally:
            ttnn.release_trace(mesh, trace)
        got = [sampler.to_torch(each).tolist() for each in results]
    with SlotSampler("torch_ref", vocab_size=VOCAB, max_requests=8, device="cpu") as reference:
        admit(reference)
        assert got == [each.tolist() for each in calls(reference, **given)]

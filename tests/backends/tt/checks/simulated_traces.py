"""Traces on one simulated chip, against eager steps of the torch_ref backend."""

import pytest
import torch
from tt_setting import bytes_in_use, cores, on_chips, opened, random_logits, recording, requests, ttnn

from sampling_core import Sampler, StepOrderError

VOCAB, ROWS = 1024, 4
# Requests move, sit out, join and leave. The logits repeat, so that penalties and positions decide.
BATCHES = [
    requests("greedy", "top_k"),
    requests("greedy", "top_k"),
    requests("top_k", None, "unfiltered", "greedy"),
    requests("min_p", "top_p", "logprobs"),
    requests("greedy", "unfiltered", "top_k", "min_p"),
]


@pytest.fixture(scope="module")
def mesh():
    with opened(1, 1) as mesh:
        yield mesh


@pytest.fixture
def sampler(mesh):
    with Sampler("tt", vocab_size=VOCAB, max_requests=6, device=mesh) as sampler:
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
    sampler.prepare_step(BATCHES[0])
    sampler.prepare_step([])
    sampler.step(logits)  # The warm-up, which must count nothing for the requests that sit out.
    sampler.prepare_step(BATCHES[0])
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

    sampler.prepare_step([])
    speculate()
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
        with Sampler("tt", vocab_size=VOCAB, max_requests=6, device=mesh) as sampler:
            sampler.capture(logits)
        return sampler

    capture_and_close()  # ttnn keeps the programs that it caches in DRAM.
    before = bytes_in_use(mesh)
    _closed_but_not_collected = capture_and_close()
    assert bytes_in_use(mesh) == before


def test_a_trace_of_a_scan_with_helpers_replays(mesh):
    values, options = random_logits(ROWS, VOCAB), {"sub_core_grids": cores((0, 0, 0, 0))}
    with (
        Sampler("tt", vocab_size=VOCAB, max_requests=6, device=mesh, backend_options=options) as sampler,
        Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as reference,
    ):
        replay = sampler.capture(sampler.from_torch(values))
        for batch in BATCHES[2:]:
            for each in (sampler, reference):
                each.prepare_step(batch)
            assert replay().cpu().tokens.tolist() == reference.step(values).tokens.tolist()

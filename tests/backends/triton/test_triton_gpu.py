"""What only a GPU can show: graphs, streams, allocations and very large batches."""

import contextlib

import pytest
import torch
from churn import Churn, synthetic_logits

from sampling_conformance import ShadowedSampler
from sampling_conformance.cases._fences import Fences
from sampling_core import CapacityError, Request, Sampler, SamplingParams, SlotSampler, Status, StepOrderError

pytestmark = pytest.mark.gpu

VOCAB_SIZE = 128_256
EVERYTHING = SamplingParams(
    top_k=50, top_p=0.9, repetition_penalty=1.1, logit_bias={3: 1}, bad_words=[[1, 2]], logprobs=3, seed=1
)


@pytest.fixture
def sampler():
    with Sampler("triton", vocab_size=VOCAB_SIZE, max_requests=8) as sampler:
        yield sampler


@pytest.fixture
def logits():
    return synthetic_logits(8, VOCAB_SIZE, torch.Generator().manual_seed(0)).cuda()


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_auto_takes_triton():
    with Sampler(vocab_size=8) as sampler:
        assert (sampler.backend_name, sampler.device.type) == ("triton", "cuda")


def test_a_step_recorded_by_the_caller_serves_later_batches(logits):
    generator = torch.Generator().manual_seed(1)
    with ShadowedSampler("triton", vocab_size=VOCAB_SIZE, max_requests=8) as shadow:
        churn, graph = Churn(shadow, 8, VOCAB_SIZE), torch.cuda.CUDAGraph()
        out = torch.zeros(8, 2, dtype=torch.int64, device="cuda")[:, 1]
        shadow.prepare_step([])
        with torch.cuda.graph(graph):
            result = shadow.sampler.step(logits * 2, out=out)
        for _ in range(30):
            churn.advance(logits.copy_(synthetic_logits(8, VOCAB_SIZE, generator)))
            graph.replay()
            shadow.check_step(result, logits * 2, out=out)
    assert shadow.draws_compared > 120


def test_verify_and_propose_can_be_recorded_by_the_caller(sampler):
    logits = torch.zeros(1, 3, VOCAB_SIZE, device="cuda", dtype=torch.bfloat16)
    logits[:, :, :2] = torch.tensor([3, 2.5])
    drafts = torch.zeros(1, 2, dtype=torch.int64, device="cuda")
    sampler.prepare_step([])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        proposed, verified = sampler.propose(logits[:, 0], drafts), sampler.verify(logits, drafts)
    sampler.prepare_step([Request("a", SamplingParams(temperature=0, frequency_penalty=1))])
    graph.replay()
    assert (proposed.tokens.tolist(), verified.tokens.tolist()) == ([1], [[0, 1, -1]])


def test_no_call_waits_for_the_device(sampler, logits):
    sampler.prepare_step([Request("warm", EVERYTHING)])
    replay = sampler.capture(logits)
    with no_host_sync():
        sampler.prepare_step([Request(row, EVERYTHING, prompt=[1, 2, 3]) for row in range(7)])
        sampler.step(logits)
        sampler.accumulate_counts(sampler.sample(sampler.apply_penalties(logits), raw=logits))
        sampler.release(0)
        result = replay()
    assert result.status.tolist() == [Status.IDLE, *[Status.OK] * 6, Status.IDLE]


def test_plans_queued_behind_other_work_each_keep_their_own_contents(sampler, logits):
    torch.cuda._sleep(200_000_000)
    results = []
    for token in range(40):
        # The prompts are long enough to fill several of the mailbox's buffers.
        sampler.prepare_step([Request(token, SamplingParams(allowed_token_ids=[token]), [0] * 200 * token)])
        results.append(sampler.step(logits))
        sampler.release(token)
    assert [result.tokens[0].item() for result in results] == list(range(40))


def test_a_step_allocates_only_its_result(sampler, logits):
    sampler.prepare_step([Request(row, EVERYTHING) for row in range(8)])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sampler.step(logits)
    assert torch.cuda.max_memory_allocated() - before < 8192


def test_close_frees_the_state_while_a_replay_is_still_held(logits):
    before = torch.cuda.memory_allocated()
    with Sampler("triton", vocab_size=131_072, max_requests=256) as sampler:
        assert torch.cuda.memory_allocated() - before <= 256 * 0.7 * 2**20
    with Sampler("triton", vocab_size=VOCAB_SIZE) as sampler:
        sampler.prepare_step([])
        replay = sampler.capture(logits)
    assert torch.cuda.memory_allocated() - before < 65_536
    with pytest.raises(StepOrderError, match="closed"):
        replay()


def test_prepare_step_is_refused_inside_a_graph(sampler, logits):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        logits.add_(0)
        with pytest.raises(StepOrderError, match="cannot be recorded"):
            sampler.prepare_step([Request("a")])


def test_more_slots_than_memory_are_refused():
    with pytest.raises(CapacityError, match="max_requests"):
        Sampler("triton", vocab_size=2**20, max_requests=10**6)


def test_a_batch_of_more_than_two_to_the_31_logits():
    rows = 16_385
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    logits = torch.zeros(rows, 131_072, dtype=torch.bfloat16, device="cuda")
    logits[-1, 7] = 9
    params = SamplingParams(temperature=0, presence_penalty=10)
    with Sampler("triton", vocab_size=131_072, max_requests=rows) as sampler:
        sampler.prepare_step([Request(row, params) for row in range(rows)])
        assert sampler.step(logits).tokens.tolist() == [0] * (rows - 1) + [7]
        adjusted = sampler.apply_penalties(logits)
        assert (adjusted[-1, 7].item(), adjusted[-2, 0].item()) == (-1, -10)
        assert sampler.sample(adjusted).tokens.tolist() == [1] * (rows - 1) + [0]


@pytest.mark.parametrize("vocab_size", [1, 2**20])
def test_the_smallest_and_largest_vocabulary_with_the_longest_history(vocab_size):
    generator = torch.Generator().manual_seed(2)
    history = torch.randint(vocab_size, (1_000_000,), generator=generator)
    draws = [{"top_k": 50}, {"top_k": 500_000, "top_p": 0.9}, {"top_p": 0.5, "logprobs": 3}, {"min_p": 0.1}]
    with ShadowedSampler("triton", vocab_size=vocab_size, max_requests=4) as shadow:
        params = [SamplingParams(**draw, frequency_penalty=0.5, seed=3) for draw in draws]
        shadow.prepare_step([Request(row, each, output=history) for row, each in enumerate(params)])
        shadow.step(synthetic_logits(4, vocab_size, generator))
    assert shadow.draws_compared == 4


def test_a_recorded_propose_with_one_row_of_pending_serves_64_requests():
    logits = torch.zeros(64, VOCAB_SIZE, device="cuda", dtype=torch.bfloat16)
    logits[:, :2] = torch.tensor([3, 2.5])
    pending = torch.zeros(64, dtype=torch.int64, device="cuda")[:1]
    requests = [Request(row, SamplingParams(temperature=0, frequency_penalty=1)) for row in range(64)]
    with Sampler("triton", vocab_size=VOCAB_SIZE, max_requests=64) as sampler:
        sampler.prepare_step(requests[:1])
        graph = torch.cuda.CUDAGraph()
        with Fences() as fences, torch.cuda.graph(graph):
            result = sampler.propose(logits, pending)
        sampler.prepare_step(requests)
        graph.replay()
        fences.require_intact("the replay")
        assert result.tokens.tolist() == [1] + [0] * 63


def test_the_engine_calls_wait_for_nothing_and_replay_with_what_their_tensors_then_hold():
    logits = torch.zeros(4, VOCAB_SIZE, device="cuda", dtype=torch.bfloat16)
    logits[:, :3] = torch.tensor([3, 2.5, 1])
    rows, offsets = torch.full((2,), -1, device="cuda"), torch.zeros(3, dtype=torch.int32, device="cuda")
    inputs, table = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.arange(8, device="cuda")
    with SlotSampler("triton", vocab_size=VOCAB_SIZE, max_requests=4, min_tokens_yields=True) as sampler:

        def turn():
            kept, scores = sampler.kept(logits, rows), sampler.score(logits, inputs, top=2)
            return kept, scores, sampler.verify_packed(logits, rows, inputs, offsets, max_length=3)

        turn()
        graph = torch.cuda.CUDAGraph()
        with Fences() as fences, torch.cuda.graph(graph):
            kept, scores, verified = turn()
        for tensor, values in (rows, [3, 1]), (offsets, [0, 3, 4]), (inputs, [2, 0, 1, 1]):
            tensor.copy_(torch.tensor(values))
        with no_host_sync():
            sampler.admit(3, SamplingParams(temperature=0, frequency_penalty=1))
            sampler.admit(1, SamplingParams(temperature=0, repetition_penalty=9), prompt=table[:2])
            sampler.prepare_step()
            graph.replay()
            turn()
        fences.require_intact("the replay")
        assert kept[:, 0].tolist() == [1 << 0, 1 << 2, 0, 0]
        assert (scores.ranks.tolist(), scores.top_ids.tolist()) == ([3, 1, 2, 2], [[0, 1]] * 4)
        assert verified.tokens.tolist() == [[0, 1, 0], [2, -1, -1]]
        assert verified.reached.tolist() == [[0, 1, 2], [3, -1, -1]]


def test_nothing_compiles_after_the_warm_up(monkeypatch):
    from sampling_triton import _compile

    logits = torch.randn(200, 4096, device="cuda")
    with Sampler("triton", vocab_size=4096, max_requests=200) as sampler:
        sampler.warm_up(lambda: sampler.step(logits[:1]))
        # Every binary is now at hand, so no launch has a signature to work out or a compiler to wait for.
        monkeypatch.delattr(_compile, "signature_of")
        monkeypatch.delattr(_compile.Kernel, "wait_for_compiler")
        for rows in (200, 1):
            sampler.prepare_step([Request(row, EVERYTHING) for row in range(rows)])
            assert sampler.step(logits[:rows]).status.tolist() == [Status.OK] * rows

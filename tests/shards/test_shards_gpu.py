"""Exchanges inside CUDA graphs. One card can hold only one NCCL rank, which still makes every collective."""

import pytest
import torch
import torch.distributed as dist

from sampling_core import SamplingParams, SlotSampler, Unsupported

pytestmark = pytest.mark.gpu

VOCAB = 32_000
LATER_BATCHES = [
    [{"temperature": 0}, {"top_k": 50, "top_p": 0.9, "presence_penalty": 1}, {"min_p": 0.1}, {}],
    [
        {"top_p": 0.9, "logprobs": 5},
        {"top_k": 900, "top_p": 0.8},
        {"top_k": 70, "logprobs": 20},
        {"logprobs": 0},
    ],
]


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def sampler(kind, **options):
        dist.init_process_group(kind, init_method=(tmp_path / "meeting").as_uri(), rank=0, world_size=1)
        return SlotSampler(
            "triton", vocab_size=VOCAB, shard_width=VOCAB, process_group=dist.group.WORLD, **options
        )

    yield sampler
    dist.destroy_process_group()


def record(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return lambda: graph.replay() or result


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("recorder", ["caller", "capture"])
def test_a_graph_with_nccl_serves_any_later_requests(one_rank, mode, recorder):
    logits, rows = torch.zeros(4, VOCAB, dtype=torch.bfloat16, device="cuda"), torch.arange(4, device="cuda")
    with (
        one_rank("nccl", logprobs_mode=mode) as sharded,
        SlotSampler("triton", vocab_size=VOCAB, logprobs_mode=mode) as single,
    ):
        replay = (
            record(lambda: sharded.step(logits, rows))
            if recorder == "caller"
            else sharded.capture(logits, rows)
        )
        for batch in LATER_BATCHES:
            for sampler in (sharded, single):
                for slot, params in enumerate(batch):
                    sampler.admit(slot, SamplingParams(**params, seed=slot), [1, 2])
                sampler.prepare_step()
            for _ in range(5):
                logits.normal_(0, 2)
                actual, expected = vars(replay().cpu()), vars(single.step(logits, rows).cpu())
                for name in ("tokens", "status", "logprobs", "ranks", "top_ids", "top_logprobs"):
                    assert torch.equal(actual[name], expected[name]), name
        # NCCL cannot end while a graph still holds its collectives.
        del replay


def test_gloo_is_refused_in_the_callers_graph(one_rank):
    logits, rows = torch.zeros(1, VOCAB, dtype=torch.bfloat16, device="cuda"), torch.arange(1, device="cuda")
    with one_rank("gloo") as sampler:
        assert "caller_graphs" not in sampler.capabilities.features
        with pytest.raises(Unsupported, match="NCCL"):
            record(lambda: sampler.step(logits, rows))

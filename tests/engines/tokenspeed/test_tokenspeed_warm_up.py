"""The warm-up launches just those binaries of the triton backend that a server's requests can need."""

from types import SimpleNamespace

import pytest
import torch
from engines.launches import recorded_launches
from peers.absent_packages import mock_packages
from peers.tokenspeed_runner import Runner
from tokenspeed.runtime.execution.tree_spec import TreeSpec, TreeSpecConfig
from tokenspeed.runtime.sampling.sampling_batch_info import SamplingBatchInfo
from tokenspeed.runtime.sampling.sampling_params import SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MAX_BS = 2


@pytest.fixture(scope="module")
def module():
    mock_packages(["tokenspeed_scheduler"])
    from tokenspeed.runtime.execution import model_executor

    return model_executor


@pytest.fixture(autouse=True)
def backend(module, monkeypatch):
    monkeypatch.setenv("SAMPLING_CORE_BACKEND", "triton")
    for name in ("set_autotune_max_num_tokens", "load_autotune_cache"):
        monkeypatch.setattr(module, name, lambda *_: None)


def started(module, width=1, vocab_size=320, head=torch.bfloat16, trees=False, role=None, **options):
    """TokenSpeed's own executor, with what its tuning and its sampling read, once it has been tuned."""
    runner = Runner(None, DEVICE, vocab_size, MAX_BS, width, **options)
    executor = object.__new__(module.ModelExecutor)
    sizes = dict.fromkeys(["data_parallel_size", "world_size", "pp_size", "chunked_prefill_size"], 1)
    unset = dict.fromkeys(["decode_only_attention", "world_group", "autotune_cache_key", "prefill_only"])
    others = {
        "max_num_seqs": MAX_BS,
        "context_len": 8,
        "global_rank": 0,
        "pp_rank": 0,
        "disable_autotune": True,
    }
    executor.config = SimpleNamespace(vocab_size=vocab_size, **sizes | unset | others | (role or {}))
    executor.device, executor.sampling_backend = DEVICE, runner.backend
    executor.model_runner = SimpleNamespace(
        model=SimpleNamespace(lm_head=SimpleNamespace(weight=torch.zeros(1, dtype=head))),
        model_config=SimpleNamespace(dtype=torch.float16),
    )
    executor.input_buffers = SimpleNamespace(input_ids_buf=torch.ones(16, dtype=torch.int32, device=DEVICE))
    probs = torch.full((MAX_BS + 2, width, vocab_size), 1 / vocab_size, device=DEVICE)
    samples_drafts = options.get("enable_speculative_sampling")
    executor.runtime_states = SimpleNamespace(draft_probs=probs if samples_drafts else None)
    executor.tree_spec = TreeSpec(TreeSpecConfig(2, 1, width), MAX_BS, DEVICE) if trees else None
    executor._apply_force_single_token_verify = lambda lengths, *_: lengths
    executor.autotune()
    return runner, executor


def serve(module, runner, executor, dtype, prefills):
    """One round, in which the first `prefills` requests prefill and the others decode, under a grammar."""
    size, width = executor.config.vocab_size, runner.backend.config.max_draft_tokens_per_req
    kinds = [{"top_k": 9, "frequency_penalty": 1.0}, {"temperature": 0, "logit_bias": {"2": 1.0}}]
    runner.prepare([(str(row), row + 1, SamplingParams(**kind, seed=1)) for row, kind in enumerate(kinds)])
    decodes = MAX_BS - prefills
    logits = torch.randn(prefills + decodes * width, size).to(DEVICE, dtype)
    mask_rows = MAX_BS * (width if decodes else 1)
    batch = SamplingBatchInfo(
        req_pool_indices=runner.pool_indices,
        valid_cache_lengths=runner.cache_lengths,
        draft_probs=executor.runtime_states.draft_probs,
        vocab_mask=torch.full((mask_rows, -(-size // 32)), 0xFF, dtype=torch.int32, device=DEVICE),
    )
    layout = module.ForwardOutputLayout(prefills, prefills, decodes, width)
    context = SimpleNamespace(bs=MAX_BS, num_extends=prefills, output_layout=layout, decode_input_ids=None)
    candidates = executor.input_buffers.input_ids_buf[prefills:][: decodes * width].view(decodes, width)
    executor._run_sampling(module.LogitsProcessorOutput(next_token_logits=logits), batch, context, candidates)


@pytest.mark.parametrize(
    ("options", "dtype", "rounds"),
    [
        ({}, torch.bfloat16, (2, 1, 0)),
        ({"head": torch.uint8}, torch.float16, (2,)),
        ({"width": 2, "vocab_size": 321, "enable_output_logprobs": True}, torch.bfloat16, (1, 0)),
        ({"width": 2, "head": torch.float32, "enable_speculative_sampling": True}, torch.float32, (1,)),
        ({"width": 3, "trees": True}, torch.bfloat16, (2, 0)),
        ({"width": 2, "role": {"prefill_only": True}}, torch.bfloat16, (2,)),
    ],
    ids=["plain", "a quantized head", "chains and logprobs", "sampled drafts", "trees", "prefill only"],
)
def test_the_warm_up_is_complete_and_wastes_nothing(module, options, dtype, rounds):
    with recorded_launches() as launches:
        runner, executor = started(module, **options)
        for prefills in rounds:
            serve(module, runner, executor, dtype, prefills)
    launches.assert_warmed_exactly()


def test_an_early_stage_of_a_pipeline_compiles_nothing(module):
    with recorded_launches() as launches:
        started(module, role={"pp_size": 2})
    assert not launches.warm_ups

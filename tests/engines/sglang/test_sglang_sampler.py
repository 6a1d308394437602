"""The plugin, as SGLang's own loader and factory make it, beside SGLang's sampler."""

import dataclasses
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from engines.launches import recorded_launches
from sglang.srt import plugins
from sglang.srt.layers import sampler as module
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.req_types import TokenIdRows
from sglang.srt.sampling import custom_logit_processor
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from sampling_core import Request, Sampler, SamplingParams, Unsupported
from sampling_engines.sglang._sampler import _RUNNER_MODULE, CoreSampler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB_SIZE = 500
KINDS = [
    {"temperature": 0.7},
    {"top_k": 1},
    {"temperature": 1.5, "top_k": 20},
    {"top_p": 0.8, "min_p": 0.05},
]
LOGITS = 2 * torch.randn(len(KINDS), VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).to(DEVICE)
POSITIONS = torch.tensor([4, 0, 77, 9], device=DEVICE)
SEEDS = [5, 0, 2**40, -1]


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """What a server would have published before it builds its sampler."""
    published = SimpleNamespace(
        deterministic=SimpleNamespace(rl_on_policy_target=None, enable_deterministic_inference=False),
        kernel=SimpleNamespace(sampling_backend="pytorch"),
        features=SimpleNamespace(sampling_mask_max_tokens=64),
    )
    monkeypatch.setattr(module, "get_exec", lambda: published)
    monkeypatch.setattr(module, "get_server_args", object)
    monkeypatch.setattr(
        module, "get_parallel", lambda: SimpleNamespace(tp_group=SimpleNamespace(device_group=None))
    )
    monkeypatch.setattr(module, "is_dp_attention_enabled", bool)
    plugins.load_plugins()
    return published


@pytest.fixture(params=["triton"] if DEVICE == "cuda" else ["torch_ref", "triton"])
def ours(request):
    return CoreSampler(request.param)


def batch_of(kinds=KINDS, seeds=None):
    def column(name, default, dtype=torch.float32):
        return torch.tensor([kind.get(name, default) for kind in kinds], dtype=dtype, device=DEVICE)

    top_ks = column("top_k", TOP_K_ALL, torch.int32)
    return SamplingBatchInfo(
        vocab_size=VOCAB_SIZE,
        device=DEVICE,
        temperatures=column("temperature", 1)[:, None],
        top_ks=top_ks,
        top_ps=column("top_p", 1),
        min_ps=column("min_p", 0),
        sampling_seeds=None if seeds is None else torch.tensor(seeds, device=DEVICE),
        facts=SamplingFacts.from_top_ks(
            int(top_ks.min()), int(top_ks.max()), need_top_p=True, need_min_p=True
        ),
    )


def run(sampler, info, logits=LOGITS, top=None, named=None, **options):
    output = LogitsProcessorOutput(next_token_logits=logits.clone())
    tokens = sampler(output, info, top is not None, top, named, POSITIONS[: len(logits)], **options)
    return tokens.tolist(), output


@pytest.mark.parametrize("name", ["flashinfer", "pytorch"])
def test_the_variable_selects_it_whichever_backend_sglang_has_settled_on(name, settings):
    settings.kernel.sampling_backend = name
    assert type(module.create_sampler()) is CoreSampler


def test_seeded_tokens_are_the_specifications(ours):
    with Sampler("torch_ref", vocab_size=VOCAB_SIZE, conventions="transformers", device=DEVICE) as sampler:
        params = [SamplingParams(**kind, seed=seed % 2**64) for kind, seed in zip(KINDS, SEEDS, strict=True)]
        sampler.prepare_step(
            Request(row, each, [0] * (POSITIONS[row] + 1)) for row, each in enumerate(params)
        )
        tokens, output = run(ours, batch_of(seeds=SEEDS))
        assert tokens == sampler.step(LOGITS).tokens.tolist()
    assert torch.equal(output.next_token_logits, LOGITS) and output.next_token_logprobs is None


def test_without_seeds_ranks_that_share_torchs_seed_agree_and_steps_differ(ours):
    def stream():
        torch.manual_seed(3)
        return [run(ours, batch_of(), torch.zeros_like(LOGITS))[0] for _ in range(2)]

    first, second = stream()
    assert [first, second] == stream() and first[0] != second[0]


def test_greedy_tokens_are_sglangs_and_a_batch_may_be_empty(ours):
    greedy = SamplingBatchInfo.greedy(len(LOGITS), vocab_size=VOCAB_SIZE, device=DEVICE)
    assert run(ours, greedy)[0] == run(module.Sampler(), greedy)[0]
    assert (
        run(ours, SamplingBatchInfo.greedy(0, vocab_size=VOCAB_SIZE, device=DEVICE), LOGITS[:0], [], [])[0]
        == []
    )


@pytest.mark.parametrize("source", ["tempered", "original", "before a watermark"])
def test_logprobs_are_sglangs(ours, source, monkeypatch):
    monkeypatch.setattr(module, "SGLANG_RETURN_ORIGINAL_LOGPROB", source == "original")
    # With a top-k of 1, both draw the same tokens. One request keeps its temperature all the same.
    info, logits = batch_of([{**kind, "top_k": 1} for kind in KINDS[:3]] + [{"min_p": 1.0}]), LOGITS.clone()
    logits[0, 7] = -torch.inf
    asked = {"top": [2, 0, 5, 1], "named": [[7, 3, 7], None, TokenIdRows([[1]]), [499]]}
    asked |= {"logprob_logits": LOGITS.flip(1)} if source == "before a watermark" else {}
    (tokens, mine), (their_tokens, theirs) = (
        run(each, info, logits, **asked) for each in (ours, module.Sampler())
    )
    assert tokens == their_tokens
    for name in (
        "logprobs",
        "top_logprobs_val",
        "top_logprobs_idx",
        "token_ids_logprobs_val",
        "token_ids_logprobs_idx",
    ):
        torch.testing.assert_close(
            getattr(mine, f"next_token_{name}"), getattr(theirs, f"next_token_{name}"), atol=1e-4, rtol=0
        )


def test_a_list_that_is_longer_than_the_possible_tokens_can_be_written_as_json(ours):
    logits = torch.full_like(LOGITS, -torch.inf).index_fill_(1, POSITIONS[:1], 0)
    output = run(ours, batch_of(), logits, [2] * 4, [None] * 4)[1]
    assert output.next_token_top_logprobs_idx[0].tolist() == [4, 0]
    assert output.next_token_top_logprobs_val[0].tolist() == [0, torch.finfo(torch.float32).min]


def test_a_request_for_its_sampling_mask_is_sglangs_and_changes_no_other(ours, caplog, monkeypatch):
    # SGLang's hash is a compiled kernel, and any fixed numbers will do in its place.
    monkeypatch.setattr(
        module, "murmur_hash32", lambda seeds, places, ids: (places[:, None] + ids) ** 7 % 2**32
    )
    info = batch_of(seeds=[5, 0, 2**40, 1])
    masked = dataclasses.replace(info, sampling_mask_batch_indices=torch.tensor([2], device=DEVICE))
    expected, (their_tokens, theirs) = run(ours, info)[0], run(module.Sampler(), masked)
    expected[2] = their_tokens[2]
    tokens, output = run(ours, masked, top=[0] * 4, named=[None] * 4)
    assert tokens == expected and "return_sampling_mask" in caplog.text
    assert torch.equal(output.sampling_mask_output.token_ids, theirs.sampling_mask_output.token_ids)
    assert output.next_token_logprobs[2].item() == pytest.approx(
        (LOGITS[2] / 1.5).log_softmax(0)[tokens[2]].item(), abs=1e-4
    )


def test_a_grammar_still_makes_the_ranks_compare_their_tokens(ours, monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "all_reduce", lambda tokens, op, group: tokens.fill_(9))
    assert run(ours, dataclasses.replace(batch_of(), grammars=[object()] * 4))[0] == [9] * 4


def started(monkeypatch, vocab_size=VOCAB_SIZE, is_last_rank=True, **changes):
    """SGLang's model runner cannot be imported beside conftest.py's mocks, so this one starts up like it."""

    class ModelRunner(SimpleNamespace):
        def init_sampling_pipeline(self):
            pass

    monkeypatch.setitem(sys.modules, _RUNNER_MODULE, SimpleNamespace(ModelRunner=ModelRunner))
    runner = ModelRunner(
        model_config=SimpleNamespace(vocab_size=vocab_size),
        pp_group=SimpleNamespace(is_last_rank=is_last_rank),
        **{"is_generation": True, "is_draft_worker": False, "device": DEVICE} | changes,
    )
    runner.sampler = CoreSampler("triton")
    runner.init_sampling_pipeline()
    return runner.sampler


def test_sglangs_model_runner_has_what_the_warm_up_reads():
    source = Path(module.__file__).parents[3].joinpath(_RUNNER_MODULE.replace(".", "/") + ".py").read_text()
    for name in ("sampler", "is_generation", "is_draft_worker", "pp_group", "model_config", "device"):
        assert f"self.{name} = " in source
    assert "class ModelRunner:" in source and "self.init_sampling_pipeline()" in source


def test_the_warm_up_is_complete_and_wastes_nothing(monkeypatch):
    with recorded_launches() as launches:
        sampler = started(monkeypatch)
        assert launches.warm_ups
        run(sampler, SamplingBatchInfo.greedy(1, vocab_size=VOCAB_SIZE, device=DEVICE), LOGITS[:1])
        run(sampler, batch_of(seeds=SEEDS), top=[2, 0, 5, 1], named=[[7, 3], None, None, [499]])
        padded = torch.nn.functional.pad(LOGITS, (0, 12))[:, :VOCAB_SIZE]
        run(sampler, batch_of(), top=[0] * 4, named=[None] * 4, logprob_logits=padded)
    launches.assert_warmed_exactly()


@pytest.mark.parametrize(
    "role", [{"is_generation": False}, {"is_draft_worker": True}, {"is_last_rank": False}]
)
def test_a_runner_that_samples_nothing_compiles_nothing(monkeypatch, role):
    with recorded_launches() as launches:
        started(monkeypatch, **role)
    assert not launches.warm_ups


@pytest.mark.parametrize("configured", [VOCAB_SIZE - 100, VOCAB_SIZE + 100])
def test_the_logits_decide_the_vocabulary_where_the_models_config_differs(monkeypatch, configured):
    logits = torch.zeros_like(LOGITS[:1])
    logits[0, -1] = 99
    assert run(started(monkeypatch, configured), batch_of(KINDS[:1]), logits)[0] == [VOCAB_SIZE - 1]


def test_a_trainers_rounding_is_refused(settings):
    settings.deterministic.rl_on_policy_target = "fsdp"
    with pytest.raises(Unsupported, match="--rl-on-policy-target"):
        module.create_sampler()


def test_from_dict_reads_the_processors_that_sglangs_clients_send():
    def read(processor, **custom):
        return SamplingParams.from_dict(
            {"custom_logit_processor": processor.to_str(), "custom_params": custom}
        )

    budget = read(custom_logit_processor.Qwen3ThinkingBudgetLogitProcessor, thinking_budget=9)
    assert budget == SamplingParams(thinking_token_budget=9)
    ban = read(custom_logit_processor.DeepseekOCRNoRepeatNGramLogitProcessor, ngram_size=30, window_size=90)
    assert ban == SamplingParams(no_repeat_ngram_size=30, no_repeat_ngram_window=90)

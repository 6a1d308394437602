"""What the plugin refuses, and what it does while vLLM warms up."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm_decoding import BACKEND, DEVICE, MAX_DRAFTS, PROMPT, VOCAB_SIZE, decode, ours, params, stock

from sampling_core import BackendUnavailable, Capabilities, SlotSampler, Unsupported
from sampling_engines.vllm import register
from sampling_engines.vllm._attach import attach, check_runner


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("SAMPLING_CORE_BACKEND", "tritn")
    with pytest.raises(
        BackendUnavailable, match=r"SAMPLING_CORE_BACKEND is 'tritn', but it takes auto, .*triton"
    ):
        register()


def test_another_runner_is_refused():
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

    with pytest.raises(Unsupported, match="the model runner StandaloneCPUModelRunner"):
        check_runner(object.__new__(StandaloneCPUModelRunner))


def runner_with(**changes):
    runner = object.__new__(GPUModelRunner)
    switches = {"enable_batch_sharded_sampling": False, "use_fp64_gumbel": False}
    settings = switches | {"rejection_sample_method": "standard"} | changes
    runner.parallel_config = runner.model_config = runner.speculative_config = SimpleNamespace(**settings)
    return runner


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("enable_batch_sharded_sampling", True, "--enable-batch-sharded-sampling"),
        ("use_fp64_gumbel", True, "--use-fp64-gumbel"),
        ("rejection_sample_method", "synthetic", "synthetic"),
        ("rejection_sample_method", "fly", "fly"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused(setting, value, named):
    with pytest.raises(Unsupported, match=named):
        check_runner(runner_with(**{setting: value}))


@pytest.mark.parametrize(("method", "said"), [("greedy", "change no text"), ("probabilistic", "rejection")])
def test_the_log_says_how_drafts_are_accepted(method, said, log):
    with log.at_level("INFO", "vllm.sampling_core"):
        ours(max_drafts=MAX_DRAFTS, draft_sample_method=method)
    assert said in log.text


def test_a_models_own_sampler_is_refused():
    runner = stock()
    runner.sampler.__class__ = type("DiffusionSampler", (Sampler,), {})
    with pytest.raises(Unsupported, match="DiffusionSampler"):
        attach(runner, BACKEND)


def test_a_runner_that_samples_nothing_is_left_alone():
    runner = SimpleNamespace(sampler=None, rejection_sampler=None)
    assert attach(runner, BACKEND) is None and runner.sampler is None


def test_a_backend_that_lacks_features_is_refused_by_their_names(monkeypatch):
    monkeypatch.setattr(SlotSampler, "capabilities", dataclasses.replace(Capabilities(), features=("score",)))
    with pytest.raises(Unsupported, match="lacks the features device_rows, verify_packed"):
        ours(max_drafts=MAX_DRAFTS)


def trial_turn(runner, width=VOCAB_SIZE):
    runner.add("trial", params().for_sampler_warmup(), PROMPT)
    runner.flush()
    runner.sample(torch.zeros(1, width, device=DEVICE), runner.batch(["trial"]))
    runner.remove("trial")


def test_logits_of_another_width_are_refused():
    with pytest.raises(Unsupported, match="logits have 992 columns"):
        trial_turn(ours(starting_up=True), 992)


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, set()),
        ({"max_drafts": MAX_DRAFTS}, {"verify_packed"}),
        ({"logprobs_mode": "processed_logprobs"}, {"kept", "apply_penalties"}),
        (
            {"max_drafts": MAX_DRAFTS, "logprobs_mode": "processed_logprobs", "return_sampling_mask": True},
            {"verify_packed", "kept"},
        ),
    ],
)
def test_the_first_trial_turn_makes_every_call_of_both_samplers(options, calls):
    runner = ours(starting_up=True, **options)
    sampler = runner.sampler
    with (
        mock.patch.object(sampler, "_core", wraps=sampler._core) as core,
        mock.patch.object(sampler.stock, "sample", wraps=sampler.stock.sample) as by_stock,
    ):
        trial_turn(runner)
    assert {call[0] for call in core.mock_calls} == {"warm_up", "step", "score", "accumulate_counts"} | calls
    assert by_stock.called
    sampler.end_start_up()
    requests = {"a": params(frequency_penalty=1, top_k=9)}
    assert decode(runner, requests) == decode(ours(**options), requests)

"""Requests that vLLM's own sampler takes: they get stock's results, and their neighbours keep theirs."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
from vllm.v1.watermarking.gumbel import GumbelWatermarker
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor
from vllm_decoding import (
    DEVICE,
    MAX_DRAFTS,
    MAX_REQUESTS,
    PROMPT,
    assert_same,
    decode,
    drafter_from,
    ids_of,
    model,
    ours,
    params,
    stock,
)

# vLLM takes so many tokens only because the fixture below raises its own limit.
TOO_LONG = [list(range(8)) * 257]
NEIGHBOURS = {
    "left": params(top_p=0.9, frequency_penalty=1, logprobs=3, watermarking=False),
    "right": (params(top_k=5, seed=1, watermarking=False), [9, 2, 6, 5, 3, 5, 8]),
}


class Favour(LogitsProcessor):
    """Raises the logit of the token that a request's `extra_args` name."""

    def __init__(self):
        self.favourites, self.admissions = torch.full((MAX_REQUESTS,), -1, device=DEVICE), 0

    def add_request(self, slot, params):
        self.admissions += 1
        self.favourites[slot] = (params.extra_args or {}).get("favourite", -1)
        return bool(params.extra_args)

    def apply(self, logits, context):
        favourites = self.favourites[context.expanded_idx_mapping, None]
        return logits + 8 * (torch.arange(logits.shape[1], device=DEVICE) == favourites)


@pytest.fixture(autouse=True)
def room_in_stock(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", "2100")


# The library does not take these markers, since what is forced does not end with the natural end.
THINKING = SimpleNamespace(
    reasoning_start_token_ids=[5], reasoning_end_token_ids=[600, 7], natural_reasoning_end_token_ids=[600]
)
# For each name in the log: the request's parameters, and a maker of the engine's options.
CAUSES = {
    "bad_words": ({"bad_words": [*TOO_LONG, [1]], "presence_penalty": 1}, dict),
    "repetition_penalty": ({"repetition_penalty": 1e-50}, dict),
    "logprobs=-1": ({"logprobs": -1}, lambda: {"max_logprobs": -1}),
    "a value of logprobs": ({"logprobs": 200}, lambda: {"max_logprobs": -1}),
    "Favour": ({"extra_args": {"favourite": 500}}, lambda: {"custom_logits_processors": [Favour()]}),
    "thinking_token_budget": ({"thinking_token_budget": 2}, lambda: {"reasoning_config": THINKING}),
    "trace_decode_token_ids": ({"trace_decode_token_ids": [9, 8, 7]}, lambda: {"enable_trace_replay": True}),
    "watermarking": ({"watermarking": True}, lambda: {"watermarker": GumbelWatermarker(42, 2, "philox")}),
    "raw_logits": ({"logprobs": 2}, lambda: {"logprobs_mode": "raw_logits"}),
    "processed_logits": ({"logprobs": 2, "top_k": 9}, lambda: {"logprobs_mode": "processed_logits"}),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter divides by the penalty of 0.
@pytest.mark.parametrize("drafts", [0, MAX_DRAFTS])
@pytest.mark.parametrize("cause", CAUSES)
def test_stock_takes_that_request_alone(cause, drafts, log):
    fields, options = CAUSES[cause]
    neighbours = NEIGHBOURS | ({"left": params(top_p=0.9)} if cause.endswith("_logits") else {})
    odd = {"odd": params(**{"watermarking": False} | fields)}
    # Its drafts are the likely ids. Stock must get the same ones, since they change its text.
    drafters = {"odd": lambda name, count: [count % 8, 1][:drafts]}
    expected = decode(stock(max_drafts=drafts, **options()), odd, 5, drafter=drafters["odd"])
    alone = decode(ours(), neighbours, 5)
    drafters |= dict.fromkeys(neighbours, drafter_from(alone))

    runner = ours(max_drafts=drafts, **options())
    requests = {"left": neighbours["left"], **odd, "right": neighbours["right"]}
    drafter = (lambda name, count: drafters[name](name, count)) if drafts else None
    with mock.patch.object(
        runner.sampler.stock, "add_request", wraps=runner.sampler.stock.add_request
    ) as add:
        assert_same(decode(runner, requests, 5, drafter=drafter, chunk=3), expected | alone)
    assert [call.args[1] for call in add.mock_calls] == [odd["odd"]]
    decode(runner, odd, 1)
    assert [cause in line for line in log.messages if "vLLM's own sampler" in line] == [True]


def test_a_slot_passes_between_the_two_samplers():
    runner, plain = ours(), {"a": params(frequency_penalty=1, logprobs=2)}
    odd = {"a": params(frequency_penalty=2, bad_words=TOO_LONG)}
    first = [decode(runner, requests, 4) for requests in (plain, odd)]
    assert [decode(runner, requests, 4) for requests in (plain, odd)] == first


def test_stock_sees_only_the_rows_of_that_request():
    runner = ours()
    with mock.patch.object(runner.sampler.stock, "sample", wraps=runner.sampler.stock.sample) as sample:
        decode(runner, NEIGHBOURS | {"odd": params(bad_words=TOO_LONG)}, 1)
    (call,) = sample.mock_calls
    assert call.args[0].tolist() == [model(PROMPT).tolist()]


def test_a_custom_processor_meets_each_request_once():
    processor = Favour()
    decode(
        ours(custom_logits_processors=[processor]),
        NEIGHBOURS | {"odd": params(extra_args={"favourite": 1})},
        1,
    )
    assert processor.admissions == 3


@pytest.mark.parametrize("drafts", [0, MAX_DRAFTS])
def test_masks_and_named_ids_of_both_samplers_are_merged(drafts):
    options = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    # Only one of its tokens is likely, so that stock's drafts cannot change its text.
    odd = params(top_k=2, logit_bias={7: 50.0}, bad_words=TOO_LONG, logprob_token_ids=[7, 1])
    requests = {"odd": odd, "wide": params(top_k=40, logprobs=4)}
    expected = decode(stock(**options), requests, 5)
    drafter = drafter_from(expected) if drafts else None
    assert_same(decode(ours(max_drafts=drafts, **options), requests, 5, drafter=drafter), expected)


def test_boundaries_that_only_the_device_knows_are_followed():
    def sample(is_adaptive):
        runner = ours(max_drafts=MAX_DRAFTS)
        runner.add("plain", params(logprobs=1), PROMPT)
        runner.add("odd", params(bad_words=TOO_LONG, logprobs=1), PROMPT)
        runner.flush()
        batch = runner.batch(["plain", "odd"], {"plain": [1], "odd": [2, 3, 4]})
        if is_adaptive:  # The host's copy then shares out the drafts evenly.
            runner.rejection_sampler.enable_adaptive_verification = True
            batch.max_query_len, batch.cu_num_logits_np[1] = 4, 3
        assert runner.rejection_sampler.stock.enable_adaptive_verification == is_adaptive
        output = runner.sample(torch.stack([model([row]) for row in range(6)]).to(DEVICE), batch)
        return runner.commit(batch, output), output.logprobs_tensors.logprobs[::4].tolist()

    assert sample(True) == sample(False)


def test_the_drafters_see_which_requests_are_watermarked():
    runner = ours(max_drafts=MAX_DRAFTS, watermarker=GumbelWatermarker(42, 2, "philox"))
    decode(runner, {"marked": params(watermarking=True)}, 1)
    assert isinstance(runner.sampler, GPUWatermarkSampler) and runner.sampler.watermarking.gpu[-1]
    decode(runner, {"plain": params(watermarking=False)}, 1)
    assert not runner.sampler.watermarking.gpu[-1]


def test_a_request_that_neither_sampler_has_room_for_raises_nothing(log):
    request = params(bad_words=TOO_LONG, allowed_token_ids=[1, 2] * 600, seed=2**64 - 1)
    assert len(ids_of(decode(ours(), {"odd": request}, 2)["odd"])) == 2
    assert "without its allowed_token_ids" in log.text

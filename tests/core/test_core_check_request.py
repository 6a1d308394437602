"""`check_request` raises what admission would, and needs no backend."""

import pytest
import torch

from sampling_core import InvalidParams, SamplingError, SamplingParams, SlotSampler, _registry, check_request

SIZES = {"vocab_size": 200, "max_logprobs": 3, "max_biased_ids": 2, "salt_duplicate_seeds": True}
SIZES |= {"history_window": 40}


@pytest.mark.parametrize(
    ("params", "history", "message"),
    [
        (SamplingParams(logprobs=4), {}, "max_logprobs"),
        (SamplingParams(logit_bias={1: 1, 2: 1, 3: 1}), {}, "max_biased_ids"),
        (SamplingParams(logit_bias={200: 1}), {}, "logit_bias"),
        (SamplingParams(allowed_token_ids=[200]), {}, "allowed_token_ids"),
        (SamplingParams(stop_token_ids=range(129)), {}, "stop_token_ids"),
        (SamplingParams(bad_words=[[1] * 2049]), {}, "bad_words"),
        (SamplingParams(dry_window=41), {}, "history_window"),
        (SamplingParams(no_repeat_ngram_window=41), {}, "history_window"),
        (SamplingParams(dry_breaker_ids=[200]), {}, "dry_breaker_ids"),
        (SamplingParams(thinking_token_budget=0), {}, "thinking=ThinkingMarkers"),
        (SamplingParams(bad_words=[[200, 1]]), {}, "bad_words"),
        ({"temperature": 1}, {}, "from_dict"),
        (SamplingParams(), {"output": [200]}, "output"),
        (SamplingParams(), {"prompt": "text"}, "prompt"),
    ],
)
def test_it_raises_what_admit_does(params, history, message):
    with pytest.raises(SamplingError, match=message) as checked:
        check_request(params, **SIZES, **history)
    with pytest.raises(type(checked.value)) as admitted:
        SlotSampler("torch_ref", max_requests=1, **SIZES).admit(0, params, **history)
    assert str(admitted.value) == f"slot 0: {checked.value}"


def test_a_request_at_the_limits_passes_without_any_backend(monkeypatch):
    monkeypatch.setattr(_registry, "_registrations", lambda: pytest.fail("it looked for backends"))
    params = SamplingParams(logprobs=3, logit_bias={0: 1, 199: 1, 5: -torch.inf}, stop_token_ids=range(128))
    assert check_request(params, prompt=[-1, 200, 2**40], output=[199], device="cuda:7", **SIZES) is None


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"max_logprob": 3}, "'max_logprob' is none"),
        ({"max_logprobs": -1}, "max_logprobs must be an integer"),
        ({"vocab_size": 0}, "vocab_size must be an integer"),
    ],
)
def test_bad_sizes_are_named(sizes, message):
    with pytest.raises(InvalidParams, match=message):
        check_request(SamplingParams(), **{"vocab_size": 4} | sizes)

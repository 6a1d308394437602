"""When one key of a request body changes what another one means.

Each condition sees the whole body, with its envelopes opened and before any value is checked.
"""

import json
import pickletools
from collections.abc import Callable, Mapping

from .checks import plain

Body = Mapping[str, object]
Condition = Callable[[Body], bool]

# The steps of llama.cpp's chain that this library has, in llama.cpp's default order, with their letters.
_STEPS = {"e": "penalties", "d": "dry", "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}

_SGLANG_PROCESSORS = "sglang.srt.sampling.custom_logit_processor"
# With one of these, SGLang's processor for DeepSeek-OCR does more than ban n-grams.
_SGLANG_OCR_EXTRAS = ("page_token_id", "rep_max_pattern_size", "ngram_output_only")


def _number(body: Body, key: str, default: float) -> float:
    value = plain(body.get(key))
    return value if isinstance(value, int | float) else default


def _has_any(body: Body, keys: str) -> bool:
    return any(key in body for key in keys.split())


def never(body: Body) -> bool:
    return False


def given(key: str) -> Condition:
    return lambda body: key in body


def equals(key: str, value: float) -> Condition:
    return lambda body: _number(body, key, value + 1) == value


def below(key: str, limit: float) -> Condition:
    return lambda body: _number(body, key, limit) < limit


def above(key: str, limit: float) -> Condition:
    return lambda body: _number(body, key, limit) > limit


def all_candidates_are_returned(body: Body) -> bool:
    """With as many candidates as completions, best_of chooses nothing."""
    return _number(body, "best_of", 0) == _number(body, "n", 1)


def no_logprobs(body: Body) -> bool:
    return plain(body.get("logprobs", False)) is False and not any(
        _number(body, key, 0) for key in ("return_logprob", "return_log_probs", "n_probs", "top_logprobs")
    )


def window_is_empty(body: Body) -> bool:
    """In llama.cpp and Ollama, a window of no tokens turns every penalty off."""
    return _number(body, "repeat_last_n", -1) == 0


def dry_window_is_empty(body: Body) -> bool:
    """The same holds for DRY."""
    return any(
        _number(body, f"{path}dry_penalty_last_n", 1) == 0 for path in ("", "vllm_xargs.", "extra_args.")
    )


def no_penalties(body: Body) -> bool:
    off = {"repeat_penalty": 1, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
    return window_is_empty(body) or all(_number(body, key, value) == value for key, value in off.items())


def no_cut_by_probability(body: Body) -> bool:
    return _number(body, "top_p", 1) == 1 and _number(body, "min_p", 0) == 0


def order_is_usual(body: Body) -> bool:
    """Whether `samplers` lists every step that is on, in llama.cpp's default order or in transformers'."""
    listed = body["samplers"]
    if isinstance(listed, str):
        listed = ["infill" if letter == "i" else _STEPS.get(letter) for letter in listed]
    if not isinstance(listed, list | tuple):
        return False
    is_on = {
        "penalties": not no_penalties(body),
        "dry": _number(body, "dry_multiplier", 0) != 0 and not dry_window_is_empty(body),
        "top_k": _number(body, "top_k", 0) > 0,
        "top_p": _number(body, "top_p", 1) != 1,
        "min_p": _number(body, "min_p", 0) != 0,
        "temperature": _number(body, "temperature", 1) != 1,
    }
    steps = [step for step in listed if isinstance(step, str) and (is_on.get(step) or step == "infill")]
    return any(
        steps == [_STEPS[letter] for letter in order if is_on[_STEPS[letter]]]
        for order in ("edkpmt", "edtkpm")
    )


def llama_seed_is_random(body: Body) -> bool:
    """llama.cpp's seed has 32 bits, so it writes -1 as 2^32 - 1. Elsewhere that is an ordinary seed."""
    return _number(body, "seed", 0) == 2**32 - 1 and _has_any(body, "n_predict n_probs samplers min_keep")


def no_llama_budget(body: Body) -> bool:
    return all(_number(body, key, -1) < 0 for key in ("reasoning_budget_tokens", "thinking_budget_tokens"))


def ngrams_span_the_history(body: Body) -> bool:
    """`no_repeat_ngram_size` is our own name too, but transformers and TensorRT-LLM give it no window."""
    of_transformers = "transformers_version do_sample num_beams max_new_tokens max_length min_length"
    return _has_any(
        body, f"{of_transformers} bos_token_id eos_token_id pad_token_id end_id beam_width text_input"
    )


def _sglang_processor(body: Body) -> str:
    """Which of SGLang's own classes the body names, if any. It comes as a pickle, which is never loaded."""
    text = body.get("custom_logit_processor")
    try:
        pickled = bytes.fromhex(json.loads(text)["callable"]) if isinstance(text, str) else b""
        module, name = (value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str))
    except (ValueError, TypeError, KeyError, RecursionError):
        return ""
    return name if module == _SGLANG_PROCESSORS else ""


def _is_sglang_ocr_processor(body: Body) -> bool:
    return _sglang_processor(body) == "DeepseekOCRNoRepeatNGramLogitProcessor"


def sglang_bans_no_ngrams(body: Body) -> bool:
    """SGLang needs the processor and a window beside the size."""
    return not _is_sglang_ocr_processor(body) or _number(body, "custom_params.window_size", 0) <= 0


def sglang_processor_is_a_stage(body: Body) -> bool:
    """Whether all that the processor would do is read from `custom_params`."""
    params = body.get("custom_params")
    if _is_sglang_ocr_processor(body):
        return not (isinstance(params, Mapping) and any(params.get(key) for key in _SGLANG_OCR_EXTRAS))
    return _sglang_processor(body).endswith("ThinkingBudgetLogitProcessor")


def watermark_is_disabled(body: Body) -> bool:
    """TGI's watermark is a switch, and SGLang's an object that holds one."""
    watermark = body["watermark"]
    return isinstance(watermark, Mapping) and watermark.get("enabled") is False


def tgi_samples_anyway(body: Body) -> bool:
    """In TGI, any setting of the draw turns sampling on, whatever do_sample says."""
    parameters = body.get("parameters")
    is_tgi = (isinstance(parameters, Mapping) and parameters.get("do_sample") is not None) or _has_any(
        body, "decoder_input_details top_n_tokens"
    )
    off = {"temperature": 1, "top_k": 0, "top_p": 1, "typical_p": 1}
    is_set = any(_number(body, key, value) != value for key, value in off.items())
    return is_tgi and is_set and plain(body.get("do_sample")) is False


def transformers_is_greedy(body: Body) -> bool:
    """Without do_sample, transformers does not truncate at all."""
    return plain(body.get("do_sample")) is False and not tgi_samples_anyway(body)


def tensorrt_top_p_is_unset(body: Body) -> bool:
    """Beside a top-k, TensorRT-LLM's C++ runtime takes a top-p of 0 as off. Elsewhere it is greedy."""
    return (
        _has_any(body, "text_input runtime_top_p")
        and _number(body, "runtime_top_p", _number(body, "top_p", 1)) == 0
        and _number(body, "runtime_top_k", _number(body, "top_k", 0)) > 0
    )


def tt_penalty_is_unset(body: Body) -> bool:
    """tt-metal takes a repetition penalty of 0 as off. Elsewhere it is a mistake."""
    return _number(body, "repetition_penalty", 1) == 0 and _has_any(body, "enable_log_probs num_logprobs")


def tt_logprobs_are_off(body: Body) -> bool:
    """tt-metal's plugin for vLLM writes "no logprobs" as a count of -2."""
    return _number(body, "enable_log_probs", 1) == 0 or _number(body, "num_logprobs", 0) == -2

"""Reads sampling parameters off the logits processors that transformers has made from a generation config.

They say what would really happen, after all of its defaults, and whatever the caller has added.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._errors import Unsupported

# The option behind each processor that cannot be honoured. Any other is named by its class.
_LACKING = {
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "PrefixConstrainedLogitsProcessor": "prefix_allowed_tokens_fn",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
    "SynthIDTextWatermarkLogitsProcessor": "watermarking_config",
    "TopHLogitsWarper": "top_h",
    "TypicalLogitsWarper": "typical_p",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "WatermarkLogitsProcessor": "watermarking_config",
}
# Options that choose another loop, each with the values that turn it off.
_OTHER_LOOPS = {
    "num_beams": (None, 1),
    "penalty_alpha": (None, 0),
    "prompt_lookup_num_tokens": (None,),
    "assistant_early_exit": (None,),
    "dola_layers": (None,),
    "constraints": (None,),
    "force_words_ids": (None,),
}


def read_options(config: Any, processors: Sequence[Any], prompt_width: int) -> dict[str, Any]:
    """A body for `SamplingParams.from_dict`. What would change the output otherwise is refused by name."""
    for name, off in _OTHER_LOOPS.items():
        if getattr(config, name, None) not in off:
            raise lacking(name)
    if config.return_dict_in_generate and config.output_scores:
        raise Unsupported("output_scores cannot be honoured, since no such tensor is made: use output_logits")
    ends = [] if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).flatten().tolist()
    body: dict[str, Any] = {"temperature": 1.0 if config.do_sample else 0.0, "stop_token_ids": ends}

    def at_least(tokens: int) -> dict[str, Any]:
        return {"min_tokens": max(tokens, body.get("min_tokens", 0))}

    readers: dict[str, Callable[[Any], dict[str, Any]]] = {
        "TemperatureLogitsWarper": lambda it: {"temperature": body["temperature"] * it.temperature},
        "TopKLogitsWarper": lambda it: {"top_k": it.top_k},
        "TopPLogitsWarper": lambda it: {"top_p": it.top_p},
        "MinPLogitsWarper": lambda it: {"min_p": it.min_p},
        "RepetitionPenaltyLogitsProcessor": lambda it: {"repetition_penalty": it.penalty},
        "NoBadWordsLogitsProcessor": lambda it: {
            "bad_words": [word for word in it.bad_word_ids if len(word) > 1 or word[0] not in ends]
        },
        "MinLengthLogitsProcessor": lambda it: at_least(it.min_length - prompt_width),
        "MinNewTokensLengthLogitsProcessor": lambda it: at_least(it.min_new_tokens),
        "SuppressTokensLogitsProcessor": lambda it: {"suppress_tokens": it.suppress_tokens.tolist()},
        "LogitNormalization": lambda it: {},
    }
    seen = set()
    for processor in processors:
        kind = type(processor).__name__
        if kind not in readers or kind in seen or not _is_plain(processor):
            raise lacking(_LACKING.get(kind, f"the logits processor {kind}"))
        seen.add(kind)
        body |= readers[kind](processor)
    return body


def _is_plain(processor: Any) -> bool:
    """One that a caller made may be a class of the same name, or have settings that no config gives."""
    settings = vars(processor)
    ignored = settings.get("prompt_ignore_length")  # A tensor of these only leaves out the padding.
    return bool(
        type(processor).__module__.startswith("transformers.")
        and settings.get("min_tokens_to_keep", 1) == 1
        and settings.get("filter_value", -math.inf) == -math.inf
        and not (isinstance(ignored, int) and ignored)
    )


def lacking(name: str, advice: str = "turn it off") -> Unsupported:
    return Unsupported(f"{name} is an option that sampling-core's custom_generate lacks; {advice}")

"""DRY and n-gram bans, for which vLLM has no parameters, and which come in a request's `extra_args`."""

import dataclasses
import functools
from typing import Any

from sampling_core import SamplingParams

_SWITCHES = ("dry_multiplier", "no_repeat_ngram_size", "ngram_size")
_FIELDS = [
    each.name for each in dataclasses.fields(SamplingParams) if each.name.startswith(("dry", "no_repeat"))
]
# A worker has no tokenizer, so the API process leaves it the breakers' ids under this key.
_TOKENIZED = "_sampling_core_breaker_ids"


def asks_for_stages(params: Any) -> bool:
    return bool(params.extra_args) and any(map(params.extra_args.get, _SWITCHES))


def stage_fields(params: Any, context_length: int) -> dict[str, Any]:
    extra = params.extra_args
    if _TOKENIZED in extra:
        extra = extra | {"dry_sequence_breakers": None, "dry_breaker_ids": extra[_TOKENIZED]}
    read = SamplingParams.from_dict({"extra_args": extra}, context_length=context_length)
    return {name: getattr(read, name) for name in _FIELDS}


def tokenize_breakers(params: Any, tokenizer: Any, vocab_size: int, context_length: int) -> None:
    """The texts stay, since a logits processor may read them. The caller's own dict is left alone."""
    if tokenizer is not None and params.extra_args.get("dry_sequence_breakers"):
        texts = _token_texts(tokenizer, vocab_size)
        body = {"extra_args": params.extra_args}
        read = SamplingParams.from_dict(body, context_length=context_length, token_texts=texts)
        params.extra_args = params.extra_args | {_TOKENIZED: list(read.dry_breaker_ids or ())}


@functools.lru_cache(maxsize=1)
def _token_texts(tokenizer: Any, vocab_size: int) -> list[str]:
    tokens = range(min(vocab_size, tokenizer.max_token_id + 1))
    return [tokenizer.decode([token], skip_special_tokens=False) for token in tokens]

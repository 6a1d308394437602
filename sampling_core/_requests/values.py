"""Reads values that request bodies write in forms of their own. None means that the key says nothing."""

import math
from collections.abc import Callable, Mapping

from .._errors import invalid
from . import checks

WHOLE_HISTORY = -1
"""A window of this size has yet to become the length of the context."""
MAX_BREAKER_TEXTS = 128
"""Each one costs a pass over the vocabulary."""


def is_empty(value: object) -> bool:
    """Triton Inference Server's clients write an empty list of texts as "" or [""]."""
    if isinstance(value, list | tuple):
        return all(isinstance(member, str) and not member for member in value)
    return isinstance(value, str | Mapping) and not value


def is_off(value: object, off: tuple[object, ...]) -> bool:
    return isinstance(value, int | float | str) and value in off


def unless_off(field: str, *off: object) -> Callable[[str, object], object]:
    """The field's own check, for a key that says nothing if it is empty or has one of these values."""
    return lambda key, value: (
        None if is_off(value, off) or is_empty(value) else checks.FIELDS[field](key, value)
    )


def switch(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid(key, value, "true or false")
    return value


def true_or_nothing(key: str, value: object) -> bool | None:
    """For a key whose name is so common that any other value may be about something else."""
    return True if value is True else None


def positive_count(key: str, value: object) -> int | None:
    return checks.integer(key, value, 0) or None


def switch_or_count(key: str, value: object) -> int:
    """OpenAI's chat gives `logprobs` as a switch, and its completions as a count."""
    return value if isinstance(value, bool) else checks.integer(key, value, 0)


def includes_logprobs(key: str, value: object) -> bool | None:
    """OpenAI's responses name what else to return."""
    names = value if isinstance(value, list | tuple | set) else [value]
    return any(isinstance(name, str) and name == "message.output_text.logprobs" for name in names) or None


def end_tokens(key: str, value: object) -> tuple[int, ...] | None:
    """One token id or several. -1 stands for no end token."""
    if not isinstance(value, int | float | str):
        return checks.token_tuple(key, value)
    return None if value == -1 else (checks.token_id(key, value),)


def some_tokens_or_nothing(key: str, value: object) -> tuple[int, ...] | None:
    return checks.token_tuple(key, value) or None


def bad_words(key: str, value: object) -> tuple[tuple[int, ...], ...]:
    return () if is_empty(value) else checks.token_sequences(key, value)


def logit_bias(key: str, value: object) -> dict[int, float] | None:
    """A mapping, or llama.cpp's list of pairs. In both, llama.cpp bans a token with a bias of false."""
    accepted = "a mapping from token id to bias, or a list of [token id, bias] pairs"
    pairs = []
    for pair in value.items() if isinstance(value, Mapping) else checks.items(key, value, accepted):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise invalid(key, value, accepted)
        pairs.append((pair[0], -math.inf if pair[1] is False else pair[1]))
    return checks.bias_pairs(key, pairs) if pairs or isinstance(value, Mapping) else None


def last_n(key: str, value: object) -> int:
    """llama.cpp's window, in which -1 is the whole history."""
    return checks.integer(key, value, WHOLE_HISTORY, accepted="a number of tokens, or -1 for all")


def token_range(key: str, value: object) -> int:
    """Aphrodite's window, in which 0 is the whole history."""
    return checks.integer(key, value, 0, accepted="a number of tokens, or 0 for all") or WHOLE_HISTORY


def breaker_texts(key: str, value: object) -> tuple[str, ...] | None:
    if is_empty(value):
        return None
    accepted = f"a list of up to {MAX_BREAKER_TEXTS} texts, none of them empty"
    texts = [text if isinstance(text, str) else "" for text in checks.items(key, value, accepted)]
    if not all(texts) or len(texts) > MAX_BREAKER_TEXTS:
        raise invalid(key, value, accepted)
    return tuple(texts)

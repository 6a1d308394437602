"""Checks of single values. Each returns the value in plain Python or numpy form, or names the field."""

import math
import numbers
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import InvalidParams, invalid, shorten

TokenIds = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
MAX_MATCH = 128
"""The longest repeat that 2.7 and 2.8 tell from a longer one."""


def to_float32(value: float) -> float:
    """`value` rounded to float32. Overflow gives an infinity."""
    try:
        rounded: float = struct.unpack("<f", struct.pack("<f", float(value)))[0]
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    return rounded


def plain(value: object) -> object:
    """A numpy or torch scalar as the Python value that it holds; anything else as it is."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        return value.item()
    return value


def real(field: str, value: object, accepted: str, holds: Callable[[float], bool]) -> float:
    """A real number whose float32 rounding satisfies `holds`."""
    given = value if type(value) is float else plain(value)
    if isinstance(given, bool) or not isinstance(given, (float, numbers.Real)):
        raise invalid(field, value, accepted)
    try:
        number = float(given)
    except OverflowError:
        raise invalid(field, value, accepted) from None
    rounded = to_float32(number)
    if not holds(rounded):
        raise invalid(field, value, accepted + (" once rounded to float32" if holds(number) else ""))
    return number


def integer(field: str, value: object, low: int, high: int | None = None, accepted: str = "") -> int:
    """An integer from `low` to `high`. JSON writers turn 50 into 50.0, so an exact float passes too."""
    whole = value if type(value) is int else plain(value)
    if isinstance(whole, float) and whole.is_integer() and abs(whole) < 2**53:
        whole = int(whole)
    if isinstance(whole, int) and not isinstance(whole, bool):
        number = int(whole)
        if low <= number and (high is None or number <= high):
            return number
    span = f"an integer >= {low}" if high is None else f"an integer from {low} to {high}"
    raise invalid(field, value, accepted or span)


def seed(field: str, value: object) -> int:
    """A seed, which engines hold as int64 or as uint64."""
    return integer(field, value, -(2**63), 2**64 - 1, "an integer in [-2^63, 2^64)")


def items(field: str, value: object, accepted: str) -> list[object]:
    """The members of a list, tuple, set, array or tensor."""
    members = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
    if isinstance(members, str | bytes | Mapping) or not isinstance(members, Iterable):
        raise invalid(field, value, accepted)
    return list(members)


def ordered_items(field: str, value: object, accepted: str) -> list[object]:
    """`items`, where the order matters, so that a set will not do."""
    if isinstance(value, Set):
        raise invalid(field, value, accepted)
    return items(field, value, accepted)


def token_id(field: str, value: object) -> int:
    """A token id, before the vocabulary is known."""
    return integer(field, value, 0, 2**31 - 1, "a token id (an integer >= 0, within the vocabulary)")


def token_tuple(field: str, value: object) -> tuple[int, ...]:
    """Token ids, before the vocabulary is known."""
    members = items(field, value, "a list of token ids")
    return tuple(
        member if type(member) is int and 0 <= member < 2**31 else token_id(f"{field}[{index}]", member)
        for index, member in enumerate(members)
    )


def some_tokens(field: str, value: object) -> tuple[int, ...]:
    """At least one token id."""
    tokens = token_tuple(field, value)
    if not tokens:
        raise invalid(field, value, "a non-empty list of token ids")
    return tokens


def token_sequences(field: str, value: object) -> tuple[tuple[int, ...], ...]:
    """Non-empty sequences of token ids."""
    sequences = []
    for index, member in enumerate(items(field, value, "a list of lists of token ids")):
        if isinstance(member, str | Set):
            raise invalid(f"{field}[{index}]", member, "a list of token ids, as the tokenizer gives them")
        sequences.append(some_tokens(f"{field}[{index}]", member))
    return tuple(sequences)


def token_count(field: str, value: object) -> int:
    """The length of a prompt or output. An iterator will not do: a refused call would use it up."""
    if isinstance(value, (list, tuple)):
        return len(value)
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if len(shape := value.shape) != 1:
            raise InvalidParams(f"{field} must be token ids along one axis, got shape {list(shape)}")
        return int(shape[0])
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise invalid(field, value, "a list, array or tensor of token ids")
    return len(value)


def token_array(field: str, value: object, vocab_size: int, placeholders: bool = False) -> NDArray[np.int32]:
    """Token ids within the vocabulary, in order, as a new array. With `placeholders`, others become -1."""
    if (packed := _packed_integers(value, placeholders)) is not None and _are_tokens(packed, vocab_size):
        return packed
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        ids = value
    elif packed is not None:
        ids = packed
    elif placeholders:
        members = enumerate(items(field, value, "a list of token ids"))
        numbers = (integer(f"{field}[{at}]", each, -(2**63), 2**64, "an integer") for at, each in members)
        ids = np.array([number if 0 <= number < vocab_size else -1 for number in numbers], dtype=np.int64)
    else:
        ids = np.array(token_tuple(field, value), dtype=np.int64)
    if not len(ids) or (ids.min() >= 0 and ids.max() < vocab_size):
        return ids.astype(np.int32)
    outside = (ids < 0) | (ids >= vocab_size)
    if placeholders:
        return np.where(outside, -1, ids.astype(np.int32))
    accepted = f"token ids from 0 to {vocab_size - 1} (vocab_size is {vocab_size})"
    raise invalid(field, int(ids[outside.argmax()]), accepted)


def _are_tokens(ids: NDArray[np.int32], vocab_size: int) -> bool:
    """Read as unsigned, a negative id is huge. `argmax` takes a fraction of the time of `max`."""
    return not len(ids) or bool(0 <= ids[ids.view(np.uint32).argmax()] < vocab_size)


def _packed_integers(value: object, placeholders: bool) -> NDArray[np.int32] | None:
    """A list of plain token ids, many times faster than numpy reads it. None for anything else."""
    if not isinstance(value, (list, tuple)):
        return None
    try:
        ids = np.frombuffer(bytearray(struct.Struct(f"{len(value)}i").pack(*value)), np.int32)
    except (struct.error, TypeError):
        return None
    # `struct` takes a bool for a 0 or a 1, and a negative id is better named with its place.
    for place in (ids <= 1).nonzero()[0].tolist():
        if type(value[place]) is not int or (value[place] < 0 and not placeholders):
            return None
    return ids


def switch(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid(field, value, "True or False")
    return value


def choice(field: str, value: object, options: Iterable[str]) -> str:
    """One of a few names."""
    names = list(options)
    if not isinstance(value, str) or value not in names:
        raise invalid(field, value, "one of " + ", ".join(map(repr, names)))
    return value


def biases(field: str, value: object) -> dict[int, float]:
    """A bias for each of some tokens."""
    if not isinstance(value, Mapping):
        raise invalid(field, value, "a mapping from token id to bias")
    return bias_pairs(field, value.items())


def bias_pairs(field: str, pairs: Iterable[tuple[object, object]]) -> dict[int, float]:
    """Biases from (token id, bias) pairs. An id may be a string of digits, as JSON's keys are."""
    found: dict[int, float] = {}
    for key, bias in pairs:
        number = (
            int(key) if isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20 else key
        )
        token = token_id(f"a key of {field}", number)
        if token in found:
            raise InvalidParams(f"{field} names token {token} twice")
        # The plain case skips the full check, which is slow for a whole vocabulary.
        if type(bias) is not float or not bias < 1e38:
            bias = real(f"{field}[{token}]", bias, "a finite number or -inf", lambda x: x < math.inf)
        found[token] = bias
    return found


def stops_for_min_tokens(field: str, min_tokens: int, stop_token_ids: Sequence[int] | None) -> None:
    """A minimum length works by banning the stop tokens, so it needs some."""
    if min_tokens and not stop_token_ids:
        raise InvalidParams(f"{field}={shorten(min_tokens)} needs stop_token_ids, such as the EOS token's")


def budget(field: str, value: object) -> int | None:
    """A number of tokens. Engines write -1 for no limit."""
    tokens = integer(field, value, -1, accepted="an integer >= 0, or -1 for off")
    return None if tokens == -1 else tokens


_NOT_NEGATIVE = partial(real, accepted="a finite number >= 0", holds=lambda x: 0 <= x < math.inf)
_FRACTION = partial(real, accepted="a number from 0 to 1", holds=lambda x: 0 <= x <= 1)
_FINITE = partial(real, accepted="a finite number", holds=math.isfinite)

FIELDS: dict[str, Callable[[str, Any], object]] = {
    "temperature": _NOT_NEGATIVE,
    "top_k": partial(integer, low=-1, accepted="a positive integer, or 0 or -1 for off"),
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "repetition_penalty": partial(real, accepted="a finite number > 0", holds=lambda x: 0 < x < math.inf),
    "frequency_penalty": _FINITE,
    "presence_penalty": _FINITE,
    "logit_bias": biases,
    "allowed_token_ids": some_tokens,
    "bad_words": token_sequences,
    "min_tokens": partial(integer, low=0),
    "stop_token_ids": token_tuple,
    "logprobs": partial(integer, low=0),
    "seed": seed,
    "dry_multiplier": _NOT_NEGATIVE,
    "dry_base": partial(real, accepted="a finite number >= 1", holds=lambda x: 1 <= x < math.inf),
    "dry_allowed_length": partial(integer, low=1, high=MAX_MATCH),
    "dry_breaker_ids": token_tuple,
    "dry_window": partial(integer, low=1),
    "no_repeat_ngram_size": partial(integer, low=0, high=MAX_MATCH),
    "no_repeat_ngram_exempt_ids": token_tuple,
    "no_repeat_ngram_window": partial(integer, low=1),
    "thinking_token_budget": budget,
}
"""The check of each field of SamplingParams. It takes the name to refuse a value under, and the value."""

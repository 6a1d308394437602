"""Checks of single values. Each returns the value in plain Python or numpy form, or names the field."""

import math
import numbers
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ._errors import invalid

TokenIds = Sequence[int] | NDArray[np.integer] | torch.Tensor


def to_float32(value: float) -> float:
    """`value` rounded to float32. Overflow gives an infinity."""
    try:
        rounded: float = struct.unpack("<f", struct.pack("<f", float(value)))[0]
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    return rounded


def real(field: str, value: object, accepted: str, holds: Callable[[float], bool]) -> float:
    """A real number whose float32 rounding satisfies `holds`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise invalid(field, value, accepted)
    try:
        number = float(value)
    except OverflowError:
        raise invalid(field, value, accepted) from None
    rounded = to_float32(number)
    if not holds(rounded):
        raise invalid(field, value, accepted + (" once rounded to float32" if holds(number) else ""))
    return number


def integer(field: str, value: object, low: int, high: int | None = None, accepted: str = "") -> int:
    """An integer from `low` to `high`. JSON writers turn 50 into 50.0, so an exact float passes too."""
    whole = value
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        whole = int(value)
    if isinstance(whole, int | np.integer) and not isinstance(whole, bool):
        number = int(whole)
        if low <= number and (high is None or number <= high):
            return number
    span = f"an integer >= {low}" if high is None else f"an integer from {low} to {high}"
    raise invalid(field, value, accepted or span)


def items(field: str, value: object, accepted: str) -> list[object]:
    """The members of a list, tuple, set, array or tensor."""
    members = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
    if isinstance(members, str | bytes | Mapping) or not isinstance(members, Iterable):
        raise invalid(field, value, accepted)
    return list(members)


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


def token_array(field: str, value: object, vocab_size: int) -> NDArray[np.int32]:
    """Token ids within the vocabulary, in order, as a new array."""
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        value = value.cpu().numpy()
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        ids = value
    else:
        ids = np.array(token_tuple(field, value), dtype=np.int64)
    outside = (ids < 0) | (ids >= vocab_size)
    if outside.any():
        accepted = f"token ids from 0 to {vocab_size - 1} (vocab_size is {vocab_size})"
        raise invalid(field, int(ids[outside.argmax()]), accepted)
    return ids.astype(np.int32)


def choice(field: str, value: object, options: Iterable[str]) -> str:
    """One of a few names."""
    names = list(options)
    if not isinstance(value, str) or value not in names:
        raise invalid(field, value, "one of " + ", ".join(map(repr, names)))
    return value

"""Logits, bitmasks and ids for the cases, as torch tensors on the host."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..spec.shadowed_calls import ShadowedCalls
from ..spec.twin import bits_of
from ._case import Trial

Values = Sequence[float] | NDArray[np.floating[Any]]
Float32s = NDArray[np.float32]

INF = math.inf
NAN = math.nan
FLOAT32_MAX = float(np.finfo(np.float32).max)
LOGIT_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def as_logits(trial: Trial, values: Any, dtype: str | None = None) -> torch.Tensor:
    """`values` in `dtype`, which the case declares, or else in a type that the backend offers.

    Without `dtype`, every type must hold the values, so that the case is the same on every backend.
    """
    exact = torch.from_numpy(np.array(values, dtype=np.float32))
    if dtype is not None:
        return exact.to(LOGIT_DTYPES[dtype])
    if not np.array_equal(coarse(exact.numpy()), exact.numpy(), equal_nan=True):
        raise ValueError("not every logit type holds these values: round them with coarse, or declare a type")
    offered = next(name for name in LOGIT_DTYPES if name in trial.capabilities.logit_dtypes)
    return exact.to(LOGIT_DTYPES[offered])


def coarse(values: Values) -> Float32s:
    """Rounded so that every logit type holds them."""
    return torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16().half().float().numpy()


def log_of(probabilities: Sequence[float]) -> Float32s:
    return coarse(np.log(probabilities))


def spikes(vocab_size: int, heights: Mapping[int, float], floor: float = 0.0) -> Float32s:
    """A row that is `floor` everywhere but at the tokens of `heights`."""
    row = np.full(vocab_size, floor, dtype=np.float32)
    row[list(heights)] = list(heights.values())
    return row


def bell_curve(seed: int, *shape: int, spread: float = 2.0) -> Float32s:
    return coarse(np.random.default_rng(seed % 2**64).normal(0.0, spread, shape))


def guards(like: torch.Tensor, width: int) -> torch.Tensor:
    """Columns that would win, or spoil the row, if they were read."""
    row = torch.tensor([INF, NAN, 1024.0], dtype=like.dtype).repeat(width)[:width]
    return row.repeat(*like.shape[:-1], 1)


def padded(logits: torch.Tensor, width: int) -> torch.Tensor:
    return torch.cat([logits, guards(logits, width - logits.shape[-1])], dim=-1)


def bitmask_of(allowed: Iterable[Iterable[int]], words: int) -> torch.Tensor:
    """One row for each set of allowed tokens."""
    flags = np.array([np.isin(np.arange(32 * words), list(tokens)) for tokens in allowed])
    return torch.from_numpy(np.packbits(flags, axis=1, bitorder="little").view("<i4"))


def ids_of(tokens: Sequence[int] | Sequence[Sequence[int]]) -> torch.Tensor:
    return torch.tensor(tokens, dtype=torch.int32)


def tokens_in(mask: torch.Tensor) -> list[list[int]]:
    """The inverse of `bitmask_of`."""
    return [np.flatnonzero(bits_of(words)).tolist() for words in mask.numpy()]


def view_of(
    shadow: ShadowedCalls[Any], whole: torch.Tensor, *part: slice
) -> tuple[torch.Tensor, torch.Tensor]:
    """`whole`, and `whole[part]`: a view on the device if the backend takes torch tensors, else a copy."""
    moved = shadow.sampler.from_torch(whole)
    if isinstance(moved, torch.Tensor):
        return moved, moved[part]
    return whole, whole[part].clone(memory_format=torch.contiguous_format)


def strided(shadow: ShadowedCalls[Any], tensor: torch.Tensor, filler: float = 0) -> torch.Tensor:
    """`tensor` as a view that begins at an odd offset, with `filler` between and around its elements."""
    whole = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), filler)
    whole[..., 1::2] = tensor
    return view_of(shadow, whole, *[slice(None)] * (tensor.ndim - 1), slice(1, None, 2))[1]

"""Splits parameters that are held as one list for each field into those of each row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._errors import InvalidParams, closest, shorten

# How deep the lists of one row's value go.
_LISTS_OF_IDS = ("allowed_token_ids", "stop_token_ids", "dry_breaker_ids", "no_repeat_ngram_exempt_ids")
_DEPTHS = dict.fromkeys(_LISTS_OF_IDS, 1) | {"bad_words": 2}


def split_fields(
    fields: Mapping[str, Any], active: Sequence[bool], known: Sequence[str]
) -> list[dict[str, Any]]:
    """Each row's keyword arguments, without the Nones."""
    refuse_unknown(fields, known)
    rows: list[dict[str, Any]] = [{} for _ in active]
    for name, given in fields.items():
        value = _as_lists(given)
        if _is_per_row(value, _DEPTHS.get(name, 0)):
            values = one_per_row(name, value, len(active))
        elif name == "seed":
            # Rows that shared a seed would share their noise.
            first = active.index(True) if any(active) else None
            values = [value if row == first else None for row in range(len(active))]
        else:
            values = [value] * len(active)
        for row, each in zip(rows, values, strict=True):
            if each is not None:
                row[name] = each
    return rows


def refuse_unknown(names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            meant = closest(str(name), known)
            advice = f"did you mean {meant!r}?" if meant else "SamplingParams has no such field"
            raise InvalidParams(f"unknown parameter {shorten(name)}; {advice}")


def one_per_row(name: str, values: Any, rows: int | None) -> list[Any]:
    if (
        not isinstance(values, list | tuple | range | np.ndarray | torch.Tensor)
        or getattr(values, "ndim", 1) == 0
    ):
        raise InvalidParams(f"{name} must be a list with an entry for each row, got {type(values).__name__}")
    if rows is not None and len(values) != rows:
        raise InvalidParams(f"{name} has {len(values)} entries, but ids has {rows}: give one for each row")
    return list(values)


def _as_lists(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value


def _is_per_row(value: Any, depth: int) -> bool:
    """Whether its lists go deeper than one row's would. One row's own hold no None, and no empty list."""
    if not isinstance(value, list | tuple):
        return False
    return depth == 0 or any(
        each is None or (depth == 2 and not _as_lists(each)) or _is_per_row(_as_lists(each), depth - 1)
        for each in value
    )

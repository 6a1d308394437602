"""Reads tt-metal's tables of tokens, which have a row for each lane and are padded with -1."""

from collections.abc import Iterable
from typing import Any

import torch

from sampling_core import InvalidParams

from ._layout import Layout

Histories = dict[int, torch.Tensor]
"""The prompts or the outputs of some lanes, without their padding."""

NO_TOKENS = torch.empty(0, dtype=torch.int64)


def read_histories(name: str, table: Any, layout: Layout, slots: Iterable[int] | None = None) -> Histories:
    """Copies of the rows of `slots`, or of all lanes. A lane past the table's end has no tokens."""
    rows = as_table(name, table, layout.lanes)
    # A prompt may hold placeholders, as for images (7.5).
    if name == "output_tokens" and len(wrong := rows[(rows < -1) | (rows >= layout.vocab_size)]):
        raise InvalidParams(f"{name} holds {int(wrong[0])}, which is neither -1 nor in the vocabulary")
    lanes = read_slots(slots, layout.lanes)
    return {lane: rows[lane][rows[lane] != -1] if lane < len(rows) else NO_TOKENS for lane in lanes}


def as_table(name: str, table: Any, lanes: int) -> torch.Tensor:
    try:
        rows = torch.as_tensor(() if table is None else table)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidParams(f"{name} must be a table of token ids, padded with -1: {error}") from None
    if not rows.numel():
        return NO_TOKENS.view(0, 0)
    if rows.is_floating_point():
        raise InvalidParams(f"{name} must hold token ids, got {rows.dtype}")
    rows = rows.reshape(-1, rows.shape[-1] if rows.ndim else 1)
    if len(rows) > lanes:
        raise InvalidParams(f"{name} has {len(rows)} rows, exceeding lane capacity {lanes}")
    return rows.long()


def without_final_zeros(tokens: torch.Tensor) -> torch.Tensor:
    places = tokens.nonzero()
    return tokens[: int(places[-1]) + 1] if len(places) else NO_TOKENS


def read_slots(slots: Iterable[int] | None, lanes: int) -> list[int]:
    """tt-metal calls a lane's number its slot. None stands for all of them."""
    numbers = list(range(lanes) if slots is None else map(int, slots))
    if outside := [slot for slot in numbers if not 0 <= slot < lanes]:
        raise InvalidParams(f"slot {outside[0]} is outside the lane capacity of {lanes}")
    return numbers

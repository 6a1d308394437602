"""Clause 2.10: the token that ends a thought whose budget is spent."""

import math

import torch
from torch import Tensor

from sampling_core import ThinkingMarkers

from ._history import Histories
from ._rows import Rows


def force_ends(logits: Tensor, rows: Rows, histories: Histories, markers: ThinkingMarkers) -> None:
    """Adjust float32 `[rows, vocab_size]` in place."""
    if not (limited := rows.where(lambda settings: settings.thinking_budget is not None)):
        return
    lengths = histories.thought_lengths(limited.slots)
    is_spent = lengths >= limited.column(lambda settings: settings.thinking_budget or 0, torch.int64)[:, 0]
    if not is_spent.any():
        return
    forced_end = torch.tensor(markers.forced_end, device=rows.device)
    recent = histories.last_tokens(limited.slots, len(forced_end))
    emitted = torch.zeros_like(lengths)
    for count in range(1, len(forced_end)):
        emitted[(count <= lengths) & (recent[:, -count:] == forced_end[:count]).all(1)] = count
    logits[limited.index[is_spent]] = -math.inf
    logits[limited.index[is_spent], forced_end[emitted[is_spent]]] = 0.0

"""Clause 2.10: the token that ends a thought whose budget is spent."""

import math

import torch
from torch import Tensor

from sampling_core import ThinkingMarkers

from ._history import Histories
from ._rows import Rows


def force_ends(logits: Tensor, rows: Rows, histories: Histories, markers: ThinkingMarkers) -> Tensor:
    """Adjust float32 logits in place. Returns the rows whose token is forced."""
    if not (limited := rows.where(lambda settings: settings.thinking_budget is not None)):
        return limited.index
    lengths = histories.thought_lengths(limited)
    is_spent = lengths >= limited.column(lambda settings: settings.thinking_budget or 0, torch.int64)[:, 0]
    forced = limited.index[is_spent]
    if not len(forced):
        return forced
    forced_end = torch.tensor(markers.forced_end, device=rows.device)
    recent = histories.last_tokens(limited, len(forced_end))
    emitted = torch.zeros_like(lengths)
    for count in range(1, len(forced_end)):
        emitted[(count <= lengths) & (recent[:, -count:] == forced_end[:count]).all(1)] = count
    logits[forced] = -math.inf
    logits[histories.columns.find(forced, forced_end[emitted[is_spent]])[0]] = 0.0
    return forced

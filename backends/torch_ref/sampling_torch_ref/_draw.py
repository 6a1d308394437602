"""Clause 4.2: the kept token with the highest score; of equal scores, the lower id."""

import torch
from torch import Tensor

from sampling_core import BackendConfig

from ._candidates import Candidates
from ._noise import gumbel_noise
from ._rows import Rows
from ._weights import log_weights


def draw(kept: Candidates, rows: Rows, best: Tensor, positions: list[int]) -> Tensor:
    """Token ids as `[rows, 1]`. `positions` has one entry for each row."""
    ids = kept.ids
    scores = log_weights(kept.logits, best, rows.column(lambda settings: settings.temperature))
    scores += gumbel_noise(rows.seeds, positions, ids)
    is_highest = scores == scores.amax(1, keepdim=True)
    return torch.where(is_highest, ids, BackendConfig.max_vocab_size).amin(1, keepdim=True).long()

"""Clause 4.2: the kept token with the highest score; of equal scores, the lower id."""

from torch import Tensor

from ._candidates import Candidates, first_best
from ._noise import gumbel_noise
from ._rows import Rows
from ._weights import log_weights


def draw(kept: Candidates, rows: Rows, best: Tensor, positions: Tensor) -> Tensor:
    """Token ids as `[rows, 1]`. `positions` has one entry for each row."""
    scores = log_weights(kept.logits, best, rows.column(lambda settings: settings.temperature))
    scores += gumbel_noise(rows.seeds, positions, kept.ids)
    return kept.ids_at(first_best(scores))

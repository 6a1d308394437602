"""Clause 2.6: the tokens that become -inf."""

import math

import numpy as np
import torch
from torch import Tensor

from ._history import Histories
from ._rows import Rows


def ban(logits: Tensor, rows: Rows, histories: Histories, bitmask: Tensor | None, yields: bool) -> None:
    """Adjust float32 `[rows, vocab_size]` in place. With `yields`, follow 2.9."""
    if bitmask is not None:
        ban_zero_bits(logits, bitmask)
    if restricted := rows.where(lambda settings: settings.allowed is not None):
        _ban_disallowed(logits, restricted)
    if with_bad_words := rows.where(lambda settings: settings.bad_words):
        _ban_word_endings(logits, with_bad_words, histories)
    # These come last, so that 2.9 sees what every other ban has left.
    if with_stop_ids := rows.where(lambda settings: len(settings.stop_ids)):
        _ban_early_stops(logits, with_stop_ids, histories, yields)


def ban_zero_bits(logits: Tensor, words: Tensor) -> None:
    covered = min(logits.shape[1], words.shape[1] * 32)
    shifts = torch.arange(32, dtype=torch.int32, device=words.device)
    bits = (words[:, : math.ceil(covered / 32), None] >> shifts).bitwise_and_(1).flatten(1)
    logits[:, :covered].masked_fill_(bits[:, :covered].logical_not(), -math.inf)
    logits[:, covered:] = -math.inf


def _ban_disallowed(logits: Tensor, rows: Rows) -> None:
    words = np.stack([settings.allowed for settings in rows.settings if settings.allowed is not None])
    restricted = logits.index_select(0, rows.index)
    ban_zero_bits(restricted, torch.from_numpy(words).to(rows.device))
    logits[rows.index] = restricted


def _ban_early_stops(logits: Tensor, rows: Rows, histories: Histories, yields: bool) -> None:
    stop_ids = [settings.stop_ids for settings in rows.settings]
    owners = rows.owners(stop_ids)
    min_tokens = rows.column(lambda settings: settings.min_tokens, torch.int64)[:, 0]
    too_early = (histories.output_lengths(rows.slots) < min_tokens)[owners]
    owners, ids = owners[too_early], rows.joined(stop_ids)[too_early]
    before = logits[rows.index[owners], ids]
    logits[rows.index[owners], ids] = -math.inf
    if yields:
        is_lifted = (rows.take(logits).amax(1) == -math.inf)[owners]
        logits[rows.index[owners[is_lifted]], ids[is_lifted]] = before[is_lifted]


def _ban_word_endings(logits: Tensor, rows: Rows, histories: Histories) -> None:
    """Ban a bad word's last token where the output ends with the rest of it. Padding matches anything."""
    tables = [request.bad_words for request in rows.requests]
    owners, words = rows.owners(tables), rows.joined(tables)
    beginnings, endings = words[:, :-1], words[:, -1]
    recent = histories.last_tokens(rows.slots, beginnings.shape[1])[owners]
    matched = ((beginnings == recent) | (beginnings < 0)).all(1)
    logits[rows.index[owners[matched]], endings[matched]] = -math.inf

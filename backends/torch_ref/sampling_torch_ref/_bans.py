"""Clause 2.6: the tokens that become -inf."""

import math

import numpy as np
import torch
from torch import Tensor

from ._history import Histories
from ._rows import Rows


def ban(logits: Tensor, rows: Rows, histories: Histories, bitmask: Tensor | None) -> None:
    """Adjust float32 `[rows, vocab_size]` in place."""
    if bitmask is not None:
        _ban_zero_bits(logits, bitmask)
    if restricted := rows.where(lambda settings: settings.allowed is not None):
        _ban_disallowed(logits, restricted)
    if with_stop_ids := rows.where(lambda settings: len(settings.stop_ids)):
        _ban_early_stops(logits, with_stop_ids, histories)
    if with_bad_words := rows.where(lambda settings: settings.bad_words):
        _ban_word_endings(logits, with_bad_words, histories)


def _ban_zero_bits(logits: Tensor, words: Tensor) -> None:
    covered = min(logits.shape[1], words.shape[1] * 32)
    shifts = torch.arange(32, dtype=torch.int32, device=words.device)
    bits = (words[:, : math.ceil(covered / 32), None] >> shifts).bitwise_and_(1).flatten(1)
    logits[:, :covered].masked_fill_(bits[:, :covered].logical_not(), -math.inf)
    logits[:, covered:] = -math.inf


def _ban_disallowed(logits: Tensor, rows: Rows) -> None:
    words = np.stack([settings.allowed for settings in rows.settings if settings.allowed is not None])
    restricted = logits.index_select(0, rows.index)
    _ban_zero_bits(restricted, torch.from_numpy(words).to(rows.device))
    logits[rows.index] = restricted


def _ban_early_stops(logits: Tensor, rows: Rows, histories: Histories) -> None:
    stop_ids = [settings.stop_ids for settings in rows.settings]
    owners = rows.owners(stop_ids)
    min_tokens = rows.column(lambda settings: settings.min_tokens, torch.int64)[:, 0]
    too_early = (histories.output_lengths(rows.slots) < min_tokens)[owners]
    logits[rows.index[owners[too_early]], rows.joined(stop_ids)[too_early]] = -math.inf


def _ban_word_endings(logits: Tensor, rows: Rows, histories: Histories) -> None:
    """Ban a bad word's last token where the output ends with the rest of it. Padding matches anything."""
    tables = [request.bad_words for request in rows.requests]
    owners, words = rows.owners(tables), rows.joined(tables)
    beginnings, endings = words[:, :-1], words[:, -1]
    recent = histories.last_tokens(rows.slots, beginnings.shape[1])[owners]
    matched = ((beginnings == recent) | (beginnings < 0)).all(1)
    logits[rows.index[owners[matched]], endings[matched]] = -math.inf

"""Clauses 2.6, 2.8 and 2.9: the tokens that become -inf."""

import math

import numpy as np
import torch
from torch import Tensor

from sampling_core import BackendConfig

from ._columns import Columns
from ._history import Histories
from ._repeats import find_repeats, is_listed, read_windows
from ._rows import Rows


def ban(logits: Tensor, rows: Rows, histories: Histories, bitmask: Tensor | None, yields: bool) -> list[bool]:
    """Adjust float32 logits in place. With `yields`, follow 2.9 and flag the rows that it finds empty."""
    if bitmask is not None:
        histories.columns.ban_zero_bits(logits, bitmask)
    if restricted := rows.where(lambda settings: settings.allowed is not None):
        _ban_disallowed(logits, restricted, histories.columns)
    if with_bad_words := rows.where(lambda settings: settings.bad_words):
        _ban_word_endings(logits, with_bad_words, histories)
    if with_ngram_ban := rows.where(lambda settings: settings.ngram_ban is not None):
        _ban_repeated_ngrams(logits, with_ngram_ban, histories)
    # These come last, so that 2.9 sees what every other ban has left.
    with_stops = rows.where(lambda settings: len(settings.stop_ids))
    if not (with_stops or yields):
        return [False] * len(rows)
    places = _early_stops(with_stops, histories)
    before = logits[places]
    logits[places] = -math.inf
    is_lifted = (logits.amax(1) == -math.inf) & yields
    logits[places] = torch.where(is_lifted[places[0]], before, -math.inf)
    return is_lifted.tolist()


def _ban_disallowed(logits: Tensor, rows: Rows, columns: Columns) -> None:
    words = np.stack([settings.allowed for settings in rows.settings if settings.allowed is not None])
    restricted = logits.index_select(0, rows.index)
    columns.ban_zero_bits(restricted, torch.from_numpy(words).to(rows.device))
    logits[rows.index] = restricted


def _early_stops(rows: Rows, histories: Histories) -> tuple[Tensor, Tensor]:
    """Where the stop ids lie that `min_tokens` still bans."""
    if not rows:
        return rows.index, rows.index
    stop_ids = [settings.stop_ids for settings in rows.settings]
    owners = rows.owners(stop_ids)
    min_tokens = rows.column(lambda settings: settings.min_tokens, torch.int64)[:, 0]
    too_early = (histories.output_lengths(rows) < min_tokens)[owners]
    return histories.columns.find(rows.index[owners[too_early]], rows.joined(stop_ids)[too_early])[0]


def _ban_word_endings(logits: Tensor, rows: Rows, histories: Histories) -> None:
    """Ban a bad word's last token where the output ends with the rest of it."""
    tables = [request.bad_words for request in rows.requests]
    owners, (words, distances, tokens) = rows.owners(tables), rows.joined(tables).T
    is_last = distances == 0
    is_there = (distances <= histories.output_lengths(rows)[owners]) & (
        histories.tokens_back(rows, owners, distances) == tokens
    )
    is_matched = torch.ones((len(rows), BackendConfig.max_bad_words), dtype=torch.bool, device=rows.device)
    is_missing = ~is_there & ~is_last
    is_matched[owners[is_missing], words[is_missing]] = False
    is_banned = is_last & is_matched[owners, words]
    logits[histories.columns.find(rows.index[owners[is_banned]], tokens[is_banned])[0]] = -math.inf


def _ban_repeated_ngrams(logits: Tensor, rows: Rows, histories: Histories) -> None:
    bans = [settings.ngram_ban for settings in rows.settings if settings.ngram_ban is not None]
    windows = read_windows(rows, histories, [each.window for each in bans])
    is_exempt = is_listed(windows, [each.exempt for each in bans])
    repeats = find_repeats(windows, [each.size - 1 for each in bans], spared=is_exempt)
    logits[histories.columns.find(rows.index[repeats.rows], repeats.ids)[0]] = -math.inf

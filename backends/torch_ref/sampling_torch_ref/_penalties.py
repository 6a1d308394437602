"""Clauses 2.3 to 2.5 and 2.7: bias and penalties, computed only for the tokens that they apply to."""

import numpy as np
import torch
from torch import Tensor

from sampling_core import Conventions

from ._columns import Columns
from ._history import NO_TOKEN, Histories
from ._repeats import find_repeats, is_listed, read_windows
from ._rows import Rows

_LARGEST = torch.finfo(torch.float32).max


def penalize(logits: Tensor, rows: Rows, histories: Histories, conventions: Conventions) -> None:
    """Adjust float32 logits, which have the histories' columns, in place."""
    if not conventions.bias_after_penalties:
        _add_bias(logits, rows, histories.columns)
    if penalized := rows.where(lambda settings: settings.has_penalties):
        _penalize_seen(logits, penalized, histories, conventions)
    if conventions.bias_after_penalties:
        _add_bias(logits, rows, histories.columns)
    if with_dry := rows.where(lambda settings: settings.dry is not None):
        _penalize_repeats(logits, with_dry, histories)


def _add_bias(logits: Tensor, rows: Rows, columns: Columns) -> None:
    ids = [settings.bias_ids for settings in rows.settings]
    if any(map(len, ids)):
        biased, is_held = columns.find(rows.owners(ids), rows.joined(ids))
        values = logits[biased]
        biases = rows.joined([settings.bias_values for settings in rows.settings])[is_held]
        logits[biased] = _unless_infinite(values, _saturated(values + biases))


def _penalize_seen(logits: Tensor, rows: Rows, histories: Histories, conventions: Conventions) -> None:
    seen = histories.seen(rows)
    table = [
        (each.repetition_penalty, each.frequency_penalty, each.presence_penalty) for each in rows.settings
    ]
    repetition, frequency, presence = logits.new_tensor(table).T.index_select(1, seen.rows)
    places = rows.index[seen.rows], seen.columns
    values = before = logits[places]
    if not conventions.repetition_after_counts:
        values = _scale_repeated(values, repetition)
    values = _subtract_counts(values, seen.counts.float(), frequency, presence)
    if conventions.repetition_after_counts:
        values = _scale_repeated(values, repetition)
    logits[places] = _unless_infinite(before, values)


def _penalize_repeats(logits: Tensor, rows: Rows, histories: Histories) -> None:
    drys = [settings.dry for settings in rows.settings if settings.dry is not None]
    windows = read_windows(rows, histories, [dry.window for dry in drys])
    # No repeat holds a breaker or goes on with one, so a breaker acts just as a placeholder does.
    windows.masked_fill_(is_listed(windows, [dry.breakers for dry in drys]), NO_TOKEN)
    repeats = find_repeats(windows, [dry.allowed_length for dry in drys])
    tables = torch.from_numpy(np.stack([dry.losses for dry in drys]))
    loss, quarter = (
        each.float().to(rows.device)[repeats.rows, repeats.lengths] for each in (tables, tables / 4)
    )
    places, is_held = histories.columns.find(rows.index[repeats.rows], repeats.ids)
    values = logits[places]
    logits[places] = _unless_infinite(values, _lowered(values, loss[is_held], quarter[is_held]))


def _scale_repeated(values: Tensor, penalty: Tensor) -> Tensor:
    # A true division: the reciprocal of a valid penalty may overflow or be subnormal.
    return _saturated(torch.where(values > 0, values / penalty, values * penalty))


def _subtract_counts(values: Tensor, counts: Tensor, frequency: Tensor, presence: Tensor) -> Tensor:
    presence = presence * counts.sign()  # A token that only the prompt has loses nothing.
    return _lowered(values, frequency * counts + presence, frequency * 0.25 * counts + presence * 0.25)


def _lowered(values: Tensor, loss: Tensor, quarter_of_loss: Tensor) -> Tensor:
    # The loss may overflow float32 although the logit minus the loss does not. In that case the same sum is
    # done on a quarter of each term, which overflows only if the true result does.
    in_quarters = (values * 0.25 - quarter_of_loss) * 4
    return _saturated(torch.where(loss.isinf(), in_quarters, values - loss))


def _saturated(values: Tensor) -> Tensor:
    """A finite logit stays finite after each clause."""
    return values.clamp_(-_LARGEST, _LARGEST)


def _unless_infinite(before: Tensor, after: Tensor) -> Tensor:
    """An infinite logit stays as it is."""
    return torch.where(before.isinf(), before, after)

"""Clause 4.5 in a batch of one tile: 32 rows, and a vocabulary of 32,000 padded to 32,768.

Each row has its own band of eight likely tokens, so that a leak between rows shows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sampling_core import Request, SamplingParams

from ..spec.mismatch import Mismatch, require_equal
from ..spec.shadow import ShadowedSampler
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import assorted_requests, decode, seeded
from ._examples import greedy
from ._expect import require_different
from ._inputs import Float32s, as_logits, padded
from ._seeds import seed_favouring

CASES = CaseList()

_ROWS, _VOCAB, _WIDTH = 32, 32_000, 32_768
_TILE = Needs(vocab_size=_VOCAB, rows=_ROWS)
# A Tenstorrent tile is stored as faces of 16 rows. These rows are the first and the last of each.
_FACE_EDGES = (0, 15, 16, 31)
_BAND = [4, 3.75, 3.5, 3.25, 3, 2.75, 2.5, 2.25]


def _band_start(row: int) -> int:
    return 1031 * row + 7


def _bands(rows: int = _ROWS) -> Float32s:
    values = np.full((rows, _VOCAB), -32, dtype=np.float32)
    for row in range(rows):
        values[row, _band_start(row) :][: len(_BAND)] = _BAND
    return values


def _logits(trial: Trial, values: Float32s) -> torch.Tensor:
    return padded(as_logits(trial, values), _WIDTH)


def _places_in_bands(
    shadow: ShadowedSampler, settings: dict[int, SamplingParams], logits: torch.Tensor, steps: int
) -> dict[int, list[int]]:
    """Each row's tokens, counted from the start of its band. A row without settings is idle."""
    batch = [Request(row, settings[row]) if row in settings else None for row in range(len(logits))]
    streams = decode(shadow, batch, logits, steps)
    return {row: [token - _band_start(row) for token in streams[row]] for row in settings}


@CASES.add("4.1", "4.5", needs=_TILE)
def one_greedy_row_among_sampling_rows(trial: Trial) -> None:
    _check_odd_row(trial, odd_is_greedy=True)


@CASES.add("4.1", "4.5", needs=_TILE)
def one_sampling_row_among_greedy_rows(trial: Trial) -> None:
    _check_odd_row(trial, odd_is_greedy=False)


def _check_odd_row(trial: Trial, odd_is_greedy: bool) -> None:
    """One row, the odd one out, is greedy while the others draw, or the other way round."""
    shadow, logits = trial.open(_VOCAB, _ROWS, exact=True), _logits(trial, _bands())
    rows = range(_ROWS) if trial.profile == "full" else _FACE_EDGES
    for odd in (None, *_FACE_EDGES):
        is_greedy = {row: (row == odd) == odd_is_greedy for row in rows}
        # Every seed favours the last of its band, which a greedy row must ignore.
        settings = {
            row: SamplingParams(
                temperature=int(not is_greedy[row]), seed=seed_favouring(_band_start(row) + 7)
            )
            for row in rows
        }
        right = {row: [0 if is_greedy[row] else 7] for row in rows}
        places = _places_in_bands(shadow, settings, logits, steps=1)
        require_equal("4.5", f"places in the bands (the odd row is {odd})", places, right)


@CASES.add("2.4", "2.5", "4.5", needs=_TILE)
def penalties_act_on_their_own_rows(trial: Trial) -> None:
    shadow, logits = trial.open(_VOCAB, _ROWS, exact=True), _logits(trial, _bands())
    penalties: list[tuple[dict[str, Any], list[int]]] = [
        ({"repetition_penalty": 1.1}, [0, 1, 0, 0]),
        ({"presence_penalty": 0.375}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.1875}, [0, 0, 1, 0]),
        ({"frequency_penalty": 1}, [0, 1, 2, 3]),
    ]
    if trial.profile == "full":
        layouts = [dict.fromkeys(range(0, _ROWS, 2), penalty) for penalty in penalties]
    else:
        layouts = [dict(zip((0, 14, 16, 30), penalties, strict=True))]
    for layout in layouts:
        plain_rows = range(1, _ROWS, 2) if trial.profile == "full" else (15, 31)
        layout |= dict.fromkeys(plain_rows, ({}, [0, 0, 0, 0]))
        settings = {row: greedy(**params) for row, (params, _) in layout.items()}
        right = {row: places for row, (_, places) in layout.items()}
        require_equal("2.5", "places in the bands", _places_in_bands(shadow, settings, logits, 4), right)


@CASES.add("2.4", "2.5", needs=Needs(vocab_size=_VOCAB, rows=4))
def negative_penalties_attract(trial: Trial) -> None:
    shadow = trial.open(_VOCAB, 4, exact=True)
    settings = [
        greedy(presence_penalty=-2),
        greedy(),
        greedy(frequency_penalty=-2),
        greedy(repetition_penalty=0.5),
    ]
    batch = [Request(row, params, output=[_band_start(row) + 7]) for row, params in enumerate(settings)]
    right = [[_band_start(row) + place] for row, place in enumerate([7, 0, 7, 7])]
    require_equal("2.5", "tokens", decode(shadow, batch, _logits(trial, _bands(4)), steps=1), right)


def _flat_streams(trial: Trial, shadow: ShadowedSampler, seeds: Sequence[int | None]) -> list[list[int]]:
    """Draws from equal logits over the whole vocabulary, so two streams agree by chance once in 10^9."""
    logits = _logits(trial, np.zeros((len(seeds), _VOCAB), dtype=np.float32))
    return decode(shadow, seeded(seeds), logits, steps=8 if trial.profile == "full" else 2)


@CASES.add("1", "4.3", needs=Needs(vocab_size=_VOCAB, rows=3))
def seeds_replay_and_differ(trial: Trial) -> None:
    shadow = trial.open(_VOCAB, 3, exact=True)
    streams = _flat_streams(trial, shadow, [0, 1, -2])
    require_equal("1", "number of distinct streams", len(set(map(tuple, streams))), 3)
    require_equal("1", "tokens of a second run", _flat_streams(trial, shadow, [0, 1, -2]), streams)


@CASES.add("1", needs=Needs(vocab_size=_VOCAB, rows=2))
def unseeded_requests_vary(trial: Trial) -> None:
    shadow = trial.open(_VOCAB, 2)
    first, second = (_flat_streams(trial, shadow, [None, -1]) for _ in range(2))
    require_different("1", "tokens of two unseeded rows", *first)
    require_different("1", "unseeded tokens at two steps", *list(zip(*first, strict=True))[:2])
    for row in range(2):
        require_different("1", f"tokens of unseeded row {row} in two runs", first[row], second[row])


@CASES.add("4.5", needs=Needs(vocab_size=_VOCAB, rows=2))
def salted_seeds_differ_and_replay(trial: Trial) -> None:
    shadow = trial.open(_VOCAB, 2, exact=True, salt_duplicate_seeds=True)
    streams = _flat_streams(trial, shadow, [21, 21])
    require_different("4.5", "tokens of equal seeds, salted", *streams)
    require_equal("4.5", "tokens of a second run", _flat_streams(trial, shadow, [21, 21]), streams)


@CASES.add("4.5", needs=_TILE)
def every_kind_of_row_in_batches_of_1_2_16_and_32(trial: Trial) -> None:
    shadow, values = trial.open(_VOCAB, _ROWS), _bands()
    requests, logits = assorted_requests(values, trial.seed), _logits(trial, values)
    steps = 4 if trial.profile == "full" else 1
    whole = decode(shadow, requests, logits, steps)
    for row, stream in enumerate(whole):
        if not all(0 <= token - _band_start(row) < len(_BAND) for token in stream):
            raise Mismatch("4.5", f"tokens of row {row}", stream, f"the band from {_band_start(row)}")
    for size in (1, 2, 16):
        part = decode(shadow, requests[-size:], logits[-size:], steps)
        require_equal("4.5", f"tokens in a batch of {size}", part, whole[-size:])

"""Packs a plan into the words that it changes, laid out as `_kernels/layout.py` describes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import triton.language as tl
from numpy.typing import ArrayLike, NDArray

from sampling_core import BackendConfig, History, Settings, StepPlan

from ._kernels import layout
from ._kernels.numerics import FLOAT_MAX

Writes = Iterator[tuple[NDArray[np.int64], ArrayLike]]
"""Pairs of places in a slot, and the words for them."""


@dataclass(frozen=True)
class Geometry:
    """Sizes in int32 words. The backend's memory is all slots, each row's slot number, then scratch space."""

    pitch: int
    slot_size: int
    row_slots_start: int
    scratch_start: int
    scratch_size: int
    """Of a step's row. A position in speculation takes `pitch` more."""

    @classmethod
    def of(cls, config: BackendConfig) -> "Geometry":
        pitch = _round_up(math.ceil(config.vocab_size / layout.CHUNK.value), layout.BLOCK_CHUNKS.value)
        size = layout.ARRAYS.value + pitch * layout.BIAS_VALUES.value + _round_up(config.max_biased_ids, 32)
        slots_end = size * config.max_requests
        scratch_size = layout.SUMMARIES.value + pitch * layout.PENDING_ALLOWED.value
        return cls(pitch, size, slots_end, slots_end + _round_up(config.max_rows, 32), scratch_size)

    def start(self, array: int) -> int:
        return int(layout.ARRAYS.value + self.pitch * array)


def has_moving_bans(settings: Settings) -> bool:
    return bool(len(settings.stop_ids) or settings.bad_words)


def pack(
    plan: StepPlan, stale_rows: int, config: BackendConfig, geometry: Geometry
) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Places in the backend's memory, and their new words. The first `stale_rows` rows are rewritten too."""
    row_slots = plan.slots + (-1,) * (stale_rows - len(plan.slots))
    writes = [_run(geometry.row_slots_start, row_slots)]
    for slot, history in plan.histories.items():
        writes += [(slot * geometry.slot_size + at, words) for at, words in _history(history, geometry)]
    for slot, settings in plan.settings.items():
        changes = _settings(settings, config, geometry)
        writes += [(slot * geometry.slot_size + at, words) for at, words in changes]
    return (
        np.concatenate([places for places, _ in writes], dtype=np.int64),
        np.concatenate([np.asarray(words).astype(np.int32, copy=False) for _, words in writes]),
    )


def _history(history: History, geometry: Geometry) -> Writes:
    """Only what is not zero: the slot's counts are cleared first."""
    yield _header(
        (layout.SEED_LOW, history.seed % 2**32),
        (layout.SEED_HIGH, history.seed >> 32),
        (layout.PROMPT_LENGTH, history.prompt_length),
        (layout.OUTPUT_LENGTH, history.output_length),
    )
    recent = np.arange(history.output_length - len(history.tail), history.output_length, dtype=np.int64)
    yield layout.TAIL.value + recent % layout.TAIL_LENGTH.value, history.tail
    seen = np.union1d(history.prompt_ids, history.output_ids).astype(np.int64)
    counts = np.zeros(len(seen), dtype=np.int32)
    counts[np.searchsorted(seen, history.prompt_ids)] = 1
    counts[np.searchsorted(seen, history.output_ids)] += 2 * history.output_counts
    yield geometry.start(layout.COUNTS.value) + seen, counts
    chunks, words = _bit_words(seen)
    yield geometry.start(layout.SEEN.value) + chunks, words


def _settings(settings: Settings, config: BackendConfig, geometry: Geometry) -> Writes:
    """Tables that the flags leave unread are not written."""
    log_min_p = math.log(settings.min_p) if settings.min_p else -math.inf
    yield _header(
        (layout.FLAGS, _flags(settings, config)),
        (layout.SCALE, _bits(2 / settings.temperature)),
        (layout.TOP_K, settings.top_k),
        (layout.TOP_P_CUT, _bits(settings.top_p_cut)),
        (layout.LOG_MIN_P, _bits(log_min_p)),
        (layout.MIN_P_HALF_GAP, _bits(max(log_min_p * settings.temperature / 2, -FLOAT_MAX.value))),
        (layout.REPETITION, _bits(settings.repetition_penalty)),
        (layout.FREQUENCY, _bits(settings.frequency_penalty)),
        (layout.PRESENCE, _bits(settings.presence_penalty)),
        (layout.LOGPROBS, -1 if settings.logprobs is None else settings.logprobs),
        (layout.MIN_TOKENS, settings.min_tokens),
        (layout.STOP_ID_COUNT, len(settings.stop_ids)),
        (layout.BAD_WORD_COUNT, len(settings.bad_words)),
    )
    if settings.allowed is not None:
        yield _run(geometry.start(layout.ALLOWED.value), settings.allowed)
    elif has_moving_bans(settings):
        yield _run(geometry.start(layout.ALLOWED.value), np.full(geometry.pitch, -1))
    if has_moving_bans(settings):
        yield _run(layout.STOP_IDS.value, settings.stop_ids)
        padded = [(-1,) * (config.max_bad_word_length - len(word)) + word for word in settings.bad_words]
        yield _run(layout.BAD_WORDS.value, np.ravel(padded))
    if len(settings.bias_ids):
        chunks, words = _bit_words(settings.bias_ids.astype(np.int64))
        has_bias = np.zeros(geometry.pitch, dtype=np.int64)
        has_bias[chunks] = words
        yield _run(geometry.start(layout.HAS_BIAS.value), has_bias)
        starts = np.searchsorted(settings.bias_ids, chunks * layout.CHUNK.value)
        yield geometry.start(layout.BIAS_START.value) + chunks, starts
        yield _run(geometry.start(layout.BIAS_VALUES.value), settings.bias_values.view(np.int32))


def _flags(settings: Settings, config: BackendConfig) -> int:
    conventions = config.conventions
    penalties = (settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty)
    reports = settings.logprobs is not None
    if settings.top_p_cut < 1:
        needs_row_weight = not settings.min_p or conventions.min_p_after_top_p
    else:
        needs_row_weight = reports and config.processed_logprobs and not settings.min_p
    is_listed = settings.greedy or 0 < settings.top_k <= layout.MOST_LISTED.value
    rises = penalties[0] < 1 or min(penalties[1:]) < 0 or bool((settings.bias_values > 0).any())
    lowers = not rises and (penalties != (1, 0, 0) or len(settings.bias_ids) > 0)
    switches = (
        (layout.PENALISED, penalties != (1, 0, 0)),
        (layout.COUNTS_PENALISED, penalties[1:] != (0, 0)),
        (layout.BIASED, len(settings.bias_ids) > 0),
        (layout.BANS, settings.allowed is not None or has_moving_bans(settings)),
        (layout.MOVING_BANS, has_moving_bans(settings)),
        (layout.GREEDY, settings.greedy),
        (layout.RISES, rises),
        (layout.BOUNDS, lowers and is_listed and not (reports and config.processed_logprobs)),
        (layout.SCAN_NOISE, not is_listed),
        (layout.SCAN_WEIGHTS, needs_row_weight and not settings.top_k),
        (layout.SCAN_RAW, reports and not config.processed_logprobs),
        (layout.REPETITION_AFTER_COUNTS, conventions.repetition_after_counts),
        (layout.BIAS_AFTER_PENALTIES, conventions.bias_after_penalties),
        (layout.MIN_P_AFTER_TOP_P, conventions.min_p_after_top_p),
    )
    return sum(flag.value for flag, is_on in switches if is_on)


def _header(*fields: tuple[tl.constexpr, int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    places, words = np.array([(place.value, word) for place, word in fields], dtype=np.int64).T
    return places, words


def _run(start: int, words: ArrayLike) -> tuple[NDArray[np.int64], ArrayLike]:
    return np.arange(start, start + np.size(words), dtype=np.int64), words


def _bit_words(ascending_ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The chunks that hold these ids, and each one's word of a bitset."""
    chunks, firsts = np.unique(ascending_ids >> 5, return_index=True)
    return chunks, np.add.reduceat(1 << (ascending_ids & 31), firsts)


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step

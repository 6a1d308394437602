"""The backend's memory on the device, and how a plan becomes the words that change in it.

`_kernels/layout.py` describes a slot and a row's scratch space.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import triton.language as tl
from numpy.typing import ArrayLike, NDArray

from sampling_core.backend import BackendConfig, History, Settings, StepPlan

from ._kernels import layout
from ._kernels.arguments import Scratch, Slots, Upload
from ._kernels.numerics import FLOAT_MAX

Writes = Iterator[tuple[NDArray[np.int64], ArrayLike]]
"""Pairs of places in a slot, and the words for them."""


@dataclass(frozen=True)
class Geometry:
    """Sizes in int32 words. The memory holds all slots, each row's slot number, and then scratch space."""

    chunk_count: int
    slot_size: int
    row_slots_start: int
    scratch_start: int
    scratch_size: int
    """For a step's row."""
    position_scratch_size: int
    """For a position in a call with pending tokens, which has PENDING_ALLOWED as well."""

    @classmethod
    def of(cls, config: BackendConfig) -> "Geometry":
        chunk_count = _round_up(math.ceil(config.vocab_size / layout.CHUNK.value), layout.BLOCK_CHUNKS.value)
        biases_start = layout.ARRAYS.value + chunk_count * layout.BIAS_VALUES.value
        slot_size = biases_start + _round_up(config.max_biased_ids, 32)
        slots_end = slot_size * config.max_requests
        scratch_size = layout.SCRATCH_ARRAYS.value + chunk_count * layout.PENDING_ALLOWED.value
        return cls(
            chunk_count=chunk_count,
            slot_size=slot_size,
            row_slots_start=slots_end,
            scratch_start=slots_end + _round_up(config.max_rows, 32),
            scratch_size=scratch_size,
            position_scratch_size=scratch_size + chunk_count,
        )

    def array_start(self, array: tl.constexpr) -> int:
        return int(layout.ARRAYS.value + self.chunk_count * array.value)


class State:
    """One allocation, made once, so that a recorded step finds every later request in the same place."""

    def __init__(self, config: BackendConfig, device: torch.device) -> None:
        self._config = config
        self.device = device
        self.geometry = geometry = Geometry.of(config)
        # Uploads and scans write whatever a kernel reads, so only the rows' slot numbers need a first value.
        words = geometry.scratch_start + config.max_requests * geometry.scratch_size
        memory = torch.empty(words, dtype=torch.int32, device=device)
        self.slots = Slots(
            start=memory,
            row_slots=memory[geometry.row_slots_start : geometry.scratch_start].fill_(-1),
            max_rows=config.max_rows,
            slot_size=geometry.slot_size,
            chunk_count=geometry.chunk_count,
            vocab_size=config.vocab_size,
        )
        self.scratch = Scratch(start=memory[geometry.scratch_start :], size=geometry.scratch_size)
        self._planned_rows = 0

    def idle_row(self, row: int) -> None:
        self.slots.row_slots[row].fill_(-1)

    def upload(self, plan: StepPlan) -> Upload:
        """Send a plan to the device in one copy. `Launcher.write_upload` then puts its words in place."""
        places, words = self._changed_words(plan)
        admitted = list(plan.histories)
        with_moving_bans = [slot for slot, settings in plan.settings.items() if settings.has_moving_bans]
        sizes = [len(admitted), len(with_moving_bans), len(places), len(words)]
        # torch keeps a pinned buffer out of use until the stream has copied it.
        staged = torch.empty(
            sum(sizes), dtype=torch.int64, device="cpu", pin_memory=self.device.type == "cuda"
        )
        np.concatenate([admitted, with_moving_bans, places, words], out=staged.numpy(), casting="unsafe")
        sent = staged.to(self.device, non_blocking=True).split_with_sizes(sizes)
        self._planned_rows = len(plan.slots)
        return Upload(
            admitted=sent[0], with_moving_bans=sent[1], places=sent[2], words=sent[3], word_count=len(words)
        )

    def _changed_words(self, plan: StepPlan) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Places in the memory, and their new words. Rows that only the last plan had become idle."""
        geometry = self.geometry
        row_slots = plan.slots + (-1,) * (self._planned_rows - len(plan.slots))
        writes = [_consecutive(geometry.row_slots_start, row_slots)]
        for slot, history in plan.histories.items():
            changes = _history_words(history, geometry)
            writes += [(slot * geometry.slot_size + at, words) for at, words in changes]
        for slot, settings in plan.settings.items():
            changes = _settings_words(settings, self._config, geometry)
            writes += [(slot * geometry.slot_size + at, words) for at, words in changes]
        return (
            np.concatenate([places for places, _ in writes], dtype=np.int64),
            np.concatenate([np.asarray(words).astype(np.int32, copy=False) for _, words in writes]),
        )


def _history_words(history: History, geometry: Geometry) -> Writes:
    """Counts of zero are left out, since `clear_histories` has written those."""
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
    yield geometry.array_start(layout.COUNTS) + seen, counts
    chunks, words = _bit_words(seen)
    yield geometry.array_start(layout.SEEN) + chunks, words


def _settings_words(settings: Settings, config: BackendConfig, geometry: Geometry) -> Writes:
    """Tables that the flags leave unread are not written."""
    log_min_p = math.log(settings.min_p) if settings.min_p else -math.inf
    yield _header(
        (layout.FLAGS, _flags(settings, config)),
        (layout.SCALE, _float_bits(2 / settings.temperature)),
        (layout.TOP_K, settings.top_k),
        (layout.TOP_P_CUT, _float_bits(settings.top_p_cut)),
        (layout.LOG_MIN_P, _float_bits(log_min_p)),
        (layout.MIN_P_HALF_GAP, _float_bits(max(log_min_p * settings.temperature / 2, -FLOAT_MAX.value))),
        (layout.REPETITION, _float_bits(settings.repetition_penalty)),
        (layout.FREQUENCY, _float_bits(settings.frequency_penalty)),
        (layout.PRESENCE, _float_bits(settings.presence_penalty)),
        (layout.LOGPROBS, -1 if settings.logprobs is None else settings.logprobs),
        (layout.MIN_TOKENS, settings.min_tokens),
        (layout.STOP_ID_COUNT, len(settings.stop_ids)),
        (layout.BAD_WORD_COUNT, len(settings.bad_words)),
    )
    if settings.allowed is not None:
        yield _consecutive(geometry.array_start(layout.ALLOWED), settings.allowed)
    elif settings.has_moving_bans:
        yield _consecutive(geometry.array_start(layout.ALLOWED), np.full(geometry.chunk_count, -1))
    if settings.has_moving_bans:
        yield _consecutive(layout.STOP_IDS.value, settings.stop_ids)
        padded = [(-1,) * (config.max_bad_word_length - len(word)) + word for word in settings.bad_words]
        yield _consecutive(layout.BAD_WORDS.value, np.ravel(padded))
    if settings.has_biases:
        chunks, words = _bit_words(settings.bias_ids.astype(np.int64))
        has_bias = np.zeros(geometry.chunk_count, dtype=np.int64)
        has_bias[chunks] = words
        yield _consecutive(geometry.array_start(layout.HAS_BIAS), has_bias)
        starts = np.searchsorted(settings.bias_ids, chunks * layout.CHUNK.value)
        yield geometry.array_start(layout.BIAS_START) + chunks, starts
        yield _consecutive(geometry.array_start(layout.BIAS_VALUES), settings.bias_values.view(np.int32))


def _flags(settings: Settings, config: BackendConfig) -> int:
    conventions = config.conventions
    draws_among_candidates = settings.keeps_at_most(layout.MAX_GATHERED_K.value)
    only_lowers_logits = (settings.has_penalties or settings.has_biases) and not settings.may_raise_logits
    # Processed logprobs weigh chunks against their best logits, for which upper bounds will not do.
    reports_processed = settings.logprobs is not None and config.processed_logprobs
    switches = (
        (layout.PENALTIES, settings.has_penalties),
        (layout.COUNT_PENALTIES, settings.has_count_penalties),
        (layout.BIASES, settings.has_biases),
        (layout.BANS, settings.has_bans),
        (layout.MOVING_BANS, settings.has_moving_bans),
        (layout.GREEDY, settings.greedy),
        (layout.MAY_RAISE_LOGITS, settings.may_raise_logits),
        (layout.UPPER_BOUNDS, only_lowers_logits and draws_among_candidates and not reports_processed),
        (layout.SCAN_SCORES, not draws_among_candidates),
        (layout.SCAN_WEIGHTS, settings.needs_row_weight(config)),
        (layout.SCAN_RAW, settings.needs_raw_logprobs(config)),
        (layout.REPETITION_AFTER_COUNTS, conventions.repetition_after_counts),
        (layout.BIAS_AFTER_PENALTIES, conventions.bias_after_penalties),
        (layout.MIN_P_AFTER_TOP_P, conventions.min_p_after_top_p),
    )
    return sum(flag.value for flag, is_on in switches if is_on)


def _header(*fields: tuple[tl.constexpr, int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    places, words = np.array([(place.value, word) for place, word in fields], dtype=np.int64).T
    return places, words


def _consecutive(start: int, words: ArrayLike) -> tuple[NDArray[np.int64], ArrayLike]:
    return np.arange(start, start + np.size(words), dtype=np.int64), words


def _bit_words(ascending_ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The chunks that hold these ids, and each one's word of a bitset."""
    chunks, firsts = np.unique(ascending_ids >> 5, return_index=True)
    return chunks, np.add.reduceat(1 << (ascending_ids & 31), firsts)


def _float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step

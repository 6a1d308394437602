"""Packs a plan into the one copy that takes it to the device. `_kernels/upload.py` unpacks it there.

A server waits for this at every admission, so tokens are sent as they are and counted on the device.
"""

import math
import struct
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from sampling_core.backend import BackendConfig, Settings, StepPlan, TokenHistory

from ._kernels import layout
from ._kernels.arguments import Upload
from ._kernels.numerics import FLOAT_MAX
from ._kernels.upload import Tokens, Write
from ._state import State

# The slot's header in the order of layout.py: from FLAGS on, and from SEED_LOW on.
_SETTINGS_HEADER = struct.Struct("<if i 5f 4i f")
_HISTORY_HEADER = struct.Struct("<Q 2i")
# Every upload begins with these words, which a write can repeat.
_FILLERS = struct.pack("<2i", 0, -1)
_ZEROS, _ONES = 0, 1


class SentPlan(NamedTuple):
    upload: Upload
    writes: list[Write]
    histories: list[Tokens]
    with_moving_bans: list[int]


class Uploader:
    def __init__(self, config: BackendConfig, state: State) -> None:
        self._config, self._geometry, self._device = config, state.geometry, state.device
        conventions = config.conventions
        self._shared_flags = (
            layout.ADMITTED.value
            | layout.REPETITION_AFTER_COUNTS.value * conventions.repetition_after_counts
            | layout.BIAS_AFTER_PENALTIES.value * conventions.bias_after_penalties
            | layout.MIN_P_AFTER_TOP_P.value * conventions.min_p_after_top_p
        )
        self._planned_rows = 0

    def send(self, plan: StepPlan) -> SentPlan:
        """Start the copy. `Launcher.write_plan` then puts its words in place."""
        packer, geometry = _Packer(), self._geometry
        # Rows that only the last plan had become idle.
        if row_slots := plan.slots + (-1,) * (self._planned_rows - len(plan.slots)):
            packer.write(geometry.row_slots_start, struct.pack(f"<{len(row_slots)}i", *row_slots))
        for slot, history in plan.token_histories.items():
            self._pack_history(packer, slot, history)
        for slot, settings in plan.settings.items():
            self._pack_settings(packer, slot, settings)
        sent = packer.send(self._device)
        self._planned_rows = len(plan.slots)
        return sent

    def _array_start(self, array: tl.constexpr) -> int:
        return int(layout.ARRAYS.value + self._geometry.chunk_count * array.value)

    def _pack_history(self, packer: "_Packer", slot: int, history: TokenHistory) -> None:
        start = slot * self._geometry.slot_size
        prompt_length, output_length = history.prompt.shape[0], history.output.shape[0]
        header = _HISTORY_HEADER.pack(history.seed, prompt_length, output_length)
        packer.write(start + layout.SEED_LOW.value, header)
        # SEEN and COUNTS are neighbours.
        counted_words = self._geometry.chunk_count * (1 + layout.CHUNK.value)
        packer.fill(start + self._array_start(layout.SEEN), counted_words, _ZEROS)
        if prompt_length and self._config.conventions.repetition_sees_prompt:
            packer.count(slot, history.prompt, prompt_length, is_output=False)
        if output_length:
            packer.count(slot, history.output, output_length, is_output=True)

    def _pack_settings(self, packer: "_Packer", slot: int, settings: Settings) -> None:
        """Tables that the flags leave unread are not written."""
        start, chunk_count = slot * self._geometry.slot_size, self._geometry.chunk_count
        flags = self._flags(settings)
        packer.write(start + layout.FLAGS.value, _header(settings, flags))
        if settings.allowed is not None:
            packer.write(start + self._array_start(layout.ALLOWED), settings.allowed.tobytes())
        if flags & layout.MOVING_BANS.value:
            if settings.allowed is None:
                packer.fill(start + self._array_start(layout.ALLOWED), chunk_count, _ONES)
            length = self._config.max_bad_word_length
            padded = [(-1,) * (length - len(word)) + word for word in settings.bad_words]
            packer.write(start + layout.STOP_IDS.value, settings.stop_ids.tobytes())
            packer.write(start + layout.BAD_WORDS.value, np.array(padded, np.int32).tobytes())
            packer.with_moving_bans.append(slot)
        if flags & layout.BIASES.value:
            ids = settings.bias_ids
            has_bias = np.zeros(chunk_count, np.int32)
            np.bitwise_or.at(has_bias, ids >> 5, 1 << (ids & 31))
            biased_in_chunk = np.bincount(ids >> 5, minlength=chunk_count)
            biased_before = (biased_in_chunk.cumsum() - biased_in_chunk).astype(np.int32)
            packer.write(start + self._array_start(layout.HAS_BIAS), has_bias.tobytes())
            packer.write(start + self._array_start(layout.BIAS_START), biased_before.tobytes())
            packer.write(start + self._array_start(layout.BIAS_VALUES), settings.bias_values.tobytes())

    def _flags(self, settings: Settings) -> int:
        config = self._config
        penalties, biases, may_raise = settings.has_penalties, settings.has_biases, settings.may_raise_logits
        draws_among_candidates = settings.keeps_at_most(layout.MAX_GATHERED_K.value)
        # Processed logprobs weigh chunks against their best logits, for which upper bounds will not do.
        reports_processed = settings.logprobs is not None and config.processed_logprobs
        only_lowers_logits = (penalties or biases) and not may_raise
        return int(
            self._shared_flags
            | layout.PENALTIES.value * penalties
            | layout.COUNT_PENALTIES.value * settings.has_count_penalties
            | layout.BIASES.value * biases
            | layout.BANS.value * settings.has_bans
            | layout.MOVING_BANS.value * settings.has_moving_bans
            | layout.GREEDY.value * settings.greedy
            | layout.MAY_RAISE_LOGITS.value * may_raise
            | layout.UPPER_BOUNDS.value
            * (only_lowers_logits and draws_among_candidates and not reports_processed)
            | layout.SCAN_SCORES.value * (not draws_among_candidates)
            | layout.SCAN_WEIGHTS.value * settings.needs_row_weight(config)
            | layout.SCAN_RAW.value * settings.needs_raw_logprobs(config)
        )


def _header(settings: Settings, flags: int) -> bytes:
    log_min_p = math.log(settings.min_p) if settings.min_p else -math.inf
    return _SETTINGS_HEADER.pack(
        flags,
        2 / settings.temperature,
        settings.top_k,
        settings.top_p_cut,
        log_min_p,
        settings.repetition_penalty,
        settings.frequency_penalty,
        settings.presence_penalty,
        -1 if settings.logprobs is None else settings.logprobs,
        settings.min_tokens,
        len(settings.stop_ids),
        len(settings.bad_words),
        max(log_min_p * settings.temperature / 2, -FLOAT_MAX.value),
    )


class _Packer:
    """Collects the words and the tables of one upload."""

    def __init__(self) -> None:
        self._bytes = bytearray(_FILLERS)
        self._writes: list[Write] = []
        self._histories: list[Tokens] = []
        self.with_moving_bans: list[int] = []

    def write(self, target: int, words: bytes) -> None:
        if words:
            self._writes.append(Write(target, len(words) // 4, self._add(words), 1))

    def fill(self, target: int, length: int, filler: int) -> None:
        self._writes.append(Write(target, length, filler, 0))

    def count(self, slot: int, ids: Any, length: int, is_output: bool) -> None:
        if isinstance(ids, np.ndarray):
            entry = Tokens(slot, is_output, length, 0, self._add(ids.tobytes()), 1, 1)
        else:
            entry = Tokens(slot, is_output, length, ids.data_ptr(), 0, ids.stride(0), ids.itemsize // 4)
        self._histories.append(entry)

    def send(self, device: torch.device) -> SentPlan:
        self._bytes += bytes(len(self._bytes) % 8)  # The tables' int64s must be aligned.
        tables = [*chain(*self._writes)], [*chain(*self._histories)], self.with_moving_bans
        starts = [self._add(struct.pack(f"<{len(fields)}q", *fields)) for fields in tables]
        # torch keeps a pinned buffer out of use until the stream has copied it.
        staged = torch.empty(
            len(self._bytes) // 4, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )
        staged.numpy()[:] = np.frombuffer(self._bytes, np.int32)
        upload = Upload(staged.to(device, non_blocking=True), *starts)
        return SentPlan(upload, self._writes, self._histories, self.with_moving_bans)

    def _add(self, words: bytes) -> int:
        """Returns where the words start."""
        start = len(self._bytes) // 4
        self._bytes += words
        return start

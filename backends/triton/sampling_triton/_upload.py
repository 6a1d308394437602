"""Packs a plan into one buffer, which `_kernels/upload.py` unpacks into the slots.

A server waits for this at every admission, so tokens are sent as they are and counted on the device.
"""

import math
import struct
import weakref
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from sampling_core.backend import BackendConfig, Dry, Exchanges, NgramBan, Settings, StepPlan, TokenHistory

from ._kernels import layout
from ._kernels.arguments import Upload
from ._kernels.numerics import FLOAT_MAX
from ._mailbox import Mailbox
from ._state import State

# The slot's header from FLAGS on, in the order of layout.py.
_SETTINGS_HEADER = struct.Struct("<if i 5f 4i f")
# The same from DRY_WINDOW on.
_HISTORY_RULES = struct.Struct("<5i")
# The entries of the tables, whose fields `_kernels/upload.py` names.
_WRITE = struct.Struct("<3q")
_CHANGE = struct.Struct("<4qQq 5q 5q")
_SLOT = struct.Struct("<q")

_NO_DRY = Dry(multiplier=0, base=1, allowed_length=layout.BANNED.value, window=0, breakers=None)
_NO_NGRAM_BAN = NgramBan(size=1, window=0, exempt=None)
_NO_IDS = np.empty(0, np.int32)
_NO_HISTORY = TokenHistory(0, _NO_IDS, _NO_IDS)

_Pieces = list[tuple[int, bytes]]
"""Places in a slot, each with the words that start there."""


class SentPlan(NamedTuple):
    upload: Upload
    entry_count: int
    """Of writes and changes together."""
    slots_with_moving_bans: int


class Uploader:
    def __init__(self, config: BackendConfig, state: State) -> None:
        self._config, self._geometry, self._mailbox = config, state.geometry, Mailbox(state.device)
        # Most requests share their settings with others, so each is turned into words only once.
        self._pieces: weakref.WeakKeyDictionary[Settings, _Pieces] = weakref.WeakKeyDictionary()
        self._planned_rows = 0

    def send(self, plan: StepPlan) -> SentPlan:
        """Post the plan. `Launcher.write_plan` then puts its words in place."""
        packer, geometry = _Packer(), self._geometry
        # Rows that only the last plan had become idle.
        if row_slots := plan.slots + (-1,) * (self._planned_rows - len(plan.slots)):
            packer.write(geometry.row_slots_start, struct.pack(f"<{len(row_slots)}i", *row_slots))
        counts_prompt = self._config.conventions.repetition_sees_prompt
        for slot, settings in plan.settings.items():
            packer.change_counts(slot, settings, plan.token_histories.get(slot), counts_prompt)
            if (pieces := self._pieces.get(settings)) is None:
                pieces = self._pieces[settings] = self._pieces_of(settings)
            for place, words in pieces:
                packer.write(slot * geometry.slot_size + place, words)
            if settings.has_moving_bans:
                packer.start_moving_bans(slot)
        sent = packer.send(self._mailbox)
        self._planned_rows = len(plan.slots)
        return sent

    def _array_start(self, array: tl.constexpr) -> int:
        return int(layout.ARRAYS.value + self._geometry.chunk_count * array.value)

    def _pieces_of(self, settings: Settings) -> _Pieces:
        """Tables that the flags leave unread are not written."""
        chunk_count, pieces = (
            self._geometry.chunk_count,
            [(layout.FLAGS.value, _header(settings, self._flags(settings)))],
        )
        if settings.has_bans:
            allowed = np.full(chunk_count, -1, np.int32) if settings.allowed is None else settings.allowed
            pieces.append((self._array_start(layout.ALLOWED), allowed.tobytes()))
        if len(settings.stop_ids):
            pieces.append((layout.STOP_IDS.value, settings.stop_ids.tobytes()))
        if settings.bad_words:
            bounds = np.cumsum([0, *map(len, settings.bad_words)], dtype=np.int32)
            pieces.append((layout.BAD_WORD_BOUNDS.value, bounds.tobytes()))
            pieces.append(
                (layout.BAD_WORDS.value, np.concatenate(settings.bad_words, dtype=np.int32).tobytes())
            )
        if settings.has_biases:
            ids, has_bias = settings.bias_ids, np.zeros(chunk_count, np.int32)
            np.bitwise_or.at(has_bias, ids >> 5, 1 << (ids & 31))
            span_starts = np.arange(0, chunk_count, layout.SPAN.value) * layout.CHUNK.value
            table = ids.searchsorted(span_starts).astype(np.int32).tobytes() + settings.bias_values.tobytes()
            pieces.append((self._array_start(layout.HAS_BIAS), has_bias.tobytes()))
            pieces.append((self._geometry.biases_start, table))
        if self._config.shard is not None and settings.dry is not None and settings.dry.breakers is not None:
            pieces.append((self._geometry.breakers_start, settings.dry.breakers.tobytes()))
        if settings.has_repeat_rules or settings.thinking_budget is not None:
            pieces += _pieces_of_history_rules(settings)
        return pieces

    def _flags(self, settings: Settings) -> int:
        config, conventions = self._config, self._config.conventions
        dry, ban, repeats = (
            settings.dry or _NO_DRY,
            settings.ngram_ban or _NO_NGRAM_BAN,
            settings.has_repeat_rules,
        )
        penalties, biases, may_raise = (
            settings.has_penalties or repeats,
            settings.has_biases,
            settings.may_raise_logits,
        )
        draws_among_candidates = settings.keeps_at_most(
            layout.MAX_GATHERED_K.value if config.shard is None else Exchanges.candidates
        )
        # Processed logprobs weigh chunks against their best logits, for which upper bounds will not do.
        reports_processed = settings.logprobs is not None and config.processed_logprobs
        only_lowers_logits = (penalties or biases) and not may_raise
        has_filter = settings.top_k or settings.min_p or settings.top_p_cut < 1
        return int(
            layout.ADMITTED.value
            | layout.REPETITION_AFTER_COUNTS.value * conventions.repetition_after_counts
            | layout.BIAS_AFTER_PENALTIES.value * conventions.bias_after_penalties
            | layout.MIN_P_AFTER_TOP_P.value * conventions.min_p_after_top_p
            | layout.PENALTIES.value * penalties
            | layout.COUNT_PENALTIES.value * settings.has_count_penalties
            | layout.BIASES.value * biases
            | layout.BANS.value * settings.has_bans
            | layout.MOVING_BANS.value * settings.has_moving_bans
            | layout.REPEATS.value * repeats
            | layout.BREAKERS.value * (dry.breakers is not None)
            | layout.NGRAM_BAN.value * (ban.window > 0)
            | layout.EXEMPTIONS.value * (ban.exempt is not None)
            | layout.BUDGET.value * (settings.thinking_budget is not None)
            | layout.GREEDY.value * settings.greedy
            | layout.UNFILTERED.value * (not (settings.greedy or has_filter))
            | layout.MAY_RAISE_LOGITS.value * may_raise
            | layout.UPPER_BOUNDS.value
            * (only_lowers_logits and draws_among_candidates and not reports_processed)
            | layout.SCAN_SCORES.value * (not draws_among_candidates)
            | layout.SCAN_WEIGHTS.value * settings.needs_row_weight(config)
            | layout.SCAN_RAW.value * settings.needs_raw_logprobs(config)
        )


def _pieces_of_history_rules(settings: Settings) -> _Pieces:
    """Those of 2.7, 2.8 and 2.10."""
    dry, ban = settings.dry or _NO_DRY, settings.ngram_ban or _NO_NGRAM_BAN
    rules = dry.window, dry.allowed_length, ban.window, ban.size, settings.thinking_budget or 0
    halves = np.append(np.minimum(dry.losses / 2, FLOAT_MAX.value), np.inf)
    with np.errstate(under="ignore"):
        return [
            (layout.DRY_WINDOW.value, _HISTORY_RULES.pack(*rules)),
            (layout.HALF_LOSSES.value, halves.astype(np.float32).tobytes()),
        ]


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
    """Collects the words and the tables of one plan."""

    def __init__(self) -> None:
        self._words = bytearray()
        self._writes: list[bytes] = []
        self._changes: list[bytes] = []
        self._with_moving_bans: list[bytes] = []

    def write(self, target: int, words: bytes) -> None:
        self._writes.append(_WRITE.pack(target, len(words) // 4, self._add(words)))

    def change_counts(
        self, slot: int, settings: Settings, history: TokenHistory | None, counts_prompt: bool
    ) -> None:
        breakers, exempt = (settings.dry or _NO_DRY).breakers, (settings.ngram_ban or _NO_NGRAM_BAN).exempt
        if history is None and breakers is None and exempt is None:
            return
        seed, prompt, output = history or _NO_HISTORY
        roles = self._bitset(breakers), self._bitset(exempt)
        tokens = *self._tokens(prompt), *self._tokens(output)
        self._changes.append(_CHANGE.pack(slot, *roles, history is not None, seed, counts_prompt, *tokens))

    def start_moving_bans(self, slot: int) -> None:
        self._with_moving_bans.append(_SLOT.pack(slot))

    def send(self, mailbox: Mailbox) -> SentPlan:
        self._words += bytes(len(self._words) % 8)  # The tables' int64s must be aligned.
        tables = self._writes, self._changes, self._with_moving_bans
        starts = [self._add(b"".join(table)) for table in tables]
        upload = Upload._make((*mailbox.post(self._words), *starts, len(self._writes)))
        return SentPlan(upload, len(self._writes) + len(self._changes), len(self._with_moving_bans))

    def _bitset(self, words: NDArray[np.int32] | None) -> int:
        return -1 if words is None else self._add(words.tobytes())

    def _tokens(self, ids: Any) -> tuple[int, ...]:
        if isinstance(ids, np.ndarray):
            return len(ids), 0, self._add(ids.tobytes()), 1, 1
        words = ids.itemsize // 4
        return ids.numel(), ids.data_ptr(), 0, ids.stride()[0] * words, words

    def _add(self, words: bytes) -> int:
        """Returns where the words start."""
        start = len(self._words) // 4
        self._words += words
        return start

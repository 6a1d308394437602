"""The host's side of kernels/layout.hpp: where state lies, and the arguments that kernels take."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sampling_core import BackendConfig

CHUNK = 32
GROUP = 512
NONE = 2**32 - 1
SLOT_SHIFT = 8
ROW_TABLE_HEADER = 16
MOST_SORTED = 1024
MOST_CANDIDATES = 64
CANDIDATE_WORDS = 144
MOST_PARTS = 4
BLOCK_WORDS = 32

# Places in a slot, in words.
SETTINGS = 0
PROGRESS = 32
TAIL = 64
STOP_IDS = TAIL + BackendConfig.tail_length
BAD_WORDS = STOP_IDS + BackendConfig.max_stop_ids
_ARRAYS = BAD_WORDS + BackendConfig.max_bad_words * BackendConfig.max_bad_word_length
_SUMMARY_WORDS = 2 * (4 + 2 * GROUP // CHUNK)


class Array(enum.IntEnum):
    ALLOWED = 0
    HAS_BIAS = 1
    BIAS_START = 2
    SEEN = 3
    COUNTS = 4
    BIAS_VALUES = 4 + CHUNK


class Scan(enum.IntFlag):
    ADJUSTS = enum.auto()
    HASHES = enum.auto()
    WEIGHTS = enum.auto()
    RAW = enum.auto()


class Flag(enum.IntFlag):
    REPETITION = enum.auto()
    COUNT_PENALTIES = enum.auto()
    BIASED = enum.auto()
    BANS = enum.auto()
    GREEDY = enum.auto()
    REPETITION_AFTER_COUNTS = enum.auto()
    BIAS_AFTER_PENALTIES = enum.auto()
    MIN_P_AFTER_TOP_P = enum.auto()


class Stage(enum.IntEnum):
    WHOLE = 0
    SUMMARISE = 1
    MERGE = 2


@dataclass(frozen=True)
class Geometry:
    """Sizes on each chip, in words."""

    shard_width: int
    array_pitch: int
    bias_room: int
    summary_groups: int

    @classmethod
    def of(cls, config: BackendConfig, shard_width: int) -> "Geometry":
        columns = min(shard_width, config.vocab_size)
        return cls(
            shard_width=shard_width,
            array_pitch=round_up(math.ceil(columns / CHUNK), BLOCK_WORDS),
            bias_room=round_up(min(config.max_biased_ids, columns), BLOCK_WORDS),
            # For the whole vocabulary, since a chip may be given all shards' logits.
            summary_groups=round_up(math.ceil(config.vocab_size / GROUP), 4),
        )

    def start(self, array: Array) -> int:
        return _ARRAYS + array * self.array_pitch

    @property
    def summaries_start(self) -> int:
        return self.start(Array.BIAS_VALUES) + self.bias_room

    @property
    def shortlists_start(self) -> int:
        return self.summaries_start + self.summary_groups * _SUMMARY_WORDS

    @property
    def slot_size(self) -> int:
        return self.shortlists_start + MOST_PARTS * CANDIDATE_WORDS


class Buffer(NamedTuple):
    address: int = 0
    page_size: int = 0
    in_l1: bool = False


class Tiles(NamedTuple):
    buffer: Buffer = Buffer()
    band_tiles: int = 0
    line_stride: int = 1
    line_offset: int = 0


class Words(NamedTuple):
    buffer: Buffer = Buffer()
    page_stride: int = 0
    page_offset: int = 0
    length: int = 0


class Arguments(NamedTuple):
    """`struct Arguments`, field for field."""

    cores: int = 0
    workers: int = 0
    vocab_size: int = 0
    shard_width: int = 0
    shards: int = 0
    max_rows: int = 0
    max_logprobs: int = 0
    processed_logprobs: bool = False
    array_pitch: int = 0
    max_biased_ids: int = 0
    summaries_offset: int = 0
    summary_groups: int = 0
    shortlists_offset: int = 0
    state: Buffer = Buffer()
    row_table: Buffer = Buffer()
    rows: int = 0
    rows_per_item: int = 0
    item_groups: int = 0
    helped: bool = False
    parts: int = 1
    stage: Stage = Stage.WHOLE
    adjust: bool = False
    commit: bool = False
    keep_nans: bool = False
    logits: Tiles = Tiles()
    raw: Tiles = Tiles()
    adjusted: Tiles = Tiles()
    masked: bool = False
    grammar: Words = Words()
    tokens: Buffer = Buffer()
    status: Buffer = Buffer()
    logprobs: Buffer = Buffer()
    ranks: Buffer = Buffer()
    top_ids: Buffer = Buffer()
    top_logprobs: Buffer = Buffer()
    positions: int = 0
    position: int = 0
    drafts: Buffer = Buffer()
    lengths: Buffer = Buffer()
    own_candidates: Buffer = Buffer()
    all_candidates: Buffer = Buffer()
    appended: Words = Words()
    undo: bool = False
    blocks: Buffer = Buffer()
    block_count: int = 0

    def words(self) -> list[int]:
        return list(_flatten(self))


def _flatten(fields: tuple[Any, ...]) -> Iterator[int]:
    for field in fields:
        if isinstance(field, tuple):
            yield from _flatten(field)
        else:
            yield int(field)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step

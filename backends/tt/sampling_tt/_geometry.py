"""The sizes of a shard and of a slot, which follow from the sampler's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sampling_core.backend import BackendConfig, InvalidParams

from . import _layout as layout
from ._layout import CHUNK, MOST_BLOCK_CHUNKS, PATCH_WORDS, Array, BlockSummary, SummarySet

# A row then has at most MOST_BLOCKS blocks, however large the grid and the vocabulary are.
_MOST_SCANNING_CORES = 256


class Blocks(NamedTuple):
    """How a row's chunks are cut into blocks: so that every core gets as many, and as few as can be."""

    total: int
    chunks: int

    @classmethod
    def of(cls, columns: int, cores: int) -> "Blocks":
        chunks, cores = math.ceil(columns / CHUNK), min(cores, _MOST_SCANNING_CORES)
        blocks_per_core = math.ceil(chunks / (cores * MOST_BLOCK_CHUNKS))
        block_chunks = math.ceil(chunks / (cores * blocks_per_core))
        return cls(math.ceil(chunks / block_chunks), block_chunks)

    @property
    def record_bytes(self) -> int:
        """A write must start at a multiple of 16 bytes."""
        return 4 * (len(BlockSummary._fields) + round_up(self.chunks, 4))


@dataclass(frozen=True)
class Geometry:
    """The same on each chip. Offsets count bytes from the start of a slot."""

    shard_width: int
    """The columns of logits on each chip."""
    array_pitch: int
    """The words of an array that has one for each chunk of the shard."""
    bias_room: int
    """How many biases a slot has room for."""
    breaker_words: int
    """Breakers cover the whole vocabulary, since a repeat may be broken by a token of any shard."""
    repeat_words: int
    ring_length: int
    shard_blocks: Blocks
    vocabulary_blocks: Blocks
    """These differ from the shard's on a mesh, whose chips scan whole rows in `draw`."""

    @classmethod
    def of(cls, config: BackendConfig, shards: int, cores: int) -> "Geometry":
        shard_width = _shard_width(config, shards)
        columns = min(shard_width, config.vocab_size)
        return cls(
            shard_width=shard_width,
            array_pitch=round_up(math.ceil(columns / CHUNK), PATCH_WORDS),
            bias_room=round_up(min(config.max_biased_ids, columns), PATCH_WORDS),
            breaker_words=round_up(math.ceil(config.vocab_size / CHUNK), PATCH_WORDS),
            repeat_words=round_up(layout.FIRST_REPEAT + min(config.history_window, columns), PATCH_WORDS),
            ring_length=round_up(config.recent_length + config.max_pending, PATCH_WORDS),
            shard_blocks=Blocks.of(columns, cores),
            vocabulary_blocks=Blocks.of(config.vocab_size, cores),
        )

    def array_offset(self, array: Array) -> int:
        return layout.ARRAYS_OFFSET + 4 * array * self.array_pitch

    @property
    def bias_starts_offset(self) -> int:
        return self.array_offset(Array.BIAS_VALUES) + 4 * self.bias_room

    @property
    def breakers_offset(self) -> int:
        return self.bias_starts_offset + 4 * round_up(self.array_pitch // layout.BIAS_GROUP, PATCH_WORDS)

    @property
    def repeats_offset(self) -> int:
        return self.breakers_offset + 4 * self.breaker_words

    @property
    def ring_offset(self) -> int:
        return self.repeats_offset + 4 * self.repeat_words

    @property
    def summaries_offset(self) -> int:
        return self.ring_offset + 4 * self.ring_length

    @property
    def summary_set_bytes(self) -> int:
        """A read must start at a multiple of 64 bytes."""
        return round_up(
            max(each.total * each.record_bytes for each in (self.shard_blocks, self.vocabulary_blocks)), 64
        )

    @property
    def shortlists_offset(self) -> int:
        return self.summaries_offset + len(SummarySet) * self.summary_set_bytes

    @property
    def plan_offset(self) -> int:
        return self.shortlists_offset + 4 * layout.MOST_PARTS * layout.CANDIDATE_WORDS

    @property
    def second_header_offset(self) -> int:
        return self.plan_offset + 64

    @property
    def slot_words(self) -> int:
        return (self.second_header_offset + layout.HEADER_BYTES) // 4


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _shard_width(config: BackendConfig, shards: int) -> int:
    width = config.shard_width or round_up(math.ceil(config.vocab_size / shards), CHUNK)
    if width * shards < config.vocab_size:
        raise InvalidParams(
            f"shard_width is {width}, so {shards} shards cannot hold a vocab_size of {config.vocab_size}"
        )
    if shards > 1 and width % CHUNK:
        raise InvalidParams(f"shard_width must be a multiple of {CHUNK}, the width of a tile, got {width}")
    return width if shards > 1 else config.vocab_size

"""The sizes of a shard and of a slot, which follow from the sampler's."""

import math
from dataclasses import dataclass

from sampling_core.backend import BackendConfig, InvalidParams

from . import _layout as layout
from ._layout import BLOCK, CHUNK, PATCH_WORDS, Array


@dataclass(frozen=True)
class Geometry:
    """The same on each chip. Offsets count bytes from the start of a slot."""

    shard_width: int
    """The columns of logits on each chip."""
    array_pitch: int
    """The words of an array that has one for each chunk of the shard."""
    bias_room: int
    """How many biases a slot has room for."""
    summary_blocks: int
    """How many blocks a slot has summaries for: the whole vocabulary's, since logits may be gathered."""

    @classmethod
    def of(cls, config: BackendConfig, shards: int) -> "Geometry":
        shard_width = _shard_width(config, shards)
        columns = min(shard_width, config.vocab_size)
        return cls(
            shard_width=shard_width,
            array_pitch=round_up(math.ceil(columns / CHUNK), PATCH_WORDS),
            bias_room=round_up(min(config.max_biased_ids, columns), PATCH_WORDS),
            # Four block summaries fill 64 bytes, so what follows them is aligned for reading.
            summary_blocks=round_up(math.ceil(config.vocab_size / BLOCK), 4),
        )

    def array_offset(self, array: Array) -> int:
        return layout.ARRAYS_OFFSET + 4 * array * self.array_pitch

    @property
    def summaries_offset(self) -> int:
        return self.array_offset(Array.BIAS_VALUES) + 4 * self.bias_room

    @property
    def shortlists_offset(self) -> int:
        # There are two sets of summaries: of the adjusted logits, and of the raw ones.
        return self.summaries_offset + 2 * 4 * layout.SUMMARY_WORDS * self.summary_blocks

    @property
    def slot_words(self) -> int:
        return self.shortlists_offset // 4 + layout.MOST_PARTS * layout.CANDIDATE_WORDS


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

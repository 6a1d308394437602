"""Everything that the host and the kernels must agree on, written once.

`_declarations.py` turns each public constant, enum and named tuple of this module into C++, which is put in
front of every kernel's source. There `BLOCK_CHUNKS` is `kBlockChunks`, `Flag.GREEDY` is `Flag::kGreedy`, and
a named tuple is a struct with one 32-bit word for each number.
"""

import enum
from typing import Annotated, NamedTuple

from sampling_core.backend import BackendConfig

Signed = Annotated[int, "int32_t"]
"""Every other number is unsigned."""

NONE = 2**32 - 1
"""Stands for a missing token, row or setting."""

TILE = 32
"""A tile has this many rows and columns."""
CHUNK = 32
"""The tokens in one row of a tile, which are also those of one word of a bitset."""
BLOCK_CHUNKS = 16
BLOCK = CHUNK * BLOCK_CHUNKS
"""The tokens that one processor scans at a time."""

MOST_SORTED = 1024
"""Up to this top-k, the kept tokens are sorted into a list. Beyond it, the finish searches for the cutoff."""
MOST_CANDIDATES = 64
"""The longest list of candidates that one core or chip hands to another."""
CANDIDATE_WORDS = 2 * MOST_CANDIDATES + 16
"""The size of such a list: two words for each key, and a few more for its length and status."""
MOST_PARTS = 4
"""The most cores that share the shortlist of one row."""

PATCH_WORDS = 32
"""The host changes a slot in patches of this many words, so each part of a slot starts at a patch."""
PATCH_BYTES = 4 * PATCH_WORDS

TAIL_LENGTH = BackendConfig.tail_length
MAX_STOP_IDS = BackendConfig.max_stop_ids
MAX_BAD_WORDS = BackendConfig.max_bad_words
BAD_WORD_LENGTH = BackendConfig.max_bad_word_length

# A slot is one page of the state tensor. These are the offsets of its parts, in bytes. After the arrays come
# the scan's summaries and the shortlists, at offsets that depend on the vocabulary: see `_geometry.py`.
SETTINGS_OFFSET = 0
PROGRESS_OFFSET = SETTINGS_OFFSET + PATCH_BYTES
TAIL_OFFSET = PROGRESS_OFFSET + PATCH_BYTES
"""The end of the output, as a ring: output token i lies at `i % TAIL_LENGTH`."""
STOP_IDS_OFFSET = TAIL_OFFSET + 4 * TAIL_LENGTH
BAD_WORDS_OFFSET = STOP_IDS_OFFSET + 4 * MAX_STOP_IDS
"""Each bad word is padded in front with NONE, so that its last token always has the same place."""
ARRAYS_OFFSET = BAD_WORDS_OFFSET + 4 * MAX_BAD_WORDS * BAD_WORD_LENGTH


class Array(enum.IntEnum):
    """A slot's arrays, by where they start, in units of `array_pitch` words. They cover this chip's shard."""

    ALLOWED = 0
    """A bit for each token, which is 0 while the token is banned."""
    HAS_BIAS = 1
    """A bit for each token."""
    BIAS_START = 2
    """For each chunk, how many biased tokens come before it."""
    SEEN = 3
    """A bit for each token of the prompt or the output."""
    COUNTS = 4
    """For each token, twice its count in the output, plus 1 if it is in the prompt.

    The counts of a chunk with no SEEN bit are left over from earlier requests, and are never read.
    """
    BIAS_VALUES = 4 + CHUNK
    """The float32 biases, in the order of their tokens."""


class Flag(enum.IntFlag):
    """What applies to a request. The last three are the switches of section 9."""

    REPETITION = enum.auto()
    COUNT_PENALTIES = enum.auto()
    BIASED = enum.auto()
    BANS = enum.auto()
    GREEDY = enum.auto()
    REPETITION_AFTER_COUNTS = enum.auto()
    BIAS_AFTER_PENALTIES = enum.auto()
    MIN_P_AFTER_TOP_P = enum.auto()


class Factor(NamedTuple):
    """`mantissa * 2^exponent`, where the mantissa's top bit is set."""

    mantissa: int
    exponent: Signed


class Real(NamedTuple):
    """`mantissa * 2^exponent`, where the mantissa is 0 or has 30 bits. `real.hpp` has the arithmetic."""

    mantissa: Signed
    exponent: Signed


ZERO_EXPONENT = -1024
"""The exponent of a `Real` that is 0. It is the lowest, so a sum takes its scale from the other term."""


class SlotSettings(NamedTuple):
    """A request's parameters, in forms that need no floating-point unit."""

    flags: Flag
    top_k: int
    """0 is off."""
    top_p_cut: Factor
    """A mantissa of 0 is off."""
    min_p_depth: int
    """`-log2(min_p)`, with 24 bits of fraction. NONE is off."""
    log_weight_scale: Factor
    """`log2(e) / temperature`."""
    inverse_temperature: Real
    repetition: Real
    inverse_repetition: Real
    frequency: Real
    presence: Real
    logprobs: int
    """The length of the top-n list. NONE if the request wants no logprobs."""
    min_tokens: int
    stop_id_count: int
    bad_word_count: int


class Progress(NamedTuple):
    """What decides a request's noise (4.3, 4.4). The kernels advance `output_length`."""

    seed_low: int
    seed_high: int
    prompt_length: int
    output_length: int


class BlockSummary(NamedTuple):
    """What the scan finds out about one block of a row."""

    best: int
    """The highest logit, as an `Order` (see `keys.hpp`)."""
    has_nan: bool
    weight: int
    """The sum of the tokens' weights relative to `best`, with 22 bits of fraction."""
    least_hash: int


SUMMARY_WORDS = len(BlockSummary._fields) + 2 * BLOCK_CHUNKS
"""The room for one block's summaries: its own, and the best logit and least hash of each of its chunks."""

# The row table has a header, whose first word is the number of this chip's shard, and then an entry for each
# row: `slot << SLOT_SHIFT | ScanMode`, or NONE if the row is idle.
ROW_TABLE_HEADER = 16
SLOT_SHIFT = 8


class ScanMode(enum.IntFlag):
    """What the scan must work out for a row, beyond each chunk's best raw logit."""

    ADJUSTS = enum.auto()
    """Summarise the adjusted logits. Without this, the raw ones serve as upper bounds on them."""
    HASHES = enum.auto()
    """Find each chunk's least hash, which bounds its noise."""
    WEIGHTS = enum.auto()
    """Sum each block's weights."""
    RAW = enum.auto()
    """Summarise and weigh the raw logits as well, for raw logprobs."""


class TokenScope(enum.IntEnum):
    """Which of a row's tokens a launch works on."""

    VOCABULARY = 0
    """All of them: there is one chip, or the logits were gathered. The finish draws."""
    OWN_SHARD = 1
    """Those of this chip's shard. The finish only writes out their candidates."""
    CANDIDATES = 2
    """The candidates that all shards wrote. The finish draws among them."""


class Buffer(NamedTuple):
    """An interleaved tensor. A page is one tile, or one row if the tensor is row-major."""

    address: int = 0
    page_size: int = 0
    """0 if the tensor is absent."""
    in_l1: bool = False


class Tiles(NamedTuple):
    """Tiled logits. Row r of the batch is line `r * line_stride + line_offset` of the tensor."""

    buffer: Buffer = Buffer()
    band_tiles: int = 0
    """The number of tiles in a band, which is 32 lines over the tensor's whole width."""
    line_stride: int = 1
    line_offset: int = 0


class Words(NamedTuple):
    """Row-major integers. Row r of the batch has `length` words in page `r * page_stride + page_offset`."""

    buffer: Buffer = Buffer()
    page_stride: int = 0
    page_offset: int = 0
    length: int = 0


class Arguments(NamedTuple):
    """The arguments of a launch. Every kernel takes the same list, and reads the part that it needs."""

    # The sampler's sizes and memory, which never change.
    vocab_size: int = 0
    shard_width: int = 0
    shards: int = 0
    max_rows: int = 0
    max_logprobs: int = 0
    processed_logprobs: bool = False
    array_pitch: int = 0
    bias_room: int = 0
    summaries_offset: int = 0
    summary_blocks: int = 0
    shortlists_offset: int = 0
    state: Buffer = Buffer()
    row_table: Buffer = Buffer()

    # How the work is divided.
    cores: int = 0
    workers: int = 0
    """The data-movement processors that run the kernel: one or two on each core."""
    rows: int = 0
    rows_per_item: int = 0
    """With `blocks_per_row`, this cuts the logits into the work items of `tiles.hpp`."""
    blocks_per_row: int = 0
    has_helpers: bool = False
    """Whether the compute processors take part in the scan."""
    parts: int = 1
    """How many cores shared each row's shortlist. With 1, there was no such launch."""
    scope: TokenScope = TokenScope.VOCABULARY

    # What to draw from.
    logits: Tiles = Tiles()
    adjust: bool = False
    """Whether section 2 is still to be applied to `logits`."""
    raw: Tiles = Tiles()
    """The raw logits, if `logits` are adjusted already."""
    masked: bool = False
    """Whether there is a grammar bitmask. One that has no words bans every token."""
    grammar: Words = Words()
    commit: bool = False
    """Whether the finish appends the token that it draws."""

    # Where the penalties kernel writes.
    adjusted: Tiles = Tiles()
    keep_nans: bool = False

    # Where the finish writes: the fields of a `StepResult`.
    tokens: Buffer = Buffer()
    status: Buffer = Buffer()
    logprobs: Buffer = Buffer()
    ranks: Buffer = Buffer()
    top_ids: Buffer = Buffer()
    top_logprobs: Buffer = Buffer()

    # For `verify`. These are 0 in a step, and in a finish that only writes candidates.
    positions: int = 0
    position: int = 0
    drafts: Buffer = Buffer()
    lengths: Buffer = Buffer()

    # On a mesh: each row's candidates from this shard, and those gathered from all shards.
    own_candidates: Buffer = Buffer()
    all_candidates: Buffer = Buffer()

    # For the update kernel.
    appended: Words = Words()
    """With a `page_stride` of 0, this is a single page that has one token for each row."""
    undo: bool = False
    patches: Buffer = Buffer()
    patch_count: int = 0

"""Everything that the host and the kernels must agree on, written once.

`_declarations.py` turns each public constant, enum and named tuple of this module into C++, which is put in
front of every kernel's source. There `JOB_TILES` is `kJobTiles`, `Flag.GREEDY` is `Flag::kGreedy`, and
a named tuple is a struct with one 32-bit word for each number.
"""

import enum
from typing import Annotated, NamedTuple

from sampling_core.backend import BackendConfig, Exchanges, ThinkingMarkers

Signed = Annotated[int, "int32_t"]
"""Every other number is unsigned."""

NONE = 2**32 - 1
"""Stands for a missing token, row or setting."""
ENDED = NONE - 1
"""Stands for the row of logits of a run that has ended."""

TILE = 32
"""A tile has this many rows and columns."""
CHUNK = 32
"""The tokens in one row of a tile, which are also those of one word of a bitset."""
MOST_BLOCK_CHUNKS = 48
"""A block is the chunks that one core scans at a time. Its size follows from the grid: see `_geometry.py`."""
MOST_BLOCKS = 1024
JOB_TILES = 4
"""How many tiles the vector unit gets at a time."""
PENALTY_CHUNKS = 16
"""How many chunks of a row the penalties kernel takes at a time."""

MOST_SORTED = 1024
"""Up to this top-k, the kept tokens are sorted into a list. Beyond it, the finish searches for the cutoff."""
MOST_CANDIDATES = Exchanges.candidates
"""The longest list of candidates that one core or chip hands to another."""
CANDIDATE_WORDS = 2 * MOST_CANDIDATES + 16
"""The size of a core's list: two words for each key, and a few more for its length and status."""
MOST_PARTS = 4
"""The most cores that share the shortlist of one row."""

# The sizes of the structs in `messages.hpp` and `findings.hpp`, and of the histograms in `cut.hpp`.
MESSAGE_HEADER_BYTES = 64
OFFERED_CANDIDATES_BYTES = 12 * MOST_CANDIDATES
SUMS_BYTES = MESSAGE_HEADER_BYTES + 16 * MOST_CANDIDATES
FINDINGS_BYTES = 192 + 12 * MOST_CANDIDATES
CUT_ROUNDS = Exchanges.cut_rounds
CUT_BITS = Exchanges.cut_bits

PATCH_WORDS = 32
"""The host changes a slot in patches of this many words, so each part of a slot starts at a patch."""
PATCH_BYTES = 4 * PATCH_WORDS

MAX_STOP_IDS = BackendConfig.max_stop_ids
MAX_MATCH = BackendConfig.max_match
MAX_MARKER_LENGTH = ThinkingMarkers.max_length
MAX_BAD_WORD_TOKENS = BackendConfig.max_bad_word_tokens

# Bad words and thinking markers are stored as *phrases*, one behind the other: a length, and then the tokens.
BAD_WORDS_ROOM = BackendConfig.max_bad_words + MAX_BAD_WORD_TOKENS
MARKERS_ROOM = 3 * (1 + MAX_MARKER_LENGTH)

# A slot's *repeats* are the tokens of this chip's shard that 2.7 or 2.8 holds against the next step. Their
# list starts with its length. Its entries are `token << REPEAT_SHIFT | L`, in ascending order, where the
# token is counted from the shard's first.
FIRST_REPEAT = 4
"""The word that has the first entry. A write must start at a multiple of 16 bytes."""
REPEAT_SHIFT = 8
BANNED_REPEAT = 2**REPEAT_SHIFT - 1
"""Stands in place of L for a token that 2.8 bans."""

# A slot is one page of the state tensor. These are the offsets of its parts, in bytes. After the arrays come
# the bias starts, the breakers, the repeats, the ring, the summaries, the shortlists, the plan and a second
# header, at offsets that depend on the sampler's sizes: see `_geometry.py`. The rows of `score` and `draw`
# have no request. They borrow a slot's room for summaries, which no request needs between steps, and put
# their settings in that second header.
SETTINGS_OFFSET = 0
PROGRESS_OFFSET = SETTINGS_OFFSET + PATCH_BYTES
HEADER_BYTES = PROGRESS_OFFSET + PATCH_BYTES
STOP_IDS_OFFSET = HEADER_BYTES
BAD_WORDS_OFFSET = STOP_IDS_OFFSET + 4 * MAX_STOP_IDS
LOSSES_OFFSET = BAD_WORDS_OFFSET + 4 * BAD_WORDS_ROOM
"""What 2.7 takes off a logit: a `Real` for each L from 1 up."""
ARRAYS_OFFSET = LOSSES_OFFSET + 8 * MAX_MATCH


class Array(enum.IntEnum):
    """A slot's arrays, by where they start, in units of `array_pitch` words. They cover this chip's shard."""

    ALLOWED = 0
    """A bit for each token, which is 0 while the token is banned."""
    HAS_BIAS = 1
    """A bit for each token."""
    SEEN = 2
    """A bit for each token of the prompt or the output."""
    EXEMPT = 3
    """A bit for each token that 2.8 never bans."""
    COUNTS = 4
    """For each token, twice its count in the output, plus 1 if it is in the prompt.

    The counts of a chunk with no SEEN bit are left over from earlier requests, and are never read.
    """
    BIAS_VALUES = 4 + CHUNK
    """The float32 biases, in the order of their tokens."""


BIAS_GROUP = 4
"""For each group of this many chunks, the *bias starts* say how many biased tokens come before it."""


class Flag(enum.IntFlag):
    """What applies to a request. The last three are the switches of section 9."""

    REPETITION = enum.auto()
    COUNT_PENALTIES = enum.auto()
    BIASED = enum.auto()
    BANS = enum.auto()
    GREEDY = enum.auto()
    REPEATS = enum.auto()
    BREAKERS = enum.auto()
    EXEMPTIONS = enum.auto()
    BUDGET = enum.auto()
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
    bad_words_size: int
    """The words of memory that their phrases fill."""
    dry_window: int
    """0 is off."""
    dry_allowed_length: int
    ngram_window: int
    """0 is off."""
    ngram_size: int
    thinking_budget: int
    is_new: bool
    """Whether the update kernel has yet to work out what these settings make of the history."""


class Progress(NamedTuple):
    """Where a request stands. The kernels change the fields from `output_length` on."""

    seed_low: int
    seed_high: int
    prompt_length: int
    output_length: int
    length: int
    """Of prompt and output. Their token i lies at `i % ring_length` in the ring."""
    thought_start: int
    """The length at which the open thought began (2.10), or NONE."""
    earlier_thought_start: int = NONE
    """The same before the last append, for an undo."""
    forced: int = NONE
    """The token that the budget forces next, or NONE. It counts only with `Flag.BUDGET`."""


class SummarySet(enum.IntEnum):
    """A slot's sets of summaries. In each, a block has a `BlockSummary` and then a word for each chunk."""

    BESTS = 0
    """The highest logits, as `Order`s (see `keys.hpp`), of the logits that are drawn from."""
    RAW_BESTS = 1
    LEAST_HASHES = 2
    """The lowest hashes, which bound the noise. A block's own stands in its `best`."""


class BlockSummary(NamedTuple):
    best: int
    has_nan: bool
    weight_low: int
    weight_high: int
    """With the word before it, the sum of the tokens' weights relative to the row's best."""


class RowPlan(NamedTuple):
    """What the shortlist kernel tells the weighing about a row. On a mesh, the offers raise the bests."""

    best: int
    raw_best: int
    is_hashed: bool


# A page of the row table has a header: the number of this chip's shard, and the bits that any slot's ScanMode
# has. Then comes an entry for each row, and one for each slot: `slot << SLOT_SHIFT | ScanMode`, or NONE.
# The first page has the rows of the last plan. In the second, a kernel puts those of one call.
ROW_TABLE_HEADER = 32
SLOT_SHIFT = 9


class ScanMode(enum.IntFlag):
    """What must be worked out for a row beyond each chunk's best raw logit, and which arrays it has."""

    ADJUSTS = enum.auto()
    """Summarise the logits with their penalties and biases. Without this, the summaries are upper bounds."""
    NEEDS_MASKS = enum.auto()
    """The vector unit must leave some of the row's tokens out."""
    HASHES = enum.auto()
    """The row may keep too many tokens to list, so its race may need each chunk's least hash."""
    WEIGHTS = enum.auto()
    """Sum each block's weights."""
    RAW = enum.auto()
    """Summarise and weigh the raw logits as well, for raw logprobs."""
    HAS_BANS = enum.auto()
    HAS_PENALTIES = enum.auto()
    HAS_BIASES = enum.auto()
    HAS_REPEATS = enum.auto()


class Room(enum.IntEnum):
    """The numbers of a core's circular buffers. All but the first serve the jobs of `jobs.hpp`."""

    WORKSPACE = 0
    JOBS = 1
    RESULTS = 2
    LOGITS = 3
    MASKS = 4
    CONSTANTS = 5
    LISTED = 6


class Register(enum.IntEnum):
    """What the tiles in the matrix unit's registers hold during a job."""

    RESULT_TILE = 0
    LOGIT_TILE = 1
    MASK_TILE = 2
    CONSTANT_TILE = 3


class Update(enum.IntEnum):
    """What a launch of the update kernel does with each of its `rows` items."""

    STORE_PATCHES = 0
    APPLY_SETTINGS = 1
    """The items are slots."""
    SELECT_ROWS = 2
    APPEND = 3
    TAKE_BACK = 4
    MOVE_RUNS = 5
    """Find the row of logits that each request's run has at `position`."""
    BORROW_SLOTS = 6
    """Give each row of `score` or `draw` a slot, with settings in its second header."""


class TokenScope(enum.IntEnum):
    """Which of a row's tokens a launch works on."""

    VOCABULARY = 0
    """All of them: there is one chip, or `draw` has gathered the logits."""
    OWN_SHARD = 1


class Message(enum.IntEnum):
    """What the shards of a mesh send each other in one exchange."""

    NOTHING = 0
    OFFER = 1
    TOP_K_HISTOGRAM = 2
    SUMS = 3
    TOP_P_HISTOGRAM = 4
    KEPT_SET = 5


class Buffer(NamedTuple):
    """An interleaved tensor. A page is one tile, or one row if the tensor is row-major."""

    address: int = 0
    page_size: int = 0
    """0 if the tensor is absent."""
    in_l1: bool = False


class Indexing(NamedTuple):
    """Row r of the batch has the index `r * stride + offset`, or if packed the one that `run_rows` has."""

    stride: int = 1
    offset: int = 0
    is_packed: bool = False


class Tiles(NamedTuple):
    """Tiled logits, with a line for each index."""

    buffer: Buffer = Buffer()
    band_tiles: int = 0
    """The number of tiles in a band, which is 32 lines over the tensor's whole width."""
    by: Indexing = Indexing()


class Words(NamedTuple):
    """A row-major bitmask, with a page of `length` words for each index."""

    buffer: Buffer = Buffer()
    length: int = 0
    by: Indexing = Indexing()


class Numbers(NamedTuple):
    """Row-major numbers: one page with a word for each index, or a page for each row, read at `by.offset`."""

    buffer: Buffer = Buffer()
    has_page_per_row: bool = False
    by: Indexing = Indexing()


class Arguments(NamedTuple):
    """The arguments of a launch. Every kernel takes the same list, and reads the part that it needs."""

    # The sampler's sizes and memory, which never change.
    vocab_size: int = 0
    shard_width: int = 0
    shards: int = 0
    max_rows: int = 0
    max_requests: int = 0
    max_logprobs: int = 0
    """In `score`, this is its `top`."""
    processed_logprobs: bool = False
    array_pitch: int = 0
    bias_room: int = 0
    bias_starts_offset: int = 0
    breakers_offset: int = 0
    repeats_offset: int = 0
    ring_offset: int = 0
    ring_length: int = 0
    summaries_offset: int = 0
    summary_set_bytes: int = 0
    shortlists_offset: int = 0
    plan_offset: int = 0
    state: Buffer = Buffer()
    row_table: Buffer = Buffer()
    markers: Buffer = Buffer()
    """The phrases `start`, `end` and `forced_end`, if the sampler has `thinking`."""
    workers: int = 0
    """The cores."""

    # The batch, and how its work is divided.
    first_row: int = 0
    rows: int = 0
    """Where the launch's rows end."""
    table_page: int = 0
    header_offset: int = SETTINGS_OFFSET
    """Any other says that the rows have borrowed their slots."""
    noise_positions: Numbers = Numbers()
    blocks: int = 0
    block_chunks: int = 0
    record_bytes: int = 0
    parts: int = 1
    """How many cores share each row's shortlist."""
    scope: TokenScope = TokenScope.VOCABULARY
    weighed_modes: int = 0
    """Which of ScanMode's HASHES, WEIGHTS and RAW this launch of the weighing sees to."""

    # What to draw from.
    logits: Tiles = Tiles()
    adjust: bool = False
    """Whether section 2 is still to be applied to `logits`."""
    force: bool = False
    """Whether 2.10 is."""
    raw: Tiles = Tiles()
    """The raw logits, if `logits` are adjusted already."""
    raw_only: bool = False
    """A launch takes one format through the vector unit, so those raw logits get launches of their own."""
    masked: bool = False
    """Whether there is a grammar bitmask. One that has no words bans every token."""
    grammar: Words = Words()
    commit: bool = False
    """Whether the finish appends the token that it draws."""

    # Where the penalties kernel writes, and `kept`.
    adjusted: Tiles = Tiles()
    kept: Buffer = Buffer()

    # The fields of a result.
    tokens: Buffer = Buffer()
    status: Buffer = Buffer()
    logprobs: Buffer = Buffer()
    ranks: Buffer = Buffer()
    top_ids: Buffer = Buffer()
    top_logprobs: Buffer = Buffer()
    lengths: Buffer = Buffer()
    reached: Buffer = Buffer()
    entropy: Buffer = Buffer()

    # For `verify` and `verify_packed`. These are 0 in a step.
    positions: int = 0
    position: int = 0
    run_rows: Buffer = Buffer()
    """For each request: ENDED, NONE if its offsets make it idle, or else its present row of packed logits."""
    drafts: Buffer = Buffer()
    """Those of `verify`, or the inputs of `verify_packed`."""
    offsets: Buffer = Buffer()
    parents: Buffer = Buffer()
    packed_rows: int = 0

    # For `score`.
    scores: bool = False
    scored: Numbers = Numbers()
    scored_count: int = 0

    # For `score` and `draw`, with a word for each row. The seeds have a page of two for each.
    temperatures: Buffer = Buffer()
    temperature: int = 0
    """The bits of a float32, if there are no `temperatures`."""
    seeds: Buffer = Buffer()
    drawn_positions: Buffer = Buffer()
    top_ks: Buffer = Buffer()
    top_ps: Buffer = Buffer()
    min_ps: Buffer = Buffer()
    min_p_after_top_p: bool = False

    # On a mesh. `offers` and `received` are gathered from all shards, and `sent` is this shard's message.
    keeps: bool = False
    """Whether the call is `kept`."""
    offers: Buffer = Buffer()
    offer_body_offset: int = 0
    received: Buffer = Buffer()
    received_kind: Message = Message.NOTHING
    sent: Buffer = Buffer()
    sent_kind: Message = Message.NOTHING
    findings: Buffer = Buffer()

    # For the update kernel.
    update: Update = Update.APPEND
    patches: Buffer = Buffer()
    given_rows: Buffer = Buffer()
    given_row_count: int = 0
    appended: Numbers = Numbers()
    appended_count: int = 0

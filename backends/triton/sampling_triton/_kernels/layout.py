"""Where things lie in the device's memory, which holds int32 words. Real numbers are kept as float32 bits.

A request's slot has a header, then fixed tables, then arrays with a word for each chunk or token, and last
the ring of its latest tokens. A chunk is 32 tokens, so it takes one word of a bitset. `chunk_count` is the
row's chunks, rounded up to whole blocks.
"""

import triton.language as tl

from sampling_core.backend import BackendConfig, Status, ThinkingMarkers

CHUNK = tl.constexpr(32)
SPAN = tl.constexpr(4)  # A table of biases or of losses notes its start for each *span* of this many chunks.
BLOCK_CHUNKS = tl.constexpr(128)  # One program of the scan takes one block.
# A piece is what a thread loads at once. Shaping a block's logits as [chunks, PIECES, PIECE] makes the
# compiler give each thread a whole chunk, which it can then reduce without its neighbours.
PIECE = tl.constexpr(8)
PIECES = tl.constexpr(CHUNK.value // PIECE.value)

# A row has drawn a token if its status is at most NAN.
OK = tl.constexpr(int(Status.OK))
NAN = tl.constexpr(int(Status.NAN))
EMPTY = tl.constexpr(int(Status.EMPTY))
OVERFLOW = tl.constexpr(int(Status.OVERFLOW))
IDLE = tl.constexpr(int(Status.IDLE))
INVALID = tl.constexpr(int(Status.INVALID))
GREEDY_BELOW = tl.constexpr(1e-5)

# What the first axis of `draft_probs` counts.
REQUESTS = tl.constexpr(0)
SLOTS = tl.constexpr(1)
PACKED_ROWS = tl.constexpr(2)

# The slot's header.
FLAGS = tl.constexpr(0)
SCALE = tl.constexpr(1)  # 2 / temperature, which turns a `half_gap` into a log-weight
TOP_K = tl.constexpr(2)
TOP_P_CUT = tl.constexpr(3)
LOG_MIN_P = tl.constexpr(4)
REPETITION = tl.constexpr(5)
FREQUENCY = tl.constexpr(6)
PRESENCE = tl.constexpr(7)
LOGPROBS = tl.constexpr(8)  # -1 is off
MIN_TOKENS = tl.constexpr(9)
STOP_ID_COUNT = tl.constexpr(10)
BAD_WORD_COUNT = tl.constexpr(11)
MIN_P_HALF_GAP = tl.constexpr(12)  # LOG_MIN_P / SCALE
# The words above come from the request's parameters, and those below from its history.
SEED_LOW = tl.constexpr(13)
SEED_HIGH = tl.constexpr(14)
PROMPT_LENGTH = tl.constexpr(15)
OUTPUT_LENGTH = tl.constexpr(16)
RING_HEAD = tl.constexpr(17)  # where in the ring the next token goes
THOUGHT_START = tl.constexpr(18)  # as in `History`
THOUGHT_START_BEFORE = tl.constexpr(19)  # the same before the last `append`, which an undo restores
# These come from the parameters too, and are read only if the flags say so. A window of 0 is off.
DRY_WINDOW = tl.constexpr(20)
DRY_ALLOWED_LENGTH = tl.constexpr(21)
NGRAM_WINDOW = tl.constexpr(22)
NGRAM_SIZE = tl.constexpr(23)
THINKING_BUDGET = tl.constexpr(24)

# The bits of FLAGS. `Settings` and `Conventions` explain those that have no comment.
PENALTIES = tl.constexpr(1 << 0)  # REPEATS brings this too, since both adjust the tokens of SEEN.
BIASES = tl.constexpr(1 << 1)
BANS = tl.constexpr(1 << 2)
BITMASK = tl.constexpr(1 << 3)  # The call has a grammar's bitmask. This bit is never stored.
MOVING_BANS = tl.constexpr(1 << 4)
GREEDY = tl.constexpr(1 << 5)
SCAN_SCORES = tl.constexpr(1 << 6)  # The scan writes an upper bound on each chunk's scores.
SCAN_WEIGHTS = tl.constexpr(1 << 7)  # The scan writes each chunk's and each block's weight.
SCAN_RAW = tl.constexpr(1 << 8)  # The scan summarises the raw logits too, for raw logprobs.
REPETITION_AFTER_COUNTS = tl.constexpr(1 << 9)
BIAS_AFTER_PENALTIES = tl.constexpr(1 << 10)
MIN_P_AFTER_TOP_P = tl.constexpr(1 << 11)
COUNT_PENALTIES = tl.constexpr(1 << 12)
MAY_RAISE_LOGITS = tl.constexpr(1 << 13)
# The scan leaves out the penalties and biases, which can only lower this request's logits. So the best logit
# that it writes for a chunk is an upper bound on the chunk's adjusted logits, and may not be among them.
UPPER_BOUNDS = tl.constexpr(1 << 14)
ADMITTED = tl.constexpr(1 << 15)  # Until a request comes, FLAGS is 0 and the rest of the slot is rubbish.
UNFILTERED = tl.constexpr(1 << 16)  # The request is not greedy, and has none of section 3's filters.
REPEATS = tl.constexpr(1 << 17)  # The request has 2.7 or 2.8.
BREAKERS = tl.constexpr(1 << 18)
NGRAM_BAN = tl.constexpr(1 << 19)
EXEMPTIONS = tl.constexpr(1 << 20)
BUDGET = tl.constexpr(1 << 21)
ADJUSTMENTS = tl.constexpr(
    PENALTIES.value
    | BIASES.value
    | BANS.value
    | BITMASK.value
    | REPEATS.value
    | NGRAM_BAN.value
    | BUDGET.value
)

# The slot's fixed tables.
MAX_STOP_IDS = tl.constexpr(BackendConfig.max_stop_ids)
MAX_BAD_WORDS = tl.constexpr(BackendConfig.max_bad_words)
MAX_MATCH = tl.constexpr(BackendConfig.max_match)
BANNED = tl.constexpr(MAX_MATCH.value + 1)  # It stands in for the L of a token that 2.8 bans.

HALF_LOSSES = tl.constexpr(32)  # half of what a token loses at each L, and infinity at BANNED
STOP_IDS = tl.constexpr(HALF_LOSSES.value + MAX_MATCH.value + 32)
# The bad words lie end to end in BAD_WORDS. Word i reaches from bound i up to bound i + 1.
BAD_WORD_BOUNDS = tl.constexpr(STOP_IDS.value + MAX_STOP_IDS.value)
BAD_WORDS = tl.constexpr(BAD_WORD_BOUNDS.value + MAX_BAD_WORDS.value + 32)
ARRAYS = tl.constexpr(BAD_WORDS.value + BackendConfig.max_bad_word_tokens)

# The slot's arrays. Array n starts at ARRAYS + n * chunk_count.
ALLOWED = tl.constexpr(0)  # a bitset of the tokens that are not banned
HAS_BIAS = tl.constexpr(1)  # a bitset of the tokens that have a bias
SEEN = tl.constexpr(2)  # a bitset of the tokens of prompt and output, and of any that were taken back
# A word for each token, or on a shard for each of its own, rounded up to whole chunks. Only a shard then has
# a bitset of all breakers. The table of biases comes last: see tables.py.
COUNTS = tl.constexpr(3)

# A word of COUNTS. Its two *roles* come from the parameters, and are read only if the flags say so.
IS_BREAKER = tl.constexpr(1)
IS_EXEMPT = tl.constexpr(2)
IN_PROMPT = tl.constexpr(4)
OUTPUT_SHIFT = tl.constexpr(3)  # The bits from here up count the token in the output.
ONE_IN_OUTPUT = tl.constexpr(1 << OUTPUT_SHIFT.value)

# A row's scratch space carries the summaries from `scan` to `finish`, and holds the lists that `finish`
# makes. Every position of every row has its own.
MAX_BLOCKS = tl.constexpr(256)
MAX_CANDIDATES = tl.constexpr(2048)
FEW = tl.constexpr(256)  # Up to this many candidates are ranked by comparing every pair.
MAX_GATHERED_K = tl.constexpr(1024)  # A top-k up to this is drawn among candidates.

# `draw` puts a slot's header in the first words. It needs none of those that follow here.
POSITION_STATUS = tl.constexpr(0)
POSITIONS_DRAWN = tl.constexpr(1)  # Only the scratch space of a row's first position uses this.
POSITION_REJECTED = tl.constexpr(2)  # whether 8.2 has rejected the draft that follows
FORCED_TOKEN = tl.constexpr(3)  # that of 2.10, or -1. Only a row with BUDGET has it.
DRAWN_FROM = tl.constexpr(4)  # a `Distribution`, in four words: see distribution.py
# These have a word for each block. The blocks' weights lie MAX_BLOCKS words after their best logits.
BLOCK_NAN = tl.constexpr(32)  # whether the block holds a NaN
BLOCK_BEST = tl.constexpr(BLOCK_NAN.value + MAX_BLOCKS.value)  # as orders: see keys.py
RAW_BLOCK_BEST = tl.constexpr(BLOCK_BEST.value + 2 * MAX_BLOCKS.value)
BLOCK_SURPRISE = RAW_BLOCK_BEST  # `score` has no raw summaries, and uses their room: see score.py.
CANDIDATES = tl.constexpr(RAW_BLOCK_BEST.value + 2 * MAX_BLOCKS.value)  # int64 keys
SCRATCH_ARRAYS = tl.constexpr(CANDIDATES.value + 2 * MAX_CANDIDATES.value)
# A list of FEW candidates leaves room behind it for their logits.
FEW_LOGITS = tl.constexpr(CANDIDATES.value + 2 * FEW.value)
# Until there are candidates, their room holds packed pending tokens, and then the matches if those fit.
MAX_PACKED = tl.constexpr(128)  # This is room for all the pending tokens that `propose` takes, as int64.
FEW_MATCHES = tl.constexpr(CANDIDATES.value + 2 * MAX_PACKED.value)
MAX_FEW_MATCHES = tl.constexpr(SCRATCH_ARRAYS.value - FEW_MATCHES.value)

# These have a word for each chunk. Array n starts at SCRATCH_ARRAYS + n * chunk_count.
CHUNK_BEST = tl.constexpr(0)
RAW_CHUNK_BEST = tl.constexpr(1)
CHUNK_SCORE_BOUND = tl.constexpr(2)  # It takes the chunk's best logit to have a log-weight of 0.
CHUNK_LIST = tl.constexpr(3)  # the chunks that `finish` is about to read again
# Each is relative to its chunk's best logit. Only top-p reads them, before any list is made.
CHUNK_WEIGHT = CHUNK_LIST
OWN_ALLOWED = tl.constexpr(4)  # a copy of ALLOWED, as pending tokens or 2.9 change it for one position
REPEATED = tl.constexpr(5)  # a bitset of the tokens that 2.7 or 2.8 lowers at this position
# Where each span's losses start. The losses follow, and then the matches if they may be many: see repeats.py.
LOSS_STARTS = tl.constexpr(6)

# The sampler's thinking markers. Each is its length, and then its tokens.
MARKER_LENGTH = tl.constexpr(ThinkingMarkers.max_length)
START_MARKER = tl.constexpr(0)
END_MARKER = tl.constexpr(1 + MARKER_LENGTH.value)
FORCED_END = tl.constexpr(2 * END_MARKER.value)

"""Where a request's state lies. A slot is one run of int32 words: fixed tables, then arrays by chunk.

A chunk is 32 tokens, so it has one word in each bitset. `pitch` is the number of chunks in whole blocks.
"""

import triton.language as tl

from sampling_core import BackendConfig

CHUNK = tl.constexpr(32)
BLOCK_CHUNKS = tl.constexpr(128)  # what one program of the scan takes
# A block of logits is [chunks, PIECES, PIECE]. Loads then give each thread a whole chunk, to reduce alone.
PIECE = tl.constexpr(8)
PIECES = tl.constexpr(CHUNK.value // PIECE.value)

# The header. Real numbers are stored as their float32 bits.
FLAGS = tl.constexpr(0)
SCALE = tl.constexpr(1)  # 2 / temperature, which multiplies half a difference of logits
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
SEED_LOW = tl.constexpr(12)
SEED_HIGH = tl.constexpr(13)
PROMPT_LENGTH = tl.constexpr(14)
OUTPUT_LENGTH = tl.constexpr(15)
MIN_P_HALF_GAP = tl.constexpr(16)  # LOG_MIN_P / SCALE

# Bits of FLAGS.
PENALISED = tl.constexpr(1 << 0)
BIASED = tl.constexpr(1 << 1)
BANS = tl.constexpr(1 << 2)
GRAMMAR = tl.constexpr(1 << 3)  # set by the launch, not stored
MOVING_BANS = tl.constexpr(1 << 4)  # stop ids or bad words, which each appended token re-decides
GREEDY = tl.constexpr(1 << 5)
SCAN_NOISE = tl.constexpr(1 << 6)
SCAN_WEIGHTS = tl.constexpr(1 << 7)
SCAN_RAW = tl.constexpr(1 << 8)
REPETITION_AFTER_COUNTS = tl.constexpr(1 << 9)
BIAS_AFTER_PENALTIES = tl.constexpr(1 << 10)
MIN_P_AFTER_TOP_P = tl.constexpr(1 << 11)
COUNTS_PENALISED = tl.constexpr(1 << 12)
RISES = tl.constexpr(1 << 13)  # a penalty or a bias may raise a logit
BOUNDS = tl.constexpr(1 << 14)  # the scan leaves out penalties and biases, so its bests are upper bounds
ADJUSTMENTS = tl.constexpr(PENALISED.value | BIASED.value | BANS.value | GRAMMAR.value)

# The fixed tables.
TAIL_LENGTH = tl.constexpr(BackendConfig.tail_length)
MAX_STOP_IDS = tl.constexpr(BackendConfig.max_stop_ids)
MAX_BAD_WORDS = tl.constexpr(BackendConfig.max_bad_words)
BAD_WORD_LENGTH = tl.constexpr(BackendConfig.max_bad_word_length)

TAIL = tl.constexpr(32)  # a ring: output token i lies at i % TAIL_LENGTH
STOP_IDS = tl.constexpr(TAIL.value + TAIL_LENGTH.value)
BAD_WORDS = tl.constexpr(STOP_IDS.value + MAX_STOP_IDS.value)  # right-aligned, after -1s
ARRAYS = tl.constexpr(BAD_WORDS.value + MAX_BAD_WORDS.value * BAD_WORD_LENGTH.value)

# Array n starts at ARRAYS + n * pitch.
ALLOWED = tl.constexpr(0)
HAS_BIAS = tl.constexpr(1)
BIAS_START = tl.constexpr(2)  # how many biased tokens come before the chunk
SEEN = tl.constexpr(3)  # set wherever COUNTS may be non-zero, which spares reading it elsewhere
COUNTS = tl.constexpr(4)  # a word per token: twice its count in the output, plus 1 if in the prompt
BIAS_VALUES = tl.constexpr(COUNTS.value + CHUNK.value)

# A row's scratch space, likewise. Steps keep one for each slot; speculation brings one for each position.
MAX_BLOCKS = tl.constexpr(256)
MAX_CANDIDATES = tl.constexpr(2048)
FEW = tl.constexpr(256)  # up to this many candidates are ranked by comparing every pair
MOST_LISTED = tl.constexpr(1024)  # the largest top-k that is drawn among candidates

VERDICT = tl.constexpr(0)  # this position's status
FINISHED = tl.constexpr(1)  # at a row's first position: how many of its positions have been drawn
# A word for each block. A block's weight follows its best, to which it is relative.
BLOCK_NAN = tl.constexpr(32)
BLOCK_BEST = tl.constexpr(BLOCK_NAN.value + MAX_BLOCKS.value)
RAW_BLOCK_BEST = tl.constexpr(BLOCK_BEST.value + 2 * MAX_BLOCKS.value)
CANDIDATES = tl.constexpr(RAW_BLOCK_BEST.value + 2 * MAX_BLOCKS.value)  # int64 keys
FEW_LOGITS = tl.constexpr(CANDIDATES.value + 2 * MAX_CANDIDATES.value)  # those of the first FEW candidates
SUMMARIES = tl.constexpr(FEW_LOGITS.value + FEW.value)

CHUNK_BEST = tl.constexpr(0)
RAW_BEST = tl.constexpr(1)
CHUNK_BONUS = tl.constexpr(2)  # more than any score in the chunk, less the log-weight of its best
CHUNK_LIST = tl.constexpr(3)
PENDING_ALLOWED = tl.constexpr(4)  # in speculation only: ALLOWED, after the pending tokens

"""The int64 words of the messages and of the notes. Logits are kept as their orders."""

import triton.language as tl

from sampling_core.backend import Exchanges

ROOM = tl.constexpr(Exchanges.candidates)
MARGIN = tl.constexpr(Exchanges.margin)
CUT_ROUNDS = tl.constexpr(Exchanges.cut_rounds)
CUT_BITS = tl.constexpr(Exchanges.cut_bits)
BINS = tl.constexpr(2**Exchanges.cut_bits)

# A shard's standing. Only the shards with the highest one count for the adjusted row.
HAS_NOTHING = tl.constexpr(0)
HAS_STOP_IDS = tl.constexpr(1)
HAS_TOKENS = tl.constexpr(2)

# An offer. `score` has no raw ranking, and has the keys of its tokens from OFFERED on.
STANDING = tl.constexpr(0)
HAS_NAN = tl.constexpr(1)
OFFERED_COUNT = tl.constexpr(2)  # Above ROOM, it has overflowed.
TOP_COUNT = tl.constexpr(3)
BESTS = tl.constexpr(4)  # The shard's best logit, and then those of its edges: see edges.py.
RAW_BESTS = tl.constexpr(9)
OFFERED = tl.constexpr(14)  # the candidates' keys
OFFERED_RAW = tl.constexpr(OFFERED.value + ROOM.value)  # their keys in the raw ranking
OFFER_TOP = tl.constexpr(OFFERED_RAW.value + ROOM.value)

# The sums. `score` has its surprise in place of RAW_TOTAL, and a count for each token from COUNTS_BEFORE on.
TOTAL = tl.constexpr(0)  # nine words: see edges.py
RAW_TOTAL = tl.constexpr(9)
COUNTS_BEFORE = tl.constexpr(18)  # for each finalist, with the count in the raw ranking in the high half
WEIGHTS_BEFORE = tl.constexpr(COUNTS_BEFORE.value + ROOM.value)
SUMS_SIZE = tl.constexpr(WEIGHTS_BEFORE.value + ROOM.value)

# The notes. They begin with the members of `Choice`.
OWN_FLOOR = tl.constexpr(5)  # Just those of this shard's tokens reach it that the cuts so far have kept.
KEPT_TOTAL = tl.constexpr(6)  # the weight that top-p's cut keeps
CUT_STATE = tl.constexpr(7)  # the members of `Search`
FINALISTS = tl.constexpr(12)  # their keys, from the highest score down
NOTE_SIZE = tl.constexpr(FINALISTS.value + ROOM.value)

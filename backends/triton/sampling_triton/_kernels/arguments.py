"""The groups in which the kernels take their arguments.

The host fills a group with torch tensors and integers, and the kernel gets pointers and scalars under the
same names. Strides count elements. `_compile.py` makes a kernel's signature from the annotations here. A
member that is None becomes a constant, which the kernel can test with `is None`.
"""

from typing import Annotated, Any, NamedTuple

Int32 = Annotated[Any, "i32"]
Int64 = Annotated[Any, "i64"]
Pointer = Annotated[Any, "pointer"]
# An int32 or int64 tensor, which the kernel reads as int32 words, so that both types run the same binary.
# Its strides count words.
Words = Annotated[Any, "*i32"]
# Of these, the compiler is also told whether they are multiples of 16, so that it can load 16 bytes at once.
AlignedInt32 = Annotated[Int32, "aligned"]
AlignedPointer = Annotated[Pointer, "aligned"]


class Slots(NamedTuple):
    """The requests' state, laid out as `layout.py` describes."""

    start: AlignedPointer  # int32 [max_requests, slot_size]
    slot_count: Int32
    slot_size: AlignedInt32
    chunk_count: AlignedInt32
    vocab_size: Int32
    ring_size: AlignedInt32  # The ring takes a slot's last words.
    markers: Pointer  # int32: the thinking markers
    last_of_start: Int32  # the last token of each marker, or -1 if the sampler has none
    last_of_end: Int32
    first_counted: Int32  # COUNTS has a word for each token from this one
    end_counted: Int32  # up to this one.


class Rows(NamedTuple):
    """Each row's slot, from the last plan or from the caller, and the caller's `positions` (4.4)."""

    slot_numbers: Words  # [row_count]
    row_count: Int32  # Later rows are idle.
    slot_stride: Int64
    slot_words: Int32  # how many words an element has
    is_unchecked: Int32  # Whether a slot may come twice, or hold no request.
    noise_positions: Words  # [rows, positions]
    noise_row_stride: Int64
    noise_position_stride: Int64
    has_noise_positions: Int32


class Logits(NamedTuple):
    start: Pointer  # bfloat16, float16 or float32 [rows, positions, at least vocab_size]
    row_stride: Int64
    position_stride: Int64
    column_stride: Int64  # None stands for 1, which the compiler then knows.
    first_token: Int32  # The columns of a shard are the tokens from this one
    end_token: Int32  # up to this one. Both are None for whole rows.


class Bitmask(NamedTuple):
    """A grammar's bitmask. Calls without one pass a `word_count` of -1, so that both run the same binary."""

    start: Pointer  # int32 [rows, positions, word_count]
    row_stride: Int64
    position_stride: Int64
    word_stride: Int64
    word_count: Int32


class Pending(NamedTuple):
    """Tokens that count as appended: the `pending` of `propose`, or the drafts of `verify`.

    A row's last position sees all of them, and each position before it sees one fewer.

    In `verify_packed`, row r starts at `offsets[r]` in every tensor that has a row for each row of logits.
    There, `positions` is the most that a row may have.
    """

    start: Pointer  # integer [rows, token_count]
    row_stride: Int64
    token_stride: Int64
    token_count: Int32
    positions: Int32
    offsets: Words  # [rows + 1]
    offset_stride: Int64
    offset_words: Int32  # 0 unless the call is `verify_packed`
    packed_rows: Int32  # how many rows the packed logits have


class Trees(NamedTuple):
    """The trees of `verify_packed`. `trees.py` fills their `Pending`, one row for each row of logits."""

    inputs: Words  # [row_count]
    input_stride: Int64
    input_words: Int32
    parents: Words  # [row_count]
    parent_stride: Int64
    parent_words: Int32
    offsets: Words  # [request_count + 1]
    offset_stride: Int64
    offset_words: Int32
    request_count: Int32
    row_count: Int32
    max_length: Int32


class Drafted(NamedTuple):
    """The `draft_probs` of a verification (8.2). Its first six members are those of `Logits`."""

    start: Pointer  # [entry_count, draft_count, at least vocab_size]
    row_stride: Int64
    position_stride: Int64
    column_stride: Int64
    first_token: Int32
    end_token: Int32
    entry_count: Int64
    draft_count: Int64
    entries_are: Int32  # REQUESTS, SLOTS or PACKED_ROWS: see layout.py
    are_logits: Int32
    temperatures: Pointer  # float32 [entry_count], read only if `temperature_bits` is 0
    temperature_stride: Int64
    temperature_bits: Int32  # the float32 temperature of all entries
    scratch: Pointer  # a second `Scratch`, for their summaries


class Params(NamedTuple):
    """The parameters of `draw` (4.6). One that the call lacks is its default, with a stride of 0."""

    seeds: Words  # [rows, 2]
    seed_stride: Int64
    seed_word_stride: Int64
    temperatures: Pointer  # float32 [rows]
    temperature_stride: Int64
    top_ps: Pointer
    top_p_stride: Int64
    min_ps: Pointer
    min_p_stride: Int64
    top_ks: Words
    top_k_stride: Int64
    top_k_words: Int32
    min_p_after_top_p: Int32


class Scratch(NamedTuple):
    # This is not an AlignedPointer, because `read_segment` needs each thread to load single words.
    start: Pointer  # int32 [rows, positions, size]
    size: AlignedInt32


class Outputs(NamedTuple):
    """What `finish` writes. Only `tokens` may have gaps between its elements."""

    tokens: Pointer  # integer [rows * positions]
    token_stride: Int64
    statuses: Pointer  # int32 [rows]
    lengths: Pointer  # int32 [rows], written only by `verify`
    reached: Pointer  # int32 [rows * positions], written only by `verify_packed`
    logprobs: Pointer  # float32 [rows * positions]
    ranks: Pointer  # int32 [rows * positions]
    top_ids: Pointer  # int64 [rows * positions, max_logprobs]
    top_logprobs: Pointer  # float32 [rows * positions, max_logprobs]
    max_logprobs: Int32
    has_reports: Int32  # If not, no row asks for logprobs, and the four tensors above are not there.
    commit: Int32  # Whether to append the tokens too. With pending tokens, that makes the call `verify`.


class NewTokens(NamedTuple):
    """What `append` adds to the rows' outputs."""

    start: Pointer  # integer [rows, token_count]
    row_stride: Int64
    token_stride: Int64
    token_count: Int32
    statuses: Pointer  # int32 [rows], read only if `has_statuses`
    has_statuses: Int32
    undo: Int32  # Whether to take these tokens back instead.


class Scored(NamedTuple):
    """What `score` is asked about."""

    tokens: Words  # [rows, token_count]
    row_stride: Int64
    token_stride: Int64
    token_words: Int32
    token_count: Int32
    temperatures: Pointer  # float32 [rows], read only if `temperature_bits` is 0
    temperature_stride: Int64
    temperature_bits: Int32  # the float32 temperature of all rows
    ranked_before: Pointer  # int32 [rows, token_count, blocks]: how many of a block's tokens rank before each


class Scores(NamedTuple):
    """What `score` writes."""

    logprobs: Pointer  # float32 [rows, token_count]
    ranks: Pointer  # int32 [rows, token_count]
    top_ids: Pointer  # int64 [rows, top]
    top_logprobs: Pointer  # float32 [rows, top]
    top: Int32
    entropies: Pointer  # float32 [rows]
    statuses: Pointer  # int32 [rows]


class Messages(NamedTuple):
    """What the shards exchange for each position of each row. `shards/layout.py` describes the words."""

    offers: Pointer  # int64 [shards, programs, offer_size]. While it is still to be sent, this rank's alone.
    offer_size: Int32
    top_start: Int32  # where in an offer the top-n list starts
    sums: Pointer  # int64 [shards, programs, sums_size], or this rank's alone likewise
    sums_size: Int32
    notes: Pointer  # int64 [programs, NOTE_SIZE], which stay on this rank
    rank: Int32
    shard_count: Int32
    shard_width: Int32


class Stages(NamedTuple):
    """What one launch of `settle` does. Top-k's cut comes between the two."""

    chooses: Int32
    adds_up: Int32


class CutRound(NamedTuple):
    """One launch of `cut`. There is one more than there are exchanges."""

    number: Int32
    by_weight: Int32  # Whether it is top-p's cut. If not, it is top-k's.
    received: Pointer  # int64 [shards, programs, BINS], from the round before
    sent: Pointer  # int64 [programs, BINS]


class Upload(NamedTuple):
    """A plan, where the device can read it. `upload.py` describes its three tables."""

    buffer: Pointer  # int32
    start: Int64  # the plan's first word in the buffer. All other places count words from there.
    # Where each table starts. Their fields are int64.
    writes: Int64
    changes: Int64
    with_moving_bans: Int64
    write_count: Int32

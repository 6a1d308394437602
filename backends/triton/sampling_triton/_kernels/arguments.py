"""The groups in which the kernels take their arguments.

The host fills a group with torch tensors and integers, and the kernel gets pointers and scalars under the
same names. Strides count elements. `_compile.py` makes a kernel's signature from the annotations here. A
member that is None becomes a constant, which the kernel can test with `is None`.
"""

from typing import Annotated, Any, NamedTuple

Int32 = Annotated[Any, "i32"]
Int64 = Annotated[Any, "i64"]
Pointer = Annotated[Any, "pointer"]
# Of these, the compiler is also told whether they are multiples of 16, so that it can load 16 bytes at once.
AlignedInt32 = Annotated[Int32, "aligned"]
AlignedPointer = Annotated[Pointer, "aligned"]


class Slots(NamedTuple):
    """The requests' state, laid out as `layout.py` describes."""

    start: AlignedPointer  # int32 [max_requests, slot_size]
    row_slots: Pointer  # int32 [max_rows]: each row's slot, or -1
    max_rows: Int32
    slot_size: AlignedInt32
    chunk_count: AlignedInt32
    vocab_size: Int32


class Logits(NamedTuple):
    start: AlignedPointer  # bfloat16, float16 or float32 [rows, positions, at least vocab_size]
    row_stride: Int64
    position_stride: Int64
    column_stride: Int64  # None stands for 1, which the compiler then knows.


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
    """

    start: Pointer  # integer [rows, token_count]
    row_stride: Int64
    token_stride: Int64
    token_count: Int32
    positions: Int32


class Scratch(NamedTuple):
    # This is not an AlignedPointer, because `read_segment` needs each thread to load single words.
    start: Pointer  # int32 [max_requests, size], or with pending tokens [rows, positions, size]
    size: AlignedInt32


class Outputs(NamedTuple):
    """What `finish` writes. Only `tokens` may have gaps between its elements."""

    tokens: Pointer  # integer [rows * positions]
    token_stride: Int64
    statuses: Pointer  # int32 [rows]
    lengths: Pointer  # int32 [rows], written only by `verify`
    logprobs: Pointer  # float32 [rows * positions]
    ranks: Pointer  # int32 [rows * positions]
    top_ids: Pointer  # int64 [rows * positions, max_logprobs]
    top_logprobs: Pointer  # float32 [rows * positions, max_logprobs]
    max_logprobs: Int32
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


class Upload(NamedTuple):
    """A plan, once it is on the device. All four tensors are int64."""

    admitted: Pointer  # the slots that get a new history
    with_moving_bans: Pointer  # the slots whose new settings have stop ids or bad words
    places: Pointer  # [word_count]: where in the backend's memory each word goes
    words: Pointer  # [word_count]
    word_count: Int64

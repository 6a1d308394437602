"""A shard's last kernel of `kept`, which writes the bits of its own tokens."""

import triton
import triton.language as tl

from ..arguments import Bitmask, Logits, Messages, Pending, Rows, Scratch, Slots, Trees
from ..batch import program_of_row, slot_of
from ..keep import cleared_words, write_words
from ..keys import key_token
from ..layout import NAN
from .layout import FINALISTS, OWN_FLOOR
from .messages import load_choice, notes_of, open_shard, ranking_after_offer, takes_first


@triton.jit
def keep_own(
    kept: Bitmask,  # for the whole vocabulary, with a word stride of 1
    messages: Messages,
    logits: Logits,  # From here to `trees`, the arguments are those of `scan`.
    raw: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,
    SPECULATES: tl.constexpr,
    OVERLAPS: tl.constexpr,
    trees: Trees,
) -> None:
    """The grid is (rows,). It starts only once the launch before it has ended."""
    program, notes = program_of_row(tl.program_id(0)), notes_of(messages)
    words, slot_number = cleared_words(kept, program), slot_of(rows, slots, program)
    if slot_number >= 0:
        row, choice = (
            open_shard(
                program, slot_number, logits, raw, bitmask, pending, scratch, slots, ALIGNED, SPECULATES
            )[0],
            load_choice(notes),
        )
        if (choice.status <= NAN) & takes_first(row, choice.best):
            token = key_token(tl.load(notes + FINALISTS))
            tl.debug_barrier()
            tl.store(words + (token >> 5), 1 << (token & 31))
        elif choice.status <= NAN:
            floor = tl.maximum(choice.floor, tl.load(notes + OWN_FLOOR))
            write_words(words, ranking_after_offer(row, choice.best, messages), floor)

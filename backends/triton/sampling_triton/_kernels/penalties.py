"""`apply_penalties`: writes the adjusted logits out."""

import triton
import triton.language as tl

from .layout import CHUNK
from .numerics import INF
from .row import Run, open_row, read_chunks, slot_of

PENALTY_CHUNKS = tl.constexpr(32)


@triton.jit(
    do_not_specialize=["grammar", "grammar_row_stride", "grammar_stride", "grammar_words", "max_rows"]
)
def write_adjusted(
    adjusted: tl.tensor,  # float32 [rows, vocab_size], contiguous
    logits: tl.tensor,  # [rows, width]
    row_stride: tl.int64,
    column_stride: tl.tensor,
    grammar: tl.tensor,  # int32 [rows, grammar_words]
    grammar_row_stride: tl.int64,
    grammar_stride: tl.int64,
    grammar_words: tl.int32,
    state: tl.tensor,  # int32 [slots, slot_size]
    row_slots: tl.tensor,  # int32 [max_rows]
    max_rows: tl.int32,
    slot_size: tl.int32,
    pitch: tl.int32,
    vocab_size: tl.int32,
) -> None:
    blocks = (vocab_size + PENALTY_CHUNKS * CHUNK - 1) // (PENALTY_CHUNKS * CHUNK)
    index = (tl.program_id(0) // blocks).to(tl.int64)
    chunks = (tl.program_id(0) % blocks * PENALTY_CHUNKS + tl.arange(0, PENALTY_CHUNKS))[:, None]
    tokens = chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    values = tl.full((PENALTY_CHUNKS, CHUNK), -INF, tl.float32)
    slot = slot_of(row_slots, max_rows, index)
    if slot >= 0:
        own_slot = state + slot * slot_size
        row = open_row(
            Run(logits + index * row_stride, column_stride, vocab_size),
            Run(grammar + index * grammar_row_stride, grammar_stride, grammar_words),
            Run(state, 0, 0), own_slot, own_slot, pitch, True, False,
        )  # fmt: skip
        values, tokens = read_chunks(row, chunks, chunks < pitch)
    tl.store(adjusted + index * vocab_size + tokens, values, mask=tokens < vocab_size)

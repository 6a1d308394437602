"""Fills the groups of `_kernels/arguments.py` from a call's tensors."""

import struct
from collections.abc import Hashable

import torch

from sampling_core.backend import BackendConfig, RowSelection

from ._kernels import layout
from ._kernels.arguments import Bitmask, Logits, NewTokens, Pending, Rows, Scored
from ._state import State

Tensor = torch.Tensor

NO_LOGITS = Logits(start=None, row_stride=0, position_stride=0, column_stride=None)


class Groups:
    """An eager step waits for these methods, so what a call lacks is filled in once, here."""

    def __init__(self, config: BackendConfig, state: State) -> None:
        self._vocab_size, self._chunk_count = config.vocab_size, state.geometry.chunk_count
        # A pointer that is never read stands in for a tensor that a call lacks.
        self._unread = unread = state.slots.start
        self._unread_floats = unread.view(torch.float32)
        self._no_bitmask = Bitmask(unread, row_stride=0, position_stride=0, word_stride=0, word_count=-1)
        self._planned_slots = state.row_slots, config.max_rows, 1, 1, 0
        self._own_positions = unread, 0, 0, 0
        self._planned_rows = Rows(*self._planned_slots, *self._own_positions)
        self._not_packed = unread, 0, 0, 0
        self.nothing_pending = Pending(unread, 0, 0, 0, 1, *self._not_packed)

    def rows(self, selection: RowSelection) -> Rows:
        slots, positions = selection
        if slots is None and positions is None:
            return self._planned_rows
        chosen, given = self._planned_slots, self._own_positions
        if slots is not None:
            chosen = slots, slots.shape[0], slots.stride(0), _words_in_element(slots), 1
        if positions is not None:
            given = positions, positions.stride(0), positions.stride(-1), _words_in_element(positions)
        return Rows(*chosen, *given)

    def bitmask(self, bitmask: Tensor | None) -> Bitmask:
        if bitmask is None:
            return self._no_bitmask
        return Bitmask(bitmask, *_strides(bitmask), word_count=min(bitmask.shape[-1], self._chunk_count))

    def pending(self, tokens: Tensor, positions: int) -> Pending:
        """`tokens` is `[rows, m]`."""
        return Pending(
            tokens, tokens.stride(0), tokens.stride(1), tokens.shape[1], positions, *self._not_packed
        )

    def packed_drafts(self, inputs: Tensor, offsets: Tensor, positions: int) -> Pending:
        """A request's drafts start one row after its logits, since no draft leads to its first row."""
        return Pending(
            start=inputs[1:],
            row_stride=inputs.stride(0),
            token_stride=inputs.stride(0),
            token_count=positions - 1,
            positions=positions,
            offsets=offsets,
            offset_stride=offsets.stride(0),
            offset_words=_words_in_element(offsets),
            packed_rows=inputs.shape[0],
        )

    def new_tokens(self, tokens: Tensor, status: Tensor | None, undo: bool) -> NewTokens:
        """`tokens` is `[rows, m]`."""
        return NewTokens(
            start=tokens,
            row_stride=tokens.stride(0),
            token_stride=tokens.stride(1),
            token_count=tokens.shape[1],
            statuses=self._unread if status is None else status,
            has_statuses=int(status is not None),
            undo=int(undo),
        )

    def scored(self, tokens: Tensor, temperature: float | Tensor, ranked_before: Tensor) -> Scored:
        if isinstance(temperature, Tensor):
            temperatures = temperature, temperature.stride(0), 0
        else:
            temperatures = self._unread_floats, 0, struct.unpack("i", struct.pack("f", temperature))[0]
        layout_of_tokens = (
            tokens.stride(0),
            tokens.stride(-1),
            _words_in_element(tokens),
            ranked_before.shape[1],
        )
        return Scored(tokens, *layout_of_tokens, *temperatures, ranked_before)

    def are_aligned(self, logits: Logits, other: Logits) -> bool:
        """The kernels' ALIGNED: whether every row of both tensors is made of whole pieces."""
        sizes: int = self._vocab_size | logits.row_stride | logits.position_stride
        sizes |= other.row_stride | other.position_stride
        return not sizes % layout.PIECE.value


def group_logits(logits: Tensor) -> Logits:
    row_stride, position_stride, column_stride = _strides(logits)
    return Logits(logits, row_stride, position_stride, None if column_stride == 1 else column_stride)


def variant_of(logits: Logits) -> Hashable:
    """All that a kernel's signature says about these logits."""
    if logits.start is None:
        return None
    return logits.start.dtype, logits.start.data_ptr() % 16 == 0, logits.column_stride is None


def _strides(tensor: Tensor) -> tuple[int, int, int]:
    """The strides of rows, positions and columns. In packed logits, the next position is the next row."""
    strides = tensor.stride()
    return strides[0], strides[-2], strides[-1]


def _words_in_element(tensor: Tensor) -> int:
    return tensor.itemsize // 4

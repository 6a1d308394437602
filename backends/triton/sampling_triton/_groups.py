"""Fills the groups of `_kernels/arguments.py` from a call's tensors."""

import struct
from collections.abc import Hashable

import torch

from sampling_core.backend import BackendConfig, RowSelection, StepResult

from ._compile import Address
from ._kernels import layout
from ._kernels.arguments import Bitmask, Logits, NewTokens, Outputs, Pending, Rows, Scored
from ._results import ResultWithoutLogprobs
from ._state import State

Tensor = torch.Tensor

NO_LOGITS = Logits(start=None, row_stride=0, position_stride=0, column_stride=None)


class Groups:
    """An eager step waits for these methods, so what a call lacks is filled in once, here."""

    def __init__(self, config: BackendConfig, state: State) -> None:
        self._vocab_size, self._chunk_count = config.vocab_size, state.geometry.chunk_count
        # A pointer that is never read stands in for a tensor that a call lacks.
        self._unread = unread = state.slots.start
        self._unread_floats, unread_ids = (
            Address.of(state.memory.view(dtype)) for dtype in (torch.float32, torch.int64)
        )
        self._no_reports = self._unread_floats, unread, unread_ids, self._unread_floats, 0, 0
        self._max_logprobs = config.max_logprobs
        self._no_bitmask = Bitmask(unread, row_stride=0, position_stride=0, word_stride=0, word_count=-1)
        self._planned_slots = Address.of(state.row_slots), config.max_rows, 1, 1, 0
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
            words = _words_in_element(slots)
            chosen = slots, slots.shape[0], slots.stride()[0] * words, words, 1
        if positions is not None:
            given = positions, *_strides_in_words(positions), 1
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
            offset_stride=_strides_in_words(offsets)[0],
            offset_words=_words_in_element(offsets),
            packed_rows=inputs.shape[0],
        )

    def outputs(self, result: StepResult[Tensor], commit: bool) -> Outputs:
        tokens, unread = result.tokens, self._unread
        reports: tuple[object, ...] = self._no_reports
        if not isinstance(result, ResultWithoutLogprobs):
            reports = (
                result.logprobs,
                result.ranks,
                result.top_ids,
                result.top_logprobs,
                self._max_logprobs,
                1,
            )
        lengths = unread if result.lengths is None else result.lengths
        reached = unread if result.reached is None else result.reached
        return Outputs._make(
            (tokens, tokens.stride()[-1], result.status, lengths, reached, *reports, int(commit))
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
        strides, token_count = _strides_in_words(tokens), ranked_before.shape[1]
        return Scored(tokens, *strides, _words_in_element(tokens), token_count, *temperatures, ranked_before)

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


def _strides_in_words(tensor: Tensor) -> tuple[int, int]:
    """The strides of the first and the last axis of a `Words` tensor."""
    strides, words = tensor.stride(), _words_in_element(tensor)
    return strides[0] * words, strides[-1] * words


def _words_in_element(tensor: Tensor) -> int:
    return tensor.itemsize // 4

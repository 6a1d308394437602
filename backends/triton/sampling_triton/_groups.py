"""Fills the groups of `_kernels/arguments.py` from a call's tensors."""

import struct
from collections.abc import Hashable

import torch

from sampling_core.backend import BackendConfig, DraftProbs, RowParams, RowSelection, ScoreResult, StepResult

from ._compile import Address
from ._kernels import layout
from ._kernels.arguments import (
    Bitmask,
    Drafted,
    Logits,
    NewTokens,
    Outputs,
    Params,
    Pending,
    Rows,
    Scored,
    Scores,
    Scratch,
    Trees,
)
from ._results import ResultWithoutLogprobs
from ._state import State

Tensor = torch.Tensor

NO_LOGITS = Logits(
    start=None, row_stride=0, position_stride=0, column_stride=None, first_token=None, end_token=None
)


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
        self._min_p_after_top_p = int(config.conventions.min_p_after_top_p)
        # The defaults of `draw`. The bits of 0.0 serve for a top-k of 0 too.
        reals = torch.arange(2, dtype=torch.float32, device=state.device)
        zero, one, whole_zero = map(Address.of, (reals[:1], reals[1:], reals.view(torch.int32)))
        self._zeros, self._ones, self._no_top_k = (zero, 0), (one, 0), (whole_zero, 0, 1)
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
        return Pending(
            start=inputs,
            row_stride=inputs.stride(0),
            token_stride=inputs.stride(0),
            token_count=positions - 1,
            positions=positions,
            offsets=offsets,
            offset_stride=_strides_in_words(offsets)[0],
            offset_words=_words_in_element(offsets),
            packed_rows=inputs.shape[0],
        )

    def trees(self, inputs: Tensor, parents: Tensor, offsets: Tensor, max_length: int) -> Trees:
        lists = (member for tensor in (inputs, parents, offsets) for member in _list_in_words(tensor))
        return Trees._make((*lists, offsets.shape[0] - 1, inputs.shape[0], max_length))

    def drafted(self, probs: DraftProbs, scratch: Scratch) -> Drafted:
        values, temperature = probs.values, probs.temperature
        if values.ndim == 2:
            counts = values.shape[0], 1, layout.PACKED_ROWS.value
        else:
            counts = *values.shape[:2], (layout.SLOTS if probs.by_slot else layout.REQUESTS).value
        # Bits of 0 would stand for a tensor. Any temperature that is greedy does as well as 0.
        temperatures = self._temperatures(
            temperature if isinstance(temperature, Tensor) else temperature or 1e-6
        )
        return Drafted._make(
            (*group_logits(values), *counts, int(temperature is not None), *temperatures, scratch.start)
        )

    def params(self, given: RowParams) -> Params:
        def reals(tensor: Tensor | None, default: tuple[Tensor, int]) -> tuple[Tensor, int]:
            return default if tensor is None else (tensor, tensor.stride(0))

        seeds = given.seeds
        return Params._make(
            (
                *((seeds, 2 * seeds.stride(0), 1) if seeds.ndim == 1 else (seeds, *seeds.stride())),
                *reals(given.temperature, self._ones),
                *reals(given.top_p, self._ones),
                *reals(given.min_p, self._zeros),
                *(self._no_top_k if given.top_k is None else _list_in_words(given.top_k)),
                self._min_p_after_top_p,
            )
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
        temperatures = self._temperatures(temperature)
        strides, token_count = _strides_in_words(tokens), ranked_before.shape[1]
        return Scored(tokens, *strides, _words_in_element(tokens), token_count, *temperatures, ranked_before)

    def scores(self, result: ScoreResult[Tensor]) -> Scores:
        return Scores(
            logprobs=result.logprobs,
            ranks=result.ranks,
            top_ids=result.top_ids,
            top_logprobs=result.top_logprobs,
            top=result.top_ids.shape[1],
            entropies=result.entropy,
            statuses=result.status,
        )

    def are_aligned(self, *all_logits: Logits) -> bool:
        """The kernels' ALIGNED: whether every row of these tensors is made of whole, aligned pieces."""
        sizes = 0
        for logits in all_logits:
            if logits.start is not None:
                tokens = (
                    self._vocab_size if logits.first_token is None else logits.first_token | logits.end_token
                )
                sizes |= (
                    tokens | logits.row_stride | logits.position_stride | bool(logits.start.data_ptr() % 16)
                )
        return not sizes % layout.PIECE.value

    def _temperatures(self, temperature: float | Tensor) -> tuple[Tensor, int, int]:
        if isinstance(temperature, Tensor):
            return temperature, temperature.stride(0), 0
        return self._unread_floats, 0, struct.unpack("i", struct.pack("f", temperature))[0]


def group_logits(logits: Tensor, tokens: range | None = None) -> Logits:
    """`tokens` are those of the columns, if these are a shard."""
    row_stride, position_stride, column_stride = _strides(logits)
    held = (None, None) if tokens is None else (tokens.start, tokens.stop)
    return Logits(logits, row_stride, position_stride, None if column_stride == 1 else column_stride, *held)


def variant_of(logits: Logits) -> Hashable:
    """All that a kernel's signature says about these logits."""
    if logits.start is None:
        return None
    return (logits.start.dtype, logits.column_stride is None, logits.first_token is None)


def _strides(tensor: Tensor) -> tuple[int, int, int]:
    """The strides of rows, positions and columns. In packed logits, the next position is the next row."""
    strides = tensor.stride()
    return strides[0], strides[-2], strides[-1]


def _strides_in_words(tensor: Tensor) -> tuple[int, int]:
    """The strides of the first and the last axis of a `Words` tensor."""
    strides, words = tensor.stride(), _words_in_element(tensor)
    return strides[0] * words, strides[-1] * words


def _list_in_words(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A `Words` tensor of one axis, its stride, and how many words an element has."""
    return tensor, _strides_in_words(tensor)[0], _words_in_element(tensor)


def _words_in_element(tensor: Tensor) -> int:
    return tensor.itemsize // 4

"""Has vLLM's own kernel apply grammars to a shard."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from ._columns import ShardColumns


class ShardGrammars(StructuredOutputsWorker):  # type: ignore[misc]
    """To vLLM's worker the shard is the vocabulary, so it gets only the shard's bits."""

    def __init__(self, stock: Any, columns: ShardColumns) -> None:
        super().__init__(len(stock.grammar_bitmask), columns.width, stock.device, stock.mask_stride)
        self._first = columns.first

    def apply_grammar_bitmask(
        self, logits: Tensor, batch: Any, request_ids: list[str], bitmask: NDArray[np.int32]
    ) -> None:
        own = _bits_from(bitmask, self._first, self.grammar_bitmask.shape[1])
        super().apply_grammar_bitmask(logits, batch, request_ids, own)


def _bits_from(bitmask: NDArray[np.int32], first: int, words: int) -> NDArray[np.int32]:
    """So many words, whose first bit is that of token `first`. A shard may start within a word."""
    start, shift = divmod(first, 32)
    present = bitmask[:, start : start + words + 1].view(np.uint32)
    padded = np.pad(present, ((0, 0), (0, words + 1 - present.shape[1])))
    own = padded[:, :-1] >> np.uint32(shift)
    if shift:
        own |= padded[:, 1:] << np.uint32(32 - shift)
    return own.view(np.int32)

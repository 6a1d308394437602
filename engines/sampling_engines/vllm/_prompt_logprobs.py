"""Has the library score the prompts. vLLM still picks their rows, and joins their chunks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.sample import prompt_logprob
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

from sampling_core import SlotSampler

from . import _logprobs
from ._columns import AllColumns
from ._log import logger
from ._stand_in import StandIn

Head = Callable[[Tensor], Tensor]
"""From hidden states to logits."""


class PromptScorer(StandIn):
    def __init__(
        self, core: SlotSampler, columns: AllColumns, stock: Any, max_logprobs: int, shard_head: Head | None
    ) -> None:
        super().__init__(stock)
        self._core, self._max_logprobs = core, max_logprobs
        self._columns, self._shard_head = columns, shard_head

    def compute_prompt_logprobs(self, head: Head, hidden_states: Tensor, batch: Any, *arguments: Any) -> Any:
        # For prompt_logprobs=-1, vLLM takes the length of the list from the width of the logits.
        if self._shard_head and -1 not in self.stock.num_prompt_logprobs[batch.idx_mapping_np]:
            head = self._shard_head
        # vLLM finds this function in its module, which the other engines of the process share.
        prompt_logprob.compute_topk_scores = self._score
        try:
            return self.stock.compute_prompt_logprobs(head, hidden_states, batch, *arguments)
        finally:
            prompt_logprob.compute_topk_scores = compute_topk_scores

    def _score(self, logits: Tensor, length: int, tokens: Tensor, logits_mode: bool) -> Any:
        if not logits_mode and length <= self._max_logprobs:
            return _logprobs.of_prompt(self._core, self._columns.own(logits), tokens, length)
        what = "as logits" if logits_mode else f"with more than {self._max_logprobs} alternatives"
        logger.warning_once("sampling-core leaves prompt_logprobs %s to vLLM's own code.", what)
        return compute_topk_scores(self._columns.whole(logits), length, tokens, logits_mode=logits_mode)

"""Has the library score the prompts. vLLM still picks their rows, and joins their chunks."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.sample import prompt_logprob
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

from sampling_core import SlotSampler

from . import _logprobs
from ._log import logger
from ._stand_in import StandIn


class PromptScorer(StandIn):
    def __init__(self, core: SlotSampler, stock: Any, max_logprobs: int) -> None:
        super().__init__(stock)
        self._core, self._max_logprobs = core, max_logprobs

    def compute_prompt_logprobs(self, *arguments: Any) -> Any:
        # vLLM finds this function in its module, which the other engines of the process share.
        prompt_logprob.compute_topk_scores = self._score
        try:
            return self.stock.compute_prompt_logprobs(*arguments)
        finally:
            prompt_logprob.compute_topk_scores = compute_topk_scores

    def _score(self, logits: Tensor, length: int, tokens: Tensor, logits_mode: bool) -> Any:
        if not logits_mode and length <= self._max_logprobs:
            return _logprobs.of_prompt(self._core, logits, tokens, length)
        what = "as logits" if logits_mode else f"with more than {self._max_logprobs} alternatives"
        logger.warning_once("sampling-core leaves prompt_logprobs %s to vLLM's own code.", what)
        return compute_topk_scores(logits, length, tokens, logits_mode=logits_mode)

"""One sequence being generated: what it has so far, and when it ends."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from sampling_core import SamplingParams, Status, StepResult

from .grammar import Grammar, GrammarState
from .model import LanguageModel
from .order import Order
from .text_stream import TextStream

FinishReason = Literal["stop", "length", "context", "empty"]


@dataclass(frozen=True)
class TokenLogprobs:
    """A drawn token, and the ids and logprobs of the likeliest tokens at that step."""

    token: int
    logprob: float
    rank: int
    likeliest: list[tuple[int, float]]


class Completion:
    """The object also serves as its own request id in the sampler."""

    def __init__(
        self,
        order: Order,
        prompt: list[int],
        params: SamplingParams,
        model: LanguageModel,
        grammar: Grammar | None,
    ) -> None:
        self.grammar = None if grammar is None else GrammarState(grammar, order.stop_ids)
        self.schema_fault: str | None = None
        self.prompt = prompt
        self.params = params
        self.tokens: list[int] = []
        self.text = ""
        self.logprobs: list[TokenLogprobs] = []
        self.nan_steps = 0
        self.finish_reason: FinishReason | None = None
        self._max_tokens = order.max_tokens
        self._context_limit = model.context_limit
        self._stop_ids = {*order.stop_ids, *([] if order.ignore_eos else model.end_tokens)}
        # A stop text could only cut the JSON short, since nothing follows it.
        stop_texts = () if grammar else order.stop_texts
        self._stream = TextStream(model.decode, prompt, stop_texts, model.textless)

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self.tokens)

    @property
    def has_failed(self) -> bool:
        return self.finish_reason == "empty" or self.schema_fault is not None

    def accept(self, result: StepResult[torch.Tensor], row: int) -> bool:
        """Take this completion's row of a result. False means: draw again, with the changed `params`."""
        status = int(result.status[row])
        if status == Status.EMPTY and self.grammar and len(self.tokens) < self.params.min_tokens:
            # Once the JSON is complete the grammar allows only an end token, which min_tokens bans.
            # As in vLLM, the grammar wins.
            self.params = replace(self.params, min_tokens=0)
            return False
        if status == Status.EMPTY:
            self._finish("empty")
        else:
            self._append(result, row)
        return True

    def _append(self, result: StepResult[torch.Tensor], row: int) -> None:
        token = int(result.tokens[row])
        self.tokens.append(token)
        self.nan_steps += int(result.status[row]) == Status.NAN
        if self.params.logprobs is not None:
            listed = zip(result.top_ids[row].tolist(), result.top_logprobs[row].tolist(), strict=True)
            likeliest = [pair for pair in listed if pair[0] >= 0]
            self.logprobs.append(
                TokenLogprobs(token, float(result.logprobs[row]), int(result.ranks[row]), likeliest)
            )
        if self.grammar:
            self.grammar.accept(token)
        if token in self._stop_ids or (self.grammar and self.grammar.has_ended):
            self._finish("stop")
            return
        self.text += self._stream.push(token, self._may_stop())
        if self._stream.stopped:
            self._finish("stop")
        elif len(self.tokens) == self._max_tokens:
            self._finish("length")
        elif len(self.prompt) + len(self.tokens) == self._context_limit:
            self._finish("context")

    def _may_stop(self) -> bool:
        return len(self.tokens) > self.params.min_tokens

    def _finish(self, reason: FinishReason) -> None:
        self.text += self._stream.finish(self._may_stop())
        self.finish_reason = "stop" if self._stream.stopped else reason
        if self.grammar:
            self.schema_fault = self.grammar.schema.fault_in(self.text, is_whole=reason == "stop")
            self.grammar = None  # Its matcher is large, and the result may wait long to be printed.

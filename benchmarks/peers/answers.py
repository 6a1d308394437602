"""Checks what a peer gives, so that one which is called wrongly is never reported as fast or slow."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch

from sampling_conformance import Row
from sampling_tools.bench.workloads import Batch

from .samplers import Answer

Tensor = torch.Tensor
_CHECKED_ROWS = 8
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class WrongAnswer(Exception):
    pass


class Examiner:
    """Judges the answers to the first few rows of a graph's batches.

    Peers have their own noise and their own rules for ties, so all that holds of a token is that it is kept.
    """

    def __init__(self, batches: Sequence[Batch]) -> None:
        rows = (each for batch in batches for each in zip(batch.logits, batch.requests, strict=True))
        logits, self._requests = zip(*itertools.islice(rows, _CHECKED_ROWS), strict=True)
        self._logits, self._params = torch.stack(logits).float(), self._requests[0].params
        self._adjusted = functools.cache(self._with_penalties)

    def check(self, answers: Sequence[Answer], has_tokenspeeds_penalties: bool) -> None:
        count, size = self._logits.shape
        tokens = torch.cat([answer.tokens for answer in answers])[:count, None].long()
        if not all(0 <= token < size for token in tokens[:, 0].tolist()):
            raise WrongAnswer(f"it drew {tokens[:, 0].tolist()} from a vocabulary of {size:,}")
        kept = self._are_kept(tokens, self._adjusted(has_tokenspeeds_penalties)).tolist()
        if not all(kept):
            row = kept.index(False)
            raise WrongAnswer(f"in row {row} it drew {int(tokens[row])}, which the filters leave out")
        if given := [answer.logprobs for answer in answers if answer.logprobs is not None]:
            logprobs, right = torch.cat(given)[:count], self._logits.log_softmax(1).gather(1, tokens)[:, 0]
            if not torch.allclose(logprobs, right, rtol=0, atol=1e-2):
                raise WrongAnswer(f"it gave the logprobs {logprobs.tolist()}, and not {right.tolist()}")

    def _with_penalties(self, as_tokenspeed: bool) -> Tensor:
        params = self._params
        if as_tokenspeed:
            strengths = torch.tensor([getattr(params, name) for name in _PENALTIES]).bfloat16().tolist()
            params = dataclasses.replace(params, **dict(zip(_PENALTIES, strengths, strict=True)))
        rows = [
            Row(logits, params, [] if as_tokenspeed else list(request.prompt), list(request.output))
            for logits, request in zip(self._logits.cpu().numpy(), self._requests, strict=True)
        ]
        return torch.stack([torch.tensor(row.adjusted) for row in rows]).to(self._logits)

    def _are_kept(self, tokens: Tensor, adjusted: Tensor) -> Tensor:
        params = self._params
        weights = ((adjusted - adjusted.amax(1, keepdim=True)) / (params.temperature or 1)).exp()
        if top_k := params.top_k if params.temperature else 1:
            weights *= adjusted >= adjusted.topk(top_k).values[:, -1:] - 1e-4
        own = weights.gather(1, tokens)
        before = (weights * (weights > 1.001 * own)).sum(1) / weights.sum(1)
        return torch.logical_and(own[:, 0] > 0.999 * params.min_p, before < params.top_p + 1e-3)

"""Puts the library's logprobs into vLLM's layout: a row for each token, whose first column is that token."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors

from sampling_core import ScoreResult, SlotSampler, StepResult

from ._columns import AllColumns
from ._turn import Turn


class Named(NamedTuple):
    """The requests' `logprob_token_ids`, padded with -1, and their logprobs, for each row of logits."""

    ids: Tensor
    logprobs: Tensor


def score_named_ids(
    core: SlotSampler,
    columns: AllColumns,
    turn: Turn,
    ids: NDArray[np.int64],
    temperatures: NDArray[np.float32] | None,
) -> Named:
    """`ids` has a row for each request. With `temperatures` the logprobs are processed, and else raw."""
    logits = turn.logits
    named = async_tensor_h2d(ids, logits.device)
    if turn.drafts is not None:
        named = named.repeat_interleave(turn.drafts.offsets.diff(), dim=0, output_size=len(logits))
    if temperatures is None:
        return Named(named, core.score(logits, named).logprobs)
    # This is clause 6.6's recipe, in which a greedy temperature goes without the bitmask.
    temperature = async_tensor_h2d(temperatures, logits.device)
    kept = core.kept(logits, turn.rows).masked_fill_(temperature[:, None] == 0, -1)
    adjusted = columns.own(core.apply_penalties(logits, turn.rows))
    return Named(named, core.score(adjusted, named, temperature, kept).logprobs)


def for_vllm(result: StepResult[Tensor], length: int, few_tokens_left: bool, named: Named | None) -> Any:
    """`length` is that of the longest top-n list that a request asked for."""
    ids, logprobs = _table(result.tokens, result, length, few_tokens_left)
    if named is not None:
        if result.reached is not None:
            reached = result.reached.clamp_min(0)
            named = Named(named.ids[reached], named.logprobs[reached])
        width = max(length, named.ids.shape[-1]) + 1
        ids, logprobs = widened(ids, logprobs, width)
        # The first column stays the chosen token's.
        before_and_after = (1, width - 1 - named.ids.shape[-1])
        named_ids = pad(named.ids, before_and_after, value=-1)
        is_named = named_ids >= 0
        ids = torch.where(is_named, named_ids, ids)
        logprobs = torch.where(is_named, pad(named.logprobs, before_and_after), logprobs)
    if result.lengths is None:
        return LogprobsTensors(ids, logprobs, result.ranks)
    # vLLM reads as many rows from each request's start as it emitted, so the runs need no packing.
    requests, places = result.tokens.shape
    starts = list(range(0, requests * places + 1, places))
    return LogprobsTensors(ids.flatten(0, 1), logprobs.flatten(0, 1), result.ranks.flatten(), starts)


def of_prompt(core: SlotSampler, logits: Tensor, tokens: Tensor, length: int) -> Any:
    scores = core.score(logits, tokens, top=length)
    return LogprobsTensors(*_table(tokens, scores, length, few_tokens_left=True), scores.ranks)


def widened(ids: Tensor, logprobs: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Pad the columns to `width`. vLLM cuts each row to what its request asked for, so none is reported."""
    extra = (0, width - ids.shape[-1])
    return pad(ids, extra), pad(logprobs, extra, value=-torch.inf)


def _table(
    tokens: Tensor, result: StepResult[Tensor] | ScoreResult[Tensor], length: int, few_tokens_left: bool
) -> tuple[Tensor, Tensor]:
    if not length:
        return tokens.unsqueeze(-1), result.logprobs.unsqueeze(-1)
    top_ids = result.top_ids.narrow(-1, 0, length)
    if few_tokens_left:
        top_ids = _with_distinct_fillers(top_ids)
    # vLLM decodes every id that it gets, and -1 would end its API server.
    ids = torch.cat((tokens.unsqueeze(-1), top_ids), -1).clamp_min_(0)
    return ids, torch.cat((result.logprobs.unsqueeze(-1), result.top_logprobs.narrow(-1, 0, length)), -1)


def _with_distinct_fillers(top_ids: Tensor) -> Tensor:
    """Fill a short list with low ids that it lacks. vLLM keys a list by id, so a repeat would hide an entry.

    The ids that are listed already sort first, and there are no more of them than filled places.
    """
    low_ids = torch.arange(top_ids.shape[-1], device=top_ids.device)
    is_listed = (top_ids.unsqueeze(-1) == low_ids).any(-2)
    return torch.where(top_ids < 0, is_listed.argsort(dim=-1, descending=True, stable=True), top_ids)

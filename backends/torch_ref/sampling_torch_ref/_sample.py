"""Sections 3 to 6 for one slice of rows, in groups of rows that need the same work."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core import BackendConfig, Settings, Status, StepResult

from ._candidates import Candidates, collapse_infinite_rows, first_best
from ._clean import clean
from ._draw import draw
from ._logprobs import report_logprobs
from ._results import idle_result
from ._rows import Rows
from ._truncate import filters_of, truncate
from ._weights import softmax


class Adjusted(NamedTuple):
    """One slice of rows after section 2."""

    rows: Rows
    logits: Tensor
    """float32 without NaN, and without padding."""
    raw: Tensor | None
    """The same columns as the caller gave them."""
    had_nan: Tensor
    is_lifted: Tensor
    """Whether 2.9 found nothing else left in these columns. Only shards need to know."""
    positions: Tensor


def sample_rows(part: Adjusted, config: BackendConfig, chosen: Tensor | None = None) -> StepResult[Tensor]:
    """A row's entry of `chosen` takes the place of its draw, unless that entry is -1."""
    rows, adjusted, raw, had_nan, _, positions = part
    result = idle_result(len(rows), config.max_logprobs, rows.device)
    adjusted = collapse_infinite_rows(adjusted)
    best = adjusted.amax(1, keepdim=True)
    empty = best[:, 0] == -math.inf
    result.status.fill_(Status.OK).masked_fill_(had_nan, Status.NAN).masked_fill_(empty, Status.EMPTY)

    kinds = zip(rows.settings, empty.tolist(), strict=True)
    for group in rows.groups(None if is_empty else _group_key(settings) for settings, is_empty in kinds):
        logits, group_best = group.take(adjusted), group.take(best)
        shared, kept = group.settings[0], None
        if shared.greedy:
            result.tokens[group.index] = first_best(logits)[:, 0]
        else:
            kept = truncate(logits, group, group_best, config.conventions)
            result.tokens[group.index] = draw(kept, group, group_best, group.take(positions))[:, 0]
        if chosen is not None:
            own = group.take(chosen)
            result.tokens[group.index] = torch.where(own >= 0, own, group.take(result.tokens))

        if shared.logprobs is None:
            continue
        if config.processed_logprobs:
            kept = kept or truncate(logits, group, group_best, config.conventions)
            report_logprobs(result, group, kept, group.column(lambda settings: settings.temperature))
        else:
            assert raw is not None, "the sampler passes raw logits whenever a row asks for their logprobs"
            source = Candidates.whole_vocabulary(clean(group.take(raw))[0])
            report_logprobs(result, group, source, torch.ones_like(group_best))
    return result


def kept_rows(adjusted: Tensor, rows: Rows, config: BackendConfig) -> Tensor:
    """Clause 6.6, as a bitmask. `adjusted` is float32 `[rows, vocab_size]` without NaN."""
    words = math.ceil(config.vocab_size / 32)
    flags = torch.zeros((len(rows), words * 32), dtype=torch.int32, device=rows.device)
    for group, kept in _kept_by_group(adjusted, rows, config):
        owners, places = (kept.logits > -math.inf).nonzero(as_tuple=True)
        flags[group.index[owners], kept.ids.expand_as(kept.logits)[owners, places]] = 1
    return bitmask_of(flags)


def bitmask_of(flags: Tensor) -> Tensor:
    """`flags` is int32 `[rows, 32 * words]`."""
    shifts = torch.arange(32, dtype=torch.int32, device=flags.device)
    return (flags.view(len(flags), -1, 32) << shifts).sum(2, dtype=torch.int32)


def probabilities(adjusted: Tensor, rows: Rows, config: BackendConfig) -> Tensor:
    """The distributions that the rows are drawn from, which 8.2 calls p. An empty row's is all 0."""
    probs = torch.zeros_like(adjusted)
    for group, kept in _kept_by_group(adjusted, rows, config):
        temperature = group.column(lambda settings: settings.temperature)
        shares = softmax(kept.logits, kept.logits.amax(1, keepdim=True), temperature)
        # The places that hold no token add their 0 to some id.
        probs.index_put_((group.index[:, None], kept.ids.long()), shares, accumulate=True)
    return probs


def _kept_by_group(adjusted: Tensor, rows: Rows, config: BackendConfig) -> Iterator[tuple[Rows, Candidates]]:
    """The tokens that each row is drawn from. Empty rows are in no group."""
    adjusted = collapse_infinite_rows(adjusted)
    best = adjusted.amax(1, keepdim=True)
    kinds = zip(rows.settings, (best[:, 0] == -math.inf).tolist(), strict=True)
    for group in rows.groups(None if is_empty else _group_key(settings) for settings, is_empty in kinds):
        logits, group_best = group.take(adjusted), group.take(best)
        if group.settings[0].greedy:
            yield group, Candidates(group_best, first_best(logits).int())
        else:
            yield group, truncate(logits, group, group_best, config.conventions)


def _group_key(settings: Settings) -> Hashable:
    """Equal for rows that take the same path through `sample_rows`."""
    return settings.greedy, filters_of(settings), settings.logprobs is None

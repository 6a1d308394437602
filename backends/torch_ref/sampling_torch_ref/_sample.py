"""Sections 3 to 6 for one slice of rows, in groups of rows that need the same work."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core import BackendConfig, Settings, Status, StepResult

from ._candidates import Candidates
from ._clean import clean
from ._draw import draw
from ._logprobs import report_logprobs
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
    had_nan: list[bool]
    is_lifted: list[bool]
    """Whether 2.9 found nothing else left in these columns. Only shards need to know."""
    positions: list[int]


def sample_rows(
    part: Adjusted, config: BackendConfig, result: StepResult[Tensor], chosen: Tensor | None = None
) -> None:
    """Fill in these rows of a blank result. A row's entry of `chosen`, unless -1, takes its draw's place."""
    rows, adjusted, raw, had_nan, _, positions = part
    statuses = [Status.EMPTY] * len(rows)
    for group, whole in _groups(adjusted, rows):
        shared, index, kept = group.settings[0], group.take(rows.index), None
        if shared.greedy:
            tokens = whole.first_id()[:, 0]
        else:
            kept = truncate(whole, group, config.conventions)
            tokens = draw(kept, group, whole.best, [positions[row] for row in group.places])[:, 0]
        if chosen is not None:
            own = group.take(chosen)
            tokens = torch.where(own >= 0, own, tokens)
        result.tokens[index] = tokens
        for row in group.places:
            statuses[row] = Status.NAN if had_nan[row] else Status.OK

        if shared.logprobs is None:
            continue
        if config.processed_logprobs:
            source = kept or truncate(whole, group, config.conventions)
            temperature = group.column(lambda settings: settings.temperature)
        else:
            assert raw is not None, "the sampler passes raw logits whenever a row asks for their logprobs"
            source, temperature = Candidates(clean(group.take(raw))[0]), torch.ones_like(whole.best)
        report_logprobs(result, index, group, source, temperature)
    result.status[rows.index] = result.status.new_tensor(statuses)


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
        shares = softmax(kept.logits, kept.best, temperature)
        # The places that hold no token add their 0 to some id.
        probs.index_put_((group.index[:, None], kept.ids.long()), shares, accumulate=True)
    return probs


def _kept_by_group(adjusted: Tensor, rows: Rows, config: BackendConfig) -> Iterator[tuple[Rows, Candidates]]:
    """The tokens that each row is drawn from."""
    for group, whole in _groups(adjusted, rows):
        if group.settings[0].greedy:
            yield group, whole.ranked([1] * len(group))
        else:
            yield group, truncate(whole, group, config.conventions)


def _groups(adjusted: Tensor, rows: Rows) -> Iterator[tuple[Rows, Candidates]]:
    """The rows that need the same work, and all their tokens. Empty rows are in no group."""
    whole = Candidates(adjusted).collapse_infinite_rows()
    kinds = zip(rows.settings, whole.best.tolist(), strict=True)
    keys = [_group_key(settings) if best > -math.inf else None for settings, (best,) in kinds]
    for group in rows.groups(keys):
        yield group, whole if len(group) == len(rows) else Candidates(group.take(whole.logits))


def _group_key(settings: Settings) -> Hashable:
    """Equal for rows that take the same path through `sample_rows`."""
    return settings.greedy, filters_of(settings), settings.logprobs is None

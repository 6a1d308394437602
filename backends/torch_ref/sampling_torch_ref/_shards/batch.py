"""A batch's calls on one shard."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sampling_core.backend import BackendConfig, Exchanges, ScoreResult, Shard, StepResult

from .._clean import clean
from .._sample import Adjusted, bitmask_of
from .keys import possible, row_keys
from .lockstep import in_lockstep
from .offers import OwnRow
from .row import Outcome, settle_row
from .score import score_row


class ShardedCalls:
    def __init__(self, shard: Shard, config: BackendConfig) -> None:
        self._shard, self._config = shard, config

    def sample(self, parts: Iterable[Adjusted], result: StepResult[Tensor]) -> None:
        for place, outcome in self._settle(parts, kept=False).items():
            result.tokens[place], result.status[place] = outcome.token, outcome.status
            if (report := outcome.report) is not None:
                result.logprobs[place], result.ranks[place] = report.logprob[0], report.rank
                result.top_ids[place, : len(report.top_ids)] = report.top_ids
                result.top_logprobs[place, : len(report.top_ids)] = report.top_logprobs

    def kept(self, parts: Iterable[Adjusted], mask: Tensor) -> Tensor:
        """`mask` is all 0."""
        for place, outcome in self._settle(parts, kept=True).items():
            flags = mask.new_zeros(32 * mask.shape[1]).index_fill_(0, outcome.kept_ids, 1)
            mask[place] = bitmask_of(flags[None])[0]
        return self._shard.gather_kept(mask)

    def score(
        self, logits: Tensor, had_nan: list[bool], tokens: Tensor, temperatures: Tensor, top: int
    ) -> list[ScoreResult[Tensor]]:
        first_id = self._shard.tokens.start
        rows = zip(logits, had_nan, tokens, temperatures, strict=True)
        talks = [score_row(own, first_id, nan, ids, temperature, top) for own, nan, ids, temperature in rows]
        return in_lockstep(talks, self._shard)

    def _settle(self, parts: Iterable[Adjusted], kept: bool) -> dict[int, Outcome]:
        rows = {
            place: self._own_row(part, row) for part in parts for row, place in enumerate(part.rows.places)
        }
        exchanges = Exchanges.serving(Exchanges.of(row.settings, self._config, kept) for row in rows.values())
        talks = [settle_row(row, exchanges, self._config) for row in rows.values()]
        return dict(zip(rows, in_lockstep(talks, self._shard), strict=True))

    def _own_row(self, part: Adjusted, row: int) -> OwnRow:
        request, first_id = part.rows.requests[row], self._shard.tokens.start
        raw_keys = torch.empty(0, dtype=torch.int64, device=part.logits.device)
        if part.raw is not None and request.settings.needs_raw_logprobs(self._config):
            # A shard that is all padding has one column of -inf, whose id ranks after every real one.
            raw_keys = row_keys(clean(part.raw[row, None])[0][0], first_id)
        return OwnRow(
            request.settings,
            request.seed,
            part.positions[row],
            possible(row_keys(part.logits[row], first_id)),
            raw_keys,
            part.had_nan[row],
            part.is_lifted[row],
        )

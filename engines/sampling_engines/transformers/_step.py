"""What transformers' loop calls at each step: one object draws, and one says which rows have ended."""

import dataclasses
import math
from typing import Any

import torch

from sampling_core import BackendUnavailable, SamplingError, SlotSampler, Status, ThinkingMarkers

from ._params import Row
from ._plan import Plan


class SamplingProcessor:
    """The loop's only logits processor, which draws each row's token.

    It returns scores of 0 for that token and -inf for the rest, so the loop's argmax has to take it. The
    sampler is built at the first call, since only the logits tell the size of the vocabulary.
    """

    def __init__(
        self, backend: str, plan: Plan, prompts: list[torch.Tensor], thinking: ThinkingMarkers | None
    ) -> None:
        self._backend, self._plan, self._prompts, self._thinking = backend, plan, prompts, thinking
        self._sampler: SlotSampler | None = None
        self.ended = torch.zeros(len(prompts), dtype=torch.bool, device=prompts[0].device)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        plan, slots = self._plan, range(len(scores))
        scores = plan.before(input_ids, scores).float()
        sampler = self._sampler or self._open(scores)
        if plan.after is None:
            result = sampler.step(sampler.from_torch(scores), slots)
        else:
            adjusted = sampler.to_torch(sampler.apply_penalties(sampler.from_torch(scores), slots))
            scores = plan.after(input_ids, adjusted.to(scores.device)).float()
            result = sampler.sample(sampler.from_torch(scores), slots)
            sampler.accumulate_counts(result, slots)
        tokens, status = (sampler.to_torch(each).to(scores.device) for each in (result.tokens, result.status))
        if empty := ((status == Status.EMPTY) & ~self.ended).nonzero().flatten().tolist():
            raise SamplingError(f"row {empty[0]} has no token left to draw: every one is banned or NaN")
        self._scores = scores
        self._one_hot_scores = torch.full_like(scores, -math.inf).scatter_(1, tokens.long()[:, None], 0.0)
        return self._one_hot_scores

    def restore_scores(self) -> None:
        """Put the real scores into the tensor that the loop keeps for `output_scores`, after its argmax."""
        self._one_hot_scores.copy_(self._scores)

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.close()

    def _open(self, scores: torch.Tensor) -> SlotSampler:
        vocab_size = scores.shape[1]
        options: dict[str, Any] = {
            "vocab_size": vocab_size,
            "max_requests": len(scores),
            "conventions": "transformers",
            "max_logprobs": 0,
            "max_biased_ids": max(len(row.params.logit_bias or ()) for row in self._plan.rows),
            "history_window": max(1, *(row.history_window for row in self._plan.rows)),
            "thinking": self._thinking,
        }
        try:
            self._sampler = SlotSampler(self._backend, device=scores.device, **options)
        except BackendUnavailable:
            # The backend cannot run on the model's device, so it uses its own, and the logits are moved.
            self._sampler = SlotSampler(self._backend, **options)
        # Ids that have no logit, such as an image token or an end token of -1, can never be drawn.
        ends = [token for token in self._plan.end_ids if 0 <= token < vocab_size]
        for index, (row, prompt) in enumerate(zip(self._plan.rows, self._prompts, strict=True)):
            stops = [*row.stop_ids, *(ends if row.params.min_tokens else ())]
            params = dataclasses.replace(
                row.params, stop_token_ids=stops, min_tokens=row.params.min_tokens if stops else 0
            )
            # They must keep their place where the order counts. Elsewhere they do not move the noise.
            keeps_places = row.history_window or params.thinking_token_budget is not None
            known = (prompt >= 0) & (prompt < vocab_size)
            self._sampler.admit(index, params, prompt if keeps_places else prompt[known])
        self._sampler.prepare_step()
        return self._sampler


class RowCriteria(list[Any]):
    """Stands in for the loop's stopping criteria, and adds each row's own stop ids to them.

    It also tells the processor which rows have ended, since those may be left without a token to draw.
    """

    def __init__(self, criteria: Any, rows: list[Row], sampling: SamplingProcessor) -> None:
        self._criteria, self._sampling = criteria, sampling
        self._stops = [_StopIds(rows, sampling.ended.device)] if any(row.stop_ids for row in rows) else []
        # The loop also looks through its criteria, and asks them for the longest length.
        super().__init__([*criteria, *self._stops])
        self.max_length = criteria.max_length

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        if scores is not None:
            self._sampling.restore_scores()
        for criterion in (self._criteria, *self._stops):
            self._sampling.ended = self._sampling.ended | criterion(input_ids, scores, **kwargs)
        return self._sampling.ended


class _StopIds:
    def __init__(self, rows: list[Row], device: torch.device) -> None:
        width = max(len(row.stop_ids) for row in rows)
        padded = [[*row.stop_ids, *[-1] * (width - len(row.stop_ids))] for row in rows]
        # The loop pads the rows that have ended only if a criterion has an attribute of this name.
        self.eos_token_id = torch.tensor(padded, device=device)

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        return (input_ids[:, -1:] == self.eos_token_id).any(dim=1)

"""What transformers' loop calls at each step: one object draws, and one says which rows have ended."""

import dataclasses
import math
from typing import Any

import torch

from sampling_core import BackendUnavailable, Request, Sampler, SamplingError, Status

from ._params import Row
from ._plan import Plan


class Drawer:
    """The loop's only logits processor. It opens its sampler on the first logits, which tell their width."""

    def __init__(self, backend: str, plan: Plan, prompts: list[torch.Tensor]) -> None:
        self._backend, self._plan, self._prompts = backend, plan, prompts
        self._sampler: Sampler | None = None
        self.ended = torch.zeros(len(prompts), dtype=torch.bool, device=prompts[0].device)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        plan = self._plan
        scores = plan.before(input_ids, scores).float()
        sampler = self._sampler or self._open(scores)
        if plan.after is None:
            result = sampler.step(sampler.from_torch(scores))
        else:
            adjusted = sampler.to_torch(sampler.apply_penalties(sampler.from_torch(scores)))
            scores = plan.after(input_ids, adjusted.to(scores.device)).float()
            result = sampler.sample(sampler.from_torch(scores))
            sampler.accumulate_counts(result)
        tokens, status = (sampler.to_torch(each).to(scores.device) for each in (result.tokens, result.status))
        if empty := ((status == Status.EMPTY) & ~self.ended).nonzero().flatten().tolist():
            raise SamplingError(f"row {empty[0]} has no token left to draw: every one is banned or NaN")
        self._scores = scores
        self._choice = torch.full_like(scores, -math.inf).scatter_(1, tokens.long()[:, None], 0.0)
        return self._choice

    def restore_scores(self) -> None:
        """Once the loop has taken its argmax, puts the real scores in the tensor that it keeps."""
        self._choice.copy_(self._scores)

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.close()

    def _open(self, scores: torch.Tensor) -> Sampler:
        vocab_size = scores.shape[1]
        options: dict[str, Any] = {
            "vocab_size": vocab_size,
            "max_requests": len(scores),
            "conventions": "transformers",
            "max_logprobs": 0,
            "max_biased_ids": max(len(row.params.logit_bias or ()) for row in self._plan.rows),
        }
        try:
            self._sampler = Sampler(self._backend, device=scores.device, **options)
        except BackendUnavailable:
            # The model is elsewhere, so its logits are moved.
            self._sampler = Sampler(self._backend, **options)
        # Ids that the head lacks, such as an image token or an end token of -1, can never be drawn.
        ends = [token for token in self._plan.end_ids if 0 <= token < vocab_size]
        requests = []
        for index, (row, prompt) in enumerate(zip(self._plan.rows, self._prompts, strict=True)):
            stops = [*row.stop_ids, *(ends if row.params.min_tokens else ())]
            params = dataclasses.replace(
                row.params, stop_token_ids=stops, min_tokens=row.params.min_tokens if stops else 0
            )
            requests.append(Request(index, params, prompt[(prompt >= 0) & (prompt < vocab_size)]))
        self._sampler.prepare_step(requests)
        return self._sampler


class Criteria(list[Any]):
    """Stands in for the loop's stopping criteria. It adds each row's stop ids, and tells the drawer."""

    def __init__(self, criteria: Any, rows: list[Row], drawer: Drawer) -> None:
        self._criteria, self._drawer = criteria, drawer
        self._stops = [_StopIds(rows, drawer.ended.device)] if any(row.stop_ids for row in rows) else []
        # The loop also looks through its criteria, and asks them for the longest length.
        super().__init__([*criteria, *self._stops])
        self.max_length = criteria.max_length

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        if scores is not None:
            self._drawer.restore_scores()
        for criterion in (self._criteria, *self._stops):
            self._drawer.ended = self._drawer.ended | criterion(input_ids, scores, **kwargs)
        return self._drawer.ended


class _StopIds:
    def __init__(self, rows: list[Row], device: torch.device) -> None:
        width = max(len(row.stop_ids) for row in rows)
        padded = [[*row.stop_ids, *[-1] * (width - len(row.stop_ids))] for row in rows]
        # The loop pads the rows that have ended only if a criterion has an attribute of this name.
        self.eos_token_id = torch.tensor(padded, device=device)

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        return (input_ids[:, -1:] == self.eos_token_id).any(dim=1)

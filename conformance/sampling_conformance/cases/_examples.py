"""Rows whose right result is written out, run side by side in one batch."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sampling_core import Request, SamplingParams, Status

from ..spec.mismatch import Mismatch, require_equal
from ..spec.near_ties import error_bounds
from ..spec.result_checks import HostResult
from ..spec.shadow import ShadowedSampler
from ..spec.twin import Row
from ._case import Trial
from ._expect import require_close
from ._inputs import INF, Values, as_logits
from ._seeds import seed_favouring


def greedy(seed: int | None = 0, **params: Any) -> SamplingParams:
    return SamplingParams(temperature=0, seed=seed, **params)


@dataclass(frozen=True)
class Example:
    """One request and one row of logits, with the results that they must give."""

    logits: Values
    """A row that is shorter than the vocabulary goes on with -inf."""
    params: SamplingParams
    token: int | Collection[int]
    """The right token, or the set that it must come from."""
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    status: Status = Status.OK
    adjusted: Sequence[float] = ()
    """The right adjusted logits of the first few tokens, if they are to be checked."""


def probes(
    logits: Values, params: SamplingParams, kept: Collection[int], tokens: Iterable[int]
) -> list[Example]:
    """For each of `tokens`, an example that shows in one draw whether the filters kept it.

    Its seed gives the token the highest noise, so it is drawn if and only if it is kept.
    """
    return [
        Example(
            logits, dataclasses.replace(params, seed=seed_favouring(token)), token if token in kept else kept
        )
        for token in tokens
    ]


class ExampleBatch:
    """The examples as one batch, on a sampler that excuses no near-tie. A request's id is its row."""

    def __init__(
        self,
        trial: Trial,
        clause: str,
        examples: Sequence[Example],
        dtype: str | None = None,
        conventions: str = "vllm",
        **options: Any,
    ) -> None:
        self._clause, self._examples, self._conventions = clause, examples, conventions
        vocab_size = max(len(example.logits) for example in examples)
        values = np.full((len(examples), vocab_size), -INF, dtype=np.float32)
        for row, example in zip(values, examples, strict=True):
            row[: len(example.logits)] = example.logits
        self.logits = as_logits(trial, values, dtype)
        self.shadow: ShadowedSampler = trial.open(
            vocab_size, len(examples), exact=True, conventions=conventions, **options
        )
        self.restart()

    def restart(self) -> None:
        self.shadow.release_all()
        self.shadow.prepare_step(
            Request(row, example.params, example.prompt, example.output)
            for row, example in enumerate(self._examples)
        )

    def step(self, bitmask: torch.Tensor | None = None) -> HostResult:
        if any(example.adjusted for example in self._examples):
            self._check_adjusted(self.shadow.apply_penalties(self.logits, bitmask))
        result = self.shadow.step(self.logits, bitmask)
        self.check(result.tokens, result.status)
        return result

    def check(self, tokens: torch.Tensor, statuses: torch.Tensor) -> None:
        for row, example in enumerate(self._examples):
            token, right = int(tokens[row]), example.token
            if token not in ([right] if isinstance(right, int) else right):
                raise Mismatch(self._clause, f"token of row {row}", token, right)
            require_equal("5", f"status of row {row}", Status(int(statuses[row])).name, example.status.name)

    def _check_adjusted(self, adjusted: torch.Tensor) -> None:
        for row, example in enumerate(self._examples):
            logits = self.logits[row].float().numpy()
            errors = error_bounds(
                Row(logits, example.params, example.prompt, example.output, self._conventions)
            )
            for token, right in enumerate(example.adjusted):
                subject = f"adjusted logit of token {token} in row {row}"
                require_close(self._clause, subject, float(adjusted[row, token]), right, errors[token])

"""Allocates the results of the backend's calls."""

import math

from sampling_core.backend import BackendConfig, ScoreResult, StepResult

from ._chips import Tensor, TensorSpec
from ._layout import CHUNK
from ._reserve import Reserve


class Results:
    def __init__(self, reserve: Reserve, config: BackendConfig) -> None:
        self._reserve, self._config = reserve, config

    def of_step(self, rows: int, out: Tensor = None) -> StepResult[Tensor]:
        return self._of_draws(self._empty("uint32", rows) if out is None else out, rows)

    def of_runs(self, rows: int, places: int, is_packed: bool) -> StepResult[Tensor]:
        result = self._of_draws(self._empty("int32", rows, places), rows, places)
        result.lengths = self._empty("int32", rows)
        result.reached = self._empty("int32", rows, places) if is_packed else None
        return result

    def of_score(self, shape: tuple[int, ...], top: int) -> ScoreResult[Tensor]:
        return ScoreResult(
            logprobs=self._empty("float32", *shape),
            ranks=self._empty("int32", *shape),
            top_ids=self._empty("int32", shape[0], top),
            top_logprobs=self._empty("float32", shape[0], top),
            entropy=self._empty("float32", shape[0]),
            status=self._empty("int32", shape[0]),
        )

    def of_kept(self, rows: int) -> Tensor:
        return self._empty("int32", rows, math.ceil(self._config.vocab_size / CHUNK))

    def _of_draws(self, tokens: Tensor, *shape: int) -> StepResult[Tensor]:
        return StepResult(
            tokens=tokens,
            status=self._empty("int32", shape[0]),
            logprobs=self._empty("float32", *shape),
            ranks=self._empty("int32", *shape),
            top_ids=self._empty("int32", *shape, self._config.max_logprobs),
            top_logprobs=self._empty("float32", *shape, self._config.max_logprobs),
        )

    def _empty(self, dtype: str, *shape: int) -> Tensor:
        return self._reserve.empty(TensorSpec(shape, dtype, False), is_result=True)

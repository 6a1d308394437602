"""The four methods. They take torch tensors on the CPU, and work on one row at a time in float64."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sampling_core import Backend, BackendConfig, Status, StepPlan, StepResult

from .adjust import adjust
from .draw import count_kept, draw, log_softmax, place_of, rank
from .state import Floats, RequestState


class NumpyBackend(Backend[Tensor]):
    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.requests: dict[int, RequestState] = {}
        self.slots: tuple[int, ...] = ()

    def prepare_step(self, plan: StepPlan) -> None:
        for slot, history in plan.histories.items():
            self.requests[slot] = RequestState(history, plan.settings[slot], self.config)
        for slot, settings in plan.settings.items():
            self.requests[slot].settings = settings
        self.slots = plan.slots

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        adjusted = np.full((len(logits), self.config.vocab_size), -np.inf, dtype=np.float32)
        for row, request in self._batch():
            values, _ = self._read(logits[row])
            words = None if bitmask is None else bitmask[row].numpy()
            adjusted[row] = adjust(values, request, words, self.config.conventions)
        return torch.from_numpy(adjusted)

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        result = idle_result(len(adjusted), self.config.max_logprobs)
        for row, request in self._batch():
            values, has_nan = self._read(adjusted[row])
            raw_values, raw_has_nan = (values, False) if raw is None else self._read(raw[row])
            tokens, log_weights = rank(values, request.settings.temperature)
            if len(tokens) == 0:
                result.status[row] = Status.EMPTY
                continue
            kept = count_kept(log_weights, request.settings, self.config.conventions)
            tokens, log_weights = tokens[:kept], log_weights[:kept]
            result.tokens[row] = token = draw(tokens, log_weights, request)
            result.status[row] = Status.NAN if has_nan or raw_has_nan else Status.OK

            if request.settings.logprobs is not None:
                if not self.config.processed_logprobs:  # 6.1
                    values = raw_values
                    tokens, log_weights = rank(values, temperature=1.0)
                logprobs = torch.from_numpy(log_softmax(tokens, log_weights, len(values))).float()
                top = torch.from_numpy(tokens[: request.settings.logprobs])
                result.logprobs[row], result.ranks[row] = logprobs[token], place_of(token, values)
                result.top_ids[row, : len(top)], result.top_logprobs[row, : len(top)] = top, logprobs[top]
        return result

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        for row, request in self._batch():
            if status is not None and int(status[row]) not in (Status.OK, Status.NAN):
                continue
            change = request.take_back if undo else request.append
            for token in tokens[row].reshape(-1).tolist():
                if 0 <= token < self.config.vocab_size:
                    change(token)

    def _batch(self) -> Iterator[tuple[int, RequestState]]:
        """The rows that are not idle."""
        return ((row, self.requests[slot]) for row, slot in enumerate(self.slots) if slot >= 0)

    def _read(self, logits: Tensor) -> tuple[Floats, bool]:
        """A copy of a row without its padding (2.1) and NaNs (2.2), and whether it held a NaN."""
        values = logits[: self.config.vocab_size].detach().double().numpy()
        is_nan = np.isnan(values)
        return np.where(is_nan, -np.inf, values), bool(is_nan.any())


def idle_result(rows: int, max_logprobs: int) -> StepResult[Tensor]:
    return StepResult(
        tokens=torch.zeros(rows, dtype=torch.int64),
        status=torch.full((rows,), Status.IDLE, dtype=torch.int32),
        logprobs=torch.full((rows,), -torch.inf, dtype=torch.float32),
        ranks=torch.zeros(rows, dtype=torch.int32),
        top_ids=torch.full((rows, max_logprobs), -1, dtype=torch.int64),
        top_logprobs=torch.full((rows, max_logprobs), -torch.inf, dtype=torch.float32),
    )

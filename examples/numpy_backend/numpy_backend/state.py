"""What a slot remembers about its request."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from sampling_core import BackendConfig, History, Settings

Floats = NDArray[np.float64]
Ids = NDArray[np.intp]


class RequestState:
    def __init__(self, history: History, settings: Settings, config: BackendConfig) -> None:
        self.settings = settings
        self.seed = history.seed
        self.prompt_ids = history.prompt_ids
        self.prompt_length = history.prompt_length
        self.output_length = history.output_length
        # Kept even while no setting needs them: one that is switched on later sees the whole history (7.4).
        self.counts = np.zeros(config.vocab_size, dtype=np.int32)
        self.counts[history.output_ids] = history.output_counts
        self.tail: deque[int] = deque(history.tail.tolist(), maxlen=config.tail_length)

    @property
    def position(self) -> int:  # 4.4
        return (self.prompt_length + self.output_length - 1) % 2**32

    def append(self, token: int) -> None:
        self.counts[token] += 1
        self.output_length += 1
        self.tail.append(token)

    def take_back(self, token: int) -> None:
        self.counts[token] -= 1
        self.output_length -= 1
        self.tail.pop()

    def ends_with(self, tokens: tuple[int, ...]) -> bool:
        return tuple(self.tail)[-len(tokens) :] == tokens

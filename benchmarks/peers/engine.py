"""The tensors that a peer's engine would hold for one batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sampling_tools.bench.workloads import Batch

Tensor = torch.Tensor


class Engine:
    """All requests have the first one's parameters. The peers use it in turn, with `rewind` between them."""

    def __init__(self, batch: Batch) -> None:
        rows, self.vocab_size = batch.logits.shape
        self.params = params = batch.requests[0].params
        self.scored, self.appends = batch.scored, batch.mode.call == "step"
        device = batch.logits.device

        def filled(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.full((rows,), value, dtype=dtype, device=device)

        def room(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty((rows, *shape), dtype=dtype, device=device)

        int32, blocks = torch.int32, math.ceil(self.vocab_size / 1024)
        self.slots, self.out = torch.arange(rows, dtype=int32, device=device), room(dtype=int32)
        self.temperature, self.top_k = filled(params.temperature), filled(params.top_k, int32)
        self.top_p, self.min_p = filled(params.top_p), filled(params.min_p)
        # What a rejection sampler costs depends on its luck, so each request has its own seed in every run.
        seeds = np.random.default_rng(params.seed).integers(2**62, size=rows)
        self.seeds, self.positions = torch.from_numpy(seeds).to(device), filled(0, torch.int64)
        self.random = {"seed": self.seeds, "offset": self.positions}
        self.winners = room(blocks, dtype=int32), room(blocks)
        self.row_bests, self.logprobs = room(), room()
        self.candidates = room(blocks * 128, dtype=int32), room(blocks * 128)
        self.top_p_room = (
            *(room(blocks), room(blocks), room(blocks, dtype=int32)),
            *(room(blocks, 4), room(blocks, 4), room(blocks, 4, dtype=int32)),
            *(room(), room(), room(dtype=int32), room(4), room(4, dtype=int32), room(dtype=int32)),
        )
        strengths = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self._has_penalties = strengths != (1, 0, 0)
        if self._has_penalties:
            words = math.ceil(self.vocab_size / 32)
            self._output = _places([request.output for request in batch.requests], self.vocab_size, device)
            self.counts = room(self.vocab_size, dtype=int32)
            prompt = torch.unique(_places([request.prompt for request in batch.requests], 32 * words, device))
            self.in_prompt = room(words, dtype=int32).zero_()
            self.in_prompt.view(-1).index_add_(0, prompt // 32, (1 << prompt % 32).to(int32))
            self.bias = room(self.vocab_size, dtype=torch.bfloat16).zero_()
            self.ones, self.zeros = filled(1, int32), filled(0, int32)
            self.vllm_penalties = [filled(each) for each in strengths]
            self.tokenspeed_penalties = [filled(strengths[place], torch.bfloat16) for place in (1, 2, 0)]
        self.rewind()

    def rewind(self) -> None:
        """Forgets the tokens that steps have appended."""
        if self._has_penalties:
            ones = torch.ones_like(self._output, dtype=torch.int32)
            self.counts.zero_().view(-1).index_add_(0, self._output, ones)


def _places(histories: Sequence[Any], width: int, device: torch.device) -> Tensor:
    """Where each row's ids lie in a flattened `[rows, width]` table."""
    places = [np.asarray(ids, dtype=np.int64) + row * width for row, ids in enumerate(histories)]
    return torch.from_numpy(np.concatenate(places)).to(device)

"""The backend's memory on the device. `_kernels/layout.py` describes a slot and a row's scratch space."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sampling_core.backend import BackendConfig, ThinkingMarkers

from ._compile import Address
from ._kernels import layout
from ._kernels.arguments import Scratch, Slots
from ._kernels.history import MAX_APPENDED


@dataclass(frozen=True)
class Geometry:
    """Sizes in int32 words. The memory holds all slots, each row's slot number, and then scratch space."""

    chunk_count: int
    counted: range
    """The tokens that COUNTS has a word for."""
    breakers_start: int
    biases_start: int
    ring_size: int
    slot_size: int
    row_slots_start: int
    scratch_start: int
    scratch_size: int

    @classmethod
    def of(cls, config: BackendConfig) -> "Geometry":
        chunk_count = _round_up(math.ceil(config.vocab_size / layout.CHUNK.value), layout.BLOCK_CHUNKS.value)
        span_count = chunk_count // layout.SPAN.value
        counted = range(chunk_count * layout.CHUNK.value) if config.shard is None else config.shard.tokens
        breakers_start = layout.ARRAYS.value + chunk_count * layout.COUNTS.value + _round_up(len(counted), 32)
        biases_start = breakers_start + (0 if config.shard is None else chunk_count)
        reach = _round_up(config.recent_length, 32)
        ring_size = reach + MAX_APPENDED.value
        slot_size = biases_start + span_count + _round_up(config.max_biased_ids, 32) + ring_size
        losses_start = layout.SCRATCH_ARRAYS.value + chunk_count * layout.LOSS_STARTS.value + span_count
        matches_start = losses_start + min(reach, chunk_count * layout.CHUNK.value)
        slots_end = slot_size * config.max_requests
        return cls(
            chunk_count=chunk_count,
            counted=counted,
            breakers_start=breakers_start,
            biases_start=biases_start,
            ring_size=ring_size,
            slot_size=slot_size,
            row_slots_start=slots_end,
            scratch_start=slots_end + _round_up(config.max_rows, 32),
            scratch_size=matches_start + (reach if reach > layout.MAX_FEW_MATCHES.value else 0),
        )


class State:
    """One allocation, made once, so that a recorded step finds every later request in the same place."""

    def __init__(self, config: BackendConfig, device: torch.device) -> None:
        self.device = device
        self.geometry = geometry = Geometry.of(config)
        words = geometry.scratch_start + config.max_requests * geometry.scratch_size
        self.memory = memory = torch.empty(words, dtype=torch.int32, device=device)
        # Uploads and scans write whatever a kernel reads, so only these two need a first value.
        memory[layout.FLAGS.value : geometry.row_slots_start : geometry.slot_size] = 0
        self.row_slots = memory[geometry.row_slots_start : geometry.scratch_start].fill_(-1)
        thinking = config.thinking
        self.slots = Slots(
            start=Address.of(memory),
            slot_count=config.max_requests,
            slot_size=geometry.slot_size,
            chunk_count=geometry.chunk_count,
            vocab_size=config.vocab_size,
            ring_size=geometry.ring_size,
            markers=Address.of(memory if thinking is None else _marker_table(thinking).to(device)),
            last_of_start=-1 if thinking is None else thinking.start[-1],
            last_of_end=-1 if thinking is None else thinking.end[-1],
            first_counted=geometry.counted.start,
            end_counted=geometry.counted.stop,
        )
        self._scratch = Scratch(
            start=Address.of(memory[geometry.scratch_start :]), size=geometry.scratch_size
        )

    def save_slots(self) -> Callable[[], object]:
        """Returns a function that puts every slot back as it is now."""
        slots = self.memory[: self.geometry.row_slots_start]
        return functools.partial(slots.copy_, slots.clone())

    def scratch_for(self, programs: int) -> Scratch:
        """We keep room for as many programs as there are slots. A larger call gets its own."""
        if programs <= self.slots.slot_count:
            return self._scratch
        return self.new_scratch(programs)

    def new_scratch(self, programs: int) -> Scratch:
        size = self._scratch.size
        return Scratch(torch.empty(programs * size, dtype=torch.int32, device=self.device), size)


def _marker_table(markers: ThinkingMarkers) -> torch.Tensor:
    rows = [
        [len(marker), *marker] + [-1] * (markers.max_length - len(marker))
        for marker in (markers.start, markers.end, markers.forced_end)
    ]
    return torch.tensor(rows, dtype=torch.int32, device="cpu")


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step

"""The backend's memory on the chips, and the uploads that bring it up to date with a plan."""

from collections.abc import Iterator

import numpy as np
import torch

from sampling_core.backend import BackendConfig, Settings, StepPlan

from ._chips import Chips, Tensor, TensorSpec
from ._geometry import Geometry
from ._layout import MOST_SORTED, NONE, PATCH_WORDS, ROW_TABLE_HEADER, SLOT_SHIFT, Arguments, Buffer, ScanMode
from ._patches import has_repeats, pack, phrases

# A larger upload goes through the staging tensor in several rounds, so that no request makes us allocate.
_STAGED_PATCHES = 4096


class State:
    """On each chip: the slots, the row table, any thinking markers, and a tensor that patches go through."""

    def __init__(self, chips: Chips, config: BackendConfig, owned: list[Tensor]) -> None:
        """Each tensor joins `owned` as it is allocated, so that the caller can free it even if this fails."""
        self._chips, self._config = chips, config
        self.geometry = Geometry.of(config, chips.shards, chips.cores)

        def allocate(dtype: str, *shape: int) -> Tensor:
            owned.append(chips.empty(TensorSpec(shape, dtype, False)))
            return owned[-1]

        # Admission writes whatever a kernel reads, so the slots need no first value.
        self.slots = allocate("int32", config.max_requests, self.geometry.slot_words)
        self._staging = allocate("int32", _STAGED_PATCHES, PATCH_WORDS + 2)
        self._page = np.full(ROW_TABLE_HEADER + config.max_rows + config.max_requests, NONE, np.uint32)
        self._row_entries, self._slot_entries = np.split(self._page[ROW_TABLE_HEADER:], [config.max_rows])
        self._row_table = allocate("int32", 2, len(self._page))
        self._send_row_table()
        self._markers = Buffer()
        if (thinking := config.thinking) is not None:
            words = phrases([thinking.start, thinking.end, thinking.forced_end])
            markers = allocate("int32", 1, len(words))
            chips.overwrite(markers, [torch.tensor([words], dtype=torch.int32)])
            self._markers = chips.buffer(markers)

    def arguments(self) -> Arguments:
        """The arguments that are the same in every launch."""
        config, geometry = self._config, self.geometry
        return Arguments(
            vocab_size=config.vocab_size,
            shard_width=geometry.shard_width,
            shards=self._chips.shards,
            max_rows=config.max_rows,
            max_requests=config.max_requests,
            max_logprobs=config.max_logprobs,
            processed_logprobs=config.processed_logprobs,
            array_pitch=geometry.array_pitch,
            bias_room=geometry.bias_room,
            bias_starts_offset=geometry.bias_starts_offset,
            breakers_offset=geometry.breakers_offset,
            repeats_offset=geometry.repeats_offset,
            ring_offset=geometry.ring_offset,
            ring_length=geometry.ring_length,
            summaries_offset=geometry.summaries_offset,
            summary_set_bytes=geometry.summary_set_bytes,
            shortlists_offset=geometry.shortlists_offset,
            plan_offset=geometry.plan_offset,
            state=self._chips.buffer(self.slots),
            row_table=self._chips.buffer(self._row_table),
            markers=self._markers,
            patches=self._chips.buffer(self._staging),
            workers=self._chips.cores,
        )

    def stage_patches(self, plan: StepPlan) -> Iterator[int]:
        """Sends each chip its patches, a round at a time, and gives their number for the update kernel."""
        width = self.geometry.shard_width
        shards = [range(i * width, (i + 1) * width) for i in range(self._chips.shards)]
        packed = [pack(plan, shard, self._config, self.geometry) for shard in shards]
        # A tensor has one shape on all chips, so shards with fewer patches get some that belong to no slot.
        count = max(map(len, packed))
        padded = [np.pad(each, ((0, count - len(each)), (0, 0)), constant_values=NONE) for each in packed]
        for start in range(0, count, _STAGED_PATCHES):
            parts = [
                torch.from_numpy(each[start : start + _STAGED_PATCHES].view(np.int32)) for each in padded
            ]
            self._chips.overwrite(self._staging, parts)
            yield len(parts[0])

    def set_rows(self, plan: StepPlan) -> None:
        for slot, settings in plan.settings.items():
            self._slot_entries[slot] = slot << SLOT_SHIFT | _scan_mode(settings, self._config)
        slots = np.array(plan.slots, dtype=np.int64)
        self._row_entries[:] = NONE
        self._row_entries[: len(slots)] = np.where(slots >= 0, self._slot_entries[slots], NONE)
        self._send_row_table()

    def idle_row(self, row: int) -> None:
        self._row_entries[row] = NONE
        self._send_row_table()

    def _send_row_table(self) -> None:
        self._page[1] = np.bitwise_or.reduce(self._slot_entries[self._slot_entries != NONE])
        tables = np.tile(self._page.view(np.int32), (self._chips.shards, 2, 1))
        tables[:, :, 0] = np.arange(self._chips.shards)[:, None]
        self._chips.overwrite(self._row_table, list(torch.from_numpy(tables)))


def _scan_mode(settings: Settings, config: BackendConfig) -> ScanMode:
    weighs = settings.needs_row_weight(config)
    adjusts = weighs or settings.may_raise_logits
    has_marks = settings.has_penalties or settings.has_biases or has_repeats(settings)
    switches = {
        ScanMode.ADJUSTS: adjusts,
        # Under an allow-list the raw logits are still upper bounds, but they would rule out very little.
        ScanMode.NEEDS_MASKS: settings.allowed is not None or (adjusts and (has_marks or settings.has_bans)),
        ScanMode.HASHES: not settings.keeps_at_most(MOST_SORTED),
        ScanMode.WEIGHTS: weighs,
        ScanMode.RAW: settings.needs_raw_logprobs(config),
        ScanMode.HAS_BANS: settings.has_bans,
        ScanMode.HAS_PENALTIES: settings.has_penalties,
        ScanMode.HAS_BIASES: settings.has_biases,
        ScanMode.HAS_REPEATS: has_repeats(settings),
    }
    return ScanMode(sum(mode for mode, is_on in switches.items() if is_on))

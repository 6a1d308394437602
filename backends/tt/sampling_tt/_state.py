"""The backend's memory on the chips, and the uploads that bring it up to date with a plan."""

import numpy as np
import torch

from sampling_core.backend import BackendConfig, Settings, StepPlan

from ._chips import Chips, Tensor, TensorSpec
from ._exchange import Exchange, exchange_for, widest_exchange
from ._geometry import Geometry
from ._layout import MOST_SORTED, NONE, ROW_TABLE_HEADER, SLOT_SHIFT, Arguments, ScanMode
from ._patches import pack


class State:
    """Two tensors on each chip: the slots, and the row table, which says which slot each row uses."""

    def __init__(self, chips: Chips, config: BackendConfig, owned: list[Tensor]) -> None:
        """Each tensor joins `owned` as it is allocated, so that the caller can free it even if this fails."""
        self._chips, self._config = chips, config
        self.geometry = Geometry.of(config, chips.shards)
        self.exchange = widest_exchange(config)
        """The smallest exchange that serves every row of the present batch."""
        self._slot_entries: dict[int, int] = {}
        self._slot_exchanges: dict[int, Exchange] = {}

        # Admission writes whatever a kernel reads, so the slots need no first value.
        self.slots = chips.empty(TensorSpec((config.max_requests, self.geometry.slot_words), "int32", False))
        owned.append(self.slots)
        self._host_tables = np.full((chips.shards, 1, ROW_TABLE_HEADER + config.max_rows), NONE, np.uint32)
        self._host_tables[:, 0, 0] = range(chips.shards)
        self._row_entries = self._host_tables[:, 0, ROW_TABLE_HEADER:]
        self._row_table = chips.send(self._row_table_parts())
        owned.append(self._row_table)

    def arguments(self) -> Arguments:
        """The arguments that are the same in every launch."""
        config, geometry = self._config, self.geometry
        return Arguments(
            vocab_size=config.vocab_size,
            shard_width=geometry.shard_width,
            shards=self._chips.shards,
            max_rows=config.max_rows,
            max_logprobs=config.max_logprobs,
            processed_logprobs=config.processed_logprobs,
            array_pitch=geometry.array_pitch,
            bias_room=geometry.bias_room,
            summaries_offset=geometry.summaries_offset,
            summary_blocks=geometry.summary_blocks,
            shortlists_offset=geometry.shortlists_offset,
            state=self._chips.buffer(self.slots),
            row_table=self._chips.buffer(self._row_table),
        )

    def send_patches(self, plan: StepPlan) -> Tensor:
        """Sends each chip its patches for this plan. The update kernel then stores them in the slots."""
        width = self.geometry.shard_width
        shards = [range(i * width, (i + 1) * width) for i in range(self._chips.shards)]
        packed = [pack(plan, shard, self._config, self.geometry) for shard in shards]
        # A tensor has one shape on all chips, so shards with fewer patches get some that belong to no slot.
        count = max(map(len, packed))
        padded = [np.pad(each, ((0, count - len(each)), (0, 0)), constant_values=NONE) for each in packed]
        return self._chips.send([torch.from_numpy(each.view(np.int32)) for each in padded])

    def set_rows(self, plan: StepPlan) -> None:
        for slot, settings in plan.settings.items():
            self._slot_entries[slot] = slot << SLOT_SHIFT | _scan_mode(settings, self._config)
            self._slot_exchanges[slot] = exchange_for(settings, self._config)
        self._row_entries[:] = NONE
        self._row_entries[:, : len(plan.slots)] = [self._slot_entries.get(slot, NONE) for slot in plan.slots]
        self._chips.overwrite(self._row_table, self._row_table_parts())
        # A caller's own trace uses the widest exchange. So does an empty batch, which lets them warm that up.
        exchanges = (self._slot_exchanges[slot] for slot in plan.slots if slot >= 0)
        self.exchange = max(exchanges, default=widest_exchange(self._config))

    def idle_row(self, row: int) -> None:
        """The exchange stays as it is until the next plan, since it serves the rows that are left."""
        self._row_entries[:, row] = NONE
        self._chips.overwrite(self._row_table, self._row_table_parts())

    def _row_table_parts(self) -> list[torch.Tensor]:
        return list(torch.from_numpy(self._host_tables.view(np.int32)))


def _scan_mode(settings: Settings, config: BackendConfig) -> ScanMode:
    weighs = settings.needs_row_weight(config)
    switches = {
        # Under an allow-list the raw logits are still upper bounds, but they would rule out very little.
        ScanMode.ADJUSTS: weighs or settings.may_raise_logits or settings.allowed is not None,
        ScanMode.HASHES: not settings.keeps_at_most(MOST_SORTED),
        ScanMode.WEIGHTS: weighs,
        ScanMode.RAW: settings.needs_raw_logprobs(config),
    }
    return ScanMode(sum(mode for mode, is_on in switches.items() if is_on))

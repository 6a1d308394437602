"""The parameters of `draw`, which come as tensors (4.6)."""

import functools
from typing import Any, NamedTuple

import torch

from ._errors import InvalidParams
from ._params import SamplingParams
from ._plan import BackendConfig, Settings
from ._requests.encode import encode_settings


class RowParams(NamedTuple):
    """Tensors on the device that nobody has read, with an entry for each row. None stands for the default."""

    seeds: Any
    """int64 `[rows]`, or 32-bit `[rows, 2]` with the low word first."""
    positions: Any
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None

    def read(self, config: BackendConfig) -> list[tuple[int, Settings | None]]:
        """Each row's seed and settings, for a backend that takes torch's tensors and may wait for them.

        A row that is `INVALID` has no settings.
        """
        given = zip(self._fields[2:], self[2:], strict=True)
        columns = {name: tensor.tolist() for name, tensor in given if tensor is not None}

        @functools.cache
        def settings_of(*values: Any) -> Settings | None:
            try:
                return encode_settings(SamplingParams(**dict(zip(columns, values, strict=True))), config)
            except InvalidParams:
                return None

        rows = zip(_seeds_in(self.seeds), *columns.values(), strict=True)
        return [(seed, settings_of(*values)) for seed, *values in rows]


def _seeds_in(seeds: torch.Tensor) -> list[int]:
    if seeds.ndim == 1:
        return [seed % 2**64 for seed in seeds.tolist()]
    return [low % 2**32 + (high % 2**32 << 32) for low, high in seeds.tolist()]

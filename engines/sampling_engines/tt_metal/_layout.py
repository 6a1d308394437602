"""Reads from a model's configuration how its vocabulary and its lanes lie on the mesh."""

import math
from typing import Any, NamedTuple

from sampling_core import InvalidParams

from ._params import TILE


class Layout(NamedTuple):
    """A *group* is a line of the mesh along `vocab_axis`. With several groups, each has lanes of its own."""

    mesh: Any
    vocab_size: int
    padded_vocab_size: int
    vocab_axis: int
    groups: int
    group_lanes: int
    sub_core_grids: Any
    sub_device_id: Any
    command_queue: int = 0
    lists_logprobs: bool = False
    """Whether the model takes the 32 best logprobs, in place of the drawn token's alone."""

    @property
    def lanes(self) -> int:
        return self.groups * self.group_lanes

    @classmethod
    def of_model(cls, args: Any, mesh: Any, tt_ccl: Any, command_queue: int) -> "Layout":
        shape, groups = tuple(mesh.shape), getattr(args, "sampling_dp", 1)
        is_line = min(shape) == 1 and groups == 1
        axis = _long_axis(mesh) if is_line else getattr(args, "sampling_all_gather_axis", 0)
        if groups != 1 and groups != shape[1 - axis]:
            raise InvalidParams(
                f"sampling_dp is {groups}, but with sampling_all_gather_axis {axis} a {shape[0]}x{shape[1]} "
                f"mesh has {shape[1 - axis]} groups"
            )
        return cls(
            mesh=mesh,
            vocab_size=args.vocab_size,
            padded_vocab_size=getattr(args, "padded_vocab_size", None) or args.vocab_size,
            vocab_axis=axis,
            groups=groups,
            group_lanes=TILE * math.ceil(getattr(args, "max_batch_size", TILE) / TILE),
            sub_core_grids=getattr(args, "sub_core_grids", None),
            sub_device_id=getattr(tt_ccl, "worker_sub_device_id", None),
            command_queue=command_queue,
            lists_logprobs=getattr(args, "use_topk_logprobs", False),
        )

    @classmethod
    def of_1d_config(cls, config: Any) -> "Layout":
        """There `vocab_size` is the padded one."""
        shape = tuple(config.mesh_device.shape)
        if len(shape) != 2 or min(shape) != 1:
            raise InvalidParams(f"SamplingState1D only supports 1D mesh topologies, got shape {shape}")
        return cls(
            mesh=config.mesh_device,
            vocab_size=getattr(config, "valid_vocab_size", None) or config.vocab_size,
            padded_vocab_size=config.vocab_size,
            vocab_axis=_long_axis(config.mesh_device),
            groups=1,
            group_lanes=config.max_batch_size,
            sub_core_grids=config.sub_core_grids,
            sub_device_id=getattr(getattr(config, "tt_ccl", None), "worker_sub_device_id", None),
        )


def _long_axis(mesh: Any) -> int:
    return int(mesh.shape[0] == 1)

"""The Backend interface on Tenstorrent chips: checks and converts tensors, and leaves the work to `Steps`."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from sampling_core import (
    Backend,
    BackendConfig,
    Capabilities,
    InvalidParams,
    StepOrderError,
    StepPlan,
    StepResult,
    Unsupported,
)

from ._chips import Chips, Tensor
from ._layout import CHUNK, round_up
from ._steps import Draw, Route, Steps

_LOGITS = ("logits", "adjusted", "raw")


class TTBackend(Backend[Tensor]):
    """Tiled tensors are logits, and a mesh shards them. Row-major ones are the same on every chip."""

    capabilities = Capabilities(
        capture=True, shards=True, options=("sub_core_grids", "vocab_axis"), features=("caller_graphs",)
    )

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._chips = chips = self._open_chips()
        owned: list[Tensor] = []
        try:
            self._shard_width = _shard_width(config, chips.shards)
            self._steps = Steps(chips, config, self._shard_width, owned)
        except BaseException:
            chips.close(owned)
            raise
        self.device = chips.device
        if not chips.can_capture:
            self.capabilities = dataclasses.replace(self.capabilities, capture=False, features=())

    def _open_chips(self) -> Chips:
        from ._mesh import Mesh

        return Mesh(self.config.device, self.config.options)

    def prepare_step(self, plan: StepPlan) -> None:
        self._refuse_while_recording("prepare_step and release")
        self.begin_change()
        self._steps.upload(plan)

    def idle_row(self, row: int, slots: Sequence[int]) -> None:
        self._refuse_while_recording("prepare_step and release")
        self.begin_change()
        self._steps.idle_row(row)

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        return self._steps.adjust(logits, bitmask)

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        return self._draw(Draw(adjusted, adjust=False, raw=raw))

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        self.begin_change()
        self._steps.append(tokens, self.describe("tokens", tokens)[0], status, undo)

    def step(self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None) -> StepResult[Tensor]:
        return self._draw(Draw(logits, adjust=True, commit=True, bitmask=bitmask), out)

    def propose(self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None) -> StepResult[Tensor]:
        if pending is not None:
            self._route()  # Refuses before anything is appended.
            return super().propose(logits, pending, bitmask)
        return self._draw(Draw(logits, adjust=True, bitmask=bitmask))

    def verify(self, logits: Tensor, drafts: Tensor, bitmask: Tensor | None) -> StepResult[Tensor]:
        route = self._route()
        self.begin_change()
        return self._steps.verify(logits, drafts, bitmask, route)

    def capture(
        self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None
    ) -> Callable[[], StepResult[Tensor]]:
        self._refuse_while_recording("capture")
        steps, rows = self._steps, self._steps.rows_of(logits)
        result, spare = steps.new_result(rows, out), steps.new_result(rows, None)
        draw = Draw(logits, adjust=True, commit=True, bitmask=bitmask)
        # A mesh gets a trace for each route, and a replay takes the leanest that serves the batch.
        routes = [route for route in Route if route <= steps.widest_route]
        if self._chips.shards == 1:
            routes = routes[-1:]
        for route in routes:
            steps.draw(draw._replace(commit=False), spare, route)

        def record(route: Route) -> Callable[[], None]:
            return self._chips.record(lambda: steps.draw(draw, result, route))

        traces = {route: record(route) for route in routes}

        def replay() -> StepResult[Tensor]:
            traces[max(steps.route, routes[0])]()
            return result

        return replay

    def close(self) -> None:
        self._chips.close(self._steps.owned)

    def from_torch(self, tensor: torch.Tensor) -> Tensor:
        tensor = tensor.detach().cpu()
        if not tensor.is_floating_point():
            return self._send_integers(tensor)
        if tensor.dtype == torch.float16:  # ttnn has no such type, and float32 holds every value.
            tensor = tensor.float()
        if tensor.dtype not in (torch.bfloat16, torch.float32) or tensor.ndim < 2:
            raise InvalidParams(
                "from_torch takes logits of two axes or more in bfloat16, float16 or float32, "
                f"got {tensor.dtype} of shape {list(tensor.shape)}"
            )
        return self._chips.send(self._split(tensor[None, None] if tensor.ndim == 2 else tensor), tiled=True)

    def to_torch(self, tensor: Tensor) -> torch.Tensor:
        parts, layout = self._chips.fetch(tensor), self._chips.layout_of("to_torch's argument", tensor)
        whole = parts[0].view(torch.int32) if layout.dtype == "uint32" else parts[0]
        if layout.tiled and len(parts) > 1:
            whole = torch.cat(parts, dim=-1)[..., : self.config.vocab_size]
        return whole.reshape(_without_leading_ones(whole.shape, is_list=layout.dtype == "uint32"))

    def describe(self, name: str, tensor: object) -> tuple[tuple[int, ...], str]:
        shape, dtype, tiled = self._chips.layout_of(name, tensor)
        if tiled != (name in _LOGITS):
            raise InvalidParams(f"{name} must be in {'row-major' if tiled else 'tile'} layout")
        if name in _LOGITS and self._chips.shards > 1:
            if shape[-1] != self._shard_width:
                raise InvalidParams(
                    f"{name} has {shape[-1]} columns on each chip, but the sampler's shard_width is "
                    f"{self._shard_width}"
                )
            shape = (*shape[:-1], self.config.vocab_size)
        # A bfloat8_b value is a bfloat16 value, and is converted on the device.
        dtype = "bfloat16" if dtype == "bfloat8_b" else dtype
        return _without_leading_ones(shape, is_list=name in ("out", "tokens", "pending")), dtype

    def copy_into(self, source: Tensor, target: Tensor) -> None:
        self._chips.overwrite(target, self._chips.fetch(source))

    def _draw(self, draw: Draw, out: Tensor | None = None) -> StepResult[Tensor]:
        route = self._route()
        result = self._steps.new_result(self._steps.rows_of(draw.logits), out)
        if draw.commit:
            self.begin_change()
        self._steps.draw(draw, result, route)
        return result

    def _route(self) -> Route:
        if not self._chips.is_recording():
            return self._steps.route
        if not self._chips.can_capture:
            raise Unsupported(
                "a step cannot be recorded in a trace on a mock cluster, or on a mesh whose fabric is off"
            )
        return self._steps.widest_route

    def _send_integers(self, tensor: torch.Tensor) -> Tensor:
        if tensor.dtype in (torch.int64, torch.uint32):
            # An id outside the vocabulary must stay outside it (7.2).
            tensor = tensor.long().clamp(-1, 2**31 - 1).int()
        if tensor.dtype != torch.int32:
            raise InvalidParams(f"from_torch takes bitmasks and ids in int32 or int64, got {tensor.dtype}")
        return self._chips.send([tensor])

    def _split(self, logits: torch.Tensor) -> list[torch.Tensor]:
        if self._chips.shards == 1:
            return [logits]
        if logits.shape[-1] < self.config.vocab_size:
            raise InvalidParams(
                f"logits has {logits.shape[-1]} columns, but vocab_size is {self.config.vocab_size}"
            )
        # This cuts off padding that no chip has room for, or adds what is missing.
        padding = self._chips.shards * self._shard_width - logits.shape[-1]
        return list(torch.split(torch.nn.functional.pad(logits, (0, padding)), self._shard_width, dim=-1))

    def _refuse_while_recording(self, call: str) -> None:
        if self._chips.is_recording():
            raise StepOrderError(f"{call} cannot be recorded in a trace: call before or between replays")


def _without_leading_ones(shape: tuple[int, ...], is_list: bool) -> tuple[int, ...]:
    """Models give four axes: `[1, 1, rows, width]`, and `[1, 1, 1, rows]` for a list of tokens."""
    if len(shape) != 4 or shape[:2] != (1, 1):
        return tuple(shape)
    return tuple(shape[3:] if is_list and shape[2] == 1 else shape[2:])


def _shard_width(config: BackendConfig, shards: int) -> int:
    width = config.shard_width or round_up(math.ceil(config.vocab_size / shards), CHUNK)
    if width * shards < config.vocab_size:
        raise InvalidParams(
            f"shard_width is {width}, so {shards} shards cannot hold a vocab_size of {config.vocab_size}"
        )
    if shards > 1 and width % CHUNK:
        raise InvalidParams(f"shard_width must be a multiple of {CHUNK}, the width of a tile, got {width}")
    return width if shards > 1 else config.vocab_size

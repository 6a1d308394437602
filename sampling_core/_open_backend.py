"""One open backend, and whether it may still be used."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from ._backend import Backend
from ._errors import CapacityError, SamplingError, StepOrderError, Unsupported
from ._offer import Offer
from ._plan import BackendConfig
from ._ranks import GatheredLogits, Ranks, ShardedLogits, WholeLogits
from ._registry import resolve
from ._slots import Slots


class OpenBackend:
    """Finds a backend, agrees with the other ranks, and builds it."""

    def __init__(self, name: str, config: BackendConfig, salt_seeds: bool, process_group: Any) -> None:
        ranks = None if process_group is None else Ranks(process_group)
        self.name, self.device_info, backend_type = resolve(name, config.device)
        self.converts_tensors = backend_type.to_torch is not Backend.to_torch
        own_config, shard = config, None
        if ranks is not None:
            self._agree_with(ranks, config, salt_seeds)
            shard = None if config.shard_width is None else ranks.shard(config.shard_width, config.vocab_size)
            takes_shard = "shard_summaries" in backend_type.capabilities.features
            own_config = dataclasses.replace(config, shard_width=None, shard=shard if takes_shard else None)
        self.backend = _build(self.name, backend_type, own_config)
        self.offer = Offer(self.name, self.backend.capabilities)
        if shard is None:
            self.logits = WholeLogits(self.backend)
        else:
            self.logits = (GatheredLogits if own_config.shard is None else ShardedLogits)(self.backend, shard)
        seeds = () if ranks is None else (ranks.seed,)
        self.slots = Slots(self.backend, self.offer, config, salt_seeds, *seeds)
        self.failure = ""
        """Which call may have left the state half changed, if any has."""
        self._closed = False

    def require_open(self) -> None:
        if self._closed:
            raise StepOrderError("the sampler is closed")

    def require_whole(self) -> None:
        self.require_open()
        if self.failure:
            raise StepOrderError(
                f"an earlier {self.failure}, and may have left the requests half changed: admit them to a "
                "new sampler, each with its prompt, its output and its seed_of"
            )

    def release_capture(self, recording: Callable[[], Any]) -> None:
        if not self._closed:
            self.backend.release_capture(recording)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.backend.close()

    def _agree_with(self, ranks: Ranks, config: BackendConfig, salt_seeds: bool) -> None:
        """Compare this sampler with those of the other ranks."""
        if self.converts_tensors:
            raise Unsupported(
                f"backend {self.name!r} does not support process_group: its tensors are not torch's"
            )
        # Devices and their options may differ. All that decides a token, or a refusal, may not.
        shared = {name: value for name, value in vars(config).items() if name not in ("device", "options")}
        ranks.agree(shared | {"backend": self.name, "salt_duplicate_seeds": salt_seeds})


class _AnySampler(Protocol):
    _open: OpenBackend


S = TypeVar("S", bound=_AnySampler)
P = ParamSpec("P")
R = TypeVar("R")


def changes_state(call: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """If the call fails where it may have changed only part of the state, the sampler goes no further."""

    @functools.wraps(call)
    def guarded(sampler: S, /, *arguments: P.args, **options: P.kwargs) -> R:
        opened = sampler._open
        opened.backend.change_begun = False
        try:
            return call(sampler, *arguments, **options)
        except BaseException as error:
            # An interrupt can land anywhere, so no backend can promise that it changed nothing.
            if opened.backend.change_begun or not isinstance(error, Exception):
                name = call.__name__.lstrip("_")
                opened.failure = opened.failure or f"{name} was cut short by {type(error).__name__}"
            raise

    return guarded


def _build(name: str, backend_type: type[Backend[Any]], config: BackendConfig) -> Backend[Any]:
    """The class's capabilities decide whether it is built. From then on, only the instance's count."""
    Offer(name, backend_type.capabilities).check_config(config)
    backend = _allocate(backend_type, config)
    try:
        Offer(name, backend.capabilities).check_config(config)
    except SamplingError:
        backend.close()
        raise
    return backend


def _allocate(backend_type: type[Backend[Any]], config: BackendConfig) -> Backend[Any]:
    try:
        # State made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            return backend_type(config)
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator has no error type of its own.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise CapacityError(
                f"the device has no memory for {config.max_requests} requests at vocab_size "
                f"{config.vocab_size}: lower max_requests, max_biased_ids or history_window"
            ) from error
        raise

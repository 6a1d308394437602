"""The class that users hold. It knows no device: it checks each call and hands it to a backend."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from ._backend import Backend, Capabilities
from ._configure import configure
from ._errors import CapacityError, InvalidParams, SamplingError, StepOrderError, Unsupported, invalid
from ._offer import Offer
from ._params import Request
from ._plan import BackendConfig
from ._plugin import DeviceInfo
from ._profiling import phase
from ._ranks import Ranks, ShardedLogits, WholeLogits
from ._registry import resolve
from ._result import StepResult
from ._roster import Roster
from ._tensors import TensorChecks

P = ParamSpec("P")
R = TypeVar("R")


def _changes_state(call: Callable[Concatenate[Sampler, P], R]) -> Callable[Concatenate[Sampler, P], R]:
    """If the call fails where it may have changed only part of the state, the sampler goes no further."""

    @functools.wraps(call)
    def guarded(sampler: Sampler, /, *arguments: P.args, **options: P.kwargs) -> R:
        sampler._backend.change_begun = False
        try:
            return call(sampler, *arguments, **options)
        except BaseException as error:
            # An interrupt can land anywhere, so no backend can promise that it changed nothing.
            if sampler._backend.change_begun or not isinstance(error, Exception):
                name = call.__name__.lstrip("_")
                sampler._failure = sampler._failure or f"{name} was cut short by {type(error).__name__}"
            raise

    return guarded


class Sampler:
    """Turns logits into tokens for a changing batch of requests, as docs/semantics.md specifies.

    Tensors are the backend's own. A call that raises has changed nothing, or else the sampler refuses to go
    on and says why. Use a sampler from one thread and one stream at a time.
    """

    def __init__(
        self,
        backend: str = "auto",
        *,
        vocab_size: int,
        max_requests: int = 256,
        device: Any = None,
        conventions: str = "vllm",
        logprobs_mode: str = "raw",
        max_logprobs: int = 20,
        max_biased_ids: int = 1024,
        salt_duplicate_seeds: bool = False,
        shard_width: int | None = None,
        process_group: Any = None,
        backend_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._config = configure(
            vocab_size=vocab_size,
            max_requests=max_requests,
            device=device,
            conventions=conventions,
            logprobs_mode=logprobs_mode,
            max_logprobs=max_logprobs,
            max_biased_ids=max_biased_ids,
            shard_width=shard_width,
            backend_options=backend_options,
        )
        if not isinstance(salt_duplicate_seeds, bool):
            raise invalid("salt_duplicate_seeds", salt_duplicate_seeds, "True or False")
        ranks = None if process_group is None else Ranks(process_group)
        self._name, self._device_info, backend_type = resolve(backend, device)
        self._converts_tensors = backend_type.to_torch is not Backend.to_torch
        config = self._config if ranks is None else self._agree_with(ranks, salt_duplicate_seeds)
        self._backend = _build(self._name, backend_type, config)
        self._offer = Offer(self._name, self._backend.capabilities)
        if ranks is None or self._config.shard_width is None:
            self._logits = WholeLogits(self._backend)
        else:
            self._logits = ShardedLogits(self._backend, ranks, self._config.shard_width)
        self._check = TensorChecks(self._offer, self._config, self._logits.describe)
        seeds = () if ranks is None else (ranks.seed,)
        self._roster = Roster(self._backend, self._offer, self._config, salt_duplicate_seeds, *seeds)
        # Results drawn from the present batch and history: the ones that accumulate_counts takes.
        self._current_results: weakref.WeakSet[StepResult[Any]] = weakref.WeakSet()
        self._prepared = False
        self._closed = False
        self._failure = ""

    @property
    def backend_name(self) -> str:
        """The backend in use; never "auto"."""
        return self._name

    @property
    def device(self) -> Any:
        """The torch device or ttnn mesh that tensors must be on."""
        return self._backend.device

    @property
    def device_info(self) -> DeviceInfo:
        """The device's name, and whether it is real hardware."""
        return self._device_info

    @property
    def capabilities(self) -> Capabilities:
        """What the backend offers."""
        return self._backend.capabilities

    @_changes_state
    def prepare_step(self, requests: Iterable[Request | None]) -> None:
        """Declare the rows of the following steps; None is an idle row.

        An unknown id is admitted with its prompt and output. A known id keeps its history and seed, and
        takes its new parameters. A request that is left out keeps its slot until it is released.
        """
        self._require_whole()
        if not isinstance(requests, Iterable):
            raise invalid("requests", requests, "a list with a Request or None for each row")
        rows = list(requests)
        self._offer.check_rows(len(rows))
        if len(rows) > self._config.max_rows:
            raise CapacityError(
                f"the batch has {len(rows)} rows, and there is room for {self._config.max_rows}: "
                "raise the sampler's max_requests"
            )
        with phase("prepare_step"):
            if self._roster.declare(rows):
                self._current_results.clear()
        self._prepared = True

    @_changes_state
    def step(self, logits: Any, bitmask: Any = None, out: Any = None) -> StepResult[Any]:
        """Draw a token for each row and append it to the row's request. `out` receives the tokens."""
        self._check_step(logits, bitmask, out, self._declared_rows("step"))
        with phase("step"):
            return self._committed(self._backend.step(self._logits.gather(logits), bitmask, out))

    def apply_penalties(self, logits: Any, bitmask: Any = None) -> Any:
        """The logits after bias, penalties and bans, as new float32 `[rows, vocab_size]`."""
        self._check_step(logits, bitmask, None, self._declared_rows("apply_penalties"))
        with phase("apply_penalties"):
            return self._backend.apply_penalties(self._logits.gather(logits), bitmask)

    def sample(self, adjusted: Any, raw: Any = None) -> StepResult[Any]:
        """Draw from adjusted logits, appending nothing. `raw` is the source of NAN and of raw logprobs."""
        declared = self._declared_rows("sample")
        rows = self._check.logits("adjusted", adjusted, declared)
        if raw is None:
            if not self._config.processed_logprobs and self._roster.batch_wants_logprobs():
                raise InvalidParams("a request asks for raw logprobs, so sample needs raw=logits")
        elif self._check.logits("raw", raw, declared) != rows:
            raise InvalidParams(f"raw must have as many rows as adjusted, which has {rows[0]}")
        with phase("sample"):
            raw = None if raw is None else self._logits.gather(raw)
            return self._uncommitted(self._backend.sample(adjusted, raw))

    @_changes_state
    def accumulate_counts(self, tokens: Any) -> None:
        """Append a result of `sample` or `propose`, or a tensor of ids (`[rows]` or `[rows, m]`)."""
        declared = self._declared_rows("accumulate_counts")
        if not isinstance(tokens, StepResult):
            self._check.appended_tokens("tokens", tokens, declared)
            ids, status = tokens, None
        elif tokens in self._current_results:
            ids, status = tokens.tokens, tokens.status
        else:
            raise StepOrderError(
                "this result was already appended, is a copy, or was not drawn from this sampler's present "
                "batch and history; to append tokens regardless, pass a tensor of ids"
            )
        with phase("accumulate_counts"):
            self._backend.accumulate_counts(ids, status)
            self._backend.begin_change()
        self._current_results.clear()

    def propose(self, logits: Any, pending: Any = None, bitmask: Any = None) -> StepResult[Any]:
        """What `step` would draw had `pending` (`[rows]` or `[rows, m]`) been appended. Changes nothing."""
        declared = self._declared_rows("propose")
        self._check_step(logits, bitmask, None, declared)
        with phase("propose"):
            if pending is None:
                return self._uncommitted(self._backend.propose(self._logits.gather(logits), None, bitmask))
            self._check.pending(pending, declared)
            return self._propose(logits, pending, bitmask)

    @_changes_state
    def verify(self, logits: Any, drafts: Any, bitmask: Any = None) -> StepResult[Any]:
        """Step through `[rows, n + 1, width]` logits while the tokens equal the `[rows, n]` drafts."""
        rows, positions = self._check.logits("logits", logits, self._declared_rows("verify"), axes=3)
        self._check.exact_tokens("drafts", drafts, (rows, positions - 1))
        self._check.bitmask(bitmask, (rows, positions))
        with phase("verify"):
            return self._committed(self._backend.verify(self._logits.gather(logits), drafts, bitmask))

    def capture(self, logits: Any, bitmask: Any = None, out: Any = None) -> Callable[[], StepResult[Any]]:
        """Record a step on these buffers, and return the function that replays it. Recording draws nothing.

        A replay serves any batch that fits the rows of `logits`, and refills one and the same result.
        """
        self._require_whole()
        if not self.capabilities.capture:
            self._offer.refuse("capture")
        rows = self._check_step(logits, bitmask, out, 0)
        return functools.partial(self._replay, self._logits.capture(logits, bitmask, out), rows)

    def seed_of(self, request_id: Hashable) -> int:
        """The seed in use, from 0 to 2^64. Give it to the request to resume it after an eviction."""
        self._require_open()
        return self._roster.seed_of(request_id)

    @_changes_state
    def release(self, request_id: Hashable) -> None:
        """Forget a request and free its slot. Its row is idle until the next `prepare_step`."""
        self._require_open()
        # After a failure there is nothing worth freeing, and a caller's clean-up should not hide the cause.
        if not self._failure and self._roster.release(request_id):
            self._current_results.clear()

    @_changes_state
    def release_all(self) -> None:
        """Release every request."""
        self._require_open()
        if not self._failure and self._roster.release_all():
            self._current_results.clear()

    def from_torch(self, tensor: torch.Tensor) -> Any:
        """Logits, a bitmask or token ids in the backend's own layout, on its device."""
        self._require_open()
        if not isinstance(tensor, torch.Tensor):
            raise InvalidParams(f"from_torch takes a torch.Tensor, got {type(tensor).__name__}")
        return self._backend.from_torch(tensor)

    def to_torch(self, tensor: Any) -> torch.Tensor:
        """One of the backend's tensors as a torch tensor, which may be on the device still."""
        self._require_open()
        return self._backend.to_torch(tensor)

    def close(self) -> None:
        """Free the device's memory. Closing again is harmless; any other call is then refused."""
        if not self._closed:
            self._closed = True
            self._backend.close()

    def __enter__(self) -> Sampler:
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _agree_with(self, ranks: Ranks, salts: bool) -> BackendConfig:
        """Compare this sampler with those of the other ranks. Returns the config for its backend."""
        if self._converts_tensors:
            raise Unsupported(
                f"backend {self._name!r} does not support process_group: its tensors are not torch's"
            )
        # Devices and their options may differ. All that decides a token, or a refusal, may not.
        shared = {
            name: value for name, value in vars(self._config).items() if name not in ("device", "options")
        }
        ranks.agree(shared | {"backend": self._name, "salt_duplicate_seeds": salts})
        width, vocab_size = self._config.shard_width, self._config.vocab_size
        if width is not None and width * ranks.count < vocab_size:
            raise InvalidParams(
                f"shard_width is {width}, so {ranks.count} ranks cannot hold a vocab_size of {vocab_size}"
            )
        return dataclasses.replace(self._config, shard_width=None)

    @_changes_state
    def _propose(self, logits: Any, pending: Any, bitmask: Any) -> StepResult[Any]:
        """A backend may append the pending tokens for the time of the draw."""
        return self._bound(self._backend.propose(self._logits.gather(logits), pending, bitmask))

    @_changes_state
    def _replay(self, recording: Callable[[], StepResult[Any]], rows: int) -> StepResult[Any]:
        declared = self._declared_rows("a replay")
        if declared > rows:
            raise CapacityError(
                f"the batch has {declared} rows, but this replay was captured for {rows}: "
                "capture logits with more rows"
            )
        with phase("replay"):
            return self._committed(recording())

    def _require_open(self) -> None:
        if self._closed:
            raise StepOrderError("the sampler is closed")

    def _require_whole(self) -> None:
        self._require_open()
        if self._failure:
            raise StepOrderError(
                f"an earlier {self._failure}, and may have left the requests half changed: admit them to a "
                "new sampler, each with its prompt, its output and its seed_of"
            )

    def _declared_rows(self, call: str) -> int:
        self._require_whole()
        if not self._prepared:
            raise StepOrderError(f"call prepare_step before {call}; to warm up, an empty batch will do")
        return len(self._roster.slots)

    def _check_step(self, logits: object, bitmask: object, out: object, declared_rows: int) -> int:
        leading = self._check.logits("logits", logits, declared_rows)
        self._check.bitmask(bitmask, leading)
        if out is not None:
            self._check.exact_tokens("out", out, leading)
        return leading[0]

    def _bound(self, result: StepResult[Any]) -> StepResult[Any]:
        # A result of torch tensors needs no tie to its backend, whose state a pickle would drag along.
        if self._converts_tensors:
            result._to_torch = self._backend.to_torch
        return result

    def _uncommitted(self, result: StepResult[Any]) -> StepResult[Any]:
        self._current_results.add(result)
        return self._bound(result)

    def _committed(self, result: StepResult[Any]) -> StepResult[Any]:
        self._backend.begin_change()
        self._current_results.clear()
        return self._bound(result)


def backend_of(sampler: Sampler) -> Backend[Any]:
    """The backend behind a sampler, for a backend's tests. Calls on it pass by all the sampler's checks."""
    return sampler._backend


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
                f"{config.vocab_size}: lower max_requests or max_biased_ids"
            ) from error
        raise

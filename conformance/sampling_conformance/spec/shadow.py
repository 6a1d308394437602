"""A sampler whose every output is compared with the specification.

A new call of `Sampler` gets a method here. It passes the call on, has the result checked, and then makes the
same change to the host's copy of the requests as the call should have made on the device.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from sampling_core import Request, Sampler, Status, StepResult
from sampling_core.backend import backend_of

from .incident import GivenRow
from .live_requests import LiveRequest, LiveRequests
from .mismatch import Mismatch, require_equal
from .result_checks import HostResult, ResultChecks


class ShadowedSampler(ResultChecks):
    """A `Sampler` with the specification beside it. A wrong output raises `Mismatch`.

    It takes torch tensors on any device, and gives results on the host. After an excused draw the
    specification goes on from the backend's token. With `exact`, no token is excused.
    """

    def __init__(
        self,
        backend: str,
        *,
        vocab_size: int,
        conventions: str = "vllm",
        logprobs_mode: str = "raw",
        max_logprobs: int = 20,
        exact: bool = False,
        **options: Any,
    ) -> None:
        options = {
            "vocab_size": vocab_size,
            "conventions": conventions,
            "logprobs_mode": logprobs_mode,
            "max_logprobs": max_logprobs,
            **options,
        }
        self.sampler = Sampler(backend, **options)
        super().__init__(self.sampler.backend_name, options, LiveRequests(self.sampler, options), exact)
        # The sampler appends only its own results, so each copy on the host must lead back to its original.
        self._originals: weakref.WeakKeyDictionary[HostResult, StepResult[Any]] = weakref.WeakKeyDictionary()

    @property
    def requests(self) -> dict[Hashable, LiveRequest]:
        """What the backend should hold for each request, by its id."""
        return self._live.by_id

    def prepare_step(self, requests: Iterable[Request | None]) -> None:
        batch = list(requests)
        self.sampler.prepare_step(batch)
        self._live.prepare_step(batch)

    def release(self, request_id: Hashable) -> None:
        self.sampler.release(request_id)
        self._live.release(request_id)

    def release_all(self) -> None:
        self.sampler.release_all()
        self._live.release_all()

    def step(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None = None, out: torch.Tensor | None = None
    ) -> HostResult:
        buffer = self._to_device(out)
        with self._read_only_inputs(logits, bitmask) as (device_logits, device_bitmask):
            result = self.sampler.step(device_logits, device_bitmask, buffer)
        return self.check_step(result, logits, bitmask, buffer)

    def check_step(
        self,
        result: StepResult[Any],
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        out: Any = None,
    ) -> HostResult:
        """Judge and follow a step that ran on `sampler` by other means, such as the caller's own graph."""
        host = self._checked_on_host("step", result, len(logits), self._live.rows(logits, bitmask))
        if out is not None:
            written = self.sampler.to_torch(out).cpu().tolist()
            require_equal("7.3", "tokens in out", written, host.tokens.tolist())
        self._live.append(_appended_tokens(host))
        return host

    def check_proposal(
        self, result: StepResult[Any], logits: torch.Tensor, pending: torch.Tensor
    ) -> HostResult:
        """Judge a `propose` that ran by other means. Rows that `pending` lacks have no pending tokens."""
        return self._checked_on_host("propose", result, len(logits), self._live.rows(logits, None, pending))

    def capture(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None = None, out: torch.Tensor | None = None
    ) -> "ShadowedReplay":
        """Tensors that are on the sampler's device become the replay's buffers themselves."""
        return ShadowedReplay(self, self._to_device(logits), self._to_device(bitmask), self._to_device(out))

    def apply_penalties(self, logits: torch.Tensor, bitmask: torch.Tensor | None = None) -> torch.Tensor:
        with self._read_only_inputs(logits, bitmask) as tensors:
            adjusted = self.sampler.to_torch(self.sampler.apply_penalties(*tensors)).cpu()
        self._check_adjusted(adjusted, len(logits), self._live.rows(logits, bitmask))
        return adjusted

    def sample(self, adjusted: torch.Tensor, raw: torch.Tensor | None = None) -> HostResult:
        """`adjusted` is taken as exact, so it may have been edited."""
        with self._read_only_inputs(adjusted, raw) as tensors:
            result = self.sampler.sample(*tensors)
        raw_rows = self._live.rows(adjusted if raw is None else raw, None)
        rows = (
            row and dataclasses.replace(row, given_adjusted=self._live.without_padding(given))
            for row, given in zip(raw_rows, adjusted, strict=True)
        )
        return self._checked_on_host("sample", result, len(adjusted), rows)

    def accumulate_counts(self, tokens: HostResult | torch.Tensor) -> None:
        if isinstance(tokens, StepResult):
            self.sampler.accumulate_counts(self._originals.get(tokens, tokens))
            self._live.append(_appended_tokens(tokens))
        else:
            self.sampler.accumulate_counts(self._to_device(tokens))
            self._live.append(tokens)

    def step_in_three_calls(self, logits: torch.Tensor, bitmask: torch.Tensor | None = None) -> HostResult:
        result = self.sample(self.apply_penalties(logits, bitmask), raw=logits)
        self.accumulate_counts(result)
        return result

    def propose(
        self, logits: torch.Tensor, pending: torch.Tensor | None = None, bitmask: torch.Tensor | None = None
    ) -> HostResult:
        with self._read_only_inputs(logits, pending, bitmask) as tensors:
            result = self.sampler.propose(*tensors)
        rows = self._live.rows(logits, bitmask, pending)
        return self._checked_on_host("propose", result, len(logits), rows)

    def verify(
        self, logits: torch.Tensor, drafts: torch.Tensor, bitmask: torch.Tensor | None = None
    ) -> HostResult:
        with self._read_only_inputs(logits, drafts, bitmask) as tensors:
            host = self.sampler.verify(*tensors).cpu()
        self._check_verified(host, logits, drafts, bitmask)
        self._live.append(host.tokens)
        return host

    def close(self) -> None:
        self.sampler.close()

    def __enter__(self) -> "ShadowedSampler":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _checked_on_host(
        self, call: str, result: StepResult[Any], count: int, rows: Iterable[GivenRow | None]
    ) -> HostResult:
        host = result.cpu()
        self._check_draws(call, host, count, rows)
        self._originals[host] = result
        return host

    def _to_device(self, tensor: torch.Tensor | None) -> Any:
        return None if tensor is None else self.sampler.from_torch(tensor)

    @contextlib.contextmanager
    def _read_only_inputs(self, *tensors: torch.Tensor | None) -> Iterator[list[Any]]:
        """The tensors on the sampler's device, for a call that must not write to them."""
        on_device = [self._to_device(tensor) for tensor in tensors]
        with _requiring_unchanged(self.sampler, on_device):
            yield on_device


class ShadowedReplay:
    """A captured step that is judged like any other. `logits`, `bitmask` and `out` are its buffers."""

    def __init__(self, shadow: ShadowedSampler, logits: Any, bitmask: Any, out: Any) -> None:
        self.logits, self.bitmask, self.out = logits, bitmask, out
        self._shadow = shadow
        with _requiring_unchanged(shadow.sampler, [logits, bitmask]):
            self._replay = shadow.sampler.capture(logits, bitmask, out)

    def __call__(self, logits: torch.Tensor | None = None, bitmask: torch.Tensor | None = None) -> HostResult:
        """Copy in what is given, and replay."""
        sampler = self._shadow.sampler
        for buffer, contents in ((self.logits, logits), (self.bitmask, bitmask)):
            if contents is not None:
                backend_of(sampler).copy_into(sampler.from_torch(contents), buffer)
        with _requiring_unchanged(sampler, [self.logits, self.bitmask]):
            result = self._replay()
        mask = None if self.bitmask is None else sampler.to_torch(self.bitmask)
        return self._shadow.check_step(result, sampler.to_torch(self.logits), mask, self.out)


@contextlib.contextmanager
def _requiring_unchanged(sampler: Sampler, tensors: list[Any]) -> Iterator[None]:
    def as_bytes(tensor: Any) -> torch.Tensor:
        flat = sampler.to_torch(tensor).detach().clone(memory_format=torch.contiguous_format).flatten()
        return flat.view(torch.uint8)

    copies = [(tensor, as_bytes(tensor)) for tensor in tensors if tensor is not None]
    yield
    if not all(torch.equal(as_bytes(tensor), copy) for tensor, copy in copies):
        raise Mismatch("2", "inputs after the call", "written to", "unchanged")


def _appended_tokens(host: HostResult) -> torch.Tensor:
    """A result's tokens, with -1 in the rows that append nothing (7.2)."""
    return torch.where((host.status == Status.OK) | (host.status == Status.NAN), host.tokens, -1)

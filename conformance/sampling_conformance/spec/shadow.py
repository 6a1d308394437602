"""A sampler whose every output is compared with the specification."""

import contextlib
import dataclasses
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sampling_core import Request, Sampler, SamplingParams, Status, StepResult
from sampling_core.backend import backend_of

from .incident import GivenRow, Incident, describe
from .judge import Agreement
from .mismatch import Mismatch, require_equal
from .twin import Ids, Logprobs, Row

HostResult = StepResult[torch.Tensor]
_NO_LOGPROBS = Logprobs(-np.inf, 0, [], [])


@dataclass
class LiveRequest:
    """The host's copy of what the backend should hold."""

    id: Hashable
    params: SamplingParams
    seed: int
    prompt: Ids
    output: list[int]


class ShadowedSampler:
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
        self._options: dict[str, Any] = {
            "vocab_size": vocab_size,
            "conventions": conventions,
            "logprobs_mode": logprobs_mode,
            "max_logprobs": max_logprobs,
            **options,
        }
        self.sampler = Sampler(backend, **self._options)
        self.exact = exact
        self.requests: dict[Hashable, LiveRequest] = {}
        self.steps = 0
        self.rows_compared = 0
        self.draws_compared = 0
        self.draws_excused = 0
        self._vocab_size = vocab_size
        self._preset = conventions
        self._logprobs_mode = logprobs_mode
        self._max_logprobs = max_logprobs
        self._salted = bool(options.get("salt_duplicate_seeds"))
        self._batch: list[LiveRequest | None] = []
        self._on_device: weakref.WeakKeyDictionary[HostResult, StepResult[Any]] = weakref.WeakKeyDictionary()

    def prepare_step(self, requests: Iterable[Request | None]) -> None:
        rows = list(requests)
        self.sampler.prepare_step(rows)
        self._batch = [None if request is None else self._mirror(request) for request in rows]

    def release(self, request_id: Hashable) -> None:
        self.sampler.release(request_id)
        released = self.requests.pop(request_id)
        self._batch = [None if request is released else request for request in self._batch]

    def release_all(self) -> None:
        self.sampler.release_all()
        self.requests.clear()
        self._batch = []

    def step(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None = None, out: torch.Tensor | None = None
    ) -> HostResult:
        buffer = self._moved(out)
        with self._lent(logits, bitmask) as (device_logits, device_bitmask):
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
        host = self._check_result("step", result, len(logits), self._rows(logits, bitmask))
        if out is not None:
            written = self.sampler.to_torch(out).cpu().tolist()
            require_equal("7.3", "tokens in out", written, host.tokens.tolist())
        self._append(_appended_tokens(host))
        return host

    def check_proposal(
        self, result: StepResult[Any], logits: torch.Tensor, pending: torch.Tensor
    ) -> HostResult:
        """Likewise for `propose`. Rows that `pending` lacks have no pending tokens."""
        return self._check_result("propose", result, len(logits), self._rows(logits, None, pending))

    def capture(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None = None, out: torch.Tensor | None = None
    ) -> "ShadowedReplay":
        """Tensors that are on the sampler's device become the replay's buffers themselves."""
        return ShadowedReplay(self, self._moved(logits), self._moved(bitmask), self._moved(out))

    def apply_penalties(self, logits: torch.Tensor, bitmask: torch.Tensor | None = None) -> torch.Tensor:
        with self._lent(logits, bitmask) as (device_logits, device_bitmask):
            adjusted = self.sampler.to_torch(
                self.sampler.apply_penalties(device_logits, device_bitmask)
            ).cpu()
        layout = (tuple(adjusted.shape), adjusted.dtype)
        require_equal("2", "adjusted tensor", layout, ((len(logits), self._vocab_size), torch.float32))
        for index, row in enumerate(self._rows(logits, bitmask)):
            with self._located("apply_penalties", index, row):
                if row is None:
                    require_equal("2", "best logit of an idle row", adjusted[index].max().item(), -np.inf)
                else:
                    Agreement(row).check_adjusted(adjusted[index].numpy())
        return adjusted

    def sample(self, adjusted: torch.Tensor, raw: torch.Tensor | None = None) -> HostResult:
        """`adjusted` is taken as exact, so it may have been edited."""
        with self._lent(adjusted, raw) as (device_adjusted, device_raw):
            result = self.sampler.sample(device_adjusted, device_raw)
        rows = (
            None if row is None else dataclasses.replace(row, given_adjusted=self._real_columns(given))
            for row, given in zip(self._rows(adjusted if raw is None else raw, None), adjusted, strict=True)
        )
        return self._check_result("sample", result, len(adjusted), rows)

    def accumulate_counts(self, tokens: HostResult | torch.Tensor) -> None:
        if isinstance(tokens, StepResult):
            self.sampler.accumulate_counts(self._on_device.get(tokens, tokens))
            self._append(_appended_tokens(tokens))
        else:
            self.sampler.accumulate_counts(self._moved(tokens))
            self._append(tokens)

    def step_in_three_calls(self, logits: torch.Tensor, bitmask: torch.Tensor | None = None) -> HostResult:
        result = self.sample(self.apply_penalties(logits, bitmask), raw=logits)
        self.accumulate_counts(result)
        return result

    def propose(
        self, logits: torch.Tensor, pending: torch.Tensor | None = None, bitmask: torch.Tensor | None = None
    ) -> HostResult:
        with self._lent(logits, pending, bitmask) as tensors:
            result = self.sampler.propose(*tensors)
        return self._check_result("propose", result, len(logits), self._rows(logits, bitmask, pending))

    def verify(
        self, logits: torch.Tensor, drafts: torch.Tensor, bitmask: torch.Tensor | None = None
    ) -> HostResult:
        with self._lent(logits, drafts, bitmask) as tensors:
            host = self.sampler.verify(*tensors).cpu()
        self.steps += 1
        self._check_shapes(host, tuple(logits.shape[:2]))
        if host.lengths is None or host.lengths.shape != host.status.shape:
            raise Mismatch("8", "lengths", host.lengths, "one for each row")
        for index, length in enumerate(host.lengths.tolist()):
            masks = None if bitmask is None else bitmask[index]
            status, emitted = self._check_run(host, index, logits[index], drafts[index].tolist(), masks)
            with self._located("verify", index, None):
                require_equal("8", "length", length, emitted)
                require_equal("8", "status", _status_name(host, index), status.name)
                for place in range(emitted, logits.shape[1]):
                    require_equal("8", f"token at unused place {place}", int(host.tokens[index, place]), -1)
                    unused = _logprobs(host, (index, place))
                    require_equal("8", f"logprobs at unused place {place}", unused, _NO_LOGPROBS)
        self._append(host.tokens)
        return host

    def close(self) -> None:
        self.sampler.close()

    def __enter__(self) -> "ShadowedSampler":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _mirror(self, request: Request) -> LiveRequest:
        if request.id not in self.requests:
            seed, asked = self.sampler.seed_of(request.id), request.params.seed
            if asked is not None and asked != -1:
                salted = self._salted and any(live.seed == asked % 2**64 for live in self.requests.values())
                if not salted:
                    require_equal("1", f"seed of request {request.id!r}", seed, asked % 2**64)
            prompt, output = _token_array(request.prompt), _token_array(request.output)
            self.requests[request.id] = LiveRequest(request.id, request.params, seed, prompt, output.tolist())
        self.requests[request.id].params = request.params
        return self.requests[request.id]

    def _request(self, index: int) -> LiveRequest | None:
        return self._batch[index] if index < len(self._batch) else None

    def _append(self, tokens: torch.Tensor) -> None:
        for request, ids in zip(self._batch, tokens, strict=False):
            if request is not None:
                request.output += self._in_vocabulary(ids)

    def _in_vocabulary(self, ids: torch.Tensor) -> list[int]:  # 7.2
        return [token for token in ids.reshape(-1).tolist() if 0 <= token < self._vocab_size]

    def _real_columns(self, logits: torch.Tensor) -> NDArray[np.float32]:  # 2.1
        return logits[: self._vocab_size].detach().cpu().float().numpy()

    def _row(
        self, request: LiveRequest, logits: torch.Tensor, bitmask: torch.Tensor | None, pending: list[int]
    ) -> GivenRow:
        return GivenRow(
            self._real_columns(logits),
            request.params,
            request.prompt,
            request.output + pending,
            self._preset,
            None if bitmask is None else bitmask.cpu().numpy(),
            self._logprobs_mode,
            tensor=logits,
        )

    def _rows(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, pending: torch.Tensor | None = None
    ) -> Iterator[GivenRow | None]:
        """One at a time, since a row's float64 working is many times the size of its logits."""
        for index in range(len(logits)):
            request = self._request(index)
            if request is None:
                yield None
            else:
                extra = [] if pending is None else self._in_vocabulary(pending[index : index + 1])
                yield self._row(request, logits[index], None if bitmask is None else bitmask[index], extra)

    def _check_result(
        self, call: str, result: StepResult[Any], count: int, rows: Iterable[GivenRow | None]
    ) -> HostResult:
        host = result.cpu()
        self.steps += 1
        self._check_shapes(host, (count,))
        for index, row in enumerate(rows):
            with self._located(call, index, row):
                status = Status.IDLE if row is None else row.status
                require_equal("5", "status", _status_name(host, index), status.name)
                request = self._request(index)
                if row is None or request is None:
                    require_equal("5", "token of an IDLE row", int(host.tokens[index]), 0)
                    require_equal("6.4", "logprobs of an IDLE row", _logprobs(host, (index,)), _NO_LOGPROBS)
                else:
                    self._check_draw(host, (index,), row, request.seed)
        self._on_device[host] = result
        return host

    def _check_run(
        self,
        host: HostResult,
        index: int,
        logits: torch.Tensor,
        drafts: list[int],
        masks: torch.Tensor | None,
    ) -> tuple[Status, int]:
        """Section 8 for one request: the status that it should have, and how many tokens it should emit."""
        request = self._request(index)
        if request is None:
            return Status.IDLE, 0
        status = Status.OK
        for place in range(len(logits)):
            row = self._row(request, logits[place], None if masks is None else masks[place], drafts[:place])
            if row.status == Status.EMPTY:
                return Status.EMPTY, place
            status = Status.NAN if row.status == Status.NAN else status
            with self._located(f"verify at place {place}, with drafts {drafts}", index, row):
                token = int(host.tokens[index, place])
                if token == -1:
                    raise Mismatch("8", "end of the run", token, row.token(request.seed))
                self._check_draw(host, (index, place), row, request.seed)
            if place < len(drafts) and token != drafts[place]:
                return status, place + 1
        return status, len(logits)

    def _check_draw(self, host: HostResult, where: tuple[int, ...], row: Row, seed: int) -> None:
        agreement, token = Agreement(row), int(host.tokens[where])
        self.draws_compared += row.status != Status.EMPTY
        self.draws_excused += agreement.check_token(token, seed, exact=self.exact)
        agreement.check_logprobs(_logprobs(host, where), token, seed)

    def _check_shapes(self, host: HostResult, leading: tuple[int, ...]) -> None:
        lists = (*leading, self._max_logprobs)
        shapes = {"status": leading[:1], "top_ids": lists, "top_logprobs": lists}
        for name, shape in (dict.fromkeys(["tokens", "logprobs", "ranks"], leading) | shapes).items():
            require_equal("5", f"shape of {name}", tuple(getattr(host, name).shape), shape)

    def _moved(self, tensor: torch.Tensor | None) -> Any:
        return None if tensor is None else self.sampler.from_torch(tensor)

    @contextlib.contextmanager
    def _lent(self, *tensors: torch.Tensor | None) -> Iterator[list[Any]]:
        """The tensors in the backend's layout, for a call that must not write to them."""
        moved = [self._moved(tensor) for tensor in tensors]
        with _unwritten(self.sampler, moved):
            yield moved

    @contextlib.contextmanager
    def _located(self, call: str, index: int, row: GivenRow | None) -> Iterator[None]:
        self.rows_compared += 1
        try:
            yield
        except Mismatch as mismatch:
            sizes = f"vocab_size={self._vocab_size}, {self._preset}, {self._logprobs_mode} logprobs"
            mismatch.context["in"] = f"row {index} of {call} on {self.sampler.backend_name} ({sizes})"
            request = self._request(index)
            if request is not None and row is not None:
                mismatch.context |= describe(request.id, request.seed, row)
                options = self._options | ({"exact": True} if self.exact else {})
                alone = "step" if call.startswith("verify") else call  # The drafts are in the row's output.
                mismatch.incident = Incident(self.sampler.backend_name, options, alone, request.seed, row)
            else:
                mismatch.context["request"] = "none" if request is None else repr(request.id)
            raise


class ShadowedReplay:
    """A captured step that is judged like any other. `logits`, `bitmask` and `out` are its buffers."""

    def __init__(self, shadow: ShadowedSampler, logits: Any, bitmask: Any, out: Any) -> None:
        self.logits, self.bitmask, self.out = logits, bitmask, out
        self._shadow = shadow
        with _unwritten(shadow.sampler, [logits, bitmask]):
            self._replay = shadow.sampler.capture(logits, bitmask, out)

    def __call__(self, logits: torch.Tensor | None = None, bitmask: torch.Tensor | None = None) -> HostResult:
        """Copy in what is given, and replay."""
        sampler = self._shadow.sampler
        for buffer, contents in ((self.logits, logits), (self.bitmask, bitmask)):
            if contents is not None:
                backend_of(sampler).copy_into(sampler.from_torch(contents), buffer)
        with _unwritten(sampler, [self.logits, self.bitmask]):
            result = self._replay()
        mask = None if self.bitmask is None else sampler.to_torch(self.bitmask)
        return self._shadow.check_step(result, sampler.to_torch(self.logits), mask, self.out)


@contextlib.contextmanager
def _unwritten(sampler: Sampler, tensors: list[Any]) -> Iterator[None]:
    def as_bytes(tensor: Any) -> torch.Tensor:
        flat = sampler.to_torch(tensor).detach().clone(memory_format=torch.contiguous_format).flatten()
        return flat.view(torch.uint8)

    copies = [(tensor, as_bytes(tensor)) for tensor in tensors if tensor is not None]
    yield
    if not all(torch.equal(as_bytes(tensor), copy) for tensor, copy in copies):
        raise Mismatch("2", "inputs after the call", "written to", "unchanged")


def _token_array(tokens: Any) -> Ids:
    members = tokens.tolist() if isinstance(tokens, torch.Tensor | np.ndarray) else list(tokens)
    return np.array(members, dtype=np.int64)


def _appended_tokens(host: HostResult) -> torch.Tensor:  # 7.2
    return torch.where((host.status == Status.OK) | (host.status == Status.NAN), host.tokens, -1)


def _status_name(host: HostResult, index: int) -> str:
    value = int(host.status[index])
    return Status(value).name if value in list(Status) else str(value)


def _logprobs(host: HostResult, where: tuple[int, ...]) -> Logprobs:
    ids, values = host.top_ids[where].tolist(), host.top_logprobs[where].tolist()
    while ids and (ids[-1], values[-1]) == (-1, -np.inf):  # 6.3
        del ids[-1], values[-1]
    return Logprobs(float(host.logprobs[where]), int(host.ranks[where]), ids, values)

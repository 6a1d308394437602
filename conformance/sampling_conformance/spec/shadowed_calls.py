"""The calls that both samplers have, each with its output compared with the specification.

A new call gets a method here. It passes the call on, has the result checked, and then makes the same change
to the host's copy of the requests as the call should have made on the device.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from sampling_core import DraftProbs, Sampler, ScoreResult, SlotSampler, Status, StepResult
from sampling_core.backend import backend_of

from .incident import GivenRow
from .live_requests import LiveRequest, LiveRequests
from .mismatch import Mismatch, require_equal
from .result_checks import HostResult, HostScores
from .run_checks import RunChecks, Verification
from .runs import even_runs, packed_runs, reader_of_probs
from .twin import drawn_row, scored_row

Tensor = torch.Tensor
S = TypeVar("S", bound=Sampler | SlotSampler)
Shadow = TypeVar("Shadow", bound="ShadowedCalls[Any]")


class ShadowedCalls(RunChecks, Generic[S]):
    """A sampler with the specification beside it. A wrong output raises `Mismatch`.

    It takes torch tensors on any device, and gives results on the host. After an excused draw the
    specification goes on from the backend's token. With `exact`, no token is excused.

    `selection` is a `SlotSampler`'s `rows` and `positions`. The methods that begin with `check_` judge and
    follow a call that ran on `sampler` by other means, such as the caller's own graph.
    """

    _sampler_type: type[S]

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
        self.sampler: S = self._sampler_type(backend, **options)
        live = LiveRequests(self.sampler.seed_of, options)
        super().__init__(self.sampler.backend_name, options, live, exact)
        # The sampler appends only its own results, so each copy on the host must lead back to its original.
        self._originals: weakref.WeakKeyDictionary[HostResult, StepResult[Any]] = weakref.WeakKeyDictionary()

    @property
    def requests(self) -> dict[Hashable, LiveRequest]:
        """What the backend should hold for each request, by its id or its slot."""
        return self._live.by_id

    def step(
        self, logits: Tensor, bitmask: Tensor | None = None, out: Tensor | None = None, **selection: Any
    ) -> HostResult:
        buffer = self._to_device(out)
        with self._read_only(logits=logits, bitmask=bitmask, **selection) as inputs:
            result = self.sampler.step(**inputs, out=buffer)
        return self.check_step(result, logits, bitmask, buffer, **selection)

    def check_step(
        self,
        result: StepResult[Any],
        logits: Tensor,
        bitmask: Tensor | None = None,
        out: Any = None,
        **selection: Any,
    ) -> HostResult:
        self._live.select(**selection)
        host = self._checked_on_host("step", result, len(logits), self._live.rows(logits, bitmask))
        if out is not None:
            written = self.sampler.to_torch(out).cpu().tolist()
            require_equal("7.3", "tokens in out", written, host.tokens.tolist())
        self._live.append(_appended_tokens(host))
        return host

    def capture(
        self, logits: Tensor, bitmask: Tensor | None = None, out: Tensor | None = None, **selection: Any
    ) -> "ShadowedReplay":
        """Tensors that are on the sampler's device become the replay's buffers themselves."""
        buffer = self._to_device(out)
        with self._read_only(logits=logits, bitmask=bitmask, **selection) as inputs:
            return ShadowedReplay(self, inputs, buffer)

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None = None, **selection: Any) -> Tensor:
        with self._read_only(logits=logits, bitmask=bitmask, **selection) as inputs:
            adjusted = self.sampler.to_torch(self.sampler.apply_penalties(**inputs)).cpu()
        self._live.select(**selection)
        self._check_adjusted(adjusted, len(logits), self._live.rows(logits, bitmask))
        return adjusted

    def sample(self, adjusted: Tensor, raw: Tensor | None = None, **selection: Any) -> HostResult:
        """`adjusted` is taken as exact, so it may have been edited."""
        with self._read_only(adjusted=adjusted, raw=raw, **selection) as inputs:
            result = self.sampler.sample(**inputs)
        self._live.select(**selection)
        raw_rows = self._live.rows(adjusted if raw is None else raw, None)
        rows = (
            row and dataclasses.replace(row, given_adjusted=self._live.without_padding(given))
            for row, given in zip(raw_rows, adjusted, strict=True)
        )
        return self._checked_on_host("sample", result, len(adjusted), rows)

    def accumulate_counts(self, tokens: HostResult | Tensor, **selection: Any) -> None:
        given = self._originals.get(tokens, tokens) if isinstance(tokens, StepResult) else tokens
        with self._read_only(tokens=given, **selection) as inputs:
            self.sampler.accumulate_counts(**inputs)
        self._live.select(**selection)
        self._live.append(_appended_tokens(tokens) if isinstance(tokens, StepResult) else tokens)

    def step_in_three_calls(
        self, logits: Tensor, bitmask: Tensor | None = None, **selection: Any
    ) -> HostResult:
        rows = {name: value for name, value in selection.items() if name == "rows"}
        result = self.sample(self.apply_penalties(logits, bitmask, **rows), logits, **selection)
        self.accumulate_counts(result, **rows)
        return result

    def propose(
        self,
        logits: Tensor,
        pending: Tensor | None = None,
        bitmask: Tensor | None = None,
        probs_out: Tensor | None = None,
        **selection: Any,
    ) -> HostResult:
        buffer = self._to_device(probs_out)
        before = None if probs_out is None else probs_out.cpu().clone()
        with self._read_only(logits=logits, pending=pending, bitmask=bitmask, **selection) as inputs:
            result = self.sampler.propose(**inputs, probs_out=buffer)
        host = self.check_proposal(result, logits, pending, bitmask, **selection)
        if probs_out is not None and before is not None:
            written, size = probs_out.copy_(self.sampler.to_torch(buffer)).cpu(), self._options["vocab_size"]
            self._check_probs(written, self._live.rows(logits, bitmask, pending))
            if not torch.equal(written[:, size:].nan_to_num(), before[:, size:].nan_to_num()):
                raise Mismatch("2.1", "padding of probs_out", "written to", "unchanged")
        return host

    def check_proposal(
        self,
        result: StepResult[Any],
        logits: Tensor,
        pending: Tensor | None,
        bitmask: Tensor | None = None,
        **selection: Any,
    ) -> HostResult:
        """Rows that `pending` lacks have no pending tokens."""
        self._live.select(**selection)
        return self._checked_on_host(
            "propose", result, len(logits), self._live.rows(logits, bitmask, pending)
        )

    def verify(
        self,
        logits: Tensor,
        drafts: Tensor,
        bitmask: Tensor | None = None,
        draft_probs: DraftProbs | Tensor | None = None,
        **selection: Any,
    ) -> HostResult:
        tensors = {"logits": logits, "drafts": drafts, "bitmask": bitmask, "draft_probs": draft_probs}
        with self._read_only(**tensors, **selection) as inputs:
            result = self.sampler.verify(**inputs)
        probs_of = reader_of_probs(draft_probs, self._options["vocab_size"])
        given = Verification("verify", logits, bitmask, even_runs(drafts), logits.shape[1], probs_of)
        return self._followed(result, given, selection)

    def verify_packed(
        self,
        logits: Tensor,
        inputs: Tensor,
        offsets: Tensor,
        max_length: int,
        bitmask: Tensor | None = None,
        **others: Any,
    ) -> HostResult:
        """`others` are as `check_packed` takes them."""
        tensors = {"logits": logits, "inputs": inputs, "offsets": offsets, "bitmask": bitmask}
        with self._read_only(**tensors, **others) as on_device:
            result = self.sampler.verify_packed(**on_device, max_length=max_length)
        return self.check_packed(result, logits, inputs, offsets, max_length, bitmask, **others)

    def check_packed(
        self,
        result: StepResult[Any],
        logits: Tensor,
        inputs: Tensor,
        offsets: Tensor,
        max_length: int,
        bitmask: Tensor | None = None,
        parents: Tensor | None = None,
        draft_probs: DraftProbs | Tensor | None = None,
        **selection: Any,
    ) -> HostResult:
        runs = packed_runs(inputs, offsets, parents)
        probs_of = reader_of_probs(draft_probs, self._options["vocab_size"])
        given = Verification("verify_packed", logits, bitmask, runs, max_length, probs_of)
        return self._followed(result, given, selection)

    def kept(self, logits: Tensor, bitmask: Tensor | None = None, **selection: Any) -> Tensor:
        """A `SlotSampler` also takes `pending` here."""
        with self._read_only(logits=logits, bitmask=bitmask, **selection) as inputs:
            mask = self.sampler.kept(**inputs)
        return self.check_kept(mask, logits, bitmask, **selection)

    def check_kept(
        self,
        mask: Any,
        logits: Tensor,
        bitmask: Tensor | None = None,
        pending: Tensor | None = None,
        **selection: Any,
    ) -> Tensor:
        self._live.select(**selection)
        host = self.sampler.to_torch(mask).to("cpu", copy=True)
        self._check_kept(host, len(logits), self._live.rows(logits, bitmask, pending))
        return host

    def score(
        self,
        logits: Tensor,
        tokens: Tensor,
        temperature: float | Tensor = 1.0,
        bitmask: Tensor | None = None,
        top: int = 0,
    ) -> HostScores:
        with self._read_only(
            logits=logits, tokens=tokens, temperature=temperature, bitmask=bitmask
        ) as inputs:
            result = self.sampler.score(**inputs, top=top)
        return self.check_score(result, logits, tokens, temperature, bitmask, top)

    def check_score(
        self,
        result: ScoreResult[Any],
        logits: Tensor,
        tokens: Tensor,
        temperature: float | Tensor = 1.0,
        bitmask: Tensor | None = None,
        top: int = 0,
    ) -> HostScores:
        temperatures = torch.as_tensor(temperature, dtype=torch.float32).expand(len(logits)).tolist()
        masks = [None] * len(logits) if bitmask is None else list(bitmask.cpu().numpy())
        host, real = result.cpu(), map(self._live.without_padding, logits)
        self._check_scores(host, tokens, top, map(scored_row, real, temperatures, masks))
        return host

    def draw(
        self,
        logits: Tensor,
        seeds: Tensor,
        positions: Tensor,
        bitmask: Tensor | None = None,
        **params: Tensor,
    ) -> HostResult:
        tensors = {"logits": logits, "seeds": seeds, "positions": positions, "bitmask": bitmask, **params}
        with self._read_only(**tensors) as inputs:
            result = self.sampler.draw(**inputs)
        return self.check_drawn(result, logits, seeds, positions, bitmask, **params)

    def check_drawn(
        self,
        result: StepResult[Any],
        logits: Tensor,
        seeds: Tensor,
        positions: Tensor,
        bitmask: Tensor | None = None,
        **params: Tensor,
    ) -> HostResult:
        host, wide_seeds = result.cpu(), seeds.cpu().contiguous().view(torch.int64).flatten().tolist()
        columns = {name: tensor.tolist() for name, tensor in {"positions": positions, **params}.items()}
        rows = (
            drawn_row(
                self._live.without_padding(logits[index]),
                {name: column[index] for name, column in columns.items()},
                self._options["conventions"],
                None if bitmask is None else bitmask[index].cpu().numpy(),
            )
            for index in range(len(logits))
        )
        self._check_drawn(host, [seed % 2**64 for seed in wide_seeds], rows)
        return host

    def close(self) -> None:
        self.sampler.close()

    def __enter__(self: Shadow) -> Shadow:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _followed(
        self, result: StepResult[Any], given: Verification, selection: dict[str, Any]
    ) -> HostResult:
        self._live.select(**selection)
        host = result.cpu()
        self._check_runs(host, given)
        self._live.append(host.tokens)
        return host

    def _checked_on_host(
        self, call: str, result: StepResult[Any], count: int, rows: Iterable[GivenRow | None]
    ) -> HostResult:
        host = result.cpu()
        self._check_draws(call, host, count, rows)
        self._originals[host] = result
        return host

    def _to_device(self, value: object, name: str = "") -> Any:
        # Only torch is sure to have 64-bit integers, and only a position's low 32 bits count (4.4).
        is_torch = isinstance(self.sampler.device, torch.device)
        if name == "positions" and isinstance(value, Tensor) and not is_torch:
            value = value.long() % 2**32
        if name == "seeds" and isinstance(value, Tensor) and value.ndim == 1 and not is_torch:
            value = value.contiguous()[:, None].view(torch.int32)
        if isinstance(value, DraftProbs):
            return DraftProbs(
                self._to_device(value.values), self._to_device(value.temperature), value.by_slot
            )
        return self.sampler.from_torch(value) if isinstance(value, Tensor) else value

    @contextlib.contextmanager
    def _read_only(self, **arguments: object) -> Iterator[dict[str, Any]]:
        """The arguments, with their tensors on the device, for a call that must not write to them."""
        on_device = {name: self._to_device(value, name) for name, value in arguments.items()}
        tensors = [on_device[name] for name, value in arguments.items() if isinstance(value, Tensor)]
        tensors += [each.values for each in on_device.values() if isinstance(each, DraftProbs)]
        with _requiring_unchanged(self.sampler, tensors):
            yield on_device


class ShadowedReplay:
    """A captured step that is judged like any other. `logits`, `bitmask` and `out` are its buffers."""

    def __init__(self, shadow: ShadowedCalls[Any], inputs: dict[str, Any], out: Any) -> None:
        self.logits, self.bitmask, self.out = inputs["logits"], inputs["bitmask"], out
        self._shadow, self._inputs = shadow, inputs
        # `rows` is no buffer if it is a list.
        self._buffers = {name: value for name, value in inputs.items() if not isinstance(value, list | None)}
        self._replay = shadow.sampler.capture(**inputs, out=out)

    def __call__(
        self, logits: Tensor | None = None, bitmask: Tensor | None = None, **selection: Tensor
    ) -> HostResult:
        """Copy in what is given, and replay."""
        sampler = self._shadow.sampler
        for name, contents in {"logits": logits, "bitmask": bitmask, **selection}.items():
            if contents is not None:
                backend_of(sampler).copy_into(self._shadow._to_device(contents, name), self._buffers[name])
        with _requiring_unchanged(sampler, self._buffers.values()):
            result = self._replay()
        held = {name: sampler.to_torch(buffer) for name, buffer in self._buffers.items()}
        return self._shadow.check_step(result, **self._inputs | held, out=self.out)


@contextlib.contextmanager
def _requiring_unchanged(sampler: Sampler | SlotSampler, tensors: Iterable[Any]) -> Iterator[None]:
    def as_bytes(tensor: Any) -> Tensor:
        flat = sampler.to_torch(tensor).detach().clone(memory_format=torch.contiguous_format).flatten()
        return flat.view(torch.uint8)

    copies = [(tensor, as_bytes(tensor)) for tensor in tensors]
    yield
    if not all(torch.equal(as_bytes(tensor), copy) for tensor, copy in copies):
        raise Mismatch("2", "inputs after the call", "written to", "unchanged")


def _appended_tokens(host: HostResult) -> Tensor:
    """A result's tokens, with -1 in the rows that append nothing (7.2)."""
    return torch.where((host.status == Status.OK) | (host.status == Status.NAN), host.tokens, -1)

"""Checks the whole result of a call: its shapes, its idle rows, and each other row by a `Judge`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from sampling_core import Status, StepResult

from .incident import GivenRow, Incident, describe
from .judge import Judge
from .live_requests import LiveRequests
from .mismatch import Mismatch, require_equal
from .twin import Logprobs, Row

HostResult = StepResult[torch.Tensor]
_NO_LOGPROBS = Logprobs(-np.inf, 0, [], [])


class ResultChecks:
    """The half of `ShadowedSampler` that compares results and counts them. It makes no call on a sampler."""

    def __init__(self, backend: str, options: dict[str, Any], live: LiveRequests, exact: bool) -> None:
        self.exact = exact
        self.steps = 0
        self.rows_compared = 0
        self.draws_compared = 0
        self.draws_excused = 0
        self._backend_name, self._options, self._live = backend, options, live

    def _check_adjusted(self, adjusted: torch.Tensor, count: int, rows: Iterable[GivenRow | None]) -> None:
        """The result of `apply_penalties` on `count` rows."""
        expected = (count, self._options["vocab_size"]), torch.float32
        require_equal("2", "adjusted tensor", (tuple(adjusted.shape), adjusted.dtype), expected)
        for index, row in enumerate(rows):
            with self._comparing_row("apply_penalties", index, row):
                if row is None:
                    require_equal("2", "best logit of an idle row", adjusted[index].max().item(), -np.inf)
                else:
                    Judge(row).check_adjusted(adjusted[index].numpy())

    def _check_draws(self, call: str, host: HostResult, count: int, rows: Iterable[GivenRow | None]) -> None:
        """The result of a call that draws one token for each of `count` rows."""
        self.steps += 1
        self._check_shapes(host, (count,))
        for index, row in enumerate(rows):
            with self._comparing_row(call, index, row):
                status = Status.IDLE if row is None else row.status
                require_equal("5", "status", _status_name(host, index), status.name)
                request = self._live.in_row(index)
                if row is None or request is None:
                    require_equal("5", "token of an IDLE row", int(host.tokens[index]), 0)
                    require_equal("6.4", "logprobs of an IDLE row", _logprobs(host, (index,)), _NO_LOGPROBS)
                else:
                    self._check_draw(host, (index,), row, request.seed)

    def _check_verified(
        self, host: HostResult, logits: torch.Tensor, drafts: torch.Tensor, bitmask: torch.Tensor | None
    ) -> None:
        """The result of `verify` (section 8)."""
        self.steps += 1
        self._check_shapes(host, tuple(logits.shape[:2]))
        if host.lengths is None or host.lengths.shape != host.status.shape:
            raise Mismatch("8", "lengths", host.lengths, "one for each row")
        for index, length in enumerate(host.lengths.tolist()):
            masks = None if bitmask is None else bitmask[index]
            status, emitted = self._check_emitted(host, index, logits[index], drafts[index].tolist(), masks)
            with self._comparing_row("verify", index, None):
                require_equal("8", "length", length, emitted)
                require_equal("8", "status", _status_name(host, index), status.name)
                for place in range(emitted, logits.shape[1]):
                    require_equal("8", f"token at unused place {place}", int(host.tokens[index, place]), -1)
                    unused = _logprobs(host, (index, place))
                    require_equal("8", f"logprobs at unused place {place}", unused, _NO_LOGPROBS)

    def _check_emitted(
        self,
        host: HostResult,
        index: int,
        logits: torch.Tensor,
        drafts: list[int],
        masks: torch.Tensor | None,
    ) -> tuple[Status, int]:
        """Check the tokens that `verify` emits for one request. Gives its right status and length."""
        request = self._live.in_row(index)
        if request is None:
            return Status.IDLE, 0
        status = Status.OK
        for place in range(len(logits)):
            mask = None if masks is None else masks[place]
            row = self._live.row(request, logits[place], mask, drafts[:place])
            if row.status == Status.EMPTY:
                return Status.EMPTY, place
            status = Status.NAN if row.status == Status.NAN else status
            with self._comparing_row(f"verify at place {place}, with drafts {drafts}", index, row):
                token = int(host.tokens[index, place])
                if token == -1:
                    raise Mismatch("8", "end of the run", token, row.token(request.seed))
                self._check_draw(host, (index, place), row, request.seed)
            if place < len(drafts) and token != drafts[place]:
                return status, place + 1
        return status, len(logits)

    def _check_draw(self, host: HostResult, where: tuple[int, ...], row: Row, seed: int) -> None:
        judge, token = Judge(row), int(host.tokens[where])
        self.draws_compared += row.status != Status.EMPTY
        self.draws_excused += judge.check_token(token, seed, exact=self.exact)
        judge.check_logprobs(_logprobs(host, where), token, seed)

    def _check_shapes(self, host: HostResult, leading: tuple[int, ...]) -> None:
        lists = (*leading, self._options["max_logprobs"])
        shapes = {"status": leading[:1], "top_ids": lists, "top_logprobs": lists}
        for name, shape in (dict.fromkeys(["tokens", "logprobs", "ranks"], leading) | shapes).items():
            require_equal("5", f"shape of {name}", tuple(getattr(host, name).shape), shape)

    @contextlib.contextmanager
    def _comparing_row(self, call: str, index: int, row: GivenRow | None) -> Iterator[None]:
        """Count a row, and tell any `Mismatch` in it where it happened and how to make it happen again."""
        self.rows_compared += 1
        try:
            yield
        except Mismatch as mismatch:
            setup = "vocab_size={vocab_size}, {conventions}, {logprobs_mode} logprobs".format(**self._options)
            mismatch.context["in"] = f"row {index} of {call} on {self._backend_name} ({setup})"
            request = self._live.in_row(index)
            if request is not None and row is not None:
                mismatch.context |= describe(request.id, request.seed, row)
                options = self._options | ({"exact": True} if self.exact else {})
                # One place of `verify` is a step, since the earlier drafts are in this row's output.
                call_alone = "step" if call.startswith("verify") else call
                mismatch.incident = Incident(self._backend_name, options, call_alone, request.seed, row)
            else:
                mismatch.context["request"] = "none" if request is None else repr(request.id)
            raise


def _status_name(host: HostResult, index: int) -> str:
    value = int(host.status[index])
    return Status(value).name if value in list(Status) else str(value)


def _logprobs(host: HostResult, where: tuple[int, ...]) -> Logprobs:
    ids, values = host.top_ids[where].tolist(), host.top_logprobs[where].tolist()
    while ids and (ids[-1], values[-1]) == (-1, -np.inf):  # These mark an unused place (6.3).
        del ids[-1], values[-1]
    return Logprobs(float(host.logprobs[where]), int(host.ranks[where]), ids, values)

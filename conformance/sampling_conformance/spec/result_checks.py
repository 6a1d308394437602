"""Checks the whole result of a call: its shapes, its idle rows, and each other row by a `Judge`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from sampling_core import ScoreResult, Status, StepResult

from .incident import GivenRow, Incident, describe, describe_inputs, given_fields
from .judge import Judge
from .live_requests import LiveRequests
from .mismatch import Mismatch, require_equal
from .rejection import check_probs
from .twin import Logprobs, Row, bits_of

HostResult = StepResult[torch.Tensor]
HostScores = ScoreResult[torch.Tensor]
NO_LOGPROBS = Logprobs(-np.inf, 0, [], [])


class ResultChecks:
    """The half of a shadowed sampler that compares results and counts them. It makes no call on a sampler."""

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
                require_equal("5", "status", status_name(host, index), status.name)
                request = self._live.in_row(index)
                if row is None or request is None:
                    require_equal("5", "token of an IDLE row", int(host.tokens[index]), 0)
                    require_equal("6.4", "logprobs of an IDLE row", logprobs_at(host, (index,)), NO_LOGPROBS)
                else:
                    self._check_draw(host, (index,), row, request.seed)

    def _check_probs(self, probs: torch.Tensor, rows: Iterable[GivenRow | None]) -> None:
        """What `propose` wrote to `probs_out`."""
        for index, row in enumerate(rows):
            with self._comparing_row("propose", index, row, stands_alone=False):
                actual = self._live.without_padding(probs[index])
                if row is None:
                    require_equal("8.2", "probabilities of an IDLE row", actual.any(), False)
                else:
                    check_probs(Judge(row), actual)

    def _check_drawn(self, host: HostResult, seeds: list[int], rows: Iterable[Row | None]) -> None:
        """The result of `draw`, whose rows belong to no request. None stands for an `INVALID` one."""
        self.steps += 1
        self._check_shapes(host, (len(seeds),))
        for index, (seed, row) in enumerate(zip(seeds, rows, strict=True)):
            with self._comparing_without_request("draw", index, row, seed=seed):
                status = Status.INVALID if row is None else row.status
                require_equal("4.6", "status", status_name(host, index), status.name)
                if row is None:
                    actual = int(host.tokens[index]), logprobs_at(host, (index,))
                    require_equal("4.6", "token and logprobs of an INVALID row", actual, (0, NO_LOGPROBS))
                else:
                    self._check_draw(host, (index,), row, seed)

    def _check_kept(self, mask: torch.Tensor, count: int, rows: Iterable[GivenRow | None]) -> None:
        """The result of `kept` on `count` rows."""
        expected = (count, math.ceil(self._options["vocab_size"] / 32)), torch.int32
        require_equal("6.6", "kept tensor", (tuple(mask.shape), mask.dtype), expected)
        for index, row in enumerate(rows):
            with self._comparing_row("kept", index, row):
                tokens = np.flatnonzero(bits_of(mask[index].numpy()))
                if row is None:
                    require_equal("6.6", "number of tokens that an IDLE row keeps", len(tokens), 0)
                else:
                    Judge(row).check_kept(tokens, self.exact)

    def _check_scores(self, host: HostScores, tokens: torch.Tensor, top: int, rows: Iterable[Row]) -> None:
        """The result of `score`, whose rows belong to no request."""
        given, count = tuple(tokens.shape), len(tokens)
        shapes = [given, given, (count, top), (count, top), (count,), (count,)]
        for field, shape in zip(dataclasses.fields(host), shapes, strict=True):
            require_equal("6.5", f"shape of {field.name}", tuple(getattr(host, field.name).shape), shape)
        for index, row in enumerate(rows):
            judge = Judge(row)
            scored = (each[index].reshape(-1).tolist() for each in (tokens, host.logprobs, host.ranks))
            with self._comparing_without_request("score", index, row):
                require_equal("6.5", "status", status_name(host, index), row.status.name)
                for token, logprob, rank in zip(*scored, strict=True):
                    judge.check_scored(token, logprob, rank)
                judge.check_score_summary(top, *_top_list(host, (index,)), float(host.entropy[index]))

    def _check_draw(self, host: HostResult, where: tuple[int, ...], row: Row, seed: int) -> None:
        judge, token = Judge(row), int(host.tokens[where])
        self.draws_compared += row.status != Status.EMPTY
        self.draws_excused += judge.check_token(token, seed, exact=self.exact)
        judge.check_logprobs(logprobs_at(host, where), token, seed)

    def _check_shapes(self, host: HostResult, leading: tuple[int, ...]) -> None:
        lists = (*leading, self._options["max_logprobs"])
        shapes = {"status": leading[:1], "top_ids": lists, "top_logprobs": lists}
        for name, shape in (dict.fromkeys(["tokens", "logprobs", "ranks"], leading) | shapes).items():
            require_equal("5", f"shape of {name}", tuple(getattr(host, name).shape), shape)

    @contextlib.contextmanager
    def _comparing_without_request(
        self, call: str, index: int, row: Row | None, **more: object
    ) -> Iterator[None]:
        self.rows_compared += 1
        try:
            yield
        except Mismatch as mismatch:
            mismatch.context["in"] = f"row {index} of {call} on {self._backend_name}"
            if row is not None:
                mismatch.context |= {"inputs": str(given_fields(row.params) | more), **describe_inputs(row)}
            raise

    @contextlib.contextmanager
    def _comparing_row(
        self, call: str, index: int, row: GivenRow | None, stands_alone: bool = True
    ) -> Iterator[None]:
        """Count a row, and tell any `Mismatch` in it where it happened.

        If the row alone decides what is compared, also tell how to make that happen again.
        """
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
                if stands_alone:
                    mismatch.incident = Incident(self._backend_name, options, call_alone, request.seed, row)
            else:
                mismatch.context["request"] = "none" if request is None else repr(request.id)
            raise


def status_name(host: HostResult | HostScores, index: int) -> str:
    value = int(host.status[index])
    return Status(value).name if value in list(Status) else str(value)


def logprobs_at(host: HostResult, where: tuple[int, ...]) -> Logprobs:
    return Logprobs(float(host.logprobs[where]), int(host.ranks[where]), *_top_list(host, where))


def _top_list(host: HostResult | HostScores, where: tuple[int, ...]) -> tuple[list[int], list[float]]:
    ids, values = host.top_ids[where].tolist(), host.top_logprobs[where].tolist()
    while ids and (ids[-1], values[-1]) == (-1, -np.inf):  # These mark an unused place (6.3).
        del ids[-1], values[-1]
    return ids, values

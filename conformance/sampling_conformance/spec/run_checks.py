"""Checks the result of a verification (section 8), by following each request's run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from sampling_core import Status

from .judge import Judge
from .mismatch import Mismatch, require_equal
from .rejection import DraftJudge, GivenProbs, Outcome
from .result_checks import NO_LOGPROBS, HostResult, ResultChecks, logprobs_at, status_name
from .runs import Run


class Verification(NamedTuple):
    """What one call was given."""

    call: str
    logits: Tensor
    bitmask: Tensor | None
    runs: Sequence[Run]
    max_length: int
    probs_of: Callable[[int, object, Run, int], GivenProbs | None]
    """As `reader_of_probs` gives it."""


class RunChecks(ResultChecks):
    def _check_runs(self, host: HostResult, given: Verification) -> None:
        self.steps += 1
        self._check_shapes(host, (len(given.runs), given.max_length))
        if host.lengths is None or host.lengths.shape != host.status.shape:
            raise Mismatch("8", "lengths", host.lengths, "one for each row")
        for index, (run, length) in enumerate(zip(given.runs, host.lengths.tolist(), strict=True)):
            status, nodes = self._check_emitted(host, given, index, length)
            with self._comparing_row(given.call, index, None):
                require_equal("8", "length", length, len(nodes))
                require_equal("8", "status", status_name(host, index), status.name)
                for place in range(length, given.max_length):
                    require_equal("8", f"token at unused place {place}", int(host.tokens[index, place]), -1)
                    unused = logprobs_at(host, (index, place))
                    require_equal("8", f"logprobs at unused place {place}", unused, NO_LOGPROBS)
                if given.call == "verify_packed":
                    reached = None if host.reached is None else host.reached[index].tolist()
                    expected = [*(run.rows[node] for node in nodes), *[-1] * (given.max_length - length)]
                    require_equal("8.1", "rows reached", reached, expected)

    def _check_emitted(
        self, host: HostResult, given: Verification, index: int, length: int
    ) -> tuple[Status, list[int]]:
        """Check the tokens that one request emits. Gives its right status, and the nodes they come from."""
        request, run = self._live.in_row(index), given.runs[index]
        if request is None or not run.rows:
            return Status.IDLE, []
        status, nodes, emitted = Status.OK, list[int](), list[int]()
        node: int | None = 0
        while node is not None and (place := len(nodes)) < given.max_length:
            row = self._live.row(request, given.logits, given.bitmask, run.rows[node], emitted)
            if row.status == Status.EMPTY:
                return Status.EMPTY, nodes
            status = Status.NAN if row.status == Status.NAN else status
            judge, token, draft_judge = Judge(row), int(host.tokens[index, place]), None
            if node + 1 < min(len(run.rows), given.max_length):
                probs = given.probs_of(index, request.id, run, node + 1)
                draft_judge = DraftJudge.of(judge, probs, run.inputs[node + 1], request.seed)
            child = run.child(node, token)
            where = f"{given.call} at place {place}, with drafts {list(run.inputs[1:])}"
            with self._comparing_row(where, index, row, stands_alone=draft_judge is None):
                if token == -1:
                    raise Mismatch("8", "end of the run", token, row.token(request.seed))
                if draft_judge is None:
                    self._check_draw(host, (index, place), row, request.seed)
                else:
                    # A run that goes on to an empty row is no longer, but its status shows it.
                    goes_on = length > place + 1 or int(host.status[index]) == Status.EMPTY
                    self.draws_compared += 1
                    self.draws_excused += draft_judge.check(Outcome(token, goes_on), self.exact)
                    judge.check_logprobs(logprobs_at(host, (index, place)), token, None)
                    child = child if goes_on else None
            nodes.append(node)
            emitted.append(token)
            node = child
        return status, nodes

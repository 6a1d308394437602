"""Deals cases to a backend's worker processes, and replaces those that die."""

import os
import shlex
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait

from sampling_core import DeviceInfo

from ..cases._case import Case, Profile
from .outcome import BackendResult, CaseResult
from .process import WorkerProcess
from .worker import Broken, Ready, Setup, Unavailable

_SECONDS_TO_START = 600.0
_SECONDS_TO_END = 60.0
# A GPU's first case may compile a dozen kernel variants, at 40 s each.
_SECONDS_ON_HARDWARE: dict[Profile, float] = {"quick": 600.0, "full": 3600.0}
_SLOWDOWN_OFF_HARDWARE = 6


def default_timeout(profile: Profile, device: DeviceInfo) -> float:
    return _SECONDS_ON_HARDWARE[profile] * (1 if device.kind == "hardware" else _SLOWDOWN_OFF_HARDWARE)


@dataclass
class _Seat:
    process: WorkerProcess
    case: Case | None = None
    """None while the process starts or ends."""
    ending: bool = False


class BackendRun:
    """Fills in `result`, and calls `on_case` as each case ends."""

    def __init__(
        self,
        setup: Setup,
        result: BackendResult,
        jobs: int,
        timeout: float | None,
        on_case: Callable[[CaseResult], None],
    ) -> None:
        self._setup, self._result, self._on_case = setup, result, on_case
        self._jobs, self._timeout = jobs, timeout
        self._waiting: deque[Case] = deque()
        self._seats: list[_Seat] = []

    def run(self, cases: list[Case]) -> None:
        self._waiting.extend(cases)
        try:
            self._start_worker()  # The others wait to hear that the backend is usable.
            while self._seats:
                wait([seat.process.connection for seat in self._seats], timeout=0.2)
                for seat in list(self._seats):
                    self._attend(seat)
        finally:
            for seat in self._seats:
                seat.process.kill()
        reason = self._result.unavailable or "no worker process could be started"
        self._result.cases += [
            CaseResult(name=case.name, clauses=case.clauses, outcome="unavailable", message=reason)
            for case in self._waiting
        ]
        places = {case.name: place for place, case in enumerate(cases)}
        self._result.cases.sort(key=lambda case: places[case.name])

    def _start_worker(self) -> None:
        # Workers that each start a thread for every core slow one another many times over.
        threads = {"OMP_NUM_THREADS": "1"} if self._jobs > 1 else {}
        self._seats.append(_Seat(WorkerProcess(threads | dict(os.environ))))
        self._seats[-1].process.ask(self._setup, max(self._timeout or 0, _SECONDS_TO_START))

    def _attend(self, seat: _Seat) -> None:
        answer = seat.process.answer()
        if isinstance(answer, Ready):
            first = self._result.device is None
            self._result.device, self._result.capabilities = answer.device, answer.capabilities
            self._timeout = self._timeout or default_timeout(self._setup.profile, answer.device)
            self._deal(seat)
            for _ in range(min(self._jobs - 1, len(self._waiting)) if first else 0):
                self._start_worker()
        elif isinstance(answer, CaseResult):
            self._record(answer, seat)
            self._deal(seat)
        elif isinstance(answer, Broken | Unavailable):
            self._account_for(answer, seat)
            seat.process.kill()
            self._seats.remove(seat)
            if seat.case is not None and self._waiting:
                self._start_worker()

    def _deal(self, seat: _Seat) -> None:
        if self._waiting and self._timeout:
            seat.case = self._waiting.popleft()
            seat.process.ask((seat.case.name, self._timeout), self._timeout)
        else:
            seat.case, seat.ending = None, True
            seat.process.ask(None, _SECONDS_TO_END)

    def _account_for(self, end: Broken | Unavailable, seat: _Seat) -> None:
        if seat.case is not None:
            result = CaseResult(name=seat.case.name, clauses=seat.case.clauses, outcome="failed")
            result.message, result.seconds = end.reason, seat.process.seconds
            self._record(result, seat)
        elif isinstance(end, Unavailable) and self._result.device is None:
            self._result.unavailable = end.reason
        elif not (seat.ending and seat.process.ended_well):
            when = "closing" if seat.ending else "opening"
            self._result.faults.append(
                f"on {when} the backend: {end.reason}\n{seat.process.output()}".rstrip()
            )

    def _record(self, result: CaseResult, seat: _Seat) -> None:
        if result.outcome == "failed":
            result.output, result.command = seat.process.output(), self._command(result.name)
        self._result.cases.append(result)
        self._on_case(result)

    def _command(self, case_name: str) -> str:
        setup = self._setup
        words = ["sampling-core", "conformance", "--backend", setup.backend]
        words += ["--device", setup.device] if setup.device else []
        return shlex.join(
            [*words, "--profile", setup.profile, "--seed", str(setup.seed), "--case", case_name]
        )

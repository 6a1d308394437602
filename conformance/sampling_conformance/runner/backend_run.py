"""Hands cases to a backend's worker processes, and replaces those that die."""

import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait

from sampling_core import DeviceInfo

from ..cases._case import Case, Profile
from .outcome import BackendResult, CaseResult, Outcome
from .process import WorkerProcess
from .report import command_for
from .worker import Broken, Ready, Unavailable, WorkerSetup

_SECONDS_TO_START = 600.0
_SECONDS_TO_END = 60.0
# A GPU's first case may compile a dozen kernel variants, at 40 s each.
_SECONDS_ON_HARDWARE: dict[Profile, float] = {"quick": 600.0, "full": 3600.0}
_SLOWDOWN_OFF_HARDWARE = 6


def default_timeout(profile: Profile, device: DeviceInfo) -> float:
    return _SECONDS_ON_HARDWARE[profile] * (1 if device.kind == "hardware" else _SLOWDOWN_OFF_HARDWARE)


@dataclass
class _Worker:
    process: WorkerProcess
    case: Case | None = None
    """None while the process starts or ends."""
    ending: bool = False


class BackendRun:
    """Runs cases on one backend. It fills in `result`, and calls `on_case` as each case ends."""

    def __init__(
        self,
        setup: WorkerSetup,
        result: BackendResult,
        jobs: int,
        timeout: float | None,
        on_case: Callable[[str, Outcome], None],
    ) -> None:
        self._setup, self._result, self._on_case = setup, result, on_case
        self._jobs, self._timeout = jobs, timeout
        self._waiting: deque[Case] = deque()
        self._workers: list[_Worker] = []

    def run(self, cases: list[Case]) -> None:
        self._waiting.extend(cases)
        try:
            self._start_worker()  # The others start once this one has shown that the backend is usable.
            while self._workers:
                wait([worker.process.connection for worker in self._workers], timeout=0.2)
                for worker in list(self._workers):
                    self._handle_answer(worker)
        finally:
            for worker in self._workers:
                worker.process.kill()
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
        self._workers.append(_Worker(WorkerProcess(threads | dict(os.environ))))
        self._workers[-1].process.ask(self._setup, max(self._timeout or 0, _SECONDS_TO_START))

    def _handle_answer(self, worker: _Worker) -> None:
        answer = worker.process.answer()
        if isinstance(answer, Ready):
            first = self._result.device is None
            self._result.device, self._result.capabilities = answer.device, answer.capabilities
            self._timeout = self._timeout or default_timeout(self._setup.profile, answer.device)
            self._send_next_case(worker)
            for _ in range(min(self._jobs - 1, len(self._waiting)) if first else 0):
                self._start_worker()
        elif isinstance(answer, CaseResult):
            self._record_case(answer, worker)
            self._send_next_case(worker)
        elif isinstance(answer, Broken | Unavailable):
            self._record_end(answer, worker)
            worker.process.kill()
            self._workers.remove(worker)
            if worker.case is not None and self._waiting:
                self._start_worker()

    def _send_next_case(self, worker: _Worker) -> None:
        """Give the worker a case, or tell it to end if none is left."""
        if self._waiting and self._timeout:
            worker.case = self._waiting.popleft()
            worker.process.ask((worker.case.name, self._timeout), self._timeout)
        else:
            worker.case, worker.ending = None, True
            worker.process.ask(None, _SECONDS_TO_END)

    def _record_end(self, end: Broken | Unavailable, worker: _Worker) -> None:
        """Blame a worker's end on its case, or else on opening or closing the backend, if it ended badly."""
        if worker.case is not None:
            result = CaseResult(name=worker.case.name, clauses=worker.case.clauses, outcome="failed")
            result.message, result.seconds = end.reason, worker.process.seconds
            self._record_case(result, worker)
        elif isinstance(end, Unavailable) and self._result.device is None:
            self._result.unavailable = end.reason
        elif not (worker.ending and worker.process.ended_well):
            when = "closing" if worker.ending else "opening"
            self._result.faults.append(
                f"on {when} the backend: {end.reason}\n{worker.process.output()}".rstrip()
            )

    def _record_case(self, result: CaseResult, worker: _Worker) -> None:
        if result.outcome == "failed":
            setup = self._setup
            result.output = worker.process.output()
            result.command = command_for(result.name, setup.backend, setup.device, setup.profile, setup.seed)
        self._result.cases.append(result)
        self._on_case(result.name, result.outcome)

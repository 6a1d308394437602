"""Runs one case on one backend, in this process."""

import contextlib
import re
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from sampling_core import BackendUnavailable, Sampler, Unsupported

from ..cases._case import Case, Profile, Trial
from ..spec.incident import Incident
from ..spec.mismatch import Mismatch
from .outcome import CaseResult
from .refusals import checked_refusals

_LAST_FRAMES = 12
_ROW_ALONE_PASSES = (
    "That row passes alone: the fault needs the rest of the batch, the layout or earlier calls."
)


class OpenBackend:
    """A backend whose device stays open from case to case, since opening one can be slow."""

    def __init__(self, backend: str, device: Any) -> None:
        # This small sampler never steps. It owns the device, which the samplers of every case borrow.
        self._owner = Sampler(backend, vocab_size=32, max_requests=1, device=device)
        self.device_info, self.capabilities = self._owner.device_info, self._owner.capabilities

    def run(self, case: Case, profile: Profile, seed: int, data_folder: Path | None = None) -> CaseResult:
        """Run `case`. If it fails on a long row, the script that shows this loads it from `data_folder`."""
        name, device = self._owner.backend_name, self._owner.device
        trial = Trial(name, device, self.device_info, self.capabilities, profile, seed)
        return _run_trial(case, trial, data_folder)

    def close(self) -> None:
        self._owner.close()


def run_case(case: Case, backend: str, profile: Profile, seed: int, device: Any = None) -> CaseResult:
    """Open the backend for this one case, and run it. Nothing here guards against a crash or a hang."""
    try:
        with contextlib.closing(OpenBackend(backend, device)) as opened:
            return opened.run(case, profile, seed)
    except BackendUnavailable as error:
        return CaseResult(name=case.name, clauses=case.clauses, outcome="unavailable", message=str(error))
    except Exception as error:
        return CaseResult(name=case.name, clauses=case.clauses, outcome="failed", message=explain(error))


def _run_trial(case: Case, trial: Trial, data_folder: Path | None) -> CaseResult:
    result = CaseResult(name=case.name, clauses=case.clauses, outcome="passed", notes=trial.notes)
    started = time.monotonic()
    try:
        if case.runs_on is not None and not case.runs_on(trial.device):
            result.outcome, result.message = "unavailable", f"{case.name} needs another kind of device"
            return result
        refusals = _run_and_close(case, trial)
    except (Exception, SystemExit) as error:
        result.outcome, result.message = "failed", explain(error)
        if isinstance(error, Mismatch) and error.incident is not None:
            file_name = re.sub(r"[^\w.]+", "-", f"{trial.backend} {case.name}.pt")
            _add_script(result, error.incident, trial.device, data_folder and data_folder / file_name)
    else:
        if refusals:
            result.outcome, result.message = "unsupported", "; ".join(refusals)
        elif not trial.checks and not any(s.rows_compared or s.draws_compared for s in trial.samplers):
            result.outcome, result.message = "failed", "the case compared nothing"
    result.steps = sum(shadow.steps for shadow in trial.samplers)
    result.draws_compared = sum(shadow.draws_compared for shadow in trial.samplers)
    result.draws_excused = sum(shadow.draws_excused for shadow in trial.samplers)
    result.seconds = time.monotonic() - started
    return result


def explain(error: BaseException) -> str:
    """The text of a failure. A `Mismatch` says where it happened, and any other error needs its traceback."""
    if isinstance(error, Mismatch):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    trace = "".join(traceback.format_exception(error, limit=-_LAST_FRAMES)).rstrip()
    if isinstance(error, Unsupported):
        return f"refused something that it does not declare unsupported: {error}\n{trace}"
    return "\n".join([f"{type(error).__name__}: {error}".splitlines()[0], trace])


def _run_and_close(case: Case, trial: Trial) -> list[str]:
    """Run the case, unless the backend lacks something that it needs: then give the backend's refusals."""
    try:
        refusals = checked_refusals(case.needs, trial)
        if not refusals:
            case.run(trial)
        for shadow in trial.samplers:
            shadow.close()
        return refusals
    finally:
        # After a failure, an error in closing would only hide the cause.
        for shadow in trial.samplers:
            with contextlib.suppress(Exception):
                shadow.close()


def _add_script(result: CaseResult, incident: Incident, device: Any, data_file: Path | None) -> None:
    """Try the script for the wrong row, and add it to the result only if it does show a mismatch."""
    try:
        script = incident.script("device", data_file)
        if script is not None:
            exec(script, {"device": device})
            result.notes.append(_ROW_ALONE_PASSES)
    except Mismatch:
        named = str(device) if isinstance(device, torch.device) else None
        result.script = incident.script(repr(named), data_file) or ""
        return
    except Exception as error:
        result.notes.append(f"Running that row alone raised {error!r}.")
    if data_file is not None:
        data_file.unlink(missing_ok=True)

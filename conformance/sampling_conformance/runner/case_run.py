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


def run_case(case: Case, backend: str, profile: Profile, seed: int, device: Any = None) -> CaseResult:
    """Open the backend and run `case`. A crash or a hang is the caller's own."""
    try:
        with open_anchor(backend, device) as anchor:
            return run_beside(anchor, case, profile, seed)
    except BackendUnavailable as error:
        return CaseResult(name=case.name, clauses=case.clauses, outcome="unavailable", message=str(error))
    except Exception as error:
        return CaseResult(name=case.name, clauses=case.clauses, outcome="failed", message=explain(error))


def open_anchor(backend: str, device: Any) -> Sampler:
    """A small sampler that keeps the device open, since opening one can be slow."""
    return Sampler(backend, vocab_size=32, max_requests=1, device=device)


def run_beside(
    anchor: Sampler, case: Case, profile: Profile, seed: int, data_folder: Path | None = None
) -> CaseResult:
    """Run `case` on the anchor's device. A reproducer keeps long lists in `data_folder`."""
    trial = Trial(anchor.backend_name, anchor.device, anchor.device_info, anchor.capabilities, profile, seed)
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
    """A mismatch speaks for itself; anything else needs its traceback."""
    if isinstance(error, Mismatch):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    trace = "".join(traceback.format_exception(error, limit=-_LAST_FRAMES)).rstrip()
    if isinstance(error, Unsupported):
        return f"refused something that it does not declare unsupported: {error}\n{trace}"
    return "\n".join([f"{type(error).__name__}: {error}".splitlines()[0], trace])


def _run_and_close(case: Case, trial: Trial) -> list[str]:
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
    """Offer the script only if it does show a mismatch."""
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

"""Puts the adapter in the place of tt-metal's samplers, in this process alone."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from sampling_core import Unsupported

from ._generator import SamplingGenerator, TTSampling
from ._params import SamplingParams, format_sampling_params
from ._state_1d import SamplingState1D


def install() -> None:
    """Replaces tt-metal's classes wherever they have been imported. Models built before keep their samplers.

    If tt-metal is missing, or is of a version that calls its sampler differently, it raises `Unsupported`
    and replaces nothing.
    """
    pairs = [(theirs, ours) for theirs, ours in _pairs() if theirs is not ours]
    for theirs, ours in pairs:
        _require_fit(theirs, ours)
    replacements = {id(theirs): ours for theirs, ours in pairs}
    # `from ... import` has copied the names into other modules, such as tt-metal's models.
    for module in list(sys.modules.values()):
        names = vars(module) if inspect.ismodule(module) else {}
        names.update({name: replacements[id(old)] for name, old in names.items() if id(old) in replacements})


def _pairs() -> list[tuple[Any, Any]]:
    try:
        generator = importlib.import_module("models.common.sampling.generator")
        sampling = importlib.import_module("models.common.sampling.tt_sampling")
        logprobs = importlib.import_module("models.common.sampling.tt_log_probs")
        state_1d = importlib.import_module("models.common.modules.sampling.sampling_state_1d")
        from ._logprobs import LogProbsResult

        return [
            (generator.SamplingGenerator, SamplingGenerator),
            (generator.SamplingParams, SamplingParams),
            (generator.format_sampling_params, format_sampling_params),
            (sampling.TTSampling, TTSampling),
            (logprobs.LogProbsResult, LogProbsResult),
            (state_1d.SamplingState1D, SamplingState1D),
        ]
    except (ImportError, AttributeError) as error:
        raise Unsupported(
            f"install() cannot load tt-metal's samplers ({error}): put a checkout of the version that "
            "docs/tt-metal.md describes on PYTHONPATH"
        ) from error


def _require_fit(theirs: Any, ours: Any) -> None:
    """tt-metal's models carry no version, so this holds their calls to ours, argument by argument."""
    calls = {ours.__name__: (theirs, ours)}
    if inspect.isclass(theirs):
        if subclasses := theirs.__subclasses__():
            raise Unsupported(
                f"{subclasses[0].__name__} derives from tt-metal's {ours.__name__} already: call install() "
                f"before importing {subclasses[0].__module__}"
            )
        for name, method in inspect.getmembers(ours, inspect.isroutine):
            if not name.startswith("_") and hasattr(theirs, name):
                calls[f"{ours.__name__}.{name}"] = getattr(theirs, name), method
    for name, (their_call, our_call) in calls.items():
        there, here = inspect.signature(their_call).parameters, inspect.signature(our_call).parameters
        # An unknown field would be ignored in silence, whereas an unknown option raises where it is used.
        unknown = (set(there) if ours is SamplingParams else _required(there)) - set(here)
        if differing := sorted(unknown | _required(here) - set(there)):
            raise Unsupported(
                f"this tt-metal's {name} differs in {', '.join(differing)} from the version that the adapter "
                "was made for, which docs/tt-metal.md describes"
            )


def _required(parameters: Mapping[str, inspect.Parameter]) -> set[str]:
    named = [each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name for each in named if each.default is each.empty}

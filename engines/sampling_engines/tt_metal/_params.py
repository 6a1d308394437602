"""tt-metal's parameters, which have a list for each field and an entry for each lane, a row of the batch."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sampling_core
from sampling_core import InvalidParams

TILE = 32
Fields = Mapping[str, Sequence[Any]]
"""Formatted parameters, by the name of the field."""

IDLE_LANE = {
    "temperature": 0.0,
    "top_k": 1,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
"""The fields that shape a lane's draw, with the values of a lane that has no request."""


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """Each field is one value, or a list with a value for each lane."""

    temperature: float | list[float]
    top_k: int | list[int]
    top_p: float | list[float]
    presence_penalty: float | list[float] = 0.0
    frequency_penalty: float | list[float] = 0.0
    repetition_penalty: float | list[float] = 1.0
    seed: int | list[int | None] | None = None
    enable_log_probs: bool | list[bool] = False
    num_logprobs: int | list[int] = 0


def format_sampling_params(sampling_params: Any, max_batch_size: int) -> Any:
    """A copy of the dataclass with a value for every lane in each field, and the temperatures inverted.

    `temperature` says how many lanes are active, and the others become greedy. A single value goes to every
    active lane, but a single seed to the first alone. A top-k has no cap, and one that is off becomes 0.
    """
    if max_batch_size % TILE:
        raise InvalidParams(f"Sampling batch size must be a multiple of {TILE}, got {max_batch_size}")
    given = {each.name: getattr(sampling_params, each.name) for each in dataclasses.fields(sampling_params)}
    active = len(listed(given["temperature"], 1))

    def padded(values: list[Any], filler: object) -> list[Any]:
        return values + [filler] * (max(max_batch_size, active) - len(values))

    fields = {"seed": padded(listed(given.get("seed"), 1), None)}
    for name, idle in IDLE_LANE.items():
        values = listed(idle if given.get(name) is None else given[name], active)
        if len(values) < active and len(values) != 1:
            raise InvalidParams(
                f"sampling_params.{name} has {len(values)} entries but temperature describes {active} active "
                "lanes: give a value for each, or a single value for all"
            )
        fields[name] = padded(values, idle)
    for name, off in (("enable_log_probs", False), ("num_logprobs", 0)):
        values = listed(off if given.get(name) is None else given[name], 1)
        fields[name] = values * max_batch_size if len(values) == 1 else padded(values, off)

    fields["top_k"] = [max(top_k, 0) for top_k in fields["top_k"]]
    fields["top_p"] = [min(max(top_p, 0.0), 1.0) for top_p in fields["top_p"]]
    fields["repetition_penalty"] = [penalty or 1.0 for penalty in fields["repetition_penalty"]]
    for lane, temperature in enumerate(fields["temperature"]):
        fields["temperature"][lane] = 1 / temperature if temperature else 1.0
        if not temperature:
            fields["top_k"][lane], fields["top_p"][lane] = 1, 0.0
    return dataclasses.replace(sampling_params, **{name: fields[name] for name in fields.keys() & given})


def listed(values: Any, count: int) -> list[Any]:
    """A sequence, array or tensor as a new flat list, or else a single value `count` times."""
    if hasattr(values, "reshape"):
        values = (values.reshape(-1) if values.ndim else values).tolist()
    return list(values) if isinstance(values, Sequence) else [values] * count


def fields_of(formatted: Any, lanes: int) -> dict[str, list[Any]]:
    """All that shapes a draw or its result. Seeds reach the lanes through the seed manager."""
    return {name: listed(getattr(formatted, name), lanes) for name in (*IDLE_LANE, "enable_log_probs")}


def idle_fields(lanes: int) -> dict[str, list[Any]]:
    return fields_of(SamplingParams(temperature=1.0, top_k=1, top_p=0.0), lanes)


def read_fields(fields: Fields, lanes: int, logprobs: int) -> list[sampling_core.SamplingParams]:
    """Each lane's parameters. As in tt-metal, all lanes report their `logprobs` best if any asks."""
    for name in IDLE_LANE:
        if len(fields[name]) != lanes:
            raise InvalidParams(
                f"{name} has {len(fields[name])} entries for {lanes} lanes: pass the parameters through "
                f"format_sampling_params(params, {lanes})"
            )
    asked, params = logprobs if any(fields["enable_log_probs"]) else None, []
    for lane, values in enumerate(zip(*(fields[name] for name in IDLE_LANE), strict=True)):
        try:
            params.append(_lane_params(asked, *values))
        except InvalidParams as error:
            raise InvalidParams(f"lane {lane}: {error}") from None
    return params


def has_penalties(params: sampling_core.SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


# Models may send the same parameters at every step.
@functools.lru_cache(maxsize=1024)
def _lane_params(
    logprobs: int | None,
    inverse_temperature: float,
    top_k: Any,
    top_p: float,
    presence_penalty: float,
    frequency_penalty: float,
    repetition_penalty: float,
) -> sampling_core.SamplingParams:
    return sampling_core.SamplingParams(
        temperature=1 / inverse_temperature if inverse_temperature else math.inf,
        # Models give TTSampling its top-k in tensors of floats too.
        top_k=int(top_k) if top_k % 1 == 0 else top_k,
        top_p=top_p,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        repetition_penalty=repetition_penalty,
        logprobs=logprobs,
    )

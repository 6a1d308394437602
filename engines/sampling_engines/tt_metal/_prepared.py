"""Reads tt-metal's `PreparedSamplingParams`, which hold one step's parameters, seeds and histories."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from sampling_core import InvalidParams

from ._histories import Histories, as_table, read_histories
from ._layout import Layout
from ._params import Fields, fields_of, idle_fields


@dataclasses.dataclass(frozen=True)
class StaticIdentity:
    """What tt-metal keys its traces by. One of ours serves them all, but its callers are held to the key."""

    sampling_path: str
    penalties_enabled: bool
    log_probs_enabled: bool
    logprob_modes: tuple[str, ...]


class Batch(NamedTuple):
    """The arguments of `Lanes.stage`."""

    fields: Fields
    prompts: Histories | None = None
    outputs: Histories | None = None

    def copies_of(self, row: int) -> "Batch":
        """The batch in which every lane has this row's request."""
        prompts, outputs = (each and dict.fromkeys(each, each[row]) for each in (self.prompts, self.outputs))
        return Batch({name: [each[row]] * len(each) for name, each in self.fields.items()}, prompts, outputs)


def check_prepared(prepared: Any, config: Any) -> None:
    if not hasattr(prepared, "active_mask"):
        raise TypeError("prepared must be PreparedSamplingParams")
    if prepared.batch_size != config.max_batch_size:
        raise InvalidParams("prepared batch_size does not match the Sampling1D lane capacity")
    if any(prepared.repetition_penalty[slot] <= 0 for slot in active_slots(prepared.active_mask)):
        raise InvalidParams("active repetition penalties must be positive")


def active_slots(mask: Sequence[bool]) -> tuple[int, ...]:
    return tuple(slot for slot, is_active in enumerate(mask) if is_active)


def identity_of(prepared: Any) -> StaticIdentity:
    modes = tuple(prepared.logprob_modes[slot] for slot in active_slots(prepared.active_mask))
    return StaticIdentity(
        prepared.sampling_path, prepared.penalties_enabled, prepared.log_probs_enabled, modes
    )


def empty_batch(layout: Layout) -> Batch:
    nothing = read_histories("prompt_tokens", None, layout)
    return Batch(idle_fields(layout.lanes), nothing, nothing)


def read_batch(prepared: Any, layout: Layout, with_histories: bool) -> Batch:
    """Lanes that are not active become greedy, whatever they hold."""
    given, fields = fields_of(prepared, layout.lanes), idle_fields(layout.lanes)
    active = active_slots(prepared.active_mask)
    for name, values in fields.items():
        for slot in active:
            values[slot] = given[name][slot]
    if not with_histories:
        return Batch(fields)
    histories = []
    for name in ("prompt_tokens", "output_tokens"):
        table = as_table(name, getattr(prepared, name), layout.lanes)
        if active and 0 < len(table) <= active[-1]:
            raise InvalidParams(f"{name} does not cover active slot {active[-1]}")
        if name == "prompt_tokens" and not len(table) and set(fields["repetition_penalty"]) != {1}:
            raise InvalidParams("prompt_tokens are required when repetition penalty is enabled")
        histories.append(read_histories(name, table, layout))
    return Batch(fields, *histories)

"""Calls on one sampler as data, so that they can be made again, cut down and printed as a program."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sampling_core import DraftProbs, Request, SamplingError, SamplingParams

from ...spec.incident import given_fields
from ...spec.mismatch import Mismatch
from ...spec.shadowed_calls import ShadowedCalls, ShadowedReplay

_PREAMBLE = """\
from math import inf, nan
import torch
from sampling_conformance import {kind}
from sampling_core import *
"""
_FILLED = """\
def filled(shape, dtype, usual, others):
    tensor = torch.full(shape, usual, dtype=dtype)
    for place, value in others.items():
        tensor[place] = value
    return tensor
"""


@dataclass(frozen=True)
class Call:
    method: str
    """One of the shadowed sampler's, or "replay"."""
    arguments: Mapping[str, Any]
    graph: str = ""
    """The name that "capture" gives to its replay, and by which "replay" finds it."""
    refused: bool = False
    """Whether the call must raise a `SamplingError`."""


class Player:
    """Makes calls, and keeps all of them: a fault may come from anything that the sampler has seen."""

    def __init__(self, shadow: ShadowedCalls[Any]) -> None:
        self.shadow = shadow
        self.calls: list[Call] = []
        self.graphs: dict[str, ShadowedReplay] = {}

    def call(self, method: str, graph: str = "", **arguments: Any) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        self.play(Call(method, given, graph))

    def play(self, call: Call) -> None:
        self.calls.append(call)
        if not call.refused:
            self._make(call)
            return
        try:
            self._make(call)
        except SamplingError:
            return
        raise Mismatch("1", f"answer to a bad {call.method}", "accepted", "refused")

    def _make(self, call: Call) -> None:
        # Tensors are copied, because replays write to the captured buffers and steps to `out`.
        arguments = {
            name: value.clone() if isinstance(value, torch.Tensor) else value
            for name, value in call.arguments.items()
        }
        if call.method == "capture":
            self.graphs[call.graph] = self.shadow.capture(**arguments)
        elif call.method == "replay":
            self.graphs[call.graph](**arguments)
        else:
            getattr(self.shadow, call.method)(**arguments)


def program(kind: str, backend: str, options: Mapping[str, Any], calls: Sequence[Call]) -> str:
    """Python source that opens a shadowed sampler of that `kind` and makes these calls."""
    lines = [f"shadow = {kind}({backend!r}, {_keywords(options)})", *map(_statement, calls)]
    body = "\n".join(lines)
    return _PREAMBLE.format(kind=kind) + (_FILLED if "filled(" in body else "") + body


def _statement(call: Call) -> str:
    function = call.graph if call.method == "replay" else f"shadow.{call.method}"
    expression = f"{function}({_keywords(call.arguments)})"
    if call.refused:
        return f"try:\n    {expression}\nexcept SamplingError:\n    pass"
    return f"{call.graph} = {expression}" if call.method == "capture" else expression


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_source(value)}" for name, value in arguments.items())


def _source(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return _tensor_source(value)
    if isinstance(value, SamplingParams):
        return f"SamplingParams({_keywords(given_fields(value))})"
    if isinstance(value, DraftProbs):
        return f"DraftProbs({_keywords(vars(value))})"
    if isinstance(value, Request):
        history = [
            f", {name}={_tokens_source(list(tokens))}"
            for name, tokens in (("prompt", value.prompt), ("output", value.output))
            if len(tokens)
        ]
        return f"Request({value.id!r}, {_source(value.params)}{''.join(history)})"
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    return repr(value)


def _tokens_source(tokens: list[Any]) -> str:
    runs = [(token, len(list(run))) for token, run in itertools.groupby(tokens)]
    by_runs = ", ".join(f"*[{token}] * {count}" if count > 1 else str(token) for token, count in runs)
    return min(repr(tokens), f"[{by_runs}]", key=len)


def _tensor_source(tensor: torch.Tensor) -> str:
    dense = f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
    if not tensor.numel():
        return f"torch.zeros({tuple(tensor.shape)}, dtype={tensor.dtype})"
    values = [repr(value) for value in tensor.flatten().tolist()]
    usual = Counter(values).most_common(1)[0][0]
    places = zip(np.ndindex(*tensor.shape), values, strict=True)
    others = ", ".join(f"{place}: {value}" for place, value in places if value != usual)
    return min(dense, f"filled({tuple(tensor.shape)}, {tensor.dtype}, {usual}, {{{others}}})", key=len)

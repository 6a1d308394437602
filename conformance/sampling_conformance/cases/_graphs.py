"""Records calls as an engine does, in a graph of its own."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..spec.shadowed_calls import ShadowedCalls
from ._case import offers
from ._fences import Fences

R = TypeVar("R")


def recorded(shadow: ShadowedCalls[Any], fences: Fences, call: Callable[[], R]) -> Callable[[], R]:
    """A replay of `call`: a real graph's on a GPU whose backend allows one, and else the call made again."""

    def fenced() -> R:
        with fences:
            return call()

    device: Any = shadow.sampler.device
    if getattr(device, "type", None) != "cuda" or not offers(shadow.sampler.capabilities, "caller_graphs"):
        return fenced
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph):
        result = fenced()

    def replay() -> R:
        graph.replay()
        return result

    return replay

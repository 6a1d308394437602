"""The least that a step could take on a GPU: one read of the logits."""

import functools

import torch
import triton
import triton.language as tl

from .timing import Graph, Timing, calls_in_a_graph


@triton.jit
def _read(logits: tl.tensor, maxima: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(maxima + tl.program_id(0), tl.max(tl.load(logits + places, mask=places < count, other=0)))


def time_one_read(rows: int, vocab_size: int) -> Timing:
    count = triton.cdiv(rows * vocab_size, 16) * 16
    buffers = torch.randn(calls_in_a_graph(rows, vocab_size), count, dtype=torch.bfloat16, device="cuda")
    timings = []
    for block in (2048, 8192):
        maxima = torch.empty(triton.cdiv(count, block), device="cuda")
        calls = [functools.partial(_read[(len(maxima),)], each, maxima, count, block) for each in buffers]
        calls[0]()
        timings.append(Graph(calls).time())
    return min(timings, key=lambda timing: timing.median)

"""Counts what each chip of a tt mesh sends for a row, in every kind of call (docs/shards.md).

It runs on the host tier's build of the kernels, and needs only g++. A card's messages have the same sizes.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from sampling_core import Request, Sampler, SamplingParams, _registry

sys.path.append(str(Path(__file__).parents[1] / "tests/backends/tt"))
import host_chips

ROWS = 32  # Logits travel in whole tiles, which fewer rows would not fill.
Call = Callable[[Sampler, Any], object]


def in_callers_trace(sampler: Sampler, logits: Any) -> object:
    with mock.patch.object(host_chips.HostChips, "is_recording", lambda _: True):
        return sampler.step(logits)


def score(sampler: Sampler, logits: Any) -> object:
    return sampler.score(logits, sampler.from_torch(torch.arange(ROWS)), top=20)


def draw(sampler: Sampler, logits: Any) -> object:
    zeros = torch.zeros(ROWS, 2, dtype=torch.int32)
    return sampler.draw(logits, seeds=sampler.from_torch(zeros), positions=sampler.from_torch(zeros[:, 0]))


PROCESSED = {"logprobs_mode": "processed"}
# Each has a call, its requests' parameters, and the sampler's arguments.
KINDS: dict[str, tuple[Call, dict[str, Any], dict[str, Any]]] = {
    "greedy": (Sampler.step, {"temperature": 0}, {}),
    "top-k 50, top-p": (Sampler.step, {"top_k": 50, "top_p": 0.9}, {}),
    "no filter": (Sampler.step, {}, {}),
    "min-p": (Sampler.step, {"min_p": 0.05}, {}),
    "top-p": (Sampler.step, {"top_p": 0.9}, {}),
    "top-k 200": (Sampler.step, {"top_k": 200}, {}),
    "top-p, 20 raw logprobs": (Sampler.step, {"top_p": 0.9, "logprobs": 20}, {}),
    "top-k 50, 20 processed logprobs": (Sampler.step, {"top_k": 50, "logprobs": 20}, PROCESSED),
    "top-k 200, top-p": (Sampler.step, {"top_k": 200, "top_p": 0.9}, {}),
    "top-p, 20 processed logprobs": (Sampler.step, {"top_p": 0.9, "logprobs": 20}, PROCESSED),
    "top-k 200, top-p, 20 processed": (Sampler.step, {"top_k": 200, "top_p": 0.9, "logprobs": 20}, PROCESSED),
    "your own trace": (in_callers_trace, {}, {}),
    "your own trace, processed": (in_callers_trace, {}, PROCESSED),
    "your own trace, no extra exchanges": (in_callers_trace, {}, {"extra_exchanges": False}),
    "score, top 20": (score, {}, {}),
    "kept, top-k 50": (Sampler.kept, {"top_k": 50}, {}),
    "kept, top-p": (Sampler.kept, {"top_p": 0.9}, {}),
    "draw": (draw, {}, {}),
}


def measure(kind: str, program: Path, logits: torch.Tensor, shards: int) -> tuple[int, int]:
    """The collectives of one call, and the bytes that a chip gives them for each row."""
    call, params, arguments = KINDS[kind]
    with (
        contextlib.closing(host_chips.HostMesh(program, shards)) as mesh,
        Sampler(
            "tt_host", vocab_size=logits.shape[1], max_requests=ROWS, device=mesh, **arguments
        ) as sampler,
    ):
        sampler.prepare_step([Request(row, SamplingParams(seed=row, **params)) for row in range(ROWS)])
        call(sampler, sampler.from_torch(logits))
        sizes = [
            torch.Size(each.shape).numel() * getattr(torch, each.dtype).itemsize for each in mesh.exchanged
        ]
    return len(sizes), sum(sizes) // ROWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab-size", type=int, default=131_072)
    parser.add_argument("--shards", type=int, default=8)
    arguments = parser.parse_args()
    logits = (
        3 * torch.randn(ROWS, arguments.vocab_size, generator=torch.Generator().manual_seed(0)).bfloat16()
    )
    offers = {"tt_host": [_registry._Registration("tt_host", "the tests", host_chips.ENTRY)]}
    print(f"{ROWS} rows of {arguments.vocab_size:,} logits in bfloat16, on {arguments.shards} shards")
    print(f"{'call':<36}{'collectives':>12}{'bytes a row':>13}")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(_registry, "_registrations", lambda: offers),
    ):
        program = host_chips.build(folder)
        for kind in KINDS:
            collectives, size = measure(kind, program, logits, arguments.shards)
            print(f"{kind:<36}{collectives:>12}{size:>13,}", flush=True)


if __name__ == "__main__":
    main()

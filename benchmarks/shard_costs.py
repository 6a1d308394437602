"""Gives the bytes that one rank sends in a step, and its time beside that of the unsharded step.

All ranks run on one device, so the collectives cannot be timed. Each rank's messages are recorded first. The
timed rank is then handed all of them at no cost, and fixed positions keep them valid from replay to replay.
On a GPU the step is in a CUDA graph, so it makes every exchange that the sampler's requests could need.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from sampling_core import SlotSampler
from sampling_core.backend import Exchanges, Shard
from sampling_tools.bench.timing import Graph, calls_in_a_graph, time_on_the_host
from sampling_tools.bench.workloads import MODES, Batch, make_batch

Tensor = torch.Tensor
Call = Callable[..., Any]
MODES_WITHOUT_CUTS = {
    **{
        name: MODES[name]
        for name in ("full", "greedy", "temperature", "top-p", "top-p-flat", "full+logprobs")
    },
    "top-p+logprob": MODES["top-p"].changed(logprobs=0),
}
# These have `extra_exchanges=True`. The first does not need the cut, and the second does.
MODES_WITH_CUTS = {"full+cuts": MODES["full"], "k-1000": MODES["k-1000"]}
SHARD_MODES = MODES_WITHOUT_CUTS | MODES_WITH_CUTS


class NotSentYet(Exception):
    pass


class Wire:
    """Stands in for the collectives of one step, and for the group in a sampler."""

    def __init__(self) -> None:
        self.gathered: list[Tensor] = []
        self.next_messages: list[Tensor] = []
        self.turns: Iterator[int] = itertools.count()

    def gather(self, own: Tensor) -> Tensor:
        if (turn := next(self.turns)) < len(self.gathered):
            return self.gathered[turn]
        self.next_messages.append(own.clone())
        raise NotSentYet

    def run(self, call: Call) -> Any:
        self.turns = itertools.count()
        return call()

    def record(self, calls: list[Call]) -> None:
        """Each pass takes every rank one exchange further."""
        while True:
            self.next_messages = []
            for call in calls:
                with contextlib.suppress(NotSentYet):
                    self.run(call)
            if not self.next_messages:
                return
            self.gathered.append(torch.stack(self.next_messages))


def calls_on(
    stack: contextlib.ExitStack, backend: str, batch: Batch, shard: Shard | None, **options: Any
) -> tuple[Call, Call]:
    """A `propose` and a `step`."""
    logits, (rows, vocab_size) = batch.logits, batch.logits.shape
    sizes: dict[str, Any] = {"vocab_size": vocab_size, "max_requests": rows, "device": logits.device}
    if shard is not None:
        padded = torch.nn.functional.pad(logits, (0, shard.count * shard.width - vocab_size))
        logits = padded[:, shard.rank * shard.width : (shard.rank + 1) * shard.width].contiguous()
        sizes |= {"shard_width": shard.width, "process_group": mock.Mock(shard=lambda *_: shard)}
    with mock.patch("sampling_core._open_backend.Ranks", lambda group: group):
        sampler = stack.enter_context(SlotSampler(backend, **sizes, **options))
    for slot, request in enumerate(batch.requests):
        sampler.admit(slot, request.params, output=request.output)
    sampler.prepare_step()
    given = {
        "rows": list(range(rows)),
        "positions": torch.zeros(rows, dtype=torch.int64, device=logits.device),
    }
    return functools.partial(sampler.propose, logits, **given), functools.partial(
        sampler.step, logits, **given
    )


def steps_of(
    stack: contextlib.ExitStack, backend: str, batch: Batch, shards: int, rank: int, cuts: bool
) -> tuple[Call, Call, list[int]]:
    """One rank's step, the unsharded one, and the bytes a row of each exchange."""
    rows, vocab_size = batch.logits.shape
    wire, width = Wire(), math.ceil(vocab_size / shards)
    first = Shard(
        rank=0, count=shards, width=width, vocab_size=vocab_size, gather=wire.gather, can_record=True
    )
    propose, step = calls_on(stack, backend, batch, None)
    with contextlib.ExitStack() as others:
        if batch.logits.is_cuda:
            # The messages must be those that a graph will ask for.
            in_graph = Exchanges(top=20, top_k_cut=cuts, sums=True)
            others.enter_context(mock.patch.object(Exchanges, "serving", lambda _: in_graph))
        ranks = [
            calls_on(
                stack if each == rank else others,
                backend,
                batch,
                dataclasses.replace(first, rank=each),
                extra_exchanges=cuts,
            )
            for each in range(shards)
        ]
        wire.record([each for each, _ in ranks])
        if not torch.equal(wire.run(ranks[rank][0]).tokens, propose().tokens):
            raise SystemExit("the shards and one sampler drew different tokens")
    sent = [each[0].nbytes // rows for each in wire.gathered]
    return functools.partial(wire.run, ranks[rank][1]), step, sent


def microseconds(steps: list[Call], on_gpu: bool) -> float:
    return (Graph(steps).time() if on_gpu else time_on_the_host(steps[0])).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="triton")
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--vocab-size", type=int, default=128_256)
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--rank", type=int, default=1, help="the one that is timed")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 128, 512])
    parser.add_argument("--modes", nargs="+", choices=SHARD_MODES, default=list(SHARD_MODES))
    arguments = parser.parse_args()
    vocab_size, on_gpu = arguments.vocab_size, arguments.device.type == "cuda"
    print(f"Gathering would send {2 * math.ceil(vocab_size / arguments.shards):,} bytes a row.")
    for name, rows in itertools.product(arguments.modes, arguments.rows):
        count = min(calls_in_a_graph(rows, vocab_size), 8) if on_gpu else 1
        whole = make_batch(SHARD_MODES[name], count * rows, vocab_size, arguments.device)
        with contextlib.ExitStack() as stack:
            batches = (whole.part(slice(start, start + rows)) for start in range(0, count * rows, rows))
            own, unsharded, sent = zip(
                *(
                    steps_of(
                        stack,
                        arguments.backend,
                        each,
                        arguments.shards,
                        arguments.rank,
                        name in MODES_WITH_CUTS,
                    )
                    for each in batches
                ),
                strict=True,
            )
            times = microseconds(list(own), on_gpu), microseconds(list(unsharded), on_gpu)
        print(
            f"{name:14} {rows:4} rows: {sum(sent[0]):6,} bytes a row in {len(sent[0])} exchanges, "
            f"{times[0]:9.1f} µs on one rank, {times[1]:9.1f} µs unsharded"
        )


if __name__ == "__main__":
    main()

"""A backend that spreads another over gloo ranks, each in a thread, so that any test can run on shards.

It cuts the logits, makes every call on every rank and on one whole backend, and demands the same bits of all.
"""

import dataclasses
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from sampling_core import _registry
from sampling_core.backend import Backend, Shard, Status

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# Triton's interpreter is not thread-safe, so ranks run in turn and overlap only while they gather.
_TURN = threading.Lock()


class Group:
    def __init__(self, count):
        self.count, self.threads, self.sent = count, ThreadPoolExecutor(count), []
        # If one rank raises, this frees the others, which would wait for it in the collective.
        self._all_there = threading.Barrier(count)
        store, timeout = dist.HashStore(), timedelta(seconds=600)
        self._ranks = list(
            self.threads.map(lambda rank: dist.ProcessGroupGloo(store, rank, count, timeout), range(count))
        )

    def gather(self, rank, own):
        parts = own.new_empty((self.count, *own.shape))
        if rank == 0:
            self.sent.append(own.nbytes)
        if own.numel():
            given = own.contiguous().view(-1).view(torch.uint8)
            _TURN.release()
            try:
                self._all_there.wait()
                self._ranks[rank].allgather(
                    [list(parts.view(self.count, -1).view(torch.uint8))], [given]
                ).wait()
            finally:
                _TURN.acquire()
        return parts

    def run(self, call):
        """`call(rank)` on every rank."""
        is_inference = torch.is_inference_mode_enabled()

        def in_turn(rank):
            with _TURN, torch.inference_mode(is_inference):
                try:
                    return call(rank)
                except BaseException:
                    self._all_there.abort()
                    raise

        calls = [self.threads.submit(in_turn, rank) for rank in range(self.count)]
        errors = [error for each in calls if (error := each.exception())]
        self._all_there.reset()
        if errors:
            raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
        return [each.result() for each in calls]


def same_bits(first, second):
    if dataclasses.is_dataclass(first):
        return all(
            same_bits(*(getattr(each, field.name) for each in (first, second)))
            for field in dataclasses.fields(first)
        )
    if first is None or not first.is_floating_point():
        return first is second or torch.equal(first, second)
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


class OverRanks(Backend):
    inner = group = width_for = None

    def __init__(self, config):
        super().__init__(config)
        self.width = type(self).width_for(config.vocab_size, self.group.count)
        self.whole = self.inner(config)
        self.device = self.whole.device
        self.ranks = [
            self.inner(dataclasses.replace(config, shard=self._shard(rank)))
            for rank in range(self.group.count)
        ]

    def _shard(self, rank):
        sizes = {"count": self.group.count, "width": self.width, "vocab_size": self.config.vocab_size}
        return Shard(rank=rank, gather=lambda own: self.group.gather(rank, own), **sizes)

    def _cut(self, logits, rank):
        if logits is None:
            return None
        own = logits[..., rank * self.width : (rank + 1) * self.width]
        missing = self.width - own.shape[-1]
        return (
            torch.nn.functional.pad(own, (0, missing), value=math.nan if rank % 2 else 99.0)
            if missing
            else own
        )

    def _call(self, name, *arguments, cut=(0,), written=()):
        """The arguments numbered in `cut` are logits. Only rank 0 gets the caller's own `written` ones."""

        def on(backend, rank):
            own = [
                self._cut(value, rank) if number in cut and rank is not None
                else value.clone() if number in written and value is not None and rank != 0
                else value
                for number, value in enumerate(arguments)
            ]  # fmt: skip
            backend.row_selection = self.row_selection
            return getattr(backend, name)(*own), *(own[number] for number in written)

        expected = on(self.whole, None)
        results = self.group.run(lambda rank: on(self.ranks[rank], rank))
        status = getattr(results[0][0], "status", None)
        if status is not None and (status == Status.OVERFLOW).any():
            expected = results[0]
        for rank, result in enumerate(results):
            assert all(map(same_bits, result, expected)), f"{name} on rank {rank}: {result}, not {expected}"
        return results[0][0]

    def prepare_step(self, plan):
        self._call("prepare_step", plan, cut=())

    def accumulate_counts(self, tokens, status=None, undo=False):
        self._call("accumulate_counts", tokens, status, undo, cut=())

    def apply_penalties(self, logits, bitmask):
        return self._call("apply_penalties", logits, bitmask)

    def sample(self, adjusted, raw):
        return self._call("sample", adjusted, raw, cut=(1,))

    def step(self, logits, bitmask, out):
        return self._call("step", logits, bitmask, out, written=(2,))

    def propose(self, logits, pending, bitmask):
        return self._call("propose", logits, pending, bitmask)

    def propose_with_probs(self, logits, pending, bitmask, probs):
        return self._call("propose_with_probs", logits, pending, bitmask, probs, written=(3,))

    def verify_drafts(self, logits, drafts, bitmask):
        return self._call("verify_drafts", logits, drafts, bitmask)

    def draw(self, logits, params, bitmask):
        return self._call("draw", logits, params, bitmask)

    def kept(self, logits, bitmask):
        return self._call("kept", logits, bitmask)

    def score(self, logits, tokens, temperature, bitmask, top):
        return self._call("score", logits, tokens, temperature, bitmask, top)

    def capture(self, logits, bitmask, out):
        whole, outs = logits, [out, *(None if out is None else out.clone() for _ in self.ranks)]
        buffers = [self._cut(logits, rank).clone() for rank in range(len(self.ranks))]
        everyone = list(zip([*self.ranks, self.whole], [*buffers, whole], outs, strict=True))
        for backend, _, _ in everyone:
            backend.row_selection = self.row_selection
        replays = self.group.run(lambda rank: self.ranks[rank].capture(buffers[rank], bitmask, outs[rank]))
        replay_whole = self.whole.capture(whole, bitmask, outs[-1])

        def replay():
            for rank, (backend, buffer, _) in enumerate(everyone):
                backend.row_selection = self.row_selection
                if buffer is not whole:
                    self.copy_into(self._cut(logits, rank), buffer)
            results, expected = self.group.run(lambda rank: replays[rank]()), replay_whole()
            assert all(same_bits(result, expected) for result in results), f"{results}, not {expected}"
            return results[0]

        return replay

    def copy_into(self, source, target):
        self.whole.copy_into(source, target)

    def close(self):
        for backend in (self.whole, *self.ranks):
            backend.close()


def even_width(vocab_size, ranks):
    return math.ceil(vocab_size / ranks)


def width_with_a_shard_of_padding(vocab_size, ranks):
    return math.ceil(vocab_size / (ranks - 1) / 8) * 8


def offer(patch, backend, group, width_for=even_width):
    """Register `backend` over this group, as "over_ranks"."""
    entry = _registry._entry(backend)
    inner = entry.load()
    features = tuple(
        each for each in inner.capabilities.features if each not in ("caller_graphs", "shard_summaries")
    )
    capabilities = dataclasses.replace(inner.capabilities, features=features)
    spread = type(
        "OverRanks",
        (OverRanks,),
        {"inner": inner, "group": group, "width_for": width_for, "capabilities": capabilities},
    )
    registration = _registry._Registration(
        "over_ranks", "the tests", dataclasses.replace(entry, name="over_ranks", load=lambda: spread)
    )
    offers = {**_registry._registrations(), "over_ranks": [registration]}
    patch.setattr(_registry, "_registrations", lambda: offers)
    return "over_ranks"

"""A state machine that does to a `Sampler` what a serving engine does, in any order."""

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from hypothesis import strategies as st

from sampling_core import BackendConfig, Request, SamplingParams

from ...spec.twin import Row
from .requests import Scope, between, chance, favourites, parameters, requests
from .script import Call, Player
from .tensors import appended_ids, bitmasks, likely_drafts, logits, occasional_bitmasks

Rule = Callable[[st.DrawFn], None]


class FakeEngine:
    """Each rule is one thing that an engine does. It keeps to version 1 of the interface.

    The calls go through a shadowed sampler, which checks every output. No rule reads the backend's state, so
    damage to it shows in the steps that follow.
    """

    def __init__(self, player: Player, scope: Scope, conventions: str) -> None:
        self._player = player
        self._scope = scope
        self._conventions = conventions
        self._new_ids = itertools.count()
        self._admitted: dict[Hashable, Request] = {}
        self._evicted: list[Request] = []
        self._rows: list[Hashable | None] = []

    def start(self, draw: st.DrawFn) -> None:
        """Empty the sampler. Its slots and graphs keep what earlier requests left in them."""
        self._scope = replace(self._scope, favourites=draw(favourites(self._scope)))
        self._player.call("release_all")
        self._admitted, self._evicted, self._rows = {}, [], []
        if self._scope.offers("capture"):
            # Engines record before any request comes, so a graph cannot rely on what a batch holds.
            self._capture(draw, "replay")

    def run_round(self, draw: st.DrawFn) -> None:
        """Run every rule, in a drawn order. If rules were picked freely, a short run would miss some."""
        rules: list[Rule] = [
            *(self.admit, self.admit, self.reorder, self.reorder, self.idle, self.pause, self.unpause),
            *(self.change_parameters, self.change_parameters, self.release, self.evict, self.resume),
            *(self.force_tokens, self.refuse, self.cancel, self.propose, self.verify),
            *(self.step, self.step_in_three_calls, self.replay, self.replay),
        ]
        while rules:
            self._keep_busy(draw)
            rules.pop(between(draw, 0, len(rules) - 1))(draw)

    def admit(self, draw: st.DrawFn) -> None:
        self._admit(draw, draw(requests(self._scope, next(self._new_ids))))

    def reorder(self, draw: st.DrawFn) -> None:
        rows = self._rows
        self._rows = [rows.pop(between(draw, 0, len(rows) - 1)) for _ in range(len(rows))]
        self._prepare_step()

    def idle(self, draw: st.DrawFn) -> None:
        """Close the gaps between the rows, and open another if there is room."""
        self._rows = list(self._running())
        if len(self._rows) < self._scope.max_rows:
            self._rows.insert(between(draw, 0, len(self._rows)), None)
        self._prepare_step()

    def pause(self, draw: st.DrawFn) -> None:
        self._rows.remove(draw(st.sampled_from(self._running())))
        self._prepare_step()

    def unpause(self, draw: st.DrawFn) -> None:
        if paused := [request_id for request_id in self._admitted if request_id not in self._rows]:
            self._give_row(draw, draw(st.sampled_from(paused)))

    def change_parameters(self, draw: st.DrawFn) -> None:
        request = self._admitted[draw(st.sampled_from(self._running()))]
        output = self._player.shadow.requests[request.id].output
        params = draw(parameters(self._scope, request.params.seed, tuple(output)))
        self._admitted[request.id] = replace(request, params=params)
        self._prepare_step()

    def release(self, draw: st.DrawFn) -> None:
        self._release(draw(st.sampled_from(list(self._admitted))))

    def evict(self, draw: st.DrawFn) -> None:
        request = self._admitted[draw(st.sampled_from(list(self._admitted)))]
        self._evicted.append(replace(request, output=list(self._player.shadow.requests[request.id].output)))
        self._release(request.id)

    def resume(self, draw: st.DrawFn) -> None:
        if not self._evicted:
            self.evict(draw)
        self._admit(draw, self._evicted.pop(0))

    def force_tokens(self, draw: st.DrawFn) -> None:
        ids = draw(appended_ids(self._scope, len(self._rows), most=BackendConfig.tail_length + 20))
        self._player.call("accumulate_counts", tokens=ids)

    def refuse(self, draw: st.DrawFn) -> None:
        """A bad call, which must change nothing, although a part of it would have been fine."""
        scope, first = self._scope, self._admitted[self._running()[0]]
        changed = replace(first, params=draw(parameters(scope, first.params.seed, ())))
        newcomer = draw(requests(scope, "newcomer"))
        outsider = Request("outsider", prompt=[scope.vocab_size])
        demanding = Request("demanding", SamplingParams(stop_token_ids=[scope.vocab_size], min_tokens=1))
        crowd = [replace(newcomer, id=("crowd", index)) for index in range(scope.max_requests + 1)]
        batches = [[changed, outsider], [newcomer, demanding], [changed, changed], crowd]
        narrow = torch.zeros(len(self._rows), scope.vocab_size - 1, dtype=scope.dtype)
        calls = [
            *(Call("prepare_step", {"requests": batch}, refused=True) for batch in batches),
            Call("step", {"logits": narrow}, refused=True),
            Call("release", {"request_id": "stranger"}, refused=True),
        ]
        self._player.play(draw(st.sampled_from(calls)))

    def cancel(self, draw: st.DrawFn) -> None:
        """Begin a step, and never append its tokens."""
        self._player.call(draw(st.sampled_from(["apply_penalties", "propose"])), **self._inputs(draw))

    def propose(self, draw: st.DrawFn) -> None:
        inputs = self._inputs(draw)
        pending = draw(appended_ids(self._scope, len(inputs["logits"]), most=BackendConfig.max_pending))
        self._player.call("propose", pending=pending, **inputs)

    def verify(self, draw: st.DrawFn) -> None:
        shape = len(self._rows), between(draw, 2, 4)
        scores, masks = draw(logits(self._scope, *shape)), draw(occasional_bitmasks(self._scope, *shape))
        twin = partial(Row, preset=self._conventions, **self._scope.history_options)
        drafts = [
            draw(
                likely_drafts(
                    self._scope,
                    twin,
                    self._player.shadow.requests.get(request_id),
                    scores[row],
                    None if masks is None else masks[row],
                )
            )
            for row, request_id in enumerate(self._rows)
        ]
        self._player.call("verify", logits=scores, drafts=torch.tensor(drafts), bitmask=masks)

    def step(self, draw: st.DrawFn) -> None:
        inputs = self._inputs(draw)
        out = torch.full((len(inputs["logits"]),), -7) if chance(draw, 30) else None
        self._player.call("step", out=out, **inputs)

    def step_in_three_calls(self, draw: st.DrawFn) -> None:
        self._player.call("step_in_three_calls", **self._inputs(draw))

    def replay(self, draw: st.DrawFn) -> None:
        scope = self._scope
        if not scope.offers("capture"):
            self.step(draw)
        elif scope.offers("bitmask") and chance(draw, 35):
            masks = draw(bitmasks(scope, scope.max_rows, words=math.ceil(scope.vocab_size / 32)))
            if "masked_replay" not in self._player.graphs:
                self._capture(draw, "masked_replay", masks)
            scores = draw(logits(scope, scope.max_rows))
            self._player.call("replay", "masked_replay", logits=scores, bitmask=masks)
        else:
            self._player.call("replay", "replay", logits=draw(logits(scope, scope.max_rows)))

    def _capture(self, draw: st.DrawFn, graph: str, bitmask: torch.Tensor | None = None) -> None:
        if graph not in self._player.graphs:
            scope = self._scope
            out = torch.full((scope.max_rows,), -7) if chance(draw, 50) else None
            buffer = torch.zeros(scope.max_rows, scope.width, dtype=scope.dtype)
            self._player.call("capture", graph, logits=buffer, bitmask=bitmask, out=out)

    def _inputs(self, draw: st.DrawFn) -> dict[str, Any]:
        """Logits and perhaps a bitmask, sometimes with one row more than the batch."""
        rows = min(len(self._rows) + chance(draw, 20), self._scope.max_rows)
        return {
            "logits": draw(logits(self._scope, rows)),
            "bitmask": draw(occasional_bitmasks(self._scope, rows)),
        }

    def _running(self) -> list[Hashable]:
        return [request_id for request_id in self._rows if request_id is not None]

    def _keep_busy(self, draw: st.DrawFn) -> None:
        while len(self._running()) < max(self._scope.max_requests // 2, 1):
            self.admit(draw)

    def _admit(self, draw: st.DrawFn, request: Request) -> None:
        if len(self._admitted) == self._scope.max_requests:
            self.release(draw)
        self._admitted[request.id] = request
        self._give_row(draw, request.id)

    def _give_row(self, draw: st.DrawFn, request_id: Hashable) -> None:
        if None in self._rows and (len(self._rows) == self._scope.max_rows or chance(draw, 70)):
            self._rows[self._rows.index(None)] = request_id
        else:
            self._rows.insert(between(draw, 0, len(self._rows)), request_id)
        self._prepare_step()

    def _release(self, request_id: Hashable) -> None:
        self._player.call("release", request_id=request_id)
        del self._admitted[request_id]
        self._rows = [None if row == request_id else row for row in self._rows]

    def _prepare_step(self) -> None:
        batch = [None if request_id is None else self._admitted[request_id] for request_id in self._rows]
        self._player.call("prepare_step", requests=batch)

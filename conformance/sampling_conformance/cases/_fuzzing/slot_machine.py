"""A state machine that does to a `SlotSampler` what an engine does, with every feature that it is offered."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from hypothesis import strategies as st

from sampling_core import BackendConfig, SamplingParams

from ...spec.live_requests import LiveRequest
from ...spec.twin import Row
from .requests import Scope, between, chance, favourites, parameters, requests, token
from .script import Call, Player
from .tensors import appended_ids, likely_drafts, logits, occasional_bitmasks

POSITIONS = [0, 1, 77, -1, 2**31 - 1, 2**31, 2**32 + 1, -(2**63)]
TEMPERATURES = [1.0, 1.0, 0.3, 0.7, 2.0, 0.0, 9e-6, 1e-5, 1e4, 3e38]

Rule = Callable[[st.DrawFn], None]


class FakeSlotEngine:
    """Each rule is one thing that an engine does. A new call of the sampler gets one in `rules`.

    Every call has rows of its own, so slots sit out, move and come twice without a rule for that.
    """

    def __init__(self, player: Player, scope: Scope, conventions: str) -> None:
        self._player, self._scope = player, scope
        yields = scope.offers("min_tokens_yields")
        self._twin = partial(Row, preset=conventions, min_tokens_yields=yields, **scope.history_options)
        self._live = player.shadow.requests

    def run_round(self, draw: st.DrawFn) -> None:
        """Run every rule that the backend has the feature for, in a drawn order."""
        if not self._live or chance(draw, 20):
            self._scope = replace(self._scope, favourites=draw(favourites(self._scope)))
            self.admit(draw)
        rules = self.rules()
        while rules:
            rules.pop(between(draw, 0, len(rules) - 1))(draw)

    def rules(self) -> list[Rule]:
        rules: list[Rule] = [self.admit, self.admit, self.update, self.refuse, self.force_tokens]
        rules += [self.step, self.step_in_three_calls, self.propose, self.verify]
        return rules + self._offered(self.capture, self.verify_packed, self.kept, self.score)

    def show_every_slot(self, draw: st.DrawFn) -> None:
        """This shows any damage that the last rules did."""
        scores = draw(logits(self._scope, len(self._live)))
        self._player.call("step_in_three_calls", logits=scores, rows=list(self._live))

    def admit(self, draw: st.DrawFn) -> None:
        scope = self._scope
        for _ in range(between(draw, 1, 3)):
            slot = between(draw, 0, scope.max_requests - 1)
            request = draw(requests(scope, slot))
            prompt = self._history(draw, list(request.prompt), may_list_placeholders=True)
            output = self._history(draw, list(request.output), may_list_placeholders=False)
            params = self._cornered(draw, request.params)
            self._player.call("admit", slot=slot, params=params, prompt=prompt, output=output)
        self._player.call("prepare_step")

    def update(self, draw: st.DrawFn) -> None:
        live = self._live[draw(st.sampled_from(list(self._live)))]
        output = [each for each in live.output if 0 <= each < self._scope.vocab_size]
        params = self._cornered(draw, draw(parameters(self._scope, live.params.seed, output)))
        self._player.call("update", slot=live.id, params=params)
        self._player.call("prepare_step")

    def refuse(self, draw: st.DrawFn) -> None:
        """A bad call, which must neither change the slot nor leave anything staged."""
        scope, slot = self._scope, draw(st.sampled_from(list(self._live)))
        demanding = SamplingParams(stop_token_ids=[scope.vocab_size], min_tokens=1)
        calls: list[tuple[str, dict[str, Any]]] = [
            ("admit", {"slot": slot, "params": demanding}),
            ("admit", {"slot": slot, "params": SamplingParams(), "output": [scope.vocab_size]}),
            ("admit", {"slot": scope.max_requests, "params": SamplingParams()}),
            ("update", {"slot": slot, "params": demanding}),
            ("step", {"logits": torch.zeros(1, scope.width, dtype=scope.dtype), "rows": [slot, -1]}),
        ]
        self._player.play(Call(*draw(st.sampled_from(calls)), refused=True))

    def force_tokens(self, draw: st.DrawFn) -> None:
        rows = self._rows(draw)
        ids = draw(appended_ids(self._scope, len(rows), most=BackendConfig.tail_length + 20))
        self._player.call("accumulate_counts", tokens=ids, rows=rows)

    def step(self, draw: st.DrawFn) -> None:
        self._player.call("step", **self._inputs(draw))

    def step_in_three_calls(self, draw: st.DrawFn) -> None:
        self._player.call("step_in_three_calls", **self._inputs(draw))

    def propose(self, draw: st.DrawFn) -> None:
        inputs = self._inputs(draw)
        self._player.call("propose", pending=self._pending(draw, inputs["rows"]), **inputs)

    def capture(self, draw: st.DrawFn) -> None:
        """The step is recorded once, and replayed with whatever its tensors then hold."""
        scope, count = self._scope, self._scope.max_rows
        buffers = {"logits": torch.zeros(count, scope.width, dtype=scope.dtype)}
        contents = {"logits": draw(logits(scope, count))}
        if scope.offers("device_rows"):
            buffers["rows"], contents["rows"] = (
                torch.full((count,), -1),
                torch.tensor(self._slots(draw, count)),
            )
        if "replay" not in self._player.graphs:
            self._player.call("capture", "replay", **{"rows": list(range(count)), **buffers})
        self._player.call("replay", "replay", **contents)

    def verify(self, draw: st.DrawFn) -> None:
        rows = self._rows(draw)
        inputs = self._tensors(draw, len(rows), between(draw, 2, 3))
        drafts = [
            self._drafts(draw, request, inputs, row) for row, request in enumerate(self._requests(rows))
        ]
        self._player.call("verify", rows=rows, drafts=torch.tensor(drafts), **inputs)

    def verify_packed(self, draw: st.DrawFn) -> None:
        self._player.call("verify_packed", **self._chains(draw))

    def kept(self, draw: st.DrawFn) -> None:
        inputs: dict[str, Any] = self._inputs(draw) | {"positions": None}
        pending = self._pending(draw, inputs["rows"]) if chance(draw, 30) else None
        self._player.call("kept", pending=pending, **inputs)

    def score(self, draw: st.DrawFn) -> None:
        scope, count = self._scope, between(draw, 1, self._scope.max_rows)
        inputs: dict[str, Any] = self._tensors(draw, count) | {"positions": None}
        temperature: Any = draw(st.sampled_from(TEMPERATURES))
        if chance(draw, 50):
            choices = st.sampled_from([*TEMPERATURES, -1.0, math.inf, math.nan])
            temperature = torch.tensor([draw(choices) for _ in range(count)], dtype=torch.float32)
        top = draw(st.sampled_from([0, 1, 5, 20, 70, min(scope.vocab_size + 1, 600)]))
        ids = draw(appended_ids(scope, count, most=40))
        self._player.call("score", tokens=ids, temperature=temperature, top=top, **inputs)

    def _offered(self, *rules: Rule) -> list[Rule]:
        """A rule that needs a feature has its name."""
        return [rule for rule in rules if self._scope.offers(rule.__name__)]

    def _chains(self, draw: st.DrawFn) -> dict[str, Any]:
        """The arguments of `verify_packed`."""
        rows = self._rows(draw)
        lengths = [between(draw, 0, 4) for _ in range(len(rows))]
        limit = self._scope.capabilities.max_rows or math.inf
        offsets = [int(min(end, limit)) for end in itertools.accumulate([0, *lengths])]
        total = max(offsets[-1], 1)
        inputs, ids = self._tensors(draw, total), [token(draw, self._scope) for _ in range(total)]
        for request, (start, end) in zip(self._requests(rows), itertools.pairwise(offsets), strict=True):
            if start < end:
                ids[start + 1 : end] = self._drafts(draw, request, inputs, slice(start, end))
        if chance(draw, 25):
            wrong = [-1, 0, total, total + 1, 2**32 + 1, between(draw, 0, total)]
            offsets[between(draw, 0, len(rows))] = draw(st.sampled_from(wrong))
        chains: dict[str, Any] = {"inputs": integers(draw, ids), "offsets": integers(draw, offsets)}
        return {"rows": rows, "max_length": between(draw, 1, 5), **chains, **inputs}

    def _history(self, draw: st.DrawFn, ids: list[int], may_list_placeholders: bool) -> Any:
        """`ids` as a list or as a tensor, perhaps with a placeholder where the sampler takes one."""
        is_tensor, size = chance(draw, 60), self._scope.vocab_size
        if (may_list_placeholders or (is_tensor and self._scope.offers("device_counts"))) and chance(
            draw, 40
        ):
            placeholder = draw(st.sampled_from([-1, size, 2**31 - 1, 2**32 + token(draw, self._scope)]))
            ids.insert(max(len(ids) - between(draw, 0, 3), 0), placeholder)
        return integers(draw, ids) if is_tensor else ids

    def _cornered(self, draw: st.DrawFn, params: SamplingParams) -> SamplingParams:
        """Sometimes only stop ids are allowed, as when a grammar has finished too early (2.9)."""
        if not chance(draw, 20):
            return params
        stop_ids = [token(draw, self._scope) for _ in range(3)]
        allowed = [*stop_ids, *self._scope.favourites[: between(draw, 0, 1)]]
        return replace(params, min_tokens=2**20, stop_token_ids=stop_ids, allowed_token_ids=allowed)

    def _slots(self, draw: st.DrawFn, count: int) -> list[int]:
        """Mostly distinct slots that hold requests."""
        unused, slots = cast(list[int], list(self._live)), []
        for _ in range(count):
            if unused and chance(draw, 80):
                slots.append(unused.pop(between(draw, 0, len(unused) - 1)))
            else:
                slot = between(draw, 0, self._scope.max_requests - 1)
                slots.append(draw(st.sampled_from([slot, slot, -1, self._scope.max_requests, 2**32 + slot])))
        return slots

    def _rows(self, draw: st.DrawFn) -> Any:
        slots = self._slots(draw, between(draw, max(len(self._live) - 1, 1), self._scope.max_rows))
        return integers(draw, slots) if self._scope.offers("device_rows") and chance(draw, 65) else slots

    def _requests(self, rows: Any) -> list[LiveRequest | None]:
        return [self._live.get(int(slot)) for slot in rows]

    def _inputs(self, draw: st.DrawFn) -> dict[str, Any]:
        """The arguments of a step, whose logits sometimes have one row more than `rows`."""
        rows = self._rows(draw)
        return {"rows": rows, **self._tensors(draw, min(len(rows) + chance(draw, 20), self._scope.max_rows))}

    def _tensors(self, draw: st.DrawFn, *leading: int) -> dict[str, Any]:
        scope, positions = self._scope, None
        if scope.offers("positions") and chance(draw, 40):
            given = [draw(st.sampled_from(POSITIONS)) for _ in range(math.prod(leading))]
            positions = integers(draw, given).reshape(leading)
        scores, masks = draw(logits(scope, *leading)), draw(occasional_bitmasks(scope, *leading))
        return {"logits": scores, "bitmask": masks, "positions": positions}

    def _pending(self, draw: st.DrawFn, rows: Any) -> torch.Tensor:
        return draw(appended_ids(self._scope, len(rows), most=BackendConfig.max_pending))

    def _drafts(
        self, draw: st.DrawFn, request: LiveRequest | None, tensors: dict[str, Any], own: int | slice
    ) -> list[int]:
        masks, positions = (
            None if tensors[name] is None else tensors[name][own] for name in ("bitmask", "positions")
        )
        return draw(likely_drafts(self._scope, self._twin, request, tensors["logits"][own], masks, positions))


def integers(draw: st.DrawFn, values: list[int]) -> torch.Tensor:
    fits = all(-(2**31) <= value < 2**31 for value in values)
    return torch.tensor(values, dtype=torch.int32 if fits and chance(draw, 50) else torch.int64)

"""The state machine of a `SlotSampler`, with the rules for trees, sampled drafts and `draw`."""

import itertools
import math
from typing import Any

import torch
from hypothesis import strategies as st

from sampling_core import DraftProbs

from .requests import between, bulk_random, chance, parameters, token
from .slot_machine import POSITIONS, TEMPERATURES, FakeSlotEngine, Rule, integers
from .tensors import logits, occasional_bitmasks


class FakeDraftingEngine(FakeSlotEngine):
    def rules(self) -> list[Rule]:
        return [self.admit, self.update, *self._offered(self.trees, self.draft_probs, self.draw) * 2]

    def trees(self, draw: st.DrawFn) -> None:
        """Chains of likely drafts, with other rows let in between as branches."""
        chains = self._chains(draw)
        total = len(chains["inputs"])
        limit = self._scope.capabilities.max_rows or math.inf
        copies = [1 + (2 * total <= limit and chance(draw, 50)) for _ in range(total)]
        starts = [0, *itertools.accumulate(copies)]
        offsets = [starts[end] if 0 <= end <= total else end for end in chains["offsets"].tolist()]
        inputs, parents = chains["inputs"].repeat_interleave(torch.tensor(copies)).tolist(), []
        for row in range(starts[-1]):
            root = max((start for start in offsets if 0 <= start <= row), default=0)
            on_chain = max((start for start in starts if root <= start < row), default=root - 1)
            wrong = [-1, row - root, 2**32, between(draw, 0, 4)]
            parents.append(draw(st.sampled_from(wrong)) if chance(draw, 10) else on_chain - root)
            if row not in starts and row + 1 < starts[-1]:
                # This branch is a sibling of the chain's next row, and may have the same draft.
                inputs[row] = inputs[row + 1] if chance(draw, 40) else token(draw, self._scope)
        for name in ("logits", "bitmask", "positions"):
            if chains[name] is not None:
                chains[name] = chains[name].repeat_interleave(torch.tensor(copies), 0)
        lists = {"inputs": inputs, "offsets": offsets, "parents": parents}
        chains |= {name: integers(draw, values) for name, values in lists.items()}
        self._player.call("verify_packed", **chains)

    def draft_probs(self, draw: st.DrawFn) -> None:
        scope, inputs = self._scope, self._inputs(draw)
        pending = self._pending(draw, inputs["rows"]) if chance(draw, 50) else None
        room = torch.full(inputs["logits"].shape, math.nan, dtype=torch.float32)
        self._player.call("propose", pending=pending, probs_out=room, **inputs)
        if scope.offers("verify_packed") and chance(draw, 50):
            call, arguments = "verify_packed", self._chains(draw)
        else:
            rows = self._rows(draw)
            call, arguments = "verify", {"rows": rows, **self._tensors(draw, len(rows), 3)}
            drafts = [[token(draw, scope), token(draw, scope)] for _ in rows]
            arguments["drafts"] = torch.tensor(drafts)
        self._player.call(call, draft_probs=self._distributions(draw, arguments), **arguments)

    def draw(self, draw: st.DrawFn) -> None:
        scope = self._scope
        count = between(draw, 1, scope.max_rows)
        requests = [draw(parameters(scope, 0, [])) for _ in range(count)]
        columns: dict[str, Any] = {}
        for name in ("temperature", "top_k", "top_p", "min_p"):
            values = [getattr(params, name) for params in requests]
            if chance(draw, 25):
                values[0] = -2 if name == "top_k" else draw(st.sampled_from([-1.0, math.inf, math.nan]))
            if not chance(draw, 85):
                continue
            if name == "top_k":
                # A device may have no wider integers. A fixed case gives those to one that has.
                columns[name] = integers(draw, [min(value, 2**31 - 1) for value in values])
            else:
                columns[name] = torch.tensor(values).float()
        seeds = torch.from_numpy(bulk_random(draw).integers(-(2**63), 2**63, count))
        positions = integers(draw, [draw(st.sampled_from(POSITIONS)) for _ in range(count)])
        scores, masks = draw(logits(scope, count)), draw(occasional_bitmasks(scope, count))
        self._player.call("draw", logits=scores, seeds=seeds, positions=positions, bitmask=masks, **columns)

    def _distributions(self, draw: st.DrawFn, arguments: dict[str, Any]) -> DraftProbs:
        """In any of their forms. They favour the same tokens as the logits, so some drafts are accepted."""
        scope, is_packed = self._scope, "offsets" in arguments
        by_slot, by_row = chance(draw, 35), is_packed and chance(draw, 40)
        leading = [scope.max_requests - chance(draw, 30) if by_slot else len(arguments["rows"])]
        if by_row and not by_slot:
            leading = [len(arguments["inputs"])]
        else:
            leading.append(between(draw, 1 if is_packed else 2, 3))
        values = draw(logits(scope, *leading))
        if chance(draw, 50):
            values = values.float()
            values[..., : scope.vocab_size] = values[..., : scope.vocab_size].softmax(-1)
            return DraftProbs(values, by_slot=by_slot)
        temperature: Any = draw(st.sampled_from(TEMPERATURES))
        if chance(draw, 50):
            choices = st.sampled_from([*TEMPERATURES, 1.0, 1.0, -1.0, math.nan])
            temperature = torch.tensor([draw(choices) for _ in range(leading[0])], dtype=torch.float32)
        return DraftProbs(values, temperature, by_slot)

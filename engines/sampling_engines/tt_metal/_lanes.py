"""Keeps a `SlotSampler` in step with tt-metal's lanes. Lane i is slot i, and no lane is ever idle.

tt-metal sets a lane's parameters, seed, prompt and output in separate calls, and a slot takes them all at
once. So the host remembers what each lane was last given, and admits it again when it must.
"""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sampling_core import SamplingParams, SlotSampler, StepResult

from ._histories import NO_TOKENS, Histories
from ._layout import Layout
from ._params import Fields, has_penalties, idle_fields, read_fields

Output = tuple[Any, Any]
"""The tokens, and their logprobs or None."""

_LISTED_LOGPROBS = 32


@dataclasses.dataclass
class _Lane:
    params: SamplingParams
    prompt: torch.Tensor = NO_TOKENS
    output: torch.Tensor = NO_TOKENS
    seed: int | None = None
    """None if any seed will do."""
    slot_params: SamplingParams | None = None
    slot_seed: int | None = None
    slot_has_history: bool = False


class Lanes:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._logprobs = _LISTED_LOGPROBS if layout.lists_logprobs else 0
        shards = tuple(layout.mesh.shape)[layout.vocab_axis]
        options = ("vocab_axis", "sub_core_grids", "sub_device_id", "command_queue")
        self._sampler = SlotSampler(
            "tt",
            vocab_size=layout.vocab_size,
            max_requests=layout.lanes,
            device=layout.mesh,
            conventions="tt-metal",
            max_logprobs=self._logprobs,
            shard_width=layout.padded_vocab_size // shards if shards > 1 else None,
            backend_options={name: getattr(layout, name) for name in options},
        )
        # These need ttnn, whose absence the sampler has just explained better than an ImportError would.
        from ._logprobs import logprobs_of
        from ._tensors import Tensors

        self._tensors, self._logprobs_of = Tensors(layout), logprobs_of
        self._fields: Fields = idle_fields(layout.lanes)
        self._lanes = [_Lane(params) for params in read_fields(self._fields, layout.lanes, 0)]
        self._new_histories: set[int] = set()
        self._had_seeds = False
        self._warm_specs: list[Any] = []
        self._recorded_results: list[StepResult[Any]] = []
        self.send()

    @property
    def params(self) -> list[SamplingParams]:
        return [lane.params for lane in self._lanes]

    def stage(
        self, fields: Fields | None = None, prompts: Histories | None = None, outputs: Histories | None = None
    ) -> None:
        """Fields that are left out keep their values. If any value is refused, nothing has changed."""
        if fields:
            fields = {**self._fields, **fields}
            every = read_fields(fields, self.layout.lanes, self._logprobs)
            for lane, params in zip(self._lanes, every, strict=True):
                lane.params = params
            self._fields = fields
        for name, histories in (("prompt", prompts), ("output", outputs)):
            for slot, tokens in (histories or {}).items():
                setattr(self._lanes[slot], name, tokens)
                self._lanes[slot].slot_has_history = False
                self._new_histories.add(slot)

    def first_position(self, slot: int) -> int:
        """That of clause 4.4. A history that was given before the last draw is another request's."""
        lane = self._lanes[slot]
        return len(lane.prompt) + len(lane.output) - 1 if slot in self._new_histories else -1

    def key_noise(self, keys: Sequence[tuple[int, int] | None]) -> None:
        """Sets each lane's seed and position for the next draw, or None for any noise, and sends all."""
        for lane, key in zip(self._lanes, keys, strict=True):
            lane.seed = key and key[0]
        self._new_histories.clear()
        self.send()
        # A random position gives any seed new noise, so an unseeded request need not be admitted again.
        if any(keys) or self._had_seeds:
            self._tensors.write_positions([key[1] if key else secrets.randbits(32) for key in keys])
        self._had_seeds = any(keys)

    def send(self) -> None:
        """Brings the slots up to date. The next draw may be in a model's trace, which does not call us."""
        for slot, lane in enumerate(self._lanes):
            # Only penalties read a history, and a prefill gives every lane a copy of its prompt.
            needs_history = has_penalties(lane.params)
            lacks_seed = lane.slot_seed is None or lane.seed not in (None, lane.slot_seed)
            if lacks_seed or (needs_history and not lane.slot_has_history):
                prompt, output = (lane.prompt, lane.output) if needs_history else (NO_TOKENS, NO_TOKENS)
                self._sampler.admit(slot, lane.params, prompt, output, seed=lane.seed)
                lane.slot_seed, lane.slot_has_history = self._sampler.seed_of(slot), needs_history
            elif lane.params is not lane.slot_params:
                self._sampler.update(slot, lane.params)
            lane.slot_params = lane.params
        self._sampler.prepare_step()

    def warm_up(self, logits: Any) -> None:
        """Compiles all that any request needs on logits of this form, unless that has been done."""
        if logits.spec not in self._warm_specs:
            self._sampler.warm_up(lambda: self._propose(logits, None))
            self._warm_specs.append(logits.spec)

    def draw(self, logits: Any, out: Any = None, bitmask: Any = None, counts: bool = True) -> Output:
        self.warm_up(logits)
        tensors, mask = self._tensors, self._written(bitmask)
        if not counts:
            return self._uncounted(self._propose(logits, mask), out)
        out = tensors.new_tokens() if out is None else out
        result = self._sampler.step(logits, tensors.rows, tensors.positions, mask, out)
        tensors.advance_positions()
        if tensors.is_recording():
            # The model's trace writes to these for good, so no other call may be given them.
            self._recorded_results.append(result)
        return self._output(result)

    def record(self, logits: Any, out: Any, is_masked: bool) -> "Recording":
        self.warm_up(logits)
        tensors = self._tensors
        out = tensors.traced_tokens if out is None else out
        mask = tensors.bitmask if is_masked else None
        replay = self._sampler.capture(logits, tensors.rows, tensors.positions, mask, out)
        return Recording(logits, out, functools.partial(self._replay, replay), replay.release)

    def adjust(self, logits: Any) -> Any:
        return self._sampler.apply_penalties(logits, self._tensors.rows)

    def draw_adjusted(self, adjusted: Any, raw: Any, out: Any) -> Output:
        tensors = self._tensors
        return self._uncounted(self._sampler.sample(adjusted, tensors.rows, raw, tensors.positions), out)

    def count(self, tokens: Any) -> None:
        self._sampler.accumulate_counts(tokens, self._tensors.rows)
        self._tensors.advance_positions()

    def close(self) -> None:
        self._sampler.close()

    def _propose(self, logits: Any, mask: Any) -> StepResult[Any]:
        tensors = self._tensors
        return self._sampler.propose(logits, tensors.rows, bitmask=mask, positions=tensors.positions)

    def _replay(self, replay: Callable[[], StepResult[Any]], bitmask: Any) -> Output:
        self._written(bitmask)
        result = replay()
        self._tensors.advance_positions()
        return self._output(result)

    def _written(self, bitmask: Any) -> Any:
        if bitmask is None:
            return None
        self._tensors.write_bitmask(bitmask)
        return self._tensors.bitmask

    def _uncounted(self, result: StepResult[Any], out: Any) -> Output:
        out = self._tensors.new_tokens() if out is None else out
        self._tensors.copy_tokens(result.tokens, out)
        return out, self._output(result)[1]

    def _output(self, result: StepResult[Any]) -> Output:
        has_logprobs = self._lanes[0].params.logprobs is not None
        return result.tokens, self._logprobs_of(result, self.layout) if has_logprobs else None


@dataclasses.dataclass(frozen=True)
class Recording:
    logits: Any
    tokens: Any
    replay: Callable[[Any], Output]
    """It takes the step's bitmask, or None."""
    release: Callable[[], None]

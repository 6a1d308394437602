"""Fuzzing: single steps over hostile logits and parameters, and a state machine over each sampler's life."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from hypothesis import strategies as st

from sampling_core import ThinkingMarkers

from ..spec.shadow import ShadowedSampler, ShadowedSlotSampler
from ._case import Case, Needs, Profile, Trial, offers
from ._fuzzing.drafting_machine import FakeDraftingEngine
from ._fuzzing.machine import FakeEngine
from ._fuzzing.requests import MAX_LOGPROBS, Scope, between, chance, favourites, requests
from ._fuzzing.run import SeededExamples, reproducing
from ._fuzzing.script import Player
from ._fuzzing.slot_machine import FakeSlotEngine
from ._fuzzing.tensors import logits, occasional_bitmasks

_STEP_CLAUSES = (
    *("1", "2.1", "2.2", "2.3", "2.4", "2.5", "2.6", "3.1", "3.2", "3.3", "4.1", "4.2", "4.3", "4.4"),
    *("5", "6.3", "6.4", "7.3", "9", "10.1", "10.2"),
)
_ENGINE_CLAUSES = ("1", "4.4", "4.5", "5", "7.1", "7.2", "7.3", "7.4", "8")
_SLOT_CLAUSES = (*_ENGINE_CLAUSES, "7.5")
_DRAFT_CLAUSES = ("4.6", "8.1", "8.2")
_ROUNDS_PER_RUN = 5


@dataclass(frozen=True)
class SamplerSetup:
    """One sampler, and the logits that it is given."""

    conventions: str
    dtype: str
    logprobs_mode: str
    vocab_size: int
    width: int
    max_requests: int = 5
    history_window: int | None = None
    """With one, the sampler has markers too, and most requests use a stage that needs an ordered history."""

    @property
    def name(self) -> str:
        return f"{self.conventions}-{self.logprobs_mode}-{self.vocab_size}"

    def scope(self, trial: Trial) -> Scope:
        offered = trial.capabilities
        max_rows = min(self.max_requests + 1, offered.max_rows or self.max_requests + 1)
        scope = Scope(
            vocab_size=self.vocab_size,
            width=self.width,
            dtype=getattr(
                torch, self.dtype if self.dtype in offered.logit_dtypes else offered.logit_dtypes[0]
            ),
            max_requests=min(self.max_requests, max_rows),
            max_rows=max_rows,
            capabilities=offered,
        )
        if self.history_window is None:
            return scope
        thinking = self._markers(trial.seed) if offers(offered, "thinking") else None
        return replace(scope, history_window=self.history_window, thinking=thinking, percent_ordered=50)

    def _markers(self, seed: int) -> ThinkingMarkers:
        """They are made of the same few tokens, so they may overlap each other and themselves."""
        source = random.Random(f"markers {self.name} {seed}")
        few = source.sample(range(self.vocab_size), 3)
        start, end, lead = (source.choices(few, k=source.randint(least, 2)) for least in (0, 0, 1))
        return ThinkingMarkers([*start, few[0]], [*end, few[1]], [*lead, *end, few[1]])

    def options(self, scope: Scope) -> dict[str, Any]:
        return {
            "vocab_size": self.vocab_size,
            "max_requests": scope.max_requests,
            "conventions": self.conventions,
            "logprobs_mode": self.logprobs_mode,
            "max_logprobs": MAX_LOGPROBS,
            **({} if self.history_window is None else scope.history_options),
        }


def fuzz_steps(setup: SamplerSetup, count: int, trial: Trial) -> None:
    scope, examples = setup.scope(trial), SeededExamples(f"steps {setup.name} {trial.seed}")
    with reproducing(trial, ShadowedSampler, setup.options(scope)) as player:
        for _ in range(count):
            examples.run(partial(_single_step, player, scope))


def _single_step(player: Player, scope: Scope, draw: st.DrawFn) -> None:
    scope = replace(scope, favourites=draw(favourites(scope)))
    count = between(draw, max(scope.max_requests - 1, 1), scope.max_requests)
    batch = [draw(st.just(None) if chance(draw, 10) else requests(scope, row)) for row in range(count)]
    player.call("release_all")
    player.call("prepare_step", requests=batch)
    method = "step_in_three_calls" if chance(draw, 50) else "step"
    player.call(method, logits=draw(logits(scope, count)), bitmask=draw(occasional_bitmasks(scope, count)))


def fuzz_engine(setup: SamplerSetup, rounds: int, trial: Trial) -> None:
    scope, examples = setup.scope(trial), SeededExamples(f"engine {setup.name} {trial.seed}")
    with reproducing(trial, ShadowedSampler, setup.options(scope)) as player:
        engine = FakeEngine(player, scope, setup.conventions)
        for index in range(rounds):
            if index % _ROUNDS_PER_RUN == 0:
                examples.run(engine.start)
            examples.run(engine.run_round)
        examples.run(engine.step)  # This shows any damage that the last rules did.


def fuzz_slots(kind: type[FakeSlotEngine], setup: SamplerSetup, rounds: int, trial: Trial) -> None:
    scope, examples = setup.scope(trial), SeededExamples(f"slots {setup.name} {trial.seed}")
    # Clause 2.9 is off in the other families.
    options = setup.options(scope) | {"min_tokens_yields": scope.offers("min_tokens_yields")}
    with reproducing(trial, ShadowedSlotSampler, options) as player:
        engine = kind(player, scope, setup.conventions)
        for _ in range(rounds):
            examples.run(engine.run_round)
        examples.run(engine.show_every_slot)


# A backend may compile a kernel for each type, logprobs mode and alignment, so all setups share these four.
def _aligned(conventions: str, vocab_size: int, **options: int) -> SamplerSetup:
    return SamplerSetup(conventions, "bfloat16", "raw", vocab_size, vocab_size + 32, **options)


def _unpadded(conventions: str, vocab_size: int, **options: int) -> SamplerSetup:
    return SamplerSetup(conventions, "bfloat16", "processed", vocab_size, vocab_size, **options)


def _odd(conventions: str, vocab_size: int, **options: int) -> SamplerSetup:
    return SamplerSetup(conventions, "float32", "processed", vocab_size, vocab_size + 4, **options)


def _odd_in_tiles(conventions: str, vocab_size: int, **options: int) -> SamplerSetup:
    return SamplerSetup(conventions, "float16", "raw", vocab_size, vocab_size + -vocab_size % 32, **options)


# Each setup comes with its number of steps, or of the state machine's rounds. The quick profile comes to
# about 180 calls and 600 rows.
_STEPS: dict[Profile, list[tuple[SamplerSetup, int]]] = {
    "quick": [
        (_odd("vllm", 67), 12),
        (_unpadded("transformers", 48), 14),
        (_odd_in_tiles("tt-metal", 33), 12),
        (_odd("tokenspeed", 131, history_window=9), 14),
    ],
    "full": [
        (_odd("vllm", 3), 100),
        (_odd("vllm", 1031), 150),
        (_aligned("vllm", 8192), 100),
        (_unpadded("vllm", 4112), 100),
        (_odd_in_tiles("vllm", 70_001), 30),
        (_odd("vllm", 259, max_requests=33), 20),
        (_odd("transformers", 5003), 100),
        (_aligned("transformers", 160), 80),
        (_odd("tt-metal", 31), 120),
        (_odd_in_tiles("tt-metal", 4099), 80),
        (_unpadded("tokenspeed", 2048), 100),
        (_odd_in_tiles("tokenspeed", 65), 80),
        (_odd("vllm", 9, history_window=5), 80),
        (_odd("vllm", 11, history_window=300), 100),
        (_odd("tt-metal", 17_001, history_window=2048), 40),
    ],
}
_ENGINES: dict[Profile, list[tuple[SamplerSetup, int]]] = {
    "quick": [(_odd("vllm", 37), 5), (_aligned("vllm", 96), 3)],
    "full": [
        (_odd("vllm", 7), 30),
        (_aligned("vllm", 4128), 25),
        (_odd("vllm", 9001), 20),
        (_odd_in_tiles("vllm", 100, max_requests=12), 15),
        (_unpadded("transformers", 64), 25),
        (_odd("tt-metal", 515), 25),
        (_odd_in_tiles("tokenspeed", 33), 25),
        (_aligned("vllm", 32, history_window=7), 25),
    ],
}
_SLOTS: dict[Profile, list[tuple[SamplerSetup, int]]] = {
    "quick": [(_odd("vllm", 37, max_requests=3, history_window=6), 2)],
    "full": [
        (_odd("vllm", 7), 40),
        (_aligned("vllm", 4128), 25),
        (_odd("vllm", 9001), 20),
        (_odd_in_tiles("vllm", 70_001), 5),
        (_odd_in_tiles("vllm", 100, max_requests=12), 15),
        (_unpadded("transformers", 64), 25),
        (_odd("tt-metal", 515), 25),
        (_odd_in_tiles("tokenspeed", 33), 25),
        (_odd("vllm", 11, history_window=6), 40),
        (_odd("vllm", 17_001, history_window=200), 15),
    ],
}
_DRAFTS: dict[Profile, list[tuple[SamplerSetup, int]]] = {
    "quick": [(_odd("vllm", 37, max_requests=3, history_window=6), 1)],
    "full": [
        (_odd("vllm", 7), 40),
        (_aligned("vllm", 4128), 25),
        (_odd("vllm", 9001), 15),
        (_odd("transformers", 65), 25),
        (_odd("vllm", 11, history_window=6), 30),
        (_odd("vllm", 17_001, history_window=200), 10),
    ],
}


def _cases() -> Iterator[Case]:
    families = (
        ("steps", fuzz_steps, _STEPS, _STEP_CLAUSES),
        ("engine", fuzz_engine, _ENGINES, _ENGINE_CLAUSES),
        ("slots", partial(fuzz_slots, FakeSlotEngine), _SLOTS, _SLOT_CLAUSES),
        ("drafts", partial(fuzz_slots, FakeDraftingEngine), _DRAFTS, _DRAFT_CLAUSES),
    )
    for family, run, table, clauses in families:
        for profile, setups in table.items():
            for setup, count in setups:
                ordered = () if setup.history_window is None else ("2.7", "2.8", "2.10")
                yield Case(
                    name=f"fuzz/{family}-{setup.name}",
                    clauses=(*clauses, *ordered, "6.1" if setup.logprobs_mode == "raw" else "6.2"),
                    run=partial(run, setup, count),
                    needs=Needs(conventions=setup.conventions, vocab_size=setup.vocab_size),
                    profile=profile,
                )


CASES = list(_cases())

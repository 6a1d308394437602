"""Runs Hypothesis examples against one sampler, and turns a failure into a short program."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ...spec.mismatch import Mismatch
from ...spec.shadowed_calls import ShadowedCalls
from .._case import Trial
from .script import Call, Player, program
from .shrink import shrink

SHRINK_SECONDS = 20.0
_LONGEST_PROGRAM = 20_000
_BYTES_PER_EXAMPLE = 2**14

Kind = type[ShadowedCalls[Any]]


class SeededExamples:
    """Runs Hypothesis examples on bytes that the seed alone decides.

    Hypothesis's own search starts with trivial examples, repeats parts of earlier ones, mixes in constants
    from whichever modules are loaded, and caches them in the working folder. `fuzz_one_input` does not.
    """

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)

    def run(self, example: Callable[[st.DrawFn], None]) -> None:
        @settings(database=None, deadline=None)
        @given(st.data())
        def test(data: Any) -> None:
            example(data.draw)

        fuzzable: Any = test
        if fuzzable.hypothesis.fuzz_one_input(self._random.randbytes(_BYTES_PER_EXAMPLE)) is None:
            raise RuntimeError("the suite is at fault: an example drew more than Hypothesis has room for")


@contextlib.contextmanager
def reproducing(trial: Trial, kind: Kind, options: Mapping[str, Any]) -> Iterator[Player]:
    """A player on a new sampler. If a call fails, the trial's notes get a program that fails likewise."""
    player = Player(trial.open_as(kind, **options))
    try:
        yield player
    except Exception as error:
        failure = _reproduce(trial, kind, options, player.calls, error)
        if failure is error:
            raise
        raise failure from error


def _reproduce(
    trial: Trial, kind: Kind, options: Mapping[str, Any], calls: list[Call], error: Exception
) -> Exception:
    """Shrink the calls, add them to the notes as a program, and give the failure that it ends in."""
    failure = error

    def still_fails(candidate: list[Call]) -> bool:
        nonlocal failure
        found = _failure_of_last(trial, kind, options, candidate)
        if found is None or _signature(found) != _signature(error):
            return False
        failure = found
        return True

    fewest = shrink(calls, still_fails, SHRINK_SECONDS)
    again = f"run this case again with --profile {trial.profile} --seed {trial.seed}"
    # Unshrunk calls can hold millions of logits.
    sizes = [call.arguments["logits"].numel() for call in fewest if "logits" in call.arguments]
    named = {"device": str(trial.device)} if isinstance(trial.device, torch.device) else {}
    source = (
        program(kind.__name__, trial.backend, {**options, **named}, fewest)
        if sum(sizes) < 50 * _LONGEST_PROGRAM
        else None
    )
    if source is None or len(source) > _LONGEST_PROGRAM:
        trial.notes.append(f"To reproduce, {again}: its {len(fewest)} calls are too long to print.")
    else:
        trial.notes.append(
            f"To reproduce, {again}, or run {len(fewest)} of its {len(calls)} calls:\n{source}"
        )
    return failure


def _failure_of_last(
    trial: Trial, kind: Kind, options: Mapping[str, Any], calls: list[Call]
) -> Exception | None:
    """What the last call raises on a new sampler. None if it passes, or if an earlier call fails."""
    played = 0
    try:
        with kind(trial.backend, device=trial.device, **options) as shadow:
            player = Player(shadow)
            for call in calls:
                player.play(call)
                played += 1
    except Exception as error:
        return error if played == len(calls) - 1 else None
    return None


def _signature(error: Exception) -> tuple[type, str]:
    """Tells the original fault from the other errors that cutting calls out can cause."""
    return type(error), error.clause if isinstance(error, Mismatch) else str(error)[:20]

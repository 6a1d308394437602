"""Hypothesis strategies for requests.

Tokens drawn at random would seldom be likely, penalized and banned at once. So requests and logits mostly use
the same few favourite tokens.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from sampling_core import Capabilities, Request, SamplingParams, ThinkingMarkers

from .._case import offers

MAX_LOGPROBS = 20

# Each parameter has two lists: values that users ask for, and values at its limits.
_Values = tuple[list[float], list[float]]
_TEMPERATURES: _Values = ([0, 0, 0.3, 0.5, 0.7, 1.3, 2, 5], [1e-38, 9e-6, 1e-5, 2e-4, 0.01, 1e4, 1e30, 3e38])
_FILTERS: dict[str, _Values] = {
    "top_p": ([0.25, 0.5, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9], [0, 1e-38, 1e-6, 0.999, 1 - 2**-24]),
    "min_p": ([0.01, 0.05, 0.1, 0.2, 0.3, 0.5], [1e-38, 1e-9, 1 - 2**-24, 1]),
}
_PENALTIES: dict[str, _Values] = {
    "repetition_penalty": ([0.5, 0.8, 1.1, 1.3, 2, 3], [1e-38, 1e-6, 1 + 2**-23, 1e6, 3e38]),
    "frequency_penalty": ([-0.5, -0.01, 0.003, 0.1, 0.5, 1, 2], [-3e38, -1e4, 1e-40, 1e4, 1e36, 3e38]),
    "presence_penalty": ([-2, -0.5, 0.3, 0.5, 1, 2], [-3e38, -1e4, 1e-40, 1e4, 3e38]),
}
_DRY: dict[str, _Values] = {
    "dry_multiplier": ([0.1, 0.8, 0.8, 2, 5], [1e-40, 1e4, 3e38]),
    "dry_base": ([1.05, 1.75, 2], [1, 1 + 2**-23, 1e4, 3e38]),
}
_BIASES = ([-3.0, -1.0, -0.25, 0.1, 0.5, 2.0, 4.0, -math.inf], [0.0, -100.0, 100.0, 1e-40, -3e38, 3e38])
# The list is short, so that live requests often share a seed, or 32 of its bits.
_SEEDS = [0, 0, 1, -2, 2**31, 2**32, 2**32 + 1, -(2**63), 2**64 - 1]
# Lengths for a run of one token. They lie around 128, where a ring buffer of recent tokens wraps, and around
# 256 and 2,048, above which bfloat16 and float16 cannot count exactly.
_LONG_RUNS = [14, 120, 127, 255, 257, 259, 301, 1001, 2049]
_LOOP_LENGTHS = [1, 2, 3, 5, 5, 8, 13, 40, 300]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The sampler and the backend that the drawn inputs must suit."""

    vocab_size: int
    width: int
    """The logits' columns, padding included."""
    dtype: torch.dtype
    max_requests: int
    max_rows: int
    capabilities: Capabilities
    history_window: int = 2048
    thinking: ThinkingMarkers | None = None
    percent_ordered: int = 10
    """How often a request gets each stage that reads the history in order, if the backend has it."""
    favourites: tuple[int, ...] = (0,)
    """The few tokens that logits, histories, biases and bans mostly use."""

    def offers(self, feature: str) -> bool:
        return offers(self.capabilities, feature)

    @property
    def history_options(self) -> dict[str, Any]:
        """As the sampler and the twin take them."""
        return {"history_window": self.history_window, "thinking": self.thinking}


def chance(draw: st.DrawFn, percent: int) -> bool:
    return draw(st.integers(0, 99)) < percent


def between(draw: st.DrawFn, low: int, high: int) -> int:
    # The draw starts at 0, because some versions of Hypothesis make no other range out of given bytes.
    return low + draw(st.integers(0, high - low))


def bulk_random(draw: st.DrawFn) -> np.random.Generator:
    """A generator for a vocabulary's worth of values, which are more than Hypothesis can draw one by one."""
    return np.random.default_rng(draw(st.integers(0, 2**32 - 1)))


@st.composite
def favourites(draw: st.DrawFn, scope: Scope) -> tuple[int, ...]:
    """Five tokens, of which some lie at the edge of a word, a tile or the vocabulary."""
    vocab_size = scope.vocab_size
    edges = [0, vocab_size - 1, vocab_size - 1]
    edges += [token for bits in range(4, 21) for token in (2**bits - 1, 2**bits) if token < vocab_size]
    anywhere = st.integers(0, vocab_size - 1)
    drawn = tuple(draw(anywhere if index < 3 else st.sampled_from(edges)) for index in range(5))
    # With these among them, requests open and close thoughts by their own draws.
    return drawn if scope.thinking is None else (scope.thinking.start[-1], scope.thinking.end[-1], *drawn[2:])


def token(draw: st.DrawFn, scope: Scope) -> int:
    return draw(
        st.sampled_from(scope.favourites) if chance(draw, 85) else st.integers(0, scope.vocab_size - 1)
    )


def tokens(draw: st.DrawFn, scope: Scope, fewest: int, most: int) -> list[int]:
    return [token(draw, scope) for _ in range(between(draw, fewest, most))]


def phrase(draw: st.DrawFn, scope: Scope) -> list[int]:
    """Tokens whose order matters: a loop, or the whole or a part of a marker."""
    if scope.thinking is not None and chance(draw, 60):
        start, end, forced_end = scope.thinking.start, scope.thinking.end, scope.thinking.forced_end
        marker = draw(st.sampled_from([start, start, start, end, forced_end]))
        return list(marker[: between(draw, 1, len(marker))] if chance(draw, 30) else marker)
    return _loop(draw, scope, draw(st.sampled_from(_LOOP_LENGTHS)))


def _loop(draw: st.DrawFn, scope: Scope, length: int) -> list[int]:
    return (tokens(draw, scope, 1, 4) * length)[:length]


@st.composite
def requests(draw: st.DrawFn, scope: Scope, request_id: Hashable) -> Request:
    prompt, output = tokens(draw, scope, 0, 4), tokens(draw, scope, 0, 4)
    if chance(draw, 20):
        prompt += bulk_random(draw).integers(scope.vocab_size, size=between(draw, 1, 200)).tolist()
    if chance(draw, 20):
        output = [token(draw, scope)] * draw(st.sampled_from(_LONG_RUNS)) + output
    if chance(draw, 10):
        output = bulk_random(draw).integers(scope.vocab_size, size=between(draw, 1, 200)).tolist() + output
    if scope.offers("ordered_history") and chance(draw, 2 * scope.percent_ordered):
        output += [each for _ in range(between(draw, 1, 3)) for each in phrase(draw, scope)]
        if chance(draw, 30):
            # In no order, two tokens give repeats of many lengths at once.
            output += bulk_random(draw).choice(tokens(draw, scope, 2, 2), 40).tolist()
        elif scope.history_window > 128 and chance(draw, 50):
            # This loop has repeats of about the most tokens that count.
            output += _loop(draw, scope, between(draw, 120, 140))
        if chance(draw, 40):
            cut = max(len(output) - between(draw, 0, 4), 0)
            prompt, output = prompt + output[:cut], output[cut:]
    seed = draw(st.sampled_from(_SEEDS) if chance(draw, 50) else st.integers(0, 2**64 - 1))
    return Request(request_id, draw(parameters(scope, seed, output)), prompt, output)


@st.composite
def parameters(draw: st.DrawFn, scope: Scope, seed: int | None, output: Sequence[int]) -> SamplingParams:
    """Parameters whose bans apply to this output, now or within a few steps.

    Draw a new parameter last, and only if `scope.offers` its feature: the sampler would refuse it otherwise.
    """
    fields: dict[str, Any] = {"seed": seed}
    percent_extreme = draw(st.sampled_from([0, 0, 10, 50]))
    # Each group is set with a chance of its own. Backends have shortcuts for requests that set none of a
    # group, and the order of its stages shows only in those that set all of it.
    filtering, penalizing = (draw(st.sampled_from([0, 50, 50, 100, 100])) for _ in range(2))
    banning = draw(st.sampled_from([0, 30, 60]))

    def number(usual: list[float], extreme: list[float]) -> float:
        return draw(st.sampled_from(extreme if chance(draw, percent_extreme) else usual))

    if chance(draw, 65):
        fields["temperature"] = number(*_TEMPERATURES)
    for percent, group in ((filtering, _FILTERS), (penalizing, _PENALTIES)):
        fields |= {name: number(*values) for name, values in group.items() if chance(draw, percent)}
    if chance(draw, filtering // 2):
        size = scope.vocab_size
        fields["top_k"] = int(number([2, 3, 4, 5, 8, 20, 33, size // 2], [-1, 1, size - 1, size, 2**31]))
    if chance(draw, penalizing * 3 // 4):
        biased = [*tokens(draw, scope, 1, 3), *output[-1:]]
        fields["logit_bias"] = {each: number(*_BIASES) for each in biased}
    if chance(draw, banning // 2):
        others = bulk_random(draw).integers(scope.vocab_size, size=draw(st.sampled_from([0, 3, 40])))
        fields["allowed_token_ids"] = tokens(draw, scope, 1, 4) + others.tolist()
    if chance(draw, banning):
        fields["stop_token_ids"] = tokens(draw, scope, 1, 3)
        fields["min_tokens"] = max(len(output) + between(draw, -1, 3), 0)
    if chance(draw, banning) and scope.offers("bad_words"):
        fields["bad_words"] = [_bad_word(draw, scope, output) for _ in range(between(draw, 1, 4))]
    # Logprobs show far more of a row than its token does.
    if chance(draw, 80) and scope.offers("logprobs"):
        fields["logprobs"] = draw(st.sampled_from([0, 1, 3, 8, MAX_LOGPROBS, MAX_LOGPROBS]))
    if scope.offers("ordered_history") and chance(draw, scope.percent_ordered):
        fields |= {name: number(*values) for name, values in _DRY.items()}
        if chance(draw, 15):  # Most repeats are short, and these make even a short one overflow float32.
            fields |= {"dry_multiplier": 1e30, "dry_base": 1e10}
        fields["dry_allowed_length"] = int(number([1, 1, 2, 2, 3], [127, 128]))
        fields |= _window_and_list(draw, scope, "dry_window", "dry_breaker_ids")
    if scope.offers("ordered_history") and chance(draw, scope.percent_ordered):
        fields["no_repeat_ngram_size"] = int(number([1, 2, 2, 3, 3, 4], [30, 128]))
        fields |= _window_and_list(draw, scope, "no_repeat_ngram_window", "no_repeat_ngram_exempt_ids")
    if scope.thinking is not None and chance(draw, 80):
        fields["thinking_token_budget"] = int(number([0, 1, 2, 3, 5, 8], [len(output), 300, 2**40]))
    return SamplingParams(**fields)


def _window_and_list(draw: st.DrawFn, scope: Scope, window: str, ids: str) -> dict[str, Any]:
    size = min(draw(st.sampled_from([1, 2, 3, 4, 5, 8, 130])), scope.history_window)
    return {
        window: size if chance(draw, 40) else None,
        ids: tokens(draw, scope, 1, 2) if chance(draw, 40) else None,
    }


def _bad_word(draw: st.DrawFn, scope: Scope, output: Sequence[int]) -> list[int]:
    is_long = scope.offers("ordered_history") and chance(draw, scope.percent_ordered)
    length = draw(st.sampled_from([16, 17, 140, 500] if is_long else [0, 0, 1, 1, 2, 3, 15]))
    begun = list(output[-length:]) if length else []
    if begun and chance(draw, 20):
        begun[0] = token(draw, scope)  # The word then just misses the output.
    return (begun + tokens(draw, scope, 1, 2))[: None if is_long else 16]

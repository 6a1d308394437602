"""The float64 twin: docs/semantics.md for one row at a time. The numbers in comments are its clauses.

It shares no arithmetic with the sampler or with any backend, so that it can judge them. A new parameter goes
into the property of `Row` for its section: `adjustments`, `banned`, or `filters` and `kept`. If it brings new
rounding, or cuts the ranking in a new way, near_ties.py must allow for that too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sampling_core import SamplingParams, Status, ThinkingMarkers

from .noise import noise
from .sequences import forced_token, repeat_lengths, repeated_ngram_ends

Floats = NDArray[np.float64]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

FLOAT32_MAX = float(np.finfo(np.float32).max)
_SCORES_AT_ONCE = 2**15


class Preset(NamedTuple):
    """Section 9, written out again here, so that a mistake in the sampler's own table shows."""

    repetition_sees_prompt: bool
    clause_order: tuple[str, str, str]
    min_p_after_top_p: bool


PRESETS = {  # 9
    "vllm": Preset(True, ("2.3", "2.4", "2.5"), False),
    "transformers": Preset(True, ("2.3", "2.4", "2.5"), True),
    "tt-metal": Preset(True, ("2.3", "2.5", "2.4"), False),
    "tokenspeed": Preset(False, ("2.4", "2.5", "2.3"), True),
}


class Filters(NamedTuple):
    """The parameters of section 3, as they act on this row. A greedy row has a top-k of 1."""

    temperature: float
    min_p: float = 0.0
    top_k: int | None = None
    top_p_cut: float | None = None
    """`top_p` times the factor of 3.3, or None if it is off."""


class Adjustments(NamedTuple):
    """The finite logits that 2.3 to 2.5 and 2.7 act on. Every array has one entry for each of `ids`."""

    ids: Ids
    logit: Floats
    bias: Floats
    repetition: Floats
    frequency: Floats
    """The penalty times the count."""
    presence: Floats
    dry: Floats
    """What 2.7 takes off."""
    after: dict[str, Floats]
    """The logit after each clause, in the preset's order."""


class Logprobs(NamedTuple):
    """Section 6's outputs. The lists are without their unused places."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True, eq=False)
class Distribution:
    """The softmax of `logits / temperature` over the tokens of `support`, which ascend."""

    logits: Floats
    support: Ids
    temperature: float = 1.0

    @cached_property
    def best(self) -> float:
        return float(self.logits.max())

    @cached_property
    def logprobs(self) -> Floats:
        logprobs = np.full(len(self.logits), -np.inf)
        if self.best == np.inf:  # 6.4
            logprobs[self.logits.argmax()] = 0.0
        elif len(self.support):
            log_weights = (self.logits[self.support] - self.best) / self.temperature
            logprobs[self.support] = log_weights - np.log(np.exp(log_weights).sum())
        return logprobs

    def rank(self, token: int) -> int:  # 6.3
        value = self.logits[token]
        return 1 + int((self.logits > value).sum() + (self.logits[:token] == value).sum())

    @property
    def entropy(self) -> float:  # 6.5
        logprobs = self.logprobs[self.logprobs > -np.inf]
        return float(-(np.exp(logprobs) * logprobs).sum())

    def top(self, count: int) -> Ids:  # 6.3
        return first_ranked(self.logits, np.flatnonzero(self.logprobs > -np.inf), count)


@dataclass(frozen=True, eq=False)
class Row:
    """The right results for one request on one row of logits. Each is worked out when first needed."""

    logits: NDArray[np.floating[Any]]
    """One for each token of the vocabulary, without padding (2.1)."""
    params: SamplingParams
    prompt: Sequence[int] | Ids = ()
    output: Sequence[int] | Ids = ()
    preset: str = "vllm"
    bitmask: NDArray[np.int32] | None = None
    logprobs_mode: str = "raw"
    given_adjusted: NDArray[np.floating[Any]] | None = None
    """What `sample` was given. It stands for section 2's result, and has no error."""
    given_position: int | None = None
    """The caller's own, which stands for that of 4.4."""
    min_tokens_yields: bool = False
    history_window: int = 2048
    thinking: ThinkingMarkers | None = None

    @cached_property
    def raw(self) -> Floats:  # 2.2
        return _without_nan(self.logits)

    @cached_property
    def forced(self) -> int | None:  # 2.10
        budget = self.params.thinking_token_budget
        if budget is None or self.thinking is None or self.given_adjusted is not None:
            return None
        return forced_token(self._history, self.thinking, budget)

    @cached_property
    def adjustments(self) -> Adjustments:  # 2.3 to 2.5, 2.7
        params, preset, size = self.params, PRESETS[self.preset], len(self.logits)
        repetition = float(float32(params.repetition_penalty))
        frequency, presence = float32([params.frequency_penalty, params.presence_penalty])
        counts = np.bincount(_tokens_among(self.output, size), minlength=size)
        seen = counts > 0
        if preset.repetition_sees_prompt:
            seen[_tokens_among(self.prompt, size)] = True
        biased, values = self._biases
        biases = np.zeros(size)
        biases[biased] = np.where(values > -np.inf, values, 0.0)

        acted_on = (biases != 0) | (seen & (repetition != 1)) | ((counts > 0) & bool(frequency or presence))
        is_replaced = self.given_adjusted is not None or self.forced is not None
        ids = np.flatnonzero((acted_on | (self._dry_losses > 0)) & np.isfinite(self.raw) & (not is_replaced))
        terms = Adjustments(
            ids=ids,
            logit=self.raw[ids],
            bias=biases[ids],
            repetition=np.where(seen[ids], repetition, 1.0),
            frequency=frequency * counts[ids],
            presence=presence * (counts[ids] > 0),
            dry=self._dry_losses[ids],
            after={},
        )
        logit = terms.logit
        for clause in preset.clause_order:
            if clause == "2.3":
                logit = logit + terms.bias
            elif clause == "2.4":
                logit = penalize_repetition(logit, terms.repetition)
            else:
                logit = logit - (terms.frequency + terms.presence)
            logit = terms.after[clause] = saturate(logit)
        terms.after["2.7"] = saturate(logit - terms.dry)
        return terms

    @cached_property
    def banned(self) -> Mask:  # 2.6, 2.8
        params, size = self.params, len(self.logits)
        banned = np.full(size, params.allowed_token_ids is not None)
        banned[_ids(params.allowed_token_ids or ())] = False
        biased, values = self._biases
        banned[biased[values == -np.inf]] = True
        if self.bitmask is not None:
            bits = bits_of(self.bitmask)[:size]
            banned[: len(bits)] |= ~bits
            banned[len(bits) :] = True
        for *rest, last in params.bad_words or ():
            if not rest or list(self.output[-len(rest) :]) == rest:
                banned[last] = True
        banned[self._ngram_ends] = True
        with_stops = banned.copy()
        if len(self.output) < params.min_tokens:
            with_stops[_ids(params.stop_token_ids or ())] = True
        is_lifted = self.min_tokens_yields and not (self.raw[~with_stops] > -np.inf).any()  # 2.9
        return banned if is_lifted else with_stops

    @cached_property
    def adjusted(self) -> Floats:  # 2
        if self.given_adjusted is not None:
            return _without_nan(self.given_adjusted)
        if self.forced is not None:
            return np.where(np.arange(len(self.logits)) == self.forced, 0.0, -np.inf)
        adjusted = self.raw.copy()
        adjusted[self.adjustments.ids] = self.adjustments.after["2.7"]
        adjusted[self.banned] = -np.inf
        return adjusted

    def deciding_clause(self, token: int) -> str | None:
        """The clause that sets the token's logit whatever it was, if there is one."""
        if self.forced is not None:
            return "2.10"
        return "2.8" if token in self._ngram_ends else "2.6" if self.banned[token] else None

    @cached_property
    def best(self) -> float:
        return float(self.adjusted.max())

    @cached_property
    def greedy_temperature(self) -> bool:  # 1
        return bool(float32(self.params.temperature) < float32(1e-5))

    @cached_property
    def greedy(self) -> bool:  # 1, 4.1
        by_filter = self.params.top_k == 1 or bool(float32(self.params.top_p) == 0)
        return self.greedy_temperature or by_filter or self.best == np.inf

    @cached_property
    def filters(self) -> Filters:  # 1
        params = self.params
        temperature, min_p, top_p = float32([params.temperature, params.min_p, params.top_p]).tolist()
        if self.greedy:
            return Filters(1.0 if self.greedy_temperature else temperature, top_k=1)
        top_k = params.top_k if 0 < params.top_k < len(self.logits) else None
        return Filters(temperature, min_p, top_k, top_p * (1 - 2.0**-20) if top_p < 1 else None)

    @cached_property
    def kept(self) -> Ids:  # 3
        """The tokens that can be drawn, in ascending order."""
        _, min_p, top_k, top_p_cut = self.filters
        min_p_last = PRESETS[self.preset].min_p_after_top_p
        kept: Ids = np.flatnonzero(self.adjusted > -np.inf)
        if min_p and not min_p_last:  # 3.1
            kept = kept[np.exp(self._log_weights(kept)) >= min_p]
        if top_k is not None:  # 3.2
            kept = first_ranked(self.adjusted, kept, top_k)
        if top_p_cut is not None:  # 3.3
            kept = first_ranked(self.adjusted, kept, len(kept))
            sums = np.concatenate([[0.0], np.cumsum(np.exp(self._log_weights(kept)))])
            kept = kept[sums[:-1] < top_p_cut * sums[-1]]
        if min_p and min_p_last:
            kept = kept[np.exp(self._log_weights(kept)) >= min_p]
        return np.sort(kept)

    @property
    def position(self) -> int:  # 4.4
        own = len(self.prompt) + len(self.output) - 1
        return (own if self.given_position is None else self.given_position) % 2**32

    def token(self, seed: int, position: int | None = None) -> int:
        """The token that `seed` draws, by default at the request's own position."""
        return int(self.tokens([seed], None if position is None else [position])[0])

    def tokens(self, seeds: Iterable[int], positions: Iterable[int] | None = None) -> Ids:
        """Many draws from these logits. A single seed or position goes with all of the others."""
        all_seeds, all_positions = np.broadcast_arrays(
            _wrapped(seeds, 2**64), _wrapped([self.position] if positions is None else positions, 2**32)
        )
        if len(self.kept) <= 1:  # 4.1, 5
            return np.full(len(all_seeds), self.kept[0] if len(self.kept) else 0, dtype=np.int64)
        tokens = np.empty(len(all_seeds), dtype=np.int64)
        log_weights = self._log_weights(self.kept)
        stride = max(1, _SCORES_AT_ONCE // len(self.kept))
        for start in range(0, len(tokens), stride):
            part = slice(start, start + stride)
            scores = log_weights + noise(all_seeds[part, None], all_positions[part, None], self.kept)  # 4.2
            tokens[part] = self.kept[scores.argmax(axis=1)]
        return tokens

    @cached_property
    def status(self) -> Status:  # 5
        if self.best == -np.inf:
            return Status.EMPTY
        given = (logits for logits in (self.logits, self.given_adjusted) if logits is not None)
        return Status.NAN if any(np.isnan(logits).any() for logits in given) else Status.OK

    @cached_property
    def reported(self) -> Distribution:
        """The distribution that logprobs come from."""
        if self.logprobs_mode == "raw":  # 6.1
            return Distribution(self.raw, np.flatnonzero(self.raw > -np.inf))
        if self.greedy_temperature:  # 6.2
            return Distribution(self.adjusted, np.flatnonzero(self.adjusted > -np.inf))
        return Distribution(self.adjusted, self.kept, self.filters.temperature)

    def logprobs(self, token: int) -> Logprobs:
        """What is reported with `token`. A logprob may lie below float32's range."""
        if self.params.logprobs is None or self.status == Status.EMPTY:  # 6.4
            return Logprobs(-np.inf, 0, [], [])
        logprobs, top = self.reported.logprobs, self.reported.top(self.params.logprobs)
        return Logprobs(
            float(logprobs[token]), self.reported.rank(token), top.tolist(), logprobs[top].tolist()
        )

    @cached_property
    def _biases(self) -> tuple[Ids, Floats]:
        biases = self.params.logit_bias or {}
        return _ids(list(biases)), float32(list(biases.values()))

    @cached_property
    def _history(self) -> Ids:  # 7.5
        """Prompt and output. Each placeholder has a negative number of its own, and so matches nothing."""
        ids = np.concatenate([_ids(self.prompt), _ids(self.output)])
        return np.where((ids >= 0) & (ids < len(self.logits)), ids, -1 - np.arange(len(ids)))

    @cached_property
    def _dry_losses(self) -> Floats:  # 2.7
        params, losses = self.params, np.zeros(len(self.logits))
        multiplier, base = float32([params.dry_multiplier, params.dry_base])
        if multiplier:
            window = self._history[-(params.dry_window or self.history_window) :]
            lengths = repeat_lengths(window, params.dry_breaker_ids or (), len(self.logits))
            ids = np.flatnonzero(lengths >= params.dry_allowed_length)
            with np.errstate(over="ignore"):
                losses[ids] = multiplier * base ** (lengths[ids] - params.dry_allowed_length)
        # This much saturates any logit. A loss without bound would have an error without bound (10.1).
        return np.minimum(losses, 4 * FLOAT32_MAX)

    @cached_property
    def _ngram_ends(self) -> Ids:  # 2.8
        params = self.params
        if not params.no_repeat_ngram_size:
            return _ids(())
        window = self._history[-(params.no_repeat_ngram_window or self.history_window) :]
        ends = repeated_ngram_ends(window, params.no_repeat_ngram_size)
        return np.setdiff1d(ends, _ids(params.no_repeat_ngram_exempt_ids or ()))

    def _log_weights(self, tokens: Ids) -> Floats:
        return (self.adjusted[tokens] - self.best) / self.filters.temperature


def scored_row(
    logits: NDArray[np.floating[Any]], temperature: float, bitmask: NDArray[np.int32] | None
) -> Row:  # 6.5
    """The row whose `reported` and `status` are what `score` gives: a request with a temperature alone."""
    params = SamplingParams(temperature=temperature if 0 <= temperature < np.inf else 1.0)
    return Row(logits, params, bitmask=bitmask, logprobs_mode="processed")


def drawn_row(
    logits: NDArray[np.floating[Any]], given: dict[str, Any], preset: str, bitmask: NDArray[np.int32] | None
) -> Row | None:  # 4.6
    """The row that `draw` draws from, or None if it is `INVALID`. `given` has its position and parameters."""
    params = {name: value for name, value in given.items() if name != "positions"}
    in_range = all(0 <= params.get(name, 0) <= 1 for name in ("top_p", "min_p"))
    if not (in_range and 0 <= params.get("temperature", 0) < np.inf and params.get("top_k", 0) >= -1):
        return None
    return Row(
        logits, SamplingParams(**params), preset=preset, bitmask=bitmask, given_position=given["positions"]
    )


def bits_of(bitmask: NDArray[np.int32]) -> Mask:  # 2.6
    """One flag for each bit of a row's words, in the order of the tokens."""
    return np.unpackbits(bitmask.astype("<i4").view(np.uint8), bitorder="little").astype(np.bool_)


def first_ranked(logits: Floats, tokens: Ids, count: int) -> Ids:
    """The first `count` of `tokens`, highest logit first. Equal logits keep the order that they came in."""
    if 0 < count < len(tokens):
        values = logits[tokens]
        tokens = tokens[values >= np.partition(values, -count)[-count]]
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]] if count else tokens[:0]


def penalize_repetition(logits: Floats, penalty: Floats) -> Floats:  # 2.4
    return np.where(logits > 0, logits / penalty, logits * penalty)


def saturate(logits: Floats) -> Floats:
    return np.clip(logits, -FLOAT32_MAX, FLOAT32_MAX)


def float32(values: float | Sequence[float]) -> Floats:
    """Rounded to float32, as section 1 asks. Overflow gives an infinity."""
    with np.errstate(over="ignore"):
        return np.asarray(values, dtype=np.float64).astype(np.float32).astype(np.float64)


def _without_nan(logits: NDArray[np.floating[Any]]) -> Floats:  # 2.2
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
        return np.where(np.isnan(logits), -np.inf, logits.astype(np.float64))


def _ids(tokens: Sequence[int] | Ids) -> Ids:
    return np.asarray(tokens, dtype=np.int64)


def _tokens_among(history: Sequence[int] | Ids, vocab_size: int) -> Ids:  # 7.5
    """A history without its placeholders."""
    ids = _ids(history)
    return ids[(ids >= 0) & (ids < vocab_size)]


def _wrapped(numbers: Iterable[int], modulus: int) -> NDArray[np.uint64]:
    return np.array([int(number) % modulus for number in numbers], dtype=np.uint64)

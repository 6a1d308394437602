"""What a backend is told: the sampler's sizes once, and a plan for each change of batch.

Everything here is checked and resolved already. Real numbers are exact float32 values, and every
token id lies within the vocabulary, but for those of a `TokenHistory`.
Clause numbers refer to docs/semantics.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._requests.checks import MAX_MATCH
from ._shard import Shard
from ._thinking import ThinkingMarkers


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """The switches of section 9. `History.prompt_ids` already follows the first."""

    repetition_sees_prompt: bool = True
    repetition_after_counts: bool = False
    bias_after_penalties: bool = False
    min_p_after_top_p: bool = False


CONVENTIONS: Mapping[str, Conventions] = {
    "vllm": Conventions(),
    "transformers": Conventions(min_p_after_top_p=True),
    "tt-metal": Conventions(repetition_after_counts=True),
    "tokenspeed": Conventions(
        repetition_sees_prompt=False, bias_after_penalties=True, min_p_after_top_p=True
    ),
}


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """The sizes from which a backend allocates all of its state, once."""

    max_vocab_size: ClassVar[int] = 2**20
    max_bad_words: ClassVar[int] = 128
    max_bad_word_length: ClassVar[int] = 16
    """For a backend without the feature "ordered_history"."""
    max_bad_word_tokens: ClassVar[int] = 2048
    """Of all a request's bad words together."""
    max_history_window: ClassVar[int] = 2**20
    max_match: ClassVar[int] = MAX_MATCH
    """The greatest L of 2.7, and the greatest n of 2.8."""
    max_stop_ids: ClassVar[int] = 128
    max_pending: ClassVar[int] = 112
    """The most tokens that `accumulate_counts` is asked to undo."""
    tail_length: ClassVar[int] = 128
    """A ring of this many output tokens is enough for words of `max_bad_word_length`, also after an undo."""
    max_run_length: ClassVar[int] = 1024
    """The largest `max_length` of `verify_packed`."""

    vocab_size: int
    max_requests: int
    """Slots are numbered from 0 to this, exclusive."""
    max_rows: int
    """The longest `StepPlan.slots`. Logits may have more rows, which are idle."""
    max_logprobs: int
    max_biased_ids: int
    conventions: Conventions
    processed_logprobs: bool
    """Report 6.2 rather than 6.1."""
    device: Any
    """As the caller gave it; None asks for the backend's own."""
    shard_width: int | None
    options: Mapping[str, Any]
    min_tokens_yields: bool = False
    """Follow 2.9. Only a backend with the feature of that name is asked to."""
    history_window: int = 2048
    """The longest window of 2.7 and 2.8."""
    thinking: ThinkingMarkers | None = None
    """The markers of 2.10. Only a backend with the feature of that name gets any."""
    shard: Shard | None = None
    """With it, logits are this rank's columns alone. It needs the feature "shard_summaries"."""
    extra_exchanges: bool = True
    """If not, no request is admitted whose `Exchanges` have cuts."""

    @property
    def recent_length(self) -> int:
        """How far back any window, bad word or marker reads. An undo needs room for `max_pending` more."""
        return max(self.history_window, self.max_bad_word_tokens)


class Dry(NamedTuple):
    """A request's parameters for 2.7."""

    multiplier: float
    """Above 0."""
    base: float
    allowed_length: int
    window: int
    breakers: NDArray[np.int32] | None
    """In a grammar bitmask's layout, 1 for each breaker."""

    @property
    def losses(self) -> NDArray[np.float64]:
        """What a token loses, for each L from 0 to `max_match`. It may be too large for any float."""
        excess = np.arange(MAX_MATCH + 1) - self.allowed_length
        with np.errstate(over="ignore"):
            return np.where(excess >= 0, self.multiplier * self.base ** excess.clip(0).astype(np.float64), 0)


class NgramBan(NamedTuple):
    """A request's parameters for 2.8."""

    size: int
    """At least 1."""
    window: int
    exempt: NDArray[np.int32] | None
    """In a grammar bitmask's layout, 1 for each token that is never banned."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """One request's parameters."""

    greedy: bool
    """Take the first-ranked token. The next four fields then only shape processed logprobs (6.2)."""
    temperature: float
    """At least 1e-5. A greedy temperature arrives as 1, with every filter off."""
    top_k: int
    """0 is off; otherwise below the vocabulary size. A top-p of 0 arrives as a top-k of 1."""
    top_p_cut: float
    """`top_p * (1 - 2^-20)`, the factor of 3.3; exactly 1 is off. The first-ranked token always stays."""
    min_p: float
    """0 is off."""
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    bias_ids: NDArray[np.int32]
    """Distinct and ascending."""
    bias_values: NDArray[np.float32]
    """Finite and not zero."""
    allowed: NDArray[np.int32] | None
    """In a grammar bitmask's layout, 0 for the lasting bans: allow-list, -inf biases, one-token bad words."""
    min_tokens: int
    """Below 2^31."""
    stop_ids: NDArray[np.int32]
    """Banned while the output is shorter than `min_tokens`. None of them is banned by `allowed`."""
    bad_words: tuple[tuple[int, ...], ...]
    """Two tokens or more each. No last token is banned by `allowed`."""
    logprobs: int | None
    dry: Dry | None = None
    ngram_ban: NgramBan | None = None
    thinking_budget: int | None = None
    """From 0 to 2^31, exclusive. With it, the config has `thinking`."""

    @property
    def has_count_penalties(self) -> bool:
        """Whether 2.5 changes anything."""
        return bool(self.frequency_penalty or self.presence_penalty)

    @property
    def has_penalties(self) -> bool:
        """Whether 2.4 or 2.5 changes anything."""
        return self.repetition_penalty != 1 or self.has_count_penalties

    @property
    def has_repeat_rules(self) -> bool:
        """Whether 2.7 or 2.8 is on."""
        return self.dry is not None or self.ngram_ban is not None

    @property
    def has_biases(self) -> bool:
        return len(self.bias_ids) > 0

    @property
    def has_moving_bans(self) -> bool:
        """Whether an appended token can change the bans, as it does for stop ids and bad words."""
        return bool(len(self.stop_ids) or self.bad_words)

    @property
    def has_bans(self) -> bool:
        """Whether 2.6 may ban anything, a grammar's bitmask apart."""
        return self.allowed is not None or self.has_moving_bans

    @property
    def may_raise_logits(self) -> bool:
        """Whether a penalty or a bias may raise a logit. If not, raw logits bound the adjusted ones."""
        rewards_repeats = (
            self.repetition_penalty < 1 or min(self.frequency_penalty, self.presence_penalty) < 0
        )
        return rewards_repeats or bool((self.bias_values > 0).any())

    def keeps_at_most(self, count: int) -> bool:
        """Whether the draw is among at most `count` tokens, whatever the logits are."""
        return self.greedy or 0 < self.top_k <= count

    def needs_row_weight(self, config: BackendConfig) -> bool:
        """Whether top-p or the processed logprobs sum every token's weight, no filter having cut before."""
        if self.top_k:
            return False
        if self.top_p_cut < 1:
            return not self.min_p or config.conventions.min_p_after_top_p
        return self.logprobs is not None and config.processed_logprobs and not self.min_p

    def needs_raw_logprobs(self, config: BackendConfig) -> bool:
        """Whether 6.1 is reported."""
        return self.logprobs is not None and not config.processed_logprobs


@dataclass(frozen=True, kw_only=True, eq=False)
class History:
    """What a request brings to its slot. It replaces all that the slot held."""

    seed: int
    """From 0 to 2^64, exclusive. The low 32 bits are the first word that 4.3 hashes."""
    prompt_length: int
    output_length: int
    prompt_ids: NDArray[np.int32]
    """The prompt's tokens that the repetition penalty sees: distinct and ascending."""
    output_ids: NDArray[np.int32]
    """Distinct and ascending."""
    output_counts: NDArray[np.int32]
    tail: NDArray[np.int32]
    """The end of the output, oldest first: as much of it as a word of `max_bad_word_length` can match."""
    recent: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    """The last `recent_length` tokens of prompt and output, oldest first. A placeholder is -1."""
    thought_start: int = -1
    """If the request is thinking (2.10), how many tokens it has up to and with its last `start`."""


class TokenHistory(NamedTuple):
    """A `History` that the backend is to count. It replaces all that the slot held.

    Each part is an int32 numpy array, or an int32 or int64 tensor on the device, with one axis of any stride.
    An id outside the vocabulary takes a place, so it counts for the length, but it matches nothing.
    """

    seed: int
    prompt: Any
    """The repetition penalty sees it only if the conventions say so."""
    output: Any


@dataclass(frozen=True, kw_only=True, eq=False)
class StepPlan:
    """The rows of the following steps, and what changed since the last plan.

    A slot that is named nowhere keeps its state, whether or not a row uses it. A slot that changes has a
    row in the same plan, unless the backend has the feature "device_rows".
    """

    slots: tuple[int, ...]
    """Each row's slot, or -1 for an idle row. No slot comes twice."""
    histories: Mapping[int, History] = field(default_factory=dict)
    """By slot: the requests admitted now."""
    settings: Mapping[int, Settings] = field(default_factory=dict)
    """By slot: the requests admitted now, and those whose parameters changed."""
    token_histories: Mapping[int, TokenHistory] = field(default_factory=dict)
    """What a backend with the feature "device_counts" gets in place of `histories`."""

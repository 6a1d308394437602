"""The sampler for callers that know their requests by id. It keeps the slots and the rows for them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from ._backend import Backend
from ._drafts import DraftProbs
from ._errors import InvalidParams, StepOrderError, invalid
from ._open_backend import changes_state
from ._params import Request
from ._profiling import phase
from ._replay import Replay
from ._result import StepResult
from ._roster import Roster
from ._sampler_base import SamplerBase
from ._slot_sampler import DECLARED_ROWS, SlotSampler
from ._thinking import ThinkingMarkers


class Sampler(SamplerBase):
    """Turns logits into tokens for a changing batch of requests, as docs/semantics.md specifies.

    It is a `SlotSampler` that picks the slots itself, and remembers the rows from one `prepare_step` to the
    next. What that class says of tensors, failures and threads holds here too.
    """

    def __init__(
        self,
        backend: str = "auto",
        *,
        vocab_size: int,
        max_requests: int = 256,
        device: Any = None,
        conventions: str = "vllm",
        logprobs_mode: str = "raw",
        max_logprobs: int = 20,
        max_biased_ids: int = 1024,
        salt_duplicate_seeds: bool = False,
        min_tokens_yields: bool = False,
        history_window: int = 2048,
        thinking: ThinkingMarkers | None = None,
        shard_width: int | None = None,
        process_group: Any = None,
        extra_exchanges: bool = True,
        backend_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._slots = SlotSampler(
            backend,
            vocab_size=vocab_size,
            max_requests=max_requests,
            device=device,
            conventions=conventions,
            logprobs_mode=logprobs_mode,
            max_logprobs=max_logprobs,
            max_biased_ids=max_biased_ids,
            salt_duplicate_seeds=salt_duplicate_seeds,
            min_tokens_yields=min_tokens_yields,
            history_window=history_window,
            thinking=thinking,
            shard_width=shard_width,
            process_group=process_group,
            extra_exchanges=extra_exchanges,
            backend_options=backend_options,
        )
        super().__init__(self._slots._open)
        self._roster = Roster(self._open.slots, self._config)
        self._prepared = False

    @changes_state
    def prepare_step(self, requests: Iterable[Request | None]) -> None:
        """Declare the rows of the following steps; None is an idle row.

        An unknown id is admitted with its prompt and output. A known id keeps its history and seed, and
        takes its new parameters. A request that is left out keeps its slot until it is released.
        """
        self._open.require_whole()
        if not isinstance(requests, Iterable):
            raise invalid("requests", requests, "a list with a Request or None for each row")
        rows = list(requests)
        self._check.row_count(len(rows))
        with phase("prepare_step"):
            if self._roster.declare(rows):
                self._slots._expire_results()
        self._prepared = True

    def step(self, logits: Any, bitmask: Any = None, out: Any = None) -> StepResult[Any]:
        """Draw a token for each row and append it to the row's request. `out` receives the tokens."""
        return self._slots.step(logits, self._rows_for("step"), None, bitmask, out)

    def apply_penalties(self, logits: Any, bitmask: Any = None) -> Any:
        """The logits after bias, penalties and bans, as new float32 `[rows, vocab_size]`."""
        return self._slots.apply_penalties(logits, self._rows_for("apply_penalties"), bitmask)

    def sample(self, adjusted: Any, raw: Any = None) -> StepResult[Any]:
        """Draw from adjusted logits, appending nothing. `raw` is the source of NAN and of raw logprobs."""
        return self._slots.sample(adjusted, self._rows_for("sample"), raw)

    def accumulate_counts(self, tokens: Any) -> None:
        """Append a result of `sample` or `propose`, or a tensor of ids (`[rows]` or `[rows, m]`)."""
        self._slots.accumulate_counts(tokens, self._rows_for("accumulate_counts"))

    def propose(
        self, logits: Any, pending: Any = None, bitmask: Any = None, probs_out: Any = None
    ) -> StepResult[Any]:
        """What `step` would draw had `pending` (`[rows]` or `[rows, m]`) been appended. Changes nothing.

        `probs_out`, float32 `[rows, width]`, receives the distribution drawn from, for `draft_probs`.
        """
        return self._slots.propose(logits, self._rows_for("propose"), pending, bitmask, None, probs_out)

    def verify(
        self, logits: Any, drafts: Any, bitmask: Any = None, draft_probs: Any = None
    ) -> StepResult[Any]:
        """Step through `[rows, n + 1, width]` logits while the tokens equal the `[rows, n]` drafts.

        With `draft_probs`, a tensor or a `DraftProbs`, drafts are accepted by rejection sampling (8.2).
        """
        rows = self._rows_for("verify", draft_probs)
        return self._slots.verify(logits, rows, drafts, bitmask, None, draft_probs)

    def verify_packed(
        self,
        logits: Any,
        inputs: Any,
        offsets: Any,
        max_length: int,
        parents: Any = None,
        bitmask: Any = None,
        draft_probs: Any = None,
    ) -> StepResult[Any]:
        """As `SlotSampler.verify_packed`, whose request r is the batch's."""
        rows = self._rows_for("verify_packed", draft_probs)
        return self._slots.verify_packed(
            logits, rows, inputs, offsets, max_length, parents, bitmask, None, draft_probs
        )

    def kept(self, logits: Any, bitmask: Any = None) -> Any:
        """The tokens that `step` would draw from, as a new bitmask (6.6). Changes nothing."""
        return self._slots.kept(logits, self._rows_for("kept"), bitmask)

    def warm_up(self, calls: Callable[[], object]) -> None:
        """As `SlotSampler.warm_up`. It declares an empty batch first."""
        if not self._open.slots.live:
            self.prepare_step([])
        self._slots.warm_up(calls)

    def capture(self, logits: Any, bitmask: Any = None, out: Any = None) -> Replay:
        """Record a step on these buffers, and return the function that replays it. Recording draws nothing.

        A replay serves any batch that fits the rows of `logits`, and refills one and the same result.
        """
        recording = self._slots.capture(logits, DECLARED_ROWS, None, bitmask, out)

        def replay() -> StepResult[Any]:
            self._rows_for("a replay")
            return recording()

        return Replay(replay, recording.release)

    def seed_of(self, request_id: Hashable) -> int:
        """The seed in use, from 0 to 2^64. Give it to the request to resume it after an eviction."""
        self._open.require_open()
        return self._roster.find(request_id).seed

    @changes_state
    def release(self, request_id: Hashable) -> None:
        """Forget a request and free its slot. Its row is idle until the next `prepare_step`."""
        self._open.require_open()
        # After a failure there is nothing worth freeing, and a caller's clean-up should not hide the cause.
        if not self._open.failure and self._roster.release(request_id):
            self._slots._expire_results()

    @changes_state
    def release_all(self) -> None:
        """Release every request."""
        self._open.require_open()
        if not self._open.failure and self._roster.release_all():
            self._slots._expire_results()

    def _rows_for(self, call: str, draft_probs: object = None) -> object:
        if isinstance(draft_probs, DraftProbs) and draft_probs.by_slot:
            raise InvalidParams("draft_probs cannot be by_slot here: only a SlotSampler shows its slots")
        if not self._prepared:
            self._open.require_whole()
            raise StepOrderError(f"call prepare_step before {call}; to warm up, an empty batch will do")
        return DECLARED_ROWS


def backend_of(sampler: Sampler | SlotSampler) -> Backend[Any]:
    """The backend behind a sampler, for a backend's tests. Calls on it pass by all the sampler's checks."""
    return sampler._open.backend

"""The sampler for engines that number their own slots. It checks each call, and hands it to a backend."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._backend import NO_SELECTION, RowSelection
from ._configure import configure
from ._drafts import Drafts
from ._errors import CapacityError, InvalidParams, SamplingError, StepOrderError, invalid
from ._open_backend import OpenBackend, changes_state
from ._params import SamplingParams
from ._profiling import phase
from ._replay import Replay
from ._requests import checks
from ._requests.checks import TokenIds
from ._requests.encode import engine_history
from ._result import StepResult
from ._sampler_base import SamplerBase
from ._slots import LiveRequest
from ._tensors import Batch
from ._thinking import ThinkingMarkers

DECLARED_ROWS = object()
"""What `Sampler` gives as `rows`: those that its `prepare_step` has sent."""


class SlotSampler(SamplerBase):
    """Turns logits into tokens for requests in numbered slots, as docs/semantics.md specifies.

    `rows` gives each row's slot, as a list or as a tensor on the device. A row is idle if its slot is -1, is
    out of range, holds no request, or came in an earlier row. `positions`, one for each row of logits,
    replaces the position of 4.4.

    Tensors are the backend's own. A call that raises has changed nothing, or else the sampler refuses to go
    on and says why. Use a sampler from one thread and one stream at a time.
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
        config = configure(
            vocab_size=vocab_size,
            max_requests=max_requests,
            device=device,
            conventions=conventions,
            logprobs_mode=logprobs_mode,
            max_logprobs=max_logprobs,
            max_biased_ids=max_biased_ids,
            min_tokens_yields=min_tokens_yields,
            history_window=history_window,
            thinking=thinking,
            shard_width=shard_width,
            extra_exchanges=extra_exchanges,
            backend_options=backend_options,
        )
        salts = checks.switch("salt_duplicate_seeds", salt_duplicate_seeds)
        super().__init__(OpenBackend(backend, config, salts, process_group))
        self._slots = self._open.slots
        self._counting_device = self.device if "device_counts" in self.capabilities.features else None
        # The results that accumulate_counts takes, each with the list of rows that it was drawn for.
        self._current_results: weakref.WeakKeyDictionary[StepResult[Any], list[int] | None]
        self._current_results = weakref.WeakKeyDictionary()
        self._may_append = True

    @changes_state
    def admit(
        self,
        slot: int,
        params: SamplingParams,
        prompt: TokenIds = (),
        output: TokenIds = (),
        *,
        seed: int | None = None,
    ) -> None:
        """Stage a request, which replaces all that `slot` held.

        `seed` takes the place of `params.seed`, so that many requests can share one `params`.

        An id of the prompt that lies outside the vocabulary is a placeholder: it counts for the position
        alone. A backend that counts on its device reads tensors there at `prepare_step`, and checks none of
        their ids, so leave them unchanged until then.
        """
        self._open.require_whole()
        slot = checks.integer("slot", slot, 0, self._config.max_requests - 1)
        try:
            prompt, output = engine_history(prompt, output, self._config.vocab_size, self._counting_device)
            seed = None if seed is None else checks.seed("seed", seed)
            self._slots.stage_admission(slot, params, prompt, output, seed)
        except SamplingError as error:
            raise type(error)(f"slot {slot}: {error}") from None

    @changes_state
    def update(self, slot: int, params: SamplingParams) -> None:
        """Stage new parameters for the request in `slot`, which keeps its history and its seed."""
        self._open.require_whole()
        request = self._request_in(slot)
        try:
            self._slots.stage_update(request, params, "if this is a new request, admit it")
        except SamplingError as error:
            raise type(error)(f"slot {slot}: {error}") from None

    @changes_state
    def prepare_step(self) -> None:
        """Send what was staged to the device, all at once. It costs nothing if nothing was."""
        self._open.require_whole()
        if self._slots.staged:
            with phase("prepare_step"):
                self._slots.send(self._slots.rows)
            self._expire_results()

    def seed_of(self, slot: int) -> int:
        """The seed in use, from 0 to 2^64. Give it to the request to resume it after an eviction."""
        self._open.require_open()
        return self._request_in(slot).seed

    @changes_state
    def step(
        self, logits: Any, rows: Any, positions: Any = None, bitmask: Any = None, out: Any = None
    ) -> StepResult[Any]:
        """Draw a token for each row and append it to the row's request. `out` receives the tokens."""
        batch = self._checked_rows(rows, appends=True)
        self._select(batch, positions, self._check_step(logits, bitmask, out, batch))
        with phase("step"):
            return self._committed(self._backend.step(self._hand_on(logits), bitmask, out))

    def apply_penalties(self, logits: Any, rows: Any, bitmask: Any = None) -> Any:
        """The logits after bias, penalties and bans, as new float32 `[rows, vocab_size]`."""
        batch = self._checked_rows(rows)
        self._check_step(logits, bitmask, None, batch)
        self._select(batch)
        with phase("apply_penalties"):
            return self._backend.apply_penalties(self._hand_on(logits), bitmask)

    def sample(self, adjusted: Any, rows: Any, raw: Any = None, positions: Any = None) -> StepResult[Any]:
        """Draw from adjusted logits, appending nothing. `raw` is the source of NAN and of raw logprobs."""
        batch = self._checked_rows(rows)
        leading = self._check.logits("adjusted", adjusted, batch)
        if raw is not None and self._check.logits("raw", raw, batch) != leading:
            raise InvalidParams(f"raw must have as many rows as adjusted, which has {leading[0]}")
        if raw is None and not self._config.processed_logprobs and self._may_want_logprobs(batch):
            raise InvalidParams("a request asks for raw logprobs, so sample needs raw=logits")
        self._select(batch, positions, leading)
        with phase("sample"):
            result = self._backend.sample(adjusted, None if raw is None else self._hand_on(raw))
        return self._uncommitted(result, batch)

    @changes_state
    def accumulate_counts(self, tokens: Any, rows: Any) -> None:
        """Append a result of `sample` or `propose`, or a tensor of ids (`[rows]` or `[rows, m]`)."""
        batch = self._checked_rows(rows, appends=True)
        if not isinstance(tokens, StepResult):
            ids, status = tokens, None
        elif tokens in self._current_results and self._current_results[tokens] == batch.listed:
            ids, status = tokens.tokens, tokens.status
        else:
            raise StepOrderError(
                "this result was already appended, is a copy, or was not drawn from this sampler's present "
                "batch and history; to append tokens regardless, pass a tensor of ids"
            )
        if status is None or batch.on_device is not None:
            self._check.appended_tokens("tokens", ids, batch)
        self._select(batch)
        with phase("accumulate_counts"):
            self._backend.accumulate_counts(ids, status)
            self._backend.begin_change()
        self._expire_results()

    def propose(
        self,
        logits: Any,
        rows: Any,
        pending: Any = None,
        bitmask: Any = None,
        positions: Any = None,
        probs_out: Any = None,
    ) -> StepResult[Any]:
        """What `step` would draw had `pending` (`[rows]` or `[rows, m]`) been appended. Changes nothing.

        `probs_out`, float32 `[rows, width]`, receives the distribution drawn from, for `draft_probs`.
        """
        batch = self._checked_rows(rows)
        leading = self._check_step(logits, bitmask, None, batch)
        self._check.pending(pending, batch)
        if probs_out is not None:
            self._check.probs_out(probs_out, leading[0])
        self._select(batch, positions, leading)
        with phase("propose"):
            if pending is None:
                return self._uncommitted(self._proposed(logits, None, bitmask, probs_out), batch)
            return self._propose(logits, pending, bitmask, probs_out)

    @changes_state
    def verify(
        self,
        logits: Any,
        rows: Any,
        drafts: Any,
        bitmask: Any = None,
        positions: Any = None,
        draft_probs: Any = None,
    ) -> StepResult[Any]:
        """Step through `[rows, n + 1, width]` logits while the tokens equal the `[rows, n]` drafts.

        With `draft_probs`, a tensor or a `DraftProbs`, drafts are accepted by rejection sampling (8.2).
        """
        batch = self._checked_rows(rows, appends=True)
        leading = self._check.logits("logits", logits, batch, axes=3)
        self._check.exact_tokens("drafts", drafts, (leading[0], leading[1] - 1))
        self._check.bitmask(bitmask, leading)
        probs = self._check.draft_probs(draft_probs, leading, batch.needed)
        self._select(batch, positions, leading)
        with phase("verify"):
            if probs is None:
                return self._committed(self._backend.verify(self._hand_on(logits), drafts, bitmask))
            given = Drafts(drafts, leading[1], probs=probs)
            return self._committed(self._backend.verify_drafts(self._hand_on(logits), given, bitmask))

    @changes_state
    def verify_packed(
        self,
        logits: Any,
        rows: Any,
        inputs: Any,
        offsets: Any,
        max_length: int,
        parents: Any = None,
        bitmask: Any = None,
        positions: Any = None,
        draft_probs: Any = None,
    ) -> StepResult[Any]:
        """`verify` for chains of any lengths and for trees, end to end in `[total, width]` logits (8.1).

        Request r, whose slot is `rows[r]`, owns the logits from `offsets[r]` up to `offsets[r + 1]`.
        `inputs[i]` is the draft that led to row i from the request's row number `parents[i]`, by default
        the one before it. The result has `max_length` places for each request.
        """
        batch = self._checked_rows(rows, appends=True)
        if parents is not None:
            self._offer.require_feature("trees", "parents")
        self._offer.require_feature("verify_packed", "verify_packed")
        leading = self._check.logits("logits", logits)
        self._check.exact_tokens("inputs", inputs, leading)
        self._check.offsets(offsets, batch)
        self._check.bitmask(bitmask, leading)
        if parents is not None:
            if draft_probs is not None:
                raise InvalidParams("draft_probs is for chains, so it cannot be given with parents")
            self._check.exact_tokens("parents", parents, leading)
        max_length = checks.integer("max_length", max_length, 1, self._config.max_run_length)
        probs = self._check.draft_probs(draft_probs, leading, batch.needed)
        self._select(batch, positions, leading)
        with phase("verify_packed"):
            drafts = Drafts(inputs, max_length, offsets, parents, probs)
            return self._committed(self._backend.verify_drafts(self._hand_on(logits), drafts, bitmask))

    def kept(self, logits: Any, rows: Any, bitmask: Any = None, pending: Any = None) -> Any:
        """The tokens that `step` would draw from after `pending`, as a new bitmask (6.6). Changes nothing."""
        batch = self._checked_rows(rows)
        self._offer.require_feature("kept", "kept")
        self._check_step(logits, bitmask, None, batch)
        self._check.pending(pending, batch)
        self._select(batch)
        with phase("kept"):
            if pending is None:
                return self._backend.kept(self._hand_on(logits), bitmask)
            return self._kept(logits, bitmask, pending)

    def warm_up(self, calls: Callable[[], object]) -> None:
        """Run `calls`, which makes the calls that you will make later, so that those need not compile.

        It may run several times, so once there are requests it may not append to them, and what it draws is
        of no use. Have it return its results: a backend that must not allocate later then sets aside memory
        for three times as many.
        """
        self._open.require_whole()
        if not callable(calls):
            raise invalid("calls", calls, "a function, such as lambda: sampler.step(logits)")
        self._may_append = not (self._slots.live or self._slots.staged)
        try:
            self._backend.warm_up(calls)
        finally:
            self._may_append = True

    def capture(
        self, logits: Any, rows: Any, positions: Any = None, bitmask: Any = None, out: Any = None
    ) -> Replay:
        """Record a step on these buffers, and return the function that replays it. Recording draws nothing.

        A replay reads anew every tensor, `rows` too if it is one, and refills one and the same result.
        """
        self._open.require_whole()
        if not self.capabilities.capture:
            self._offer.refuse("capture")
        # A `Sampler` may record before its first batch, or for a smaller one.
        batch = Batch(0) if rows is DECLARED_ROWS else self._checked_rows(rows)
        leading = self._check_step(logits, bitmask, out, batch)
        self._select(batch, positions, leading)
        recording = self._open.logits.capture(logits, bitmask, out)
        rows = rows if batch.listed is None else batch.listed
        step = functools.partial(self._replay, recording, rows, positions, leading)
        return Replay(step, functools.partial(self._open.release_capture, recording))

    def _proposed(self, logits: Any, pending: Any, bitmask: Any, probs_out: Any) -> StepResult[Any]:
        if probs_out is None:
            return self._backend.propose(self._hand_on(logits), pending, bitmask)
        return self._backend.propose_with_probs(self._hand_on(logits), pending, bitmask, probs_out)

    # A backend may append pending tokens for the time of a call, so these two can fail half way.
    @changes_state
    def _propose(self, logits: Any, pending: Any, bitmask: Any, probs_out: Any) -> StepResult[Any]:
        return self._bound(self._proposed(logits, pending, bitmask, probs_out))

    @changes_state
    def _kept(self, logits: Any, bitmask: Any, pending: Any) -> Any:
        given = self._hand_on(logits)
        return self._backend.after_pending(pending, lambda: self._backend.kept(given, bitmask))

    @changes_state
    def _replay(
        self, recording: Callable[[], StepResult[Any]], rows: Any, positions: Any, leading: tuple[int, ...]
    ) -> StepResult[Any]:
        batch = self._checked_rows(rows, appends=True)
        if batch.needed > leading[0]:
            raise CapacityError(
                f"the batch has {batch.needed} rows, but this replay was captured for {leading[0]}: "
                "capture logits with more rows"
            )
        self._select(batch, positions, leading)
        with phase("replay"):
            return self._committed(recording())

    def _request_in(self, slot: int) -> LiveRequest:
        request = self._slots.find(checks.integer("slot", slot, 0, self._config.max_requests - 1))
        if request is None:
            raise InvalidParams(f"slot {slot} holds no request: admit one first")
        return request

    def _checked_rows(self, rows: Any, appends: bool = False) -> Batch:
        self._open.require_whole()
        if appends and not self._may_append:
            raise StepOrderError("a warm_up that appends must come before any request: use propose after one")
        if rows is DECLARED_ROWS:
            return Batch(len(self._slots.rows))
        if self._slots.staged:
            raise StepOrderError("call prepare_step after admit or update: their changes are not sent yet")
        if not isinstance(rows, (list, tuple, range, np.ndarray)):
            self._offer.require_feature("device_rows", "rows as a tensor (give a list)")
            return Batch(self._check.device_rows(rows), on_device=rows)
        try:
            self._check.row_count(len(rows))
            listed = list(map(operator.index, rows))
        except TypeError:
            raise invalid("rows", rows, "a slot's number, or -1, for each row") from None
        return Batch(len(listed), listed)

    def _check_step(self, logits: object, bitmask: object, out: object, batch: Batch) -> tuple[int, ...]:
        leading = self._check.logits("logits", logits, batch)
        self._check.bitmask(bitmask, leading)
        if out is not None:
            self._check.exact_tokens("out", out, leading)
        return leading

    def _may_want_logprobs(self, batch: Batch) -> bool:
        live = self._slots.live
        listed = self._slots.rows if batch.listed is None else batch.listed
        # Nobody has read rows that are on the device, so any request may be among them.
        slots = listed if batch.on_device is None else live
        return any(slot in live and live[slot].params.logprobs is not None for slot in slots)

    def _select(self, batch: Batch, positions: Any = None, leading: tuple[int, ...] = ()) -> None:
        """Point the backend at the call's rows. This comes after every check, since it may write."""
        if positions is not None:
            self._offer.require_feature("positions", "positions")
            self._check.exact_tokens("positions", positions, leading)
        if batch.listed is not None and batch.listed != self._slots.rows:
            self._send_rows(batch.listed)
            # No request has changed, so the call that follows may still fail without harm.
            self._backend.change_begun = False
        is_plain = batch.on_device is None and positions is None
        self._backend.row_selection = NO_SELECTION if is_plain else RowSelection(batch.on_device, positions)

    @changes_state
    def _send_rows(self, listed: list[int]) -> None:
        self._slots.send(self._slots.harmless_rows(listed))

    def _expire_results(self) -> None:
        if self._current_results:
            self._current_results.clear()

    def _uncommitted(self, result: StepResult[Any], batch: Batch) -> StepResult[Any]:
        self._current_results[result] = batch.listed
        return self._bound(result)

    def _committed(self, result: StepResult[Any]) -> StepResult[Any]:
        self._backend.begin_change()
        self._expire_results()
        return self._bound(result)

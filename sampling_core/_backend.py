"""The interface that a vendor implements. Clause numbers refer to docs/semantics.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch

from . import _verify
from ._drafts import DraftProbs, Drafts
from ._errors import InvalidParams, Unsupported
from ._plan import BackendConfig, StepPlan
from ._result import ScoreResult, StepResult
from ._row_params import RowParams

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend offers. The sampler refuses the rest by name, before the backend sees it."""

    capture: bool = False
    bitmask: bool = True
    bad_words: bool = True
    logprobs: bool = True
    logit_dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    conventions: tuple[str, ...] = ("vllm", "transformers", "tt-metal", "tokenspeed")
    """The default is closed: a backend gets a later preset only by naming it."""
    max_vocab_size: int | None = None
    max_rows: int | None = None
    shards: bool = False
    """Whether `shard_width` may be given."""
    options: tuple[str, ...] = ()
    """The keys that `backend_options` may hold."""
    features: tuple[str, ...] = ()
    """What the backend offers beyond version 1 of the interface. Names that the sampler lacks are harmless.

    "caller_graphs": `step`, `propose` and `verify` can be recorded in the caller's own graph or trace.
    "device_rows" and "positions": every call follows that part of `Backend.row_selection`. With the first, a
    plan may also change slots that it has no row for.
    "device_counts": plans bring `token_histories` in place of `histories`.
    "min_tokens_yields": clause 2.9 is followed if the config asks for it.
    "verify_packed" and "trees": `verify_drafts` takes `Drafts.offsets`, and `Drafts.parents`.
    "draft_probs": `verify_drafts` takes `Drafts.probs`, and `propose_with_probs` works.
    "ordered_history": clauses 2.7 and 2.8, and bad words of any length. `History.recent` is filled.
    "thinking": clause 2.10. `History.recent` and `History.thought_start` are filled.
    "shard_summaries": with `BackendConfig.shard`, the backend takes its own rank's columns of the logits, and
    of `raw`, and makes the exchanges of docs/shards.md. All other tensors still cover the whole vocabulary.
    "kept", "score" and "draw": the method of that name works.
    """


class RowSelection(NamedTuple):
    """What one call says of its rows, in int32 or int64 tensors on the device that nobody has read."""

    slots: Any = None
    """`[rows]`, in place of `StepPlan.slots`. A row is idle if its slot is out of range, has never been given
    a history, or came in an earlier row (4.5). So are the rows past the end."""
    positions: Any = None
    """One for each row of logits, modulo 2^32, in place of the position of 4.4."""


NO_SELECTION = RowSelection()


class Backend(ABC, Generic[T]):
    """Keeps requests' state on a device and computes steps there, on tensors of type `T`.

    Only a sampler calls a backend, and it has checked order, shapes and types by then. Logits are
    `[rows, width >= vocab_size]` and are never written; rows past `StepPlan.slots` are idle. A bitmask is
    int32 `[rows, words]`, of any width. A method that raises must leave the state as it was, unless it has
    called `begin_change`. Until the first plan the batch has no rows, and a step or a capture may come then.
    """

    capabilities: Capabilities = Capabilities()
    """Set it on the class. An instance's constructor may replace it, once it knows what its device can do."""

    change_begun: bool = False
    """Whether the present call may have written to the state. The sampler resets it before each call."""

    row_selection: RowSelection = NO_SELECTION
    """The sampler sets it before each call and each replay. It stays empty without those two features."""

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self.device: Any = torch.device("cpu")
        """Where the caller's tensors must be. A backend that takes them elsewhere sets its own."""

    @abstractmethod
    def prepare_step(self, plan: StepPlan) -> None:
        """Store the plan's histories, then its settings, and use its rows from now on."""

    @abstractmethod
    def apply_penalties(self, logits: T, bitmask: T | None) -> T:
        """Section 2, as new float32 `[rows, vocab_size]`; idle rows are -inf. Changes no state."""

    @abstractmethod
    def sample(self, adjusted: T, raw: T | None) -> StepResult[T]:
        """Sections 3 to 6, in new tensors. Changes no state.

        The caller may have edited `adjusted`: treat it as any logits (2.1, 2.2). A NaN in either tensor
        gives `Status.NAN`. `raw` is there whenever a row asks for raw logprobs.
        """

    @abstractmethod
    def accumulate_counts(self, tokens: T, status: T | None = None, undo: bool = False) -> None:
        """Append `tokens`, `[rows]` or `[rows, m]`, to each row's output (7.2).

        Pass over idle rows, ids outside the vocabulary, and rows whose `status` is neither OK nor NAN.
        With `undo`, take back these very tokens, which the last call appended.
        """

    def begin_change(self) -> None:
        """Call this before the first write of a change that could fail half way.

        If the method then raises, the sampler refuses to go on, so nothing has to be rolled back.
        """
        self.change_begun = True

    def idle_row(self, row: int, slots: Sequence[int]) -> None:
        """Make one row idle, because its request is released. `slots` is the whole batch after that."""
        self.prepare_step(StepPlan(slots=tuple(slots)))

    def step(self, logits: T, bitmask: T | None, out: T | None) -> StepResult[T]:
        """The three calls in turn (7.3). `out`, if given, receives the tokens and stands in the result."""
        result = self.propose(logits, None, bitmask)
        if out is not None:
            self.copy_into(result.tokens, out)
            result.tokens = out
        self.accumulate_counts(result.tokens, result.status)
        return result

    def propose(self, logits: T, pending: T | None, bitmask: T | None) -> StepResult[T]:
        """What `step` would draw after `pending`, leaving the state as it was (7.1)."""
        if pending is None:
            return self.sample(self.apply_penalties(logits, bitmask), logits)
        return self.after_pending(pending, lambda: self.propose(logits, None, bitmask))

    def after_pending(self, pending: T, call: Callable[[], R]) -> R:
        """Make `call` with the `pending` tokens appended, and then take them back."""
        begun_before = self.change_begun
        self.accumulate_counts(pending)
        self.begin_change()
        try:
            return call()
        finally:
            self.accumulate_counts(pending, undo=True)
            self.change_begun = begun_before

    def verify(self, logits: T, drafts: T, bitmask: T | None) -> StepResult[T]:
        """Section 8. Logits and bitmask have a second axis of n + 1."""
        places = self.describe("drafts", drafts)[0][1] + 1
        return self.verify_drafts(logits, Drafts(drafts, places), bitmask)

    def verify_drafts(self, logits: T, drafts: Drafts, bitmask: T | None) -> StepResult[T]:
        """Every form of section 8. The batch has a row for each request.

        The default steps one place at a time. It gathers packed rows through `to_torch`, so for those it
        suits only torch's tensors. Nobody has read the offsets or the parents: 8.1 says what bad ones do.
        """
        return _verify.verify(self, logits, drafts, bitmask)

    def judge_drafts(
        self, logits: T, bitmask: T | None, drafts: T, probs: DraftProbs
    ) -> tuple[StepResult[T], T]:
        """One place of 8.2, which the default `verify_drafts` needs for `Drafts.probs`. Changes no state.

        `drafts` has a token for each row, and `probs.values` is `[entries, width]`. It returns the tokens
        that are emitted, and a flag for each row whose draft 8.2 rejects.
        """
        raise self._unimplemented("draft_probs")

    def propose_with_probs(self, logits: T, pending: T | None, bitmask: T | None, probs: T) -> StepResult[T]:
        """`propose`, which also writes the distribution that it draws from to float32 `probs` (8.2)."""
        raise self._unimplemented("draft_probs")

    def draw(self, logits: T, params: RowParams, bitmask: T | None) -> StepResult[T]:
        """Clause 4.6, with the feature "draw". It uses no slot, and takes any number of rows."""
        raise self._unimplemented("draw")

    def kept(self, logits: T, bitmask: T | None) -> T:
        """Clause 6.6, with the feature "kept": a new bitmask with a word for every 32 tokens."""
        raise self._unimplemented("kept")

    def score(
        self, logits: T, tokens: T, temperature: float | T, bitmask: T | None, top: int
    ) -> ScoreResult[T]:
        """Clause 6.5, with the feature "score". It uses no slot, and the logits may have any number of rows.

        A number for `temperature` is 1e-5 or more. In a tensor, a value that is less, or not finite, counts
        as 1.
        """
        raise self._unimplemented("score")

    def capture(self, logits: T, bitmask: T | None, out: T | None) -> Callable[[], StepResult[T]]:
        """Record a step on these buffers, changing no state. Each replay refills one and the same result.

        The recording must serve any later plan that fits its rows. `close` frees it.
        """
        raise self._unimplemented("capture")

    def release_capture(self, recording: Callable[[], StepResult[T]]) -> None:
        """Free one recording of `capture`. The sampler then drops it, which is enough for most backends."""

    def warm_up(self, calls: Callable[[], object]) -> None:
        """Run the caller's `calls`, as often as it takes for later ones like them to find all ready."""
        calls()

    def close(self) -> None:
        """Free what the backend owns. It is called once; only `to_torch`, for a result, may follow."""

    def from_torch(self, tensor: torch.Tensor) -> T:
        """Logits, a bitmask or token ids in the backend's own layout, on its device."""
        return cast(T, tensor.to(self.device))

    def to_torch(self, tensor: T) -> torch.Tensor:
        """The inverse of `from_torch`, in the shape that `describe` gives. Token ids come back signed."""
        return cast(torch.Tensor, tensor)

    def describe(self, name: str, tensor: object) -> tuple[tuple[int, ...], str]:
        """A caller's tensor's logical shape and type ("bfloat16", "int32"), or `InvalidParams` naming it."""
        if not isinstance(tensor, torch.Tensor):
            raise InvalidParams(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.device != self.device:
            raise InvalidParams(
                f"{name} is on {tensor.device}, but the sampler is on {self.device}: "
                "move it with sampler.from_torch"
            )
        if tensor.layout != torch.strided:
            raise InvalidParams(f"{name} must be a dense tensor, got {tensor.layout}")
        if name in ("out", "probs_out") and tensor.numel() > 1 and 0 in tensor.stride():
            raise InvalidParams(f"{name} must have a place for each row, got an expanded tensor")
        return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")

    def select_position(self, tensor: T, position: int) -> T:
        """`tensor[:, position]`, for the default `verify`."""
        return cast(T, cast(Any, tensor)[:, position])

    def copy_into(self, source: T, target: T) -> None:
        """`target[:] = source`: how the default `step` fills `out`, and the suite a captured buffer."""
        cast(Any, target)[:] = source

    def _unimplemented(self, feature: str) -> Unsupported:
        return Unsupported(f"{type(self).__name__} declares {feature}, but does not implement it")

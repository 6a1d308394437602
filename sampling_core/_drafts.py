"""What a verification is given beside its logits. Clause numbers refer to docs/semantics.md."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class DraftProbs:
    """The distributions that drafts were drawn from (8.2), in the form in which an engine holds them.

    Where a call takes one of these, it also takes a plain tensor of `values`.
    """

    values: Any
    """float32 `[requests, n, width]`, with a row for each of a request's drafts. `verify_packed` also takes
    `[total, width]`, whose row i belongs to `inputs[i]`. A draft that has no row here follows 8.1."""
    temperature: Any = None
    """If there is one, `values` are logits. It is a number, or float32 with an entry for each of `values`."""
    by_slot: bool = False
    """Whether the first axis counts a `SlotSampler`'s slots, and not the call's requests."""


class Drafts(NamedTuple):
    """The drafts of one call as a backend gets them, in tensors on the device that nobody has read."""

    tokens: Any
    """The `drafts` of `verify`, or the `inputs` of `verify_packed`."""
    max_length: int
    """The places that the result has for each request."""
    offsets: Any = None
    """Only `verify_packed` has these, and needs the feature of its name."""
    parents: Any = None
    """These need the feature "trees", and come only with `offsets`."""
    probs: DraftProbs | None = None
    """These need the feature "draft_probs", and never come with `parents`. A number for their temperature
    is a float32 value, which may be 0."""

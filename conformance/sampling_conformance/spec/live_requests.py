"""The host's own copy of a sampler's requests, from which the twin's rows are made."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sampling_core import Request, SamplingParams

from .incident import GivenRow
from .mismatch import require_equal
from .twin import Ids

_OPTIONS_OF_ROWS = ("min_tokens_yields", "history_window", "thinking")


@dataclass
class LiveRequest:
    """What the backend should hold for a request that is admitted."""

    id: Hashable
    params: SamplingParams
    seed: int
    prompt: Ids
    output: list[int]


class LiveRequests:
    """Follows admissions, releases and appended tokens, and never reads the backend's state."""

    def __init__(self, seed_of: Callable[[Any], int], options: dict[str, Any]) -> None:
        """`seed_of` and `options` are the sampler's own. A `SlotSampler`'s ids are its slots."""
        self.by_id: dict[Hashable, LiveRequest] = {}
        self._batch: list[LiveRequest | None] = []
        self.positions: torch.Tensor | None = None
        """Those of the present call, if it was given any."""
        self._seed_of, self._options = seed_of, options
        self._vocab_size: int = options["vocab_size"]

    def prepare_step(self, requests: Iterable[Request | None]) -> None:
        """Call this once the sampler has accepted the same requests."""
        self._batch = [None if request is None else self._admit_or_update(request) for request in requests]

    def admit(self, request: Request) -> None:
        """Call this once a `SlotSampler` has admitted the request, to the slot that is its id."""
        self.by_id.pop(request.id, None)
        self._admit_or_update(request)

    def select(self, rows: Any = None, positions: torch.Tensor | None = None) -> None:  # 4.4, 4.5
        """Take what a call says of its rows. Without `rows`, the batch stays that of `prepare_step`."""
        self.positions = None if positions is None else positions.cpu()
        if rows is not None:
            unused = dict(self.by_id)
            self._batch = [unused.pop(slot, None) for slot in _token_array(rows).tolist()]

    def release(self, request_id: Hashable) -> None:
        released = self.by_id.pop(request_id)
        self._batch = [None if request is released else request for request in self._batch]

    def release_all(self) -> None:
        self.by_id.clear()
        self._batch = []

    def append(self, tokens: torch.Tensor) -> None:
        """Append `[rows]` or `[rows, m]` ids to the batch's outputs, but for those outside the vocabulary."""
        for request, ids in zip(self._batch, tokens, strict=False):
            if request is not None:
                request.output += self._in_vocabulary(ids)

    def in_row(self, index: int) -> LiveRequest | None:
        """None if the row is idle, as all rows past the batch's end are."""
        return self._batch[index] if index < len(self._batch) else None

    def row(
        self,
        request: LiveRequest,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None,
        where: int | tuple[int, int],
        pending: list[int],
    ) -> GivenRow:
        """The twin's view of the row `logits[where]`, as if `pending` had been appended to the output."""
        return GivenRow(
            self.without_padding(logits[where]),
            request.params,
            request.prompt,
            request.output + pending,
            self._options["conventions"],
            None if bitmask is None else bitmask[where].cpu().numpy(),
            self._options["logprobs_mode"],
            given_position=None if self.positions is None else int(self.positions[where]),
            tensor=logits[where],
            **{name: self._options[name] for name in _OPTIONS_OF_ROWS if name in self._options},
        )

    def rows(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, pending: torch.Tensor | None = None
    ) -> Iterator[GivenRow | None]:
        """Each row of a call, or None where it is idle.

        They are made one at a time, because a row's float64 arrays are many times the size of its logits.
        """
        for index in range(len(logits)):
            request = self.in_row(index)
            if request is None:
                yield None
            else:
                extra = [] if pending is None else self._in_vocabulary(pending[index : index + 1])
                yield self.row(request, logits, bitmask, index, extra)

    def without_padding(self, logits: torch.Tensor) -> NDArray[np.float32]:  # 2.1
        return logits[: self._vocab_size].detach().cpu().float().numpy()

    def _admit_or_update(self, request: Request) -> LiveRequest:
        if request.id not in self.by_id:
            seed, prompt = self._checked_seed(request), _token_array(request.prompt)
            output = _token_array(request.output).tolist()
            self.by_id[request.id] = LiveRequest(request.id, request.params, seed, prompt, output)
        self.by_id[request.id].params = request.params
        return self.by_id[request.id]

    def _checked_seed(self, request: Request) -> int:
        """The seed that the sampler uses. It must be the one asked for, unless that had to be salted."""
        seed, asked = self._seed_of(request.id), request.params.seed
        if asked is not None and asked != -1:
            salting = self._options.get("salt_duplicate_seeds")
            if not (salting and any(live.seed == asked % 2**64 for live in self.by_id.values())):
                require_equal("1", f"seed of request {request.id!r}", seed, asked % 2**64)
        return seed

    def _in_vocabulary(self, ids: torch.Tensor) -> list[int]:  # 7.2
        return [token for token in ids.reshape(-1).tolist() if 0 <= token < self._vocab_size]


def _token_array(tokens: Any) -> Ids:
    members = tokens.tolist() if isinstance(tokens, torch.Tensor | np.ndarray) else list(tokens)
    return np.array(members, dtype=np.int64)

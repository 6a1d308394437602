"""tt-metal's seed manager. Here it keeps each lane's seed and position, which key the noise (4.3)."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from sampling_core import InvalidParams

from ._histories import read_slots
from ._lanes import Lanes
from ._params import listed

# The device seed with which tt-metal leaves a lane to its generator.
_UNSEEDED = 2**32 - 1


@dataclasses.dataclass
class _Stream:
    asked_seed: int
    seed: int
    position: int | None = None
    """That of the next draw, or None if it is to follow from the request's history."""


class SeedManager:
    """Only `get_new_values` and `write_device_seed_values` reach the device."""

    def __init__(self, lanes: Lanes, salt_duplicate_seeds: bool) -> None:
        self._lanes, self.salt_duplicate_seeds = lanes, salt_duplicate_seeds
        self.max_batch_size = lanes.layout.lanes
        self._streams: list[_Stream | None] = [None] * self.max_batch_size

    @property
    def seeds(self) -> list[int | None]:
        """The seed that each lane's request asked for."""
        return [stream.asked_seed if stream else None for stream in self._streams]

    def has_active_request_seed(self) -> bool:
        return any(self._streams)

    def reset_seed(self, seeds: Any, user_ids: Iterable[int]) -> None:
        """Starts new requests. `seeds` is in the order of `user_ids`."""
        slots = read_slots(user_ids, self.max_batch_size)
        self._start(dict(zip(slots, read_integers("seeds", seeds, self.max_batch_size), strict=False)))

    def reset_seed_from_slots(self, seeds: Any, user_ids: Iterable[int] | None) -> None:
        """`seeds` has an entry for each lane. A lane whose seed is unchanged goes on with its stream."""
        self.reset_seed_from_slots_if_needed(seeds, user_ids)

    def reset_seed_from_slots_if_needed(self, seeds: Any, user_ids: Iterable[int] | None) -> list[int]:
        """The same, and returns the lanes whose seed changed."""
        given, held = read_integers("seeds", seeds, self.max_batch_size), self.seeds
        slots = [slot for slot in read_slots(user_ids, self.max_batch_size) if given[slot] != held[slot]]
        self._start({slot: given[slot] for slot in slots})
        return slots

    def align_seed_counters_to_positions(
        self, seeds: Any, user_ids: Iterable[int] | None, positions: Any, offset: int = 1
    ) -> None:
        """`positions` holds that of each lane's last token, which with the usual offset is that of 4.4."""
        given = read_integers("positions", positions, self.max_batch_size)
        for slot in read_slots(user_ids, self.max_batch_size):
            stream, position = self._streams[slot], given[slot]
            if stream and position is not None and position >= 0:
                stream.position = position + offset - 1

    def deactivate_slots_except(self, live_slots: Iterable[int]) -> None:
        live = set(read_slots(live_slots, self.max_batch_size))
        self._streams = [stream if slot in live else None for slot, stream in enumerate(self._streams)]

    def apply_slot_remap(self, remap: Any) -> None:
        self.move(read_moves(remap, self.max_batch_size))

    def move(self, moves: dict[int, int]) -> None:
        """The same, for a remap that `read_moves` has read."""
        self._streams = remapped(self._streams, moves, None)

    def get_new_values(self, empty_slots: Iterable[int] | None = None, replicate_seeds: bool = False) -> None:
        """Keys the next draw, and moves these lanes on by one position.

        A single prefill does not say which row it will read, so `replicate_seeds` gives all rows its noise.
        """
        slots = read_slots(empty_slots, self.max_batch_size)
        keys = [self._key(slot) for slot in range(self.max_batch_size)]
        if replicates := replicate_seeds and any(keys):
            require_one_to_replicate(slots)
        self._lanes.key_noise([keys[slots[0]]] * len(keys) if replicates else keys)
        for slot, (stream, key) in enumerate(zip(self._streams, keys, strict=True)):
            if stream and key:
                stream.position = key[1] + (slot in slots)

    def take_back(self, slots: Iterable[int]) -> None:
        """Undoes a `get_new_values` whose draw did not happen."""
        for stream in (self._streams[slot] for slot in slots):
            if stream and stream.position is not None:
                stream.position -= 1

    def write_device_seed_values(self, seed_values: Sequence[int]) -> None:
        """tt-metal's device seeds change at every step, so they serve as positions under the seed 0."""
        if len(seed_values) != self.max_batch_size:
            raise InvalidParams(f"Expected {self.max_batch_size} seed values, got {len(seed_values)}")
        given = read_integers("seed_values", seed_values, self.max_batch_size)
        values = [_UNSEEDED if each is None else each % 2**32 for each in given]
        self._lanes.key_noise([None if value == _UNSEEDED else (0, value) for value in values])

    def _key(self, slot: int) -> tuple[int, int] | None:
        stream = self._streams[slot]
        if stream is None:
            return None
        return stream.seed, self._lanes.first_position(slot) if stream.position is None else stream.position

    def _start(self, seeds: dict[int, int | None]) -> None:
        for slot in seeds:
            self._streams[slot] = None
        for slot, asked in seeds.items():
            if asked is not None:
                self._streams[slot] = _Stream(asked, self._free_seed(asked))

    def _free_seed(self, asked: int) -> int:
        """Salted duplicates get seed + 1, seed + 2 and so on, as from `SamplingParams.fork`."""
        taken = {stream.seed for stream in self._streams if stream and stream.asked_seed == asked}
        seed = asked % 2**64
        while self.salt_duplicate_seeds and seed in taken:
            seed = (seed + 1) % 2**64
        return seed


def read_integers(name: str, values: Any, lanes: int) -> list[int | None]:
    """An integer or None for each lane."""
    try:
        numbers = [None if each is None else int(each) for each in listed(values, lanes)]
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidParams(f"{name} must be integers: {error}") from None
    return numbers + [None] * (lanes - len(numbers))


def require_one_to_replicate(slots: Sequence[int]) -> None:
    if len(slots) != 1:
        raise InvalidParams("Cannot replicate seeds if empty_slots is not length 1")


def read_moves(remap: Any, lanes: int) -> dict[int, int]:
    """The old slot of each request that moves, by its new one. `remap[new]` is the old slot."""
    sources = read_slots(listed(remap, 1), lanes)
    if len(sources) > lanes:
        raise InvalidParams(f"slot remap must contain at most {lanes} entries, got {len(sources)}")
    moves = {new: old for new, old in enumerate(sources) if new != old}
    if len(set(moves.values())) < len(moves):
        raise InvalidParams("slot remap cannot copy one seed stream into multiple destinations")
    return moves


def remapped(values: Sequence[Any], moves: dict[int, int], vacant: object) -> list[Any]:
    left = set(moves.values())
    return [
        values[moves[slot]] if slot in moves else vacant if slot in left else value
        for slot, value in enumerate(values)
    ]

"""Takes one batch through every kind of call, for a stage whose result depends on the tokens just before.

The specification supplies the right drafts, so that runs go deep without any step being spent to find them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from sampling_core import DraftProbs, Request

from ..spec.shadow import ShadowedSampler
from ..spec.twin import Row
from ._case import Case, Needs, Profile, Trial
from ._decoding import admit_from_table
from ._examples import greedy
from ._expect import require_drawn_from, require_same_bits
from ._inputs import Float32s, as_logits, ids_of


@dataclass(frozen=True)
class Scene:
    """Seeded requests whose ids are their rows, each with the logits that it gets at every step."""

    requests: list[Request]
    values: Float32s
    options: dict[str, Any]
    """The sampler's `history_window` and `thinking`."""
    detour: list[int]
    """Tokens that would change the rows' results, if a backend failed to forget them."""


class _Tour:
    def __init__(self, trial: Trial, scene: Scene, mode: str, depth: int) -> None:
        self.trial, self.scene, self.depth = trial, scene, depth
        self.options = {"logprobs_mode": mode, **scene.options}
        self.rows, self.size = scene.values.shape
        self.logits = as_logits(trial, scene.values)

    def open(self, **options: Any) -> ShadowedSampler:
        shadow = self.trial.open(self.size, self.rows, **self.options, **options)
        shadow.prepare_step(self.scene.requests)
        return shadow

    def ahead(self, count: int) -> torch.Tensor:
        """The first tokens that each request will draw, as `[rows, count]`."""
        streams = []
        for request, values in zip(self.scene.requests, self.scene.values, strict=True):
            output, seed = list(request.output), request.params.seed or 0
            for _ in range(count):
                row = Row(values, request.params, list(request.prompt), tuple(output), **self.scene.options)
                output.append(row.token(seed))
            streams.append(output[-count:])
        return ids_of(streams)

    def by_place(self, places: int) -> torch.Tensor:
        return self.logits[:, None].repeat(1, places, 1)


def _in_steps_and_in_three_calls(tour: _Tour) -> None:
    shadow = tour.open()
    for turn in range(tour.depth):
        if turn % 2:
            shadow.step_in_three_calls(tour.logits)
        else:
            shadow.step(tour.logits)


def _after_pending_tokens(tour: _Tour) -> None:
    shadow, ahead = tour.open(), tour.ahead(tour.depth - 1)
    # Ids outside the vocabulary take no place, so the tokens on both sides of them are neighbours.
    gaps = torch.tensor([-1, tour.size], dtype=ahead.dtype).repeat(tour.rows, tour.depth)[:, : ahead.shape[1]]
    shadow.propose(tour.logits, torch.stack([ahead, gaps], 2).flatten(1))
    shadow.propose(tour.logits, ids_of([tour.scene.detour] * tour.rows))
    shadow.step(tour.logits)


def _in_verify(tour: _Tour) -> None:
    shadow, drafts = tour.open(), tour.ahead(tour.depth - 1)
    # The last row's run ends early, and the draft that it rejects must leave no trace.
    drafts[-1, 1:] = tour.scene.detour[-1]
    shadow.verify(tour.by_place(tour.depth), drafts)
    shadow.apply_penalties(tour.logits)


def _in_packed_chains(tour: _Tour) -> None:
    shadow, ahead = tour.open(), tour.ahead(tour.depth - 1).tolist()
    chains = [[tour.scene.detour[0], *own[: len(own) - (row % 4 == 3)]] for row, own in enumerate(ahead)]
    lengths = torch.tensor([len(chain) for chain in chains])
    inputs, offsets = (
        ids_of([each for chain in chains for each in chain]),
        ids_of([0, *lengths.cumsum(0).tolist()]),
    )
    shadow.verify_packed(tour.logits.repeat_interleave(lengths, 0), inputs, offsets, tour.depth)
    shadow.apply_penalties(tour.logits)


def _in_trees(tour: _Tour) -> None:
    shadow, detour = tour.open(), tour.scene.detour
    # Each row on the path has a wrong child before its right one, which is no part of any history.
    inputs, nodes = [], 2 * tour.depth - 1
    for own in tour.ahead(tour.depth - 1).tolist():
        inputs.append(detour[0])
        for token in own:
            inputs += [next(each for each in detour if each != token), token]
    parents = ids_of([-1, *(2 * (node // 2) for node in range(nodes - 1))] * tour.rows)
    offsets = ids_of(range(0, nodes * tour.rows + 1, nodes))
    shadow.verify_packed(
        tour.by_place(nodes).flatten(0, 1), ids_of(inputs), offsets, tour.depth, parents=parents
    )
    shadow.apply_penalties(tour.logits)


def _under_rejection_sampling(tour: _Tour) -> None:
    shadow, drafts = tour.open(), tour.ahead(tour.depth - 1)
    probs = torch.zeros(tour.rows, tour.depth - 1, tour.size)
    for place in range(tour.depth - 1):
        shadow.propose(tour.logits, drafts[:, :place] if place else None, probs_out=probs[:, place])
    shadow.verify(tour.by_place(tour.depth), drafts, draft_probs=probs)
    # This drafter knows of no stage, so it offers the very tokens that one takes away.
    best = tour.logits.argmax(1, keepdim=True).int().repeat(1, tour.depth - 1)
    shadow.verify(tour.by_place(tour.depth), best, draft_probs=DraftProbs(tour.by_place(tour.depth - 1), 1.0))


def _in_the_kept_set(tour: _Tour) -> None:
    shadow = tour.open()
    for _ in range(tour.depth - 1):
        require_drawn_from(shadow.kept(tour.logits), shadow.step(tour.logits))


def _in_a_replay_that_was_recorded_without_them(tour: _Tour) -> None:
    shadow = tour.trial.open(tour.size, tour.rows, **tour.options)
    shadow.prepare_step([Request("warm-up", greedy())])
    replay = shadow.capture(tour.logits.clone())
    shadow.release_all()
    shadow.prepare_step(tour.scene.requests)
    for _ in range(tour.depth):
        replay()


def _when_switched_on_later(tour: _Tour) -> None:
    shadow, requests = tour.trial.open(tour.size, tour.rows, **tour.options), tour.scene.requests
    plain = [replace(each, params=greedy(seed=each.params.seed), output=()) for each in requests]
    shadow.prepare_step(plain)
    longest = max(len(each.output) for each in requests)
    shadow.accumulate_counts(
        ids_of([[*each.output, *[-1] * (longest - len(each.output))] for each in requests])
    )
    for batch in (requests, plain, requests):
        shadow.prepare_step(batch)
        shadow.step(tour.logits)


def _after_an_eviction(tour: _Tour) -> None:
    shadow = tour.open()
    shadow.accumulate_counts(tour.ahead(tour.depth - 1))
    resumed = [replace(each, output=shadow.requests[each.id].output.copy()) for each in tour.scene.requests]
    expected = shadow.step(tour.logits)
    # Each request comes back to a slot that holds what another one has left.
    shadow.release_all()
    shadow.prepare_step(resumed[1:] + resumed[:1])
    shadow.prepare_step(resumed)
    require_same_bits("4.5", "the resumed requests", shadow.step(tour.logits), expected)


def _for_histories_on_the_device(tour: _Tour) -> None:
    shadow, rows = tour.trial.open_slots(tour.size, tour.rows, **tour.options), list(range(tour.rows))
    histories = [(each.params, list(each.prompt), list(each.output)) for each in tour.scene.requests]
    admit_from_table(shadow, histories, torch.int64, stride=2)
    for _ in range(tour.depth - 1):
        shadow.step(tour.logits, rows=rows)


def _on_shards(tour: _Tour) -> None:
    # By default a mesh shares the vocabulary out. The other width leaves whole chips with padding.
    for width in (None, 32 * (tour.size // 32 + 1)) if tour.trial.capabilities.shards else (None,):
        shadow = tour.open(shard_width=width)
        shadow.verify(tour.by_place(2), tour.ahead(1))
        shadow.step(tour.logits)


# Each tour has the clauses that it adds to its stage's own, and the features that it needs.
_TOURS: list[tuple[Callable[[_Tour], None], tuple[str, ...], tuple[str, ...]]] = [
    (_in_steps_and_in_three_calls, ("7.3",), ()),
    (_after_pending_tokens, ("7.1",), ()),
    (_in_verify, ("8",), ()),
    (_in_packed_chains, ("8.1",), ("verify_packed",)),
    (_in_trees, ("8.1",), ("trees",)),
    (_under_rejection_sampling, ("8.2",), ("draft_probs",)),
    (_in_the_kept_set, ("6.6",), ("kept",)),
    (_in_a_replay_that_was_recorded_without_them, ("4.5",), ("capture",)),
    (_when_switched_on_later, ("7.4",), ()),
    (_after_an_eviction, ("4.5", "7.4"), ()),
    (_for_histories_on_the_device, ("7.5",), ()),
    (_on_shards, ("4.5",), ()),
]

# The profile, the logprobs mode, the vocabulary's size, the number of rows, and the tokens that each draws.
_VARIANTS: list[tuple[Profile, str, int, int, int]] = [
    ("quick", "raw", 67, 4, 3),
    ("full", "raw", 20_001, 8, 6),
    ("full", "processed", 9001, 8, 6),
]


def tours(
    area: str, clauses: tuple[str, ...], needs: Needs, scene_of: Callable[[int, int], Scene]
) -> Iterator[Case]:
    """The cases of `area`. `scene_of` takes a seed and a vocabulary's size, and gives a scene of 8 rows."""

    def run(trial: Trial, go: Callable[[_Tour], None], mode: str, size: int, rows: int, depth: int) -> None:
        scene = scene_of(trial.seed, size)
        go(
            _Tour(
                trial, replace(scene, requests=scene.requests[:rows], values=scene.values[:rows]), mode, depth
            )
        )

    for go, own_clauses, features in _TOURS:
        for profile, mode, size, rows, depth in _VARIANTS:
            most_rows = rows * (2 * depth - 1 if go is _in_trees else depth if go is _in_packed_chains else 1)
            yield Case(
                name=f"{area}.hold{go.__name__}.{mode}-{size}",
                clauses=(*clauses, "6.1" if mode == "raw" else "6.2", *own_clauses),
                run=partial(run, go=go, mode=mode, size=size, rows=rows, depth=depth),
                needs=Needs(
                    features=(*needs.features, "logprobs", *features), vocab_size=size, rows=most_rows
                ),
                profile=profile,
            )

"""Rows that defeat the shortcuts by which backends avoid a sort, each probed on both sides of its cut."""

import dataclasses
from collections.abc import Callable

import numpy as np

from sampling_core import Request, SamplingParams

from ..spec.twin import Row, first_ranked
from ._case import Needs, Profile, Trial
from ._declare import CaseList
from ._inputs import Float32s, as_logits, bell_curve, coarse
from ._seeds import seed_favouring

CASES = CaseList()

Rows = list[tuple[Float32s, SamplingParams]]


def _flat(size: int, seed: int) -> Rows:
    flat = np.zeros(size, dtype=np.float32)
    return [
        (flat, SamplingParams(top_k=50)),
        (flat, SamplingParams(top_p=0.5 + 0.5 / size)),
        (flat, SamplingParams(top_p=2.5 / size)),
        (flat, SamplingParams(top_p=1e-30)),
    ]


def _tied_at_the_cut(size: int, seed: int) -> Rows:
    row = np.zeros(size, dtype=np.float32)
    places = np.random.default_rng(seed % 2**64).permutation(size)
    row[places[: size // 4]], row[places[:10]] = 3, 4
    return [(row, SamplingParams(top_k=40)), (row, SamplingParams(top_k=700, top_p=0.9, min_p=0.1))]


def _wide(size: int, seed: int) -> Rows:
    row = bell_curve(seed, size, spread=0.5)
    return [
        (row, SamplingParams(top_k=size // 3)),
        (row, SamplingParams(top_k=size - 1)),
        (row, SamplingParams(top_p=0.95)),
        (row, SamplingParams(min_p=0.1)),
    ]


def _crowded(size: int, seed: int) -> Rows:
    """The best tokens share one block, or one lane of every block."""
    falling = coarse(-np.log1p(np.arange(size)) / 2)
    one_lane = falling.reshape(64, -1).T.flatten()
    return [
        (falling, SamplingParams(top_k=64, top_p=0.95)),
        (falling[::-1], SamplingParams(top_k=200)),
        (one_lane, SamplingParams(top_k=50)),
    ]


def _reordered_by_bias(size: int, seed: int) -> Rows:
    """No token that is kept was among the best before section 2."""
    row = bell_curve(seed, size, spread=1)
    order = np.argsort(-row, kind="stable").tolist()
    bias = dict.fromkeys(order[:500], -8.0) | dict.fromkeys(order[-20:], 8.0)
    return [(row, SamplingParams(top_k=50, logit_bias=bias))]


def _seeded_at_the_cut(row: Float32s, params: SamplingParams) -> list[SamplingParams]:
    """Seeds that favour the last token kept, and the first one cut."""
    right = Row(row, params)
    ranked = first_ranked(right.adjusted, np.arange(len(row)), len(right.kept) + 1)
    return [dataclasses.replace(params, seed=seed_favouring(token)) for token in ranked[-2:].tolist()]


def _declare(
    make: Callable[[int, int], Rows], rows: int, clauses: list[str], size: int, profile: Profile
) -> None:
    variant = f"{make.__name__.lstrip('_')}.{size}"

    @CASES.add(*clauses, needs=Needs(vocab_size=size, rows=rows), variant=variant, profile=profile)
    def the_cut_is_exact(trial: Trial) -> None:
        probes = [
            (row, seeded)
            for row, params in make(size, trial.seed)
            for seeded in _seeded_at_the_cut(row, params)
        ]
        shadow = trial.open(size, rows)
        shadow.prepare_step(Request(index, params) for index, (_, params) in enumerate(probes))
        shadow.step(as_logits(trial, [row for row, _ in probes]))


# Among 16,384 equal tokens, half of one token's weight is still more than 10.2 excuses at top-p's cut.
_SIZES: dict[Profile, int] = {"quick": 16_384, "full": 131_072}
for _profile, _size in _SIZES.items():
    _declare(_flat, 8, ["3.2", "3.3"], _size, _profile)
    _declare(_tied_at_the_cut, 4, ["3.2", "3.3"], _size, _profile)
    _declare(_wide, 8, ["3.1", "3.2", "3.3"], _size, _profile)
    _declare(_crowded, 6, ["3.2", "3.3"], _size, _profile)
    _declare(_reordered_by_bias, 2, ["2.3", "3.2"], _size, _profile)

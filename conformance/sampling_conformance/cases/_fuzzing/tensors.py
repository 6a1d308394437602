"""Strategies for logits, bitmasks and token ids."""

import math
from collections.abc import Callable

import numpy as np
import torch
from hypothesis import strategies as st

from ...spec.live_requests import LiveRequest
from ...spec.twin import Floats, Row
from .requests import Scope, between, bulk_random, chance, phrase, token, tokens

Random = np.random.Generator


def _like_a_model(scope: Scope, random: Random) -> Floats:
    row = random.normal(size=scope.vocab_size) * random.choice([0.5, 2.0])
    row[list(scope.favourites)] = row.max() + 2 + random.normal(size=len(scope.favourites))
    # The signs matter to the repetition penalty, and an all-negative row loses to zeros in the padding.
    shifted: Floats = row + random.choice([0, -row.max() + 1, -row.max() - 3, 20])
    return shifted


def _tied_levels(scope: Scope, random: Random) -> Floats:
    triples = np.array([[0.0, -0.0, -1.0], [2.0, 1.0, -1.0], [20.0, 0.0, 0.0], [-4.0, -4.5, -30.0]])
    levels = triples[random.integers(len(triples))]
    row: Floats = random.choice(levels[1:], size=scope.vocab_size)
    row[list(scope.favourites)] = levels[0]
    return row


def _few_equal(scope: Scope, random: Random) -> Floats:
    """Round values of top-p fall exactly between two of these."""
    row = np.full(scope.vocab_size, random.choice([-math.inf, -60.0]), dtype=np.float64)
    row[random.permutation(scope.vocab_size)[: random.choice([2, 4, 8, 20])]] = random.choice([-3, 0, 20])
    return row


def _nearly_flat(scope: Scope, random: Random) -> Floats:
    row: Floats = random.normal(size=scope.vocab_size) * random.choice([0, 0.01, 0.3])
    return row


def _last_bits_apart(scope: Scope, random: Random) -> Floats:
    steps = random.integers(-2, 3, size=scope.vocab_size) * torch.finfo(scope.dtype).eps
    row: Floats = random.choice([1.0, -7.0, 24.0, 1000.0]) * (1 + steps)
    return row


def _huge_or_tiny(scope: Scope, random: Random) -> Floats:
    limits = torch.finfo(scope.dtype)
    size = random.choice([limits.max, -limits.max, -limits.max, limits.max**0.8, limits.tiny])
    row: Floats = size * random.choice([1, 0.5, -1][: random.integers(1, 4)], size=scope.vocab_size)
    return row


def _any_magnitude(scope: Scope, random: Random) -> Floats:
    reach = math.log2(torch.finfo(scope.dtype).max)
    sizes = 2 ** random.uniform(-reach - 10, reach, size=scope.vocab_size)
    row: Floats = sizes * random.choice([-1, 1], size=scope.vocab_size)
    return row


def _nothing_left(scope: Scope, random: Random) -> Floats:
    return random.choice(random.choice([math.nan, -math.inf], size=2), size=scope.vocab_size)


# A kind that is repeated is drawn more often. Extreme rows are few, since section 10 excuses much in them.
_ROW_KINDS: list[Callable[[Scope, Random], Floats]] = [
    *[_like_a_model] * 9,
    *[_tied_levels] * 3,
    *[_few_equal, _nearly_flat, _huge_or_tiny] * 2,
    *[_last_bits_apart, _any_magnitude, _nothing_left],
]


@st.composite
def logits(draw: st.DrawFn, scope: Scope, *leading: int) -> torch.Tensor:
    """`[*leading, width]`, with padding that would win or spoil a row that read it."""
    limits = torch.finfo(scope.dtype)
    oddities = [math.nan, math.nan, math.inf, -math.inf, -0.0, limits.max, limits.min, limits.tiny / 4]
    padding = draw(st.sampled_from([0.0, math.nan, math.inf, limits.max]))
    rows = np.full((math.prod(leading), scope.width), padding)
    for row in rows:
        row[: scope.vocab_size] = draw(st.sampled_from(_ROW_KINDS))(scope, bulk_random(draw))
        if chance(draw, 20):
            for odd in tokens(draw, scope, 1, 2):
                row[odd] = draw(st.sampled_from(oddities))
    return torch.from_numpy(rows).to(scope.dtype).reshape(*leading, scope.width)


@st.composite
def bitmasks(draw: st.DrawFn, scope: Scope, *leading: int, words: int | None = None) -> torch.Tensor:
    """`[*leading, words]`; by default they may end before the vocabulary does, or after it."""
    if words is None:
        words = max(math.ceil(scope.vocab_size / 32) + draw(st.sampled_from([0, 0, 0, -1, 2])), 1)
    bits = np.empty((math.prod(leading), words * 32), dtype=np.bool_)
    for row in bits:
        row[:] = bulk_random(draw).random(len(row)) < draw(st.sampled_from([0, 0.05, 0.5, 0.5, 0.9, 1, 1]))
        for flipped in tokens(draw, scope, 0, 2):
            row[flipped : flipped + 1] ^= True
    packed = np.packbits(bits, axis=1, bitorder="little").view("<i4")
    return torch.from_numpy(packed).reshape(*leading, words)


@st.composite
def occasional_bitmasks(draw: st.DrawFn, scope: Scope, *leading: int) -> torch.Tensor | None:
    return draw(bitmasks(scope, *leading)) if scope.offers("bitmask") and chance(draw, 30) else None


@st.composite
def appended_ids(draw: st.DrawFn, scope: Scope, rows: int, most: int) -> torch.Tensor:
    """`[rows]` or `[rows, m]`, with ids outside the vocabulary among them."""
    count = most if chance(draw, 10) else between(draw, 1, 3)
    choices = [token(draw, scope) for _ in range(8)] + [-1, -1, scope.vocab_size]
    ids = torch.from_numpy(bulk_random(draw).choice(choices, size=(rows, count)))
    if scope.thinking is not None:
        for row in ids:
            if chance(draw, 40):
                ending = phrase(draw, scope)[-count:]
                row[count - len(ending) :] = torch.tensor(ending)
    ids = ids.to(draw(st.sampled_from([torch.int32, torch.int64])))
    return ids[:, 0] if count == 1 else ids


@st.composite
def likely_drafts(
    draw: st.DrawFn,
    scope: Scope,
    twin: Callable[..., Row],
    request: LiveRequest | None,
    scores: torch.Tensor,
    masks: torch.Tensor | None,
    positions: torch.Tensor | None = None,
) -> list[int]:
    """One request's drafts. They are mostly the twin's tokens, since random ones would seldom be accepted."""
    count = len(scores) - 1
    drafts: list[int] = []
    while len(drafts) < count and chance(draw, 92):
        if request is None or chance(draw, 12):
            drafts.append(token(draw, scope))
            continue
        place = len(drafts)
        real = scores[place, : scope.vocab_size].float().numpy()
        mask = None if masks is None else masks[place].numpy()
        row = twin(real, request.params, request.prompt, request.output + drafts, bitmask=mask)
        drafts.append(row.token(request.seed, None if positions is None else int(positions[place])))
    return drafts + [-1] * (count - len(drafts))

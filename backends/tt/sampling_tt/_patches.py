"""Packs a plan into patches: the pieces of a fixed size that it overwrites in one chip's slots."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sampling_core.backend import BackendConfig, History, Settings, StepPlan

from . import _layout as layout
from ._declarations import words_of
from ._geometry import Geometry
from ._layout import CHUNK, NONE, PATCH_BYTES, PATCH_WORDS, Array, Factor, Flag, Progress, Real, SlotSettings

Patches = tuple[NDArray[np.int64], NDArray[np.int64]]
"""The offsets of some patches in their slot, and their `[n, PATCH_WORDS]` contents."""

# A loss this large takes every finite logit to float32's lowest, as any larger one would.
_MOST_LOSS = 2.0**130


def pack(plan: StepPlan, shard: range, config: BackendConfig, geometry: Geometry) -> NDArray[np.uint32]:
    """One row for each patch, as `update.hpp` reads it: its words, its slot, and its offset there."""
    changes = [(slot, _history(history, shard, geometry)) for slot, history in plan.histories.items()]
    changes += [(slot, _settings(each, shard, config, geometry)) for slot, each in plan.settings.items()]
    rows = [
        np.column_stack([words, np.full(len(offsets), slot), offsets])
        for slot, patches in changes
        for offsets, words in patches
    ]
    return np.concatenate(rows).astype(np.uint32)


def phrases(sequences: Sequence[Sequence[int]]) -> list[int]:
    return [word for tokens in sequences for word in (len(tokens), *tokens)]


def has_repeats(settings: Settings) -> bool:
    """Whether 2.7 or 2.8 is on."""
    return settings.dry is not None or settings.ngram_ban is not None


def _history(history: History, shard: range, geometry: Geometry) -> Iterator[Patches]:
    length = history.prompt_length + history.output_length
    progress = Progress(
        seed_low=history.seed % 2**32,
        seed_high=history.seed >> 32,
        prompt_length=history.prompt_length,
        output_length=history.output_length,
        length=length,
        thought_start=NONE if history.thought_start < 0 else history.thought_start,
    )
    yield _patches_at(layout.PROGRESS_OFFSET, progress)
    ring = np.zeros(min(length, geometry.ring_length), dtype=np.int64)
    ring[np.arange(length - len(history.recent), length) % geometry.ring_length] = history.recent
    yield _patches_at(geometry.ring_offset, ring)

    prompt = history.prompt_ids[_within(history.prompt_ids, shard)].astype(np.int64) - shard.start
    own = _within(history.output_ids, shard)
    output = history.output_ids[own].astype(np.int64) - shard.start
    seen = np.union1d(prompt, output)
    yield _patches_at(geometry.array_offset(Array.SEEN), _bitset(seen, geometry))
    # A chunk's counts fill one patch. Only chunks with a seen token are sent, since no others are read.
    chunks = np.unique(seen // CHUNK)
    counts = np.zeros((len(chunks), CHUNK), dtype=np.int64)
    counts[np.searchsorted(chunks, prompt // CHUNK), prompt % CHUNK] = 1
    counts[np.searchsorted(chunks, output // CHUNK), output % CHUNK] += 2 * history.output_counts[own]
    yield geometry.array_offset(Array.COUNTS) + chunks * PATCH_BYTES, counts


def _settings(
    settings: Settings, shard: range, config: BackendConfig, geometry: Geometry
) -> Iterator[Patches]:
    """An array is sent only if the request's flags make the kernels read it."""
    yield _patches_at(layout.SETTINGS_OFFSET, list(words_of(_slot_settings(settings, config))))
    own_words = slice(shard.start // CHUNK, shard.start // CHUNK + geometry.array_pitch)
    if settings.allowed is not None:
        yield _patches_at(geometry.array_offset(Array.ALLOWED), settings.allowed[own_words])
    elif settings.has_moving_bans:
        yield _patches_at(geometry.array_offset(Array.ALLOWED), np.full(geometry.array_pitch, NONE))
    if settings.has_moving_bans:
        yield _patches_at(layout.STOP_IDS_OFFSET, settings.stop_ids)
        yield _patches_at(layout.BAD_WORDS_OFFSET, phrases(settings.bad_words))
    if (dry := settings.dry) is not None:
        yield _patches_at(layout.LOSSES_OFFSET, [_real(min(loss, _MOST_LOSS)) for loss in dry.losses[1:]])
        if dry.breakers is not None:
            yield _patches_at(geometry.breakers_offset, dry.breakers)
    if (ban := settings.ngram_ban) is not None and ban.exempt is not None:
        yield _patches_at(geometry.array_offset(Array.EXEMPT), ban.exempt[own_words])
    if settings.has_biases:
        own = _within(settings.bias_ids, shard)
        ids = settings.bias_ids[own].astype(np.int64) - shard.start
        yield _patches_at(geometry.array_offset(Array.HAS_BIAS), _bitset(ids, geometry))
        starts = np.searchsorted(ids, np.arange(0, geometry.array_pitch, layout.BIAS_GROUP) * CHUNK)
        yield _patches_at(geometry.bias_starts_offset, starts)
        yield _patches_at(geometry.array_offset(Array.BIAS_VALUES), settings.bias_values[own].view(np.uint32))


def _slot_settings(settings: Settings, config: BackendConfig) -> SlotSettings:
    dry, ban = settings.dry, settings.ngram_ban
    switches = {
        Flag.REPETITION: settings.repetition_penalty != 1,
        Flag.COUNT_PENALTIES: settings.has_count_penalties,
        Flag.BIASED: settings.has_biases,
        Flag.BANS: settings.has_bans,
        Flag.GREEDY: settings.greedy,
        Flag.REPEATS: has_repeats(settings),
        Flag.BREAKERS: dry is not None and dry.breakers is not None,
        Flag.EXEMPTIONS: ban is not None and ban.exempt is not None,
        Flag.BUDGET: settings.thinking_budget is not None,
        Flag.REPETITION_AFTER_COUNTS: config.conventions.repetition_after_counts,
        Flag.BIAS_AFTER_PENALTIES: config.conventions.bias_after_penalties,
        Flag.MIN_P_AFTER_TOP_P: config.conventions.min_p_after_top_p,
    }
    # A mantissa of 0 switches top-p off, so a cut of 0 is raised to the least float32.
    top_p_cut = _factor(max(settings.top_p_cut, 2.0**-149)) if settings.top_p_cut < 1 else Factor(0, 0)
    return SlotSettings(
        flags=Flag(sum(flag for flag, is_on in switches.items() if is_on)),
        top_k=settings.top_k,
        top_p_cut=top_p_cut,
        min_p_depth=round(-math.log2(settings.min_p) * 2**24) if settings.min_p else NONE,
        log_weight_scale=_factor(math.log2(math.e) / settings.temperature),
        inverse_temperature=_real(1 / settings.temperature),
        repetition=_real(settings.repetition_penalty),
        inverse_repetition=_real(1 / settings.repetition_penalty),
        frequency=_real(settings.frequency_penalty),
        presence=_real(settings.presence_penalty),
        logprobs=NONE if settings.logprobs is None else settings.logprobs,
        min_tokens=settings.min_tokens,
        stop_id_count=len(settings.stop_ids),
        bad_words_size=len(phrases(settings.bad_words)),
        dry_window=dry.window if dry else 0,
        dry_allowed_length=dry.allowed_length if dry else 0,
        ngram_window=ban.window if ban else 0,
        ngram_size=ban.size if ban else 0,
        thinking_budget=settings.thinking_budget or 0,
        is_new=True,
    )


def _factor(value: float) -> Factor:
    fraction, exponent = math.frexp(value)
    return Factor(int(fraction * 2**32), exponent - 32)


def _real(value: float) -> Real:
    """As `make_real` in `real.hpp` gives it."""
    fraction, exponent = math.frexp(value)
    return Real(int(fraction * 2**30), exponent - 30 if value else layout.ZERO_EXPONENT)


def _within(ids: NDArray[np.int32], shard: range) -> NDArray[np.bool_]:
    return (ids >= shard.start) & (ids < shard.stop)


def _bitset(ids: NDArray[np.int64], geometry: Geometry) -> NDArray[np.int64]:
    words = np.zeros(geometry.array_pitch, dtype=np.int64)
    np.bitwise_or.at(words, ids // CHUNK, 1 << ids % CHUNK)
    return words


def _patches_at(offset: int, words: ArrayLike) -> Patches:
    """Consecutive patches from `offset` on. The last is filled up with zeros."""
    flat = np.asarray(words, dtype=np.int64).ravel()
    patches = np.pad(flat, (0, -len(flat) % PATCH_WORDS)).reshape(-1, PATCH_WORDS)
    return offset + PATCH_BYTES * np.arange(len(patches), dtype=np.int64), patches

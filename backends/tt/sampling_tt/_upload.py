"""Packs a plan into the 128-byte blocks that it changes on one chip."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sampling_core import BackendConfig, History, Settings, StepPlan

from . import _layout as layout
from ._layout import BLOCK_WORDS, CHUNK, NONE, Array, Flag, Geometry, Scan

Blocks = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Each block's place in its slot, in words, and its `[n, BLOCK_WORDS]` contents."""


def pack(plan: StepPlan, shard: range, config: BackendConfig, geometry: Geometry) -> NDArray[np.uint32]:
    """One row for each block: its words, its slot, and its offset there in bytes."""
    changes = [(slot, _history(history, shard, geometry)) for slot, history in plan.histories.items()]
    changes += [(slot, _settings(each, shard, config, geometry)) for slot, each in plan.settings.items()]
    rows = [
        np.column_stack([words, np.full(len(places), slot), 4 * places])
        for slot, blocks in changes
        for places, words in blocks
    ]
    return np.concatenate(rows).astype(np.uint32)


def has_moving_bans(settings: Settings) -> bool:
    return bool(len(settings.stop_ids) or settings.bad_words)


def scan_mode(settings: Settings, config: BackendConfig) -> Scan:
    """What the scan must work out for this request, beyond each chunk's best raw logit."""
    reports = settings.logprobs is not None
    if settings.top_p_cut < 1:
        needs_row_weight = not settings.min_p or config.conventions.min_p_after_top_p
    else:
        needs_row_weight = reports and config.processed_logprobs and not settings.min_p
    weighs = needs_row_weight and not settings.top_k
    raises_logits = (
        settings.repetition_penalty < 1
        or min(settings.frequency_penalty, settings.presence_penalty) < 0
        or bool((settings.bias_values > 0).any())
    )
    draws_from_a_list = settings.greedy or 0 < settings.top_k <= layout.MOST_SORTED
    switches = {
        # Under an allow-list, raw logits are still bounds, but of little use.
        Scan.ADJUSTS: weighs or raises_logits or settings.allowed is not None,
        Scan.HASHES: not draws_from_a_list,
        Scan.WEIGHTS: weighs,
        Scan.RAW: reports and not config.processed_logprobs,
    }
    return Scan(sum(mode for mode, is_on in switches.items() if is_on))


def _history(history: History, shard: range, geometry: Geometry) -> Iterator[Blocks]:
    lengths = [history.prompt_length, history.output_length]
    yield _run(layout.PROGRESS, [history.seed % 2**32, history.seed >> 32, *lengths])
    ring = np.zeros(BackendConfig.tail_length, dtype=np.int64)
    recent = np.arange(history.output_length - len(history.tail), history.output_length)
    ring[recent % len(ring)] = history.tail
    yield _run(layout.TAIL, ring)

    prompt = history.prompt_ids[_within(history.prompt_ids, shard)].astype(np.int64) - shard.start
    own = _within(history.output_ids, shard)
    output = history.output_ids[own].astype(np.int64) - shard.start
    seen = np.union1d(prompt, output)
    yield _run(geometry.start(Array.SEEN), _bitset(seen, geometry))
    # A chunk's counts are one block, and those of unseen chunks are never read.
    chunks = np.unique(seen // CHUNK)
    counts = np.zeros((len(chunks), CHUNK), dtype=np.int64)
    counts[np.searchsorted(chunks, prompt // CHUNK), prompt % CHUNK] = 1
    counts[np.searchsorted(chunks, output // CHUNK), output % CHUNK] += 2 * history.output_counts[own]
    yield geometry.start(Array.COUNTS) + chunks * CHUNK, counts


def _settings(
    settings: Settings, shard: range, config: BackendConfig, geometry: Geometry
) -> Iterator[Blocks]:
    """Tables that the flags leave unread are not written."""
    yield _run(layout.SETTINGS, _settings_words(settings, config))
    if settings.allowed is not None:
        first = shard.start // CHUNK
        yield _run(geometry.start(Array.ALLOWED), settings.allowed[first : first + geometry.array_pitch])
    elif has_moving_bans(settings):
        yield _run(geometry.start(Array.ALLOWED), np.full(geometry.array_pitch, NONE))
    if has_moving_bans(settings):
        yield _run(layout.STOP_IDS, settings.stop_ids)
        padded = [(NONE,) * (config.max_bad_word_length - len(word)) + word for word in settings.bad_words]
        yield _run(layout.BAD_WORDS, padded)
    if len(settings.bias_ids):
        own = _within(settings.bias_ids, shard)
        ids = settings.bias_ids[own].astype(np.int64) - shard.start
        yield _run(geometry.start(Array.HAS_BIAS), _bitset(ids, geometry))
        starts = np.searchsorted(ids, np.arange(geometry.array_pitch) * CHUNK)
        yield _run(geometry.start(Array.BIAS_START), starts)
        yield _run(geometry.start(Array.BIAS_VALUES), settings.bias_values[own].view(np.uint32))


def _settings_words(settings: Settings, config: BackendConfig) -> list[int]:
    """`struct Settings`, field for field."""
    switches = {
        Flag.REPETITION: settings.repetition_penalty != 1,
        Flag.COUNT_PENALTIES: bool(settings.frequency_penalty or settings.presence_penalty),
        Flag.BIASED: len(settings.bias_ids) > 0,
        Flag.BANS: settings.allowed is not None or has_moving_bans(settings),
        Flag.GREEDY: settings.greedy,
        Flag.REPETITION_AFTER_COUNTS: config.conventions.repetition_after_counts,
        Flag.BIAS_AFTER_PENALTIES: config.conventions.bias_after_penalties,
        Flag.MIN_P_AFTER_TOP_P: config.conventions.min_p_after_top_p,
    }
    reals = [1 / settings.temperature, settings.repetition_penalty, 1 / settings.repetition_penalty]
    reals += [settings.frequency_penalty, settings.presence_penalty]
    return [
        sum(flag for flag, is_on in switches.items() if is_on),
        settings.top_k,
        *(_split(max(settings.top_p_cut, 2.0**-149), 32) if settings.top_p_cut < 1 else (0, 0)),
        round(-math.log2(settings.min_p) * 2**24) if settings.min_p else NONE,
        *_split(math.log2(math.e) / settings.temperature, 32),
        *(word for real in reals for word in _split(real, 30)),
        NONE if settings.logprobs is None else settings.logprobs,
        settings.min_tokens,
        len(settings.stop_ids),
        len(settings.bad_words),
    ]


def _split(value: float, bits: int) -> tuple[int, int]:
    """A mantissa of exactly `bits` bits, and an exponent."""
    fraction, exponent = math.frexp(value)
    return (int(fraction * 2**bits), exponent - bits) if value else (0, -1024)


def _within(ids: NDArray[np.int32], shard: range) -> NDArray[np.bool_]:
    return (ids >= shard.start) & (ids < shard.stop)


def _bitset(ids: NDArray[np.int64], geometry: Geometry) -> NDArray[np.int64]:
    words = np.zeros(geometry.array_pitch, dtype=np.int64)
    np.bitwise_or.at(words, ids // CHUNK, 1 << ids % CHUNK)
    return words


def _run(start: int, words: ArrayLike) -> Blocks:
    flat = np.asarray(words, dtype=np.int64).ravel()
    blocks = np.pad(flat, (0, -len(flat) % BLOCK_WORDS)).reshape(-1, BLOCK_WORDS)
    return start + BLOCK_WORDS * np.arange(len(blocks), dtype=np.int64), blocks

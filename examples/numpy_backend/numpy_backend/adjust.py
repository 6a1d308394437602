"""Section 2 of the specification, for one row: bias, penalties and bans."""

import numpy as np
from numpy.typing import NDArray

from sampling_core import Conventions

from .state import Floats, RequestState

LARGEST = float(np.finfo(np.float32).max)


def adjust(
    logits: Floats, request: RequestState, bitmask: NDArray[np.int32] | None, conventions: Conventions
) -> Floats:
    penalties = [penalize_repetition, penalize_counts]
    if conventions.repetition_after_counts:
        penalties.reverse()
    clauses = [*penalties, add_bias] if conventions.bias_after_penalties else [add_bias, *penalties]
    finite = np.isfinite(logits)
    for clause in clauses:
        # An overflow would turn a token into a ban, or into a certainty.
        logits = np.where(finite, clause(logits, request).clip(-LARGEST, LARGEST), logits)
    return np.where(allowed(len(logits), request, bitmask), logits, -np.inf)


def add_bias(logits: Floats, request: RequestState) -> Floats:  # 2.3
    biased = logits.copy()
    biased[request.settings.bias_ids] += request.settings.bias_values
    return biased


def penalize_repetition(logits: Floats, request: RequestState) -> Floats:  # 2.4
    seen = request.counts > 0
    seen[request.prompt_ids] = True
    penalty = request.settings.repetition_penalty
    return np.where(seen, np.where(logits > 0, logits / penalty, logits * penalty), logits)


def penalize_counts(logits: Floats, request: RequestState) -> Floats:  # 2.5
    loss = request.settings.frequency_penalty * request.counts + request.settings.presence_penalty
    return np.where(request.counts > 0, logits - loss, logits)


def allowed(vocab_size: int, request: RequestState, bitmask: NDArray[np.int32] | None) -> NDArray[np.bool_]:
    """Which tokens 2.6 leaves."""
    settings = request.settings
    flags = np.ones(vocab_size, dtype=np.bool_)
    for words in (settings.allowed, bitmask):
        if words is not None:
            flags &= unpack(words, vocab_size)
    if request.output_length < settings.min_tokens:
        flags[settings.stop_ids] = False
    for word in settings.bad_words:
        if request.ends_with(word[:-1]):
            flags[word[-1]] = False
    return flags


def unpack(words: NDArray[np.int32], vocab_size: int) -> NDArray[np.bool_]:
    """Token t is bit t % 32 of word t // 32. Tokens past the last word are banned."""
    flags = np.zeros(vocab_size, dtype=np.bool_)
    tokens = np.arange(min(vocab_size, 32 * len(words)))
    flags[tokens] = (words[tokens // 32] >> (tokens % 32)) & 1
    return flags

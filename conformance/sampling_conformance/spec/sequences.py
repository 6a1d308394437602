"""The twin's reading of the clauses that depend on the order of a history: 2.7, 2.8 and 2.10.

In these histories every placeholder is a negative number that comes only once.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sampling_core import ThinkingMarkers

Ids = NDArray[np.int64]

LONGEST_REPEAT = 128


def repeat_lengths(window: Ids, breakers: Sequence[int], vocab_size: int) -> Ids:  # 2.7
    """L for each token of the vocabulary, or 0 if it has none or is a breaker."""
    breaks = np.flatnonzero(np.isin(window, breakers))
    after_last_breaker = len(window) - 1 - breaks[-1] if len(breaks) else len(window)
    lengths = np.zeros(vocab_size, dtype=np.int64)
    places = np.flatnonzero(window >= 0)
    for length in range(1, min(after_last_breaker, LONGEST_REPEAT) + 1):
        places = places[places >= length]
        places = places[window[places - length] == window[-length]]
        lengths[window[places]] = length
    lengths[list(breakers)] = 0
    return lengths


def repeated_ngram_ends(window: Ids, size: int) -> Ids:  # 2.8
    """The tokens that stand in the window behind its last `size - 1`."""
    if len(window) < size:
        return window[:0]
    ends = _ends_of(window[len(window) - size + 1 :], window[:-1])
    return window[ends][window[ends] >= 0]


def forced_token(history: Ids, markers: ThinkingMarkers, budget: int) -> int | None:  # 2.10
    start, end = (_ends_of(np.array(each), history).max(initial=-1) for each in (markers.start, markers.end))
    thought, forced = history[start:], markers.forced_end
    if start <= end or len(thought) < budget:
        return None
    begun = (j for j in range(1, len(forced)) if tuple(thought[-j:].tolist()) == forced[:j])
    return forced[max(begun, default=0)]


def _ends_of(piece: Ids, tokens: Ids) -> Ids:
    """Every count of leading `tokens` that end with `piece`."""
    ends = np.arange(len(piece), len(tokens) + 1)
    for back, token in enumerate(piece[::-1], start=1):
        ends = ends[tokens[ends - back] == token]
    return ends

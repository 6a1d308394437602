"""Sections 3, 4 and 6 of the specification, for one row: the kept tokens, the draw and the logprobs."""

import numpy as np

from sampling_core import Conventions, Settings

from .noise import gumbel_noise
from .state import Floats, Ids, RequestState


def rank(logits: Floats, temperature: float) -> tuple[Ids, Floats]:
    """The tokens that have any probability, best first, and the logarithms of their weights."""
    tokens = np.argsort(-logits, kind="stable")  # Stable, so that equal logits rank by id.
    tokens = tokens[logits[tokens] > -np.inf]
    if logits.max() == np.inf:  # 4.1, 6.4
        return tokens[:1], np.zeros(1)
    return tokens, (logits[tokens] - logits.max()) / temperature


def count_kept(log_weights: Floats, settings: Settings, conventions: Conventions) -> int:
    """Each filter keeps a prefix of the ranking, so section 3 comes down to a length."""
    weights = np.exp(log_weights)
    by_min_p = int((weights >= settings.min_p).sum())
    count = len(weights) if conventions.min_p_after_top_p else by_min_p
    if settings.top_k:
        count = min(count, settings.top_k)
    if settings.top_p_cut < 1:
        sums = weights[:count].cumsum()
        count = 1 + int((sums[:-1] < settings.top_p_cut * sums[-1]).sum())
    return min(count, by_min_p)


def draw(tokens: Ids, log_weights: Floats, request: RequestState) -> int:
    if request.settings.greedy:  # 4.1
        return int(tokens[0])
    scores = log_weights + gumbel_noise(request.seed, request.position, tokens)  # 4.2
    return int(tokens[scores == scores.max()].min())


def log_softmax(tokens: Ids, log_weights: Floats, vocab_size: int) -> Floats:
    """Every token's logprob, from what `rank` gave."""
    logprobs = np.full(vocab_size, -np.inf)
    logprobs[tokens] = log_weights - np.logaddexp.reduce(log_weights)
    return logprobs


def place_of(token: int, logits: Floats) -> int:  # 6.3
    return 1 + int((logits[:token] >= logits[token]).sum() + (logits[token:] > logits[token]).sum())

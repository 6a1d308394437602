"""Decides what the chips of a mesh must send each other to draw a request's token."""

import enum

from sampling_core.backend import BackendConfig, Settings

from ._layout import MOST_CANDIDATES


class Exchange(enum.IntEnum):
    """What every chip receives in a step. Each exchange serves all requests that the ones before it serve."""

    CANDIDATES = 0
    """Each shard's first tokens under a small top-k. Without a filter, its best token and its own winner."""
    CANDIDATES_TWICE = 1
    """Min-p is measured from the best logit of all shards, so a first round has to bring that."""
    ADJUSTED_LOGITS = 2
    ALL_LOGITS = 3
    """The adjusted logits and the raw ones."""


def widest_exchange(config: BackendConfig) -> Exchange:
    """The exchange that serves every request of this sampler."""
    return Exchange.ADJUSTED_LOGITS if config.processed_logprobs else Exchange.ALL_LOGITS


def exchange_for(settings: Settings, config: BackendConfig) -> Exchange:
    """The smallest exchange that serves this request."""
    if settings.logprobs is not None:
        return widest_exchange(config)
    if settings.keeps_at_most(MOST_CANDIDATES):
        return Exchange.CANDIDATES
    if settings.top_k or settings.top_p_cut < 1:
        return Exchange.ADJUSTED_LOGITS
    return Exchange.CANDIDATES_TWICE if settings.min_p else Exchange.CANDIDATES

"""Which exchanges the shards of a row make. docs/shards.md has the protocol, which every backend follows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import ClassVar

from ._plan import BackendConfig, Settings


@dataclass(frozen=True)
class Exchanges:
    """What follows the offers, in the order of these fields. All shards work it out alike, on the host."""

    candidates: ClassVar[int] = 64
    """The room in an offer, and the most finalists that a row may have."""
    margin: ClassVar[float] = 2**-14
    """Scores that are this close may change their order once the row's best logit is known."""
    cut_rounds: ClassVar[int] = 4
    cut_bits: ClassVar[int] = 8
    """How many of a logit's 32 bits one round of a cut settles."""

    top: int = 0
    """The longest top-n list, for which each offer has room."""
    top_k_cut: bool = False
    sums: bool = False
    top_p_cut: bool = False

    @classmethod
    def of(cls, settings: Settings, config: BackendConfig, kept: bool = False) -> Exchanges:
        """Those that one request needs in a step, or with `kept` in that call."""
        reports = settings.logprobs is not None and not kept
        top = (settings.logprobs or 0) if reports else 0
        if settings.keeps_at_most(cls.candidates):
            return cls(top, sums=reports)
        has_top_k, has_top_p = settings.top_k > 0, settings.top_p_cut < 1
        needs_kept_set = kept or (reports and config.processed_logprobs)
        return cls(
            top,
            top_k_cut=has_top_k and (has_top_p or needs_kept_set),
            sums=reports or has_top_p or (has_top_k and not kept),
            top_p_cut=has_top_p and needs_kept_set,
        )

    @classmethod
    def serving(cls, needs: Iterable[Exchanges]) -> Exchanges:
        """The fewest that serve all of these."""
        return cls(*map(max, zip(*map(astuple, {cls(), *needs}), strict=True)))

    @classmethod
    def serving_any(cls, config: BackendConfig, kept: bool = False) -> Exchanges:
        """Those of a recording, which must serve every request that the sampler admits."""
        cuts = config.extra_exchanges
        if kept:
            return cls(0, top_k_cut=True, sums=True, top_p_cut=True)
        return cls(config.max_logprobs, cuts, sums=True, top_p_cut=cuts and config.processed_logprobs)

    @property
    def has_cuts(self) -> bool:
        return self.top_k_cut or self.top_p_cut

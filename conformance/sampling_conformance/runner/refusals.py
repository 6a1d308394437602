"""Checks that what a backend declares unsupported really is refused, and by name."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from sampling_core import Request, Sampler, SamplingParams, Unsupported

from ..cases._case import Needs, Trial
from ..spec.mismatch import Mismatch

_VOCAB_SIZE = 2


class _Lack(NamedTuple):
    name: str
    """The word that the refusal must hold."""
    attempt: Callable[[], object]


def checked_refusals(needs: Needs, trial: Trial) -> list[str]:
    """The backend's refusal of each need that it does not offer. Raises `Mismatch` if it gives none."""
    refusals = []
    for name, attempt in _lacks(needs, trial):
        expected = f"Unsupported, naming {name}"
        try:
            attempt()
        except Unsupported as refusal:
            if name not in str(refusal):
                raise Mismatch("1", "refusal", repr(refusal), expected) from None
            refusals.append(str(refusal))
        else:
            raise Mismatch("1", "answer to a feature declared unsupported", "accepted", expected)
    return refusals


def _lacks(needs: Needs, trial: Trial) -> Iterator[_Lack]:
    offered = trial.capabilities

    def prepared(rows: int = 1, **params: Any) -> Sampler:
        sampler = trial.open(_VOCAB_SIZE, max_requests=rows).sampler
        sampler.prepare_step([Request(row, SamplingParams(**params), [0]) for row in range(rows)])
        return sampler

    def call(method: Callable[..., object], dtype: str | None = None, masked: bool = False) -> None:
        sampler = prepared()
        logits = torch.zeros(1, _VOCAB_SIZE, dtype=getattr(torch, dtype or offered.logit_dtypes[0]))
        bitmask = sampler.from_torch(torch.ones(1, 1, dtype=torch.int32)) if masked else None
        method(sampler, sampler.from_torch(logits), bitmask)

    if needs.capture and not offered.capture:
        yield _Lack("capture", lambda: call(Sampler.capture))
    if needs.bitmask and not offered.bitmask:
        yield _Lack("bitmask", lambda: call(Sampler.step, masked=True))
    if needs.bad_words and not offered.bad_words:
        yield _Lack("bad_words", lambda: prepared(bad_words=[[1]]))
    if needs.logprobs and not offered.logprobs:
        yield _Lack("logprobs", lambda: prepared(logprobs=0))
    if needs.logit_dtype is not None and needs.logit_dtype not in offered.logit_dtypes:
        yield _Lack(needs.logit_dtype, lambda: call(Sampler.step, needs.logit_dtype))
    if needs.conventions not in offered.conventions:
        yield _Lack(needs.conventions, lambda: trial.open(_VOCAB_SIZE, conventions=needs.conventions))
    if offered.max_vocab_size is not None and needs.vocab_size > offered.max_vocab_size:
        yield _Lack("vocab_size", lambda: trial.open(needs.vocab_size, max_requests=1))
    if offered.max_rows is not None and needs.rows > offered.max_rows:
        yield _Lack("rows", lambda: prepared(needs.rows))

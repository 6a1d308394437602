"""Checks that what a backend declares unsupported really is refused, and by name."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from sampling_core import Request, Sampler, SamplingParams, ThinkingMarkers, Unsupported

from ..cases._case import Needs, Trial, offers
from ..cases._inputs import as_logits, ids_of
from ..spec.mismatch import Mismatch

_VOCAB_SIZE = 2

# The smallest use of each feature that a case's `Needs` can name. A new feature gets its line here.
_USES: dict[str, Callable[[Trial], object]] = {
    "capture": lambda trial: _call(trial, Sampler.capture),
    "bitmask": lambda trial: _call(trial, Sampler.step, masked=True),
    "bad_words": lambda trial: _admit(trial, bad_words=[[1]]),
    "logprobs": lambda trial: _admit(trial, logprobs=0),
    "device_rows": lambda trial: _call_slots(trial, "step", rows=ids_of([0])),
    "positions": lambda trial: _call_slots(trial, "step", rows=[0], positions=ids_of([0])),
    "min_tokens_yields": lambda trial: trial.open(_VOCAB_SIZE, min_tokens_yields=True),
    "ordered_history": lambda trial: _admit(trial, no_repeat_ngram_size=2),
    "thinking": lambda trial: trial.open(_VOCAB_SIZE, thinking=ThinkingMarkers([0], [1])),
    "verify_packed": lambda trial: _verify_packed(trial),
    "trees": lambda trial: _verify_packed(trial, parents=ids_of([-1])),
    "draft_probs": lambda trial: _call_slots(
        trial, "propose", rows=[0], probs_out=torch.zeros(1, _VOCAB_SIZE)
    ),
    "draw": lambda trial: _call_slots(trial, "draw", seeds=torch.tensor([0]), positions=ids_of([0])),
    "kept": lambda trial: _call(trial, Sampler.kept),
    "score": lambda trial: _call_slots(trial, "score", tokens=ids_of([0])),
}


def checked_refusals(needs: Needs, trial: Trial) -> list[str]:
    """The backend's refusal of each need that it does not offer. Raises `Mismatch` if it gives none."""
    refusals = []
    for name, attempt in _unmet(needs, trial):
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


def _unmet(needs: Needs, trial: Trial) -> Iterator[tuple[str, Callable[[], object]]]:
    """For each need that the backend does not meet: a word that its refusal must hold, and a use of it."""
    offered = trial.capabilities
    for feature in needs.features:
        # Looked up first, so that a missing line shows on every backend, and not only on an older one.
        use = _USES[feature]
        if not offers(offered, feature):
            yield feature, partial(use, trial)
    if needs.logit_dtype is not None and needs.logit_dtype not in offered.logit_dtypes:
        yield needs.logit_dtype, lambda: _call(trial, Sampler.step, needs.logit_dtype)
    if needs.conventions not in offered.conventions:
        yield needs.conventions, lambda: trial.open(_VOCAB_SIZE, conventions=needs.conventions)
    if offered.max_vocab_size is not None and needs.vocab_size > offered.max_vocab_size:
        yield "vocab_size", lambda: trial.open(needs.vocab_size, max_requests=1)
    if offered.max_rows is not None and needs.rows > offered.max_rows:
        yield "rows", lambda: _admit(trial, needs.rows)


def _admit(trial: Trial, rows: int = 1, **params: Any) -> Sampler:
    sampler = trial.open(_VOCAB_SIZE, max_requests=rows).sampler
    sampler.prepare_step([Request(row, SamplingParams(**params), [0]) for row in range(rows)])
    return sampler


def _call_slots(trial: Trial, method: str, **arguments: Any) -> None:
    """Call one of `SlotSampler`'s methods on one row of logits."""
    shadow = trial.open_slots(_VOCAB_SIZE, 1)
    shadow.admit(0, SamplingParams())
    shadow.prepare_step()
    getattr(shadow, method)(as_logits(trial, [[0] * _VOCAB_SIZE]), **arguments)


def _verify_packed(trial: Trial, **more: Any) -> None:
    chain = {"inputs": ids_of([0]), "offsets": ids_of([0, 1]), "max_length": 1}
    _call_slots(trial, "verify_packed", rows=[0], **chain, **more)


def _call(
    trial: Trial, method: Callable[..., object], dtype: str | None = None, masked: bool = False
) -> None:
    """Call one of `Sampler`'s methods on one row of logits."""
    sampler = _admit(trial)
    logits = torch.zeros(1, _VOCAB_SIZE, dtype=getattr(torch, dtype or trial.capabilities.logit_dtypes[0]))
    bitmask = sampler.from_torch(torch.ones(1, 1, dtype=torch.int32)) if masked else None
    method(sampler, sampler.from_torch(logits), bitmask)

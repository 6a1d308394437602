"""Seeded streams that must never change. They are in golden.json, which docs/anchors.md describes."""

import json
from dataclasses import dataclass
from functools import partial
from importlib import resources
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sampling_core import Request, SamplingParams

from ..spec.mismatch import require_equal
from ._case import Case, Needs, Trial

FORMAT_VERSION = 1
_PRIME = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Stream:
    name: str
    logits_key: int
    params: SamplingParams
    prompt: list[int]
    output: list[int]
    """What it had generated before it was admitted."""
    seed_in_use: int
    tokens: list[int]


@dataclass(frozen=True, kw_only=True)
class Batch:
    name: str
    clauses: tuple[str, ...]
    vocab_size: int
    conventions: str
    salt_duplicate_seeds: bool
    quick_rows: int
    quick_steps: int
    streams: list[Stream]


def golden_logits(key: int, step: int, vocab_size: int) -> NDArray[np.float32]:
    """Eighths from -6 to under 16, which every logit type holds exactly. The streams depend on this.

    A stream keeps its few leading tokens from step to step, so that they recur and penalties matter.
    """
    tokens = np.arange(vocab_size, dtype=np.int64)
    lasting, passing = _scrambled(key, 0, tokens), _scrambled(key, step + 1, tokens)
    leads = lasting // 97 % (vocab_size // 16 + 1) == 0
    eighths = np.where(leads, 64 + lasting % 49, lasting % 97 - 48) + passing % 16
    return (eighths / 8).astype(np.float32)


def golden_text() -> str:
    return resources.files(__package__).joinpath("golden.json").read_text(encoding="ascii")


def golden_batches() -> list[Batch]:
    document = json.loads(golden_text())
    if document["format_version"] != FORMAT_VERSION:
        raise ValueError(f"golden.json has format {document['format_version']}, not {FORMAT_VERSION}")
    return [
        Batch(**batch | {"clauses": tuple(batch["clauses"]), "streams": list(map(_stream, batch["streams"]))})
        for batch in document["batches"]
    ]


def _scrambled(key: int, draw: int, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    state = (key * 1_000_003 + draw * 998_244_353 + tokens * 1_103_515_245) % _PRIME
    for _ in range(3):
        state = (state * state + 12_345) % _PRIME
    return state


def _stream(entry: dict[str, Any]) -> Stream:
    # Seeds are text because many JSON readers round integers past 2^53.
    params = SamplingParams(**entry["params"], seed=int(entry["seed"]))
    return Stream(
        name=entry["name"],
        logits_key=entry["logits_key"],
        params=params.fork(entry["fork"] + 1)[-1],
        prompt=entry["prompt"],
        output=entry["output"],
        seed_in_use=int(entry["seed_in_use"]),
        tokens=entry["tokens"],
    )


def _replay(batch: Batch, trial: Trial) -> None:
    quick = trial.profile == "quick"
    streams = batch.streams[: batch.quick_rows] if quick else batch.streams
    steps = batch.quick_steps if quick else len(streams[0].tokens)
    dtype = getattr(torch, trial.capabilities.logit_dtypes[0])
    shadow = trial.open(
        batch.vocab_size,
        len(streams),
        conventions=batch.conventions,
        salt_duplicate_seeds=batch.salt_duplicate_seeds,
        exact=True,
    )
    shadow.prepare_step(Request(each.name, each.params, each.prompt, each.output) for each in streams)
    for stream in streams:
        seed = shadow.sampler.seed_of(stream.name)
        require_equal("4.5", f"seed of golden stream {stream.name!r}", seed, stream.seed_in_use)
    for step in range(steps):
        logits = np.stack([golden_logits(stream.logits_key, step, batch.vocab_size) for stream in streams])
        tokens = shadow.step(torch.from_numpy(logits).to(dtype)).tokens.tolist()
        for stream, token in zip(streams, tokens, strict=True):
            require_equal("4.5", f"token {step} of golden stream {stream.name!r}", token, stream.tokens[step])


CASES = [
    Case(
        name=f"golden/{batch.name}",
        clauses=batch.clauses,
        run=partial(_replay, batch),
        needs=Needs(
            features=("bad_words",) if any(stream.params.bad_words for stream in batch.streams) else (),
            conventions=batch.conventions,
            vocab_size=batch.vocab_size,
            rows=len(batch.streams),
        ),
        profile="quick" if batch.quick_steps else "full",
    )
    for batch in golden_batches()
]

"""Whole requests for the cases that follow them through several steps."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch

from sampling_core import Request, SamplingParams

from ..spec.shadow import ShadowedSampler, ShadowedSlotSampler
from ._case import offers
from ._inputs import INF, Float32s

GivenHistory = tuple[SamplingParams, Sequence[int], Sequence[int]]
"""A request's parameters, prompt and output."""

PENALTIES: dict[str, Any] = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3}


def seeded(seeds: Sequence[int | None], **params: Any) -> list[Request]:
    return [Request(row, SamplingParams(seed=seed, **params)) for row, seed in enumerate(seeds)]


def decode(
    shadow: ShadowedSampler, requests: Sequence[Request | None], logits: torch.Tensor, steps: int
) -> list[list[int]]:
    """Each row's tokens, from a fresh start and with the same logits at every step."""
    shadow.release_all()
    shadow.prepare_step(requests)
    streams: list[list[int]] = torch.stack([shadow.step(logits).tokens for _ in range(steps)], 1).tolist()
    return streams


def admit(shadow: ShadowedSlotSampler, requests: Iterable[Request]) -> None:
    """Admit each request to the slot that is its id, and send them all."""
    for request in requests:
        shadow.admit(cast(int, request.id), request.params, request.prompt, request.output)
    shadow.prepare_step()


def admit_from_table(
    shadow: ShadowedSlotSampler, histories: Sequence[GivenHistory], dtype: torch.dtype, stride: int = 1
) -> None:
    """Slot i gets history i, as two views of an engine's table. Token 0 fills the rest of the table."""
    longest = max(len(prompt) + len(output) for _, prompt, output in histories)
    whole = torch.zeros(len(histories), (longest + 2) * stride, dtype=dtype)
    for line, (_, prompt, output) in zip(whole[:, stride::stride], histories, strict=True):
        line[: len(prompt) + len(output)] = torch.tensor([*prompt, *output], dtype=dtype)
    if offers(shadow.sampler.capabilities, "device_counts"):
        whole = shadow.sampler.from_torch(whole)
    for slot, (params, prompt, output) in enumerate(histories):
        line = whole[slot, stride::stride]
        shadow.admit(slot, params, line[: len(prompt)], line[len(prompt) :][: len(output)])
    shadow.prepare_step()
    # The table is the engine's again.
    whole.fill_(1)


def assorted_requests(logits: Float32s, seed: int, **common: Any) -> list[Request]:
    """A request for each row. Together they use every parameter that needs no feature of a backend.

    Histories and bans hold the row's best tokens, so that they matter.
    """
    requests = []
    for row, values in enumerate(logits):
        best = np.resize(np.argsort(-values, kind="stable"), 4).tolist()
        kinds = _kinds(best)
        params = SamplingParams(seed=(seed + row) % 2**63, **kinds[row % len(kinds)], **common)
        requests.append(Request(row, params, prompt=best[:2], output=[best[2], best[0], best[0]]))
    return requests


def _kinds(best: list[int]) -> list[dict[str, Any]]:
    return [
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9, **PENALTIES},
        {},
        {"temperature": 0, **PENALTIES},
        {"temperature": 0.7, "top_p": 0.95},
        {"temperature": 1.5, "min_p": 0.05, "logit_bias": {best[3]: 2.5, best[0]: -INF}},
        {"top_k": 5, "min_tokens": 4, "stop_token_ids": best[:2]},
        {"temperature": 2, "allowed_token_ids": best[1:], "frequency_penalty": -0.5},
        {"temperature": 1.2, "top_k": 1000, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 0.8},
    ]

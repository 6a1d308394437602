"""The rows and requests that benchmarks sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sampling_core import Request, SamplingParams, ThinkingMarkers

from .recording import LIKELY_TOKENS, Recording

TEMPERATURE = 0.8
PENALTIES = {"repetition_penalty": 1.125, "frequency_penalty": 0.125, "presence_penalty": 0.25}
PROMPT_LENGTH = 200
"""So many tokens of a recorded history are the prompt, and the rest are the output."""
_LIKELY_IN_HISTORY = 32
_PHRASE_LENGTH, _PHRASE_COPIES = 8, 4


@dataclass(frozen=True)
class Mode:
    """One kind of request on one kind of logits. docs/performance.md describes each mode."""

    params: Mapping[str, Any] | None = field(default_factory=dict)
    """Fields of SamplingParams, or None for a mix in which each row has its own."""
    logits: str = "peaked"
    """One of "peaked", "flat", "equal" and "real"."""
    history: int = 512
    text: str = "random"
    """What the history holds: "random" ids, "phrases" that repeat, "one token" throughout, or the
    "real" text that came before the row."""
    call: str = "step"
    """What is timed: "step", "propose" or "score". With drafts, `verify` takes the place of `step`."""
    sizes: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of the sampler."""
    allowed: float | None = None
    """What a bitmask allows: a share of the vocabulary, or from 1 up a number of tokens."""
    drafts: int = 0
    row_multiple: int = 1
    """The batch has this many times the rows that were asked for, to compare a step with `verify`."""

    def changed(self, **params: Any) -> "Mode":
        return replace(self, params={**(self.params or {}), **params})

    @property
    def can_be_captured(self) -> bool:
        return self.call == "step" and not self.drafts


# A step would append a token that the next replay's logits do not follow from, so these time `propose`.
_TEXT = Mode({"temperature": 1.0}, logits="real", text="real", call="propose")
_PENALIZED_TEXT = _TEXT.changed(repetition_penalty=1.1, frequency_penalty=0.2, presence_penalty=0.3)
TEXT_MODES = {
    "text-full": _PENALIZED_TEXT.changed(temperature=0.8, top_k=50, top_p=0.9),
    "text-greedy+penalties": _PENALIZED_TEXT.changed(temperature=0),
    "text-temperature+penalties": _PENALIZED_TEXT,
    "text-top-p": _TEXT.changed(top_p=0.95),
    "text-top-p+penalties": _PENALIZED_TEXT.changed(top_p=0.95),
    "text-logprob": _TEXT.changed(logprobs=0),
}
_FULL = Mode({"top_k": 50, "top_p": 0.9, **PENALTIES})
_TOP_P = Mode({"top_p": 0.9})
_PHRASES = replace(_FULL, history=2048, text="phrases")
_DRY = {"dry_multiplier": 0.8, "dry_breaker_ids": tuple(range(40, 60))}
_FULL_DRY = _PHRASES.changed(**_DRY)
_LONG_DRY = replace(_FULL_DRY, history=32_768, sizes={"history_window": 32_768})
_THINKING = replace(_PHRASES, sizes={"thinking": ThinkingMarkers([61], [62], [63, 62])})
COMMON_MODES = {
    "full": _FULL,
    "top-k+top-p": Mode({"top_k": 50, "top_p": 0.9}),
    "top-p": _TOP_P,
    "top-p-flat": replace(_TOP_P, logits="flat"),
    "min-p": Mode({"min_p": 0.05}),
    "temperature": Mode(),
    "greedy": Mode({"temperature": 0}),
}
MODES = {
    **TEXT_MODES,
    "text-score": replace(_TEXT, call="score"),
    **COMMON_MODES,
    "top-p-real": replace(_TOP_P, logits="real"),
    "full-real": replace(_FULL, logits="real"),
    "mixed": Mode(None),
    "full+bitmask": replace(_FULL, allowed=0.5),
    "full+logprobs": _FULL.changed(logprobs=5),
    "k-1000": _FULL.changed(top_k=1000),
    "history-8192": replace(_FULL, history=8192),
    "ten-allowed": replace(_FULL, allowed=10),
    "all-equal": replace(_FULL, logits="equal"),
    "top-p-equal": replace(_TOP_P, logits="equal"),
    "tiny-top-p-flat": Mode({"top_p": 0.02}, "flat"),
    "k-20000-flat": replace(_FULL.changed(top_k=20_000), logits="flat"),
    "verify": replace(_FULL, drafts=4),
    "full-5-rows-each": replace(_FULL, row_multiple=5),
    "full+dry": _FULL_DRY,
    "full+ngram": _PHRASES.changed(no_repeat_ngram_size=3),
    "full+budget": _THINKING.changed(thinking_token_budget=4096),
    "dry-32768": _LONG_DRY,
    "dry-one-token": replace(_FULL_DRY, text="one token"),
    "min-p+dry": replace(_PHRASES, params={"min_p": 0.05, **_DRY}),
}


@dataclass
class Batch:
    logits: torch.Tensor
    """bfloat16 `[rows, vocab_size]`, or with drafts `[rows, drafts + 1, vocab_size]`."""
    requests: list[Request]
    bitmask: torch.Tensor | None = None
    drafts: torch.Tensor | None = None
    mode: Mode = field(default_factory=Mode)
    scored: torch.Tensor | None = None
    """The token of each row that `score` is asked about."""

    def part(self, rows: slice) -> "Batch":
        optional = self.bitmask, self.drafts, self.scored
        bitmask, drafts, scored = (None if each is None else _as_if_new(each[rows]) for each in optional)
        return Batch(_as_if_new(self.logits[rows]), self.requests[rows], bitmask, drafts, self.mode, scored)

    def params_to_draw(self) -> dict[str, torch.Tensor]:
        """The seeds, positions and filters of the batch's next step, as `draw` takes them on any backend."""

        def column(name: str, dtype: torch.dtype) -> torch.Tensor:
            values = [getattr(request.params, name) for request in self.requests]
            return torch.tensor(values, dtype=dtype, device=self.logits.device)

        top_ks = column("top_k", torch.int32)
        return {
            "seeds": column("seed", torch.int64)[:, None].view(torch.int32),
            "positions": top_ks.new_tensor([len(request.output) - 1 for request in self.requests]),
            "top_k": top_ks,
            **{name: column(name, torch.float32) for name in ("temperature", "top_p", "min_p")},
        }


def make_batch(
    mode: Mode, rows: int, vocab_size: int, device: torch.device, recorded: Recording | None = None
) -> Batch:
    """The same arguments always give the same batch. Real logits cycle through the `recorded` rows."""
    if mode.text == "real":
        if recorded is None:
            raise ValueError("a mode with real text needs a recording")
        return _batch_of_text(mode, rows, vocab_size, recorded.to(device))
    random = _Random(device)
    positions = mode.drafts + 1
    logits, likely = _logits(mode.logits, rows * positions, vocab_size, random, recorded)
    history = random.integers(vocab_size, rows, mode.history)
    # Some of the history is among the likely tokens, so that the penalties matter.
    history[:, :_LIKELY_IN_HISTORY] = likely[::positions].gather(
        1, random.integers(LIKELY_TOKENS, rows, _LIKELY_IN_HISTORY)
    )
    if mode.text == "phrases":
        history = _with_phrases(history, likely[::positions], vocab_size, random)
    elif mode.text == "one token":
        history[:] = likely[::positions, :1]
    if markers := mode.sizes.get("thinking"):
        # The thought opens with the history, and is never closed.
        history[torch.isin(history, history.new_tensor(markers.start + markers.end))] = 0
        history[:, : len(markers.start)] = history.new_tensor(markers.start)
    requests = [
        Request(row, SamplingParams(**_params(mode, row), seed=row), output=output)
        for row, output in enumerate(history.cpu().numpy())
    ]
    batch = Batch(logits, requests, mode=mode)
    if mode.allowed is not None:
        batch.bitmask = _bitmask(mode.allowed, rows, vocab_size, random)
    if mode.drafts:
        batch.logits = logits.view(rows, positions, vocab_size)
        batch.drafts = batch.logits[:, :-1].argmax(2)
    return batch


def _as_if_new(part: torch.Tensor) -> torch.Tensor:
    """An engine's tensors are dense and start on a 16-byte boundary. Others may take other kernels."""
    is_alike = part.data_ptr() % 16 == 0 and part.stride(0) == math.prod(part.shape[1:])
    return part if is_alike else part.clone(memory_format=torch.contiguous_format)


def _batch_of_text(mode: Mode, rows: int, vocab_size: int, recorded: Recording) -> Batch:
    logits, histories = recorded.at_vocabulary(recorded.spread(rows), vocab_size)
    requests = [
        Request(row, SamplingParams(**_params(mode, row), seed=row), ids[:PROMPT_LENGTH], ids[PROMPT_LENGTH:])
        for row, ids in enumerate(histories)
    ]
    batch = Batch(logits, requests, mode=mode)
    if mode.call == "score":
        # These are the tokens of a rollout, which a trainer would score.
        batch.scored = _Random(logits.device).drawn(logits)
    return batch


class _Random:
    def __init__(self, device: torch.device) -> None:
        self._options: dict[str, Any] = {
            "device": device,
            "generator": torch.Generator(device).manual_seed(0),
        }
        self.device = device

    def integers(self, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(end, shape, **self._options)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, **self._options)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, **self._options)

    def drawn(self, logits: torch.Tensor) -> torch.Tensor:
        odds = logits.softmax(1, dtype=torch.float32).nan_to_num_(1.0)
        return torch.multinomial(odds, 1, generator=self._options["generator"])[:, 0]

    def distinct_ids(self, rows: int, count: int, vocab_size: int) -> torch.Tensor:
        spread = torch.randperm(vocab_size, **self._options)[:count]
        return (self.integers(vocab_size, rows, 1) + spread) % vocab_size


def _logits(
    kind: str, rows: int, vocab_size: int, random: _Random, recorded: Recording | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits, and the ids of each row's likely tokens. Flat and equal rows get random ids instead."""
    if recorded is not None and kind == "real":
        real = recorded.to(random.device).logits
        chosen = torch.arange(rows, device=random.device) % len(real)
        return real[chosen], real.topk(LIKELY_TOKENS).indices[chosen]
    likely = random.distinct_ids(rows, LIKELY_TOKENS, vocab_size)
    if kind == "equal":
        return torch.zeros(rows, vocab_size, dtype=torch.bfloat16, device=random.device), likely
    if kind == "flat":
        return random.normal(rows, vocab_size).bfloat16(), likely
    # The best token has a probability of 0.2 to 0.9. The other likely tokens share four fifths of what is
    # left, by a power law, and the bulk has the last fifth.
    bulk, best = random.normal(rows, vocab_size).mul_(2), 0.2 + 0.7 * random.uniform(rows, 1)
    shares = torch.arange(2, LIKELY_TOKENS + 1, device=random.device) ** -1.5
    odds = torch.cat([best, 0.8 * (1 - best) * shares / shares.sum()], dim=1) / (0.2 * (1 - best))
    return bulk.scatter_(1, likely, odds.log() + bulk.logsumexp(1, keepdim=True)).bfloat16(), likely


def _with_phrases(
    history: torch.Tensor, likely: torch.Tensor, vocab_size: int, random: _Random
) -> torch.Tensor:
    """Ids that follow Zipf's law, as words do. The last few stand earlier too, before likely ids."""
    rows, length = history.shape
    text = (vocab_size ** random.uniform(rows, length)).long() - 1
    text[:, :_LIKELY_IN_HISTORY] = history[:, :_LIKELY_IN_HISTORY]
    for copy in range(_PHRASE_COPIES):
        end = (copy + 1) * length // (_PHRASE_COPIES + 1)
        text[:, end - _PHRASE_LENGTH : end], text[:, end] = text[:, -_PHRASE_LENGTH:], likely[:, copy]
    return text


def _params(mode: Mode, row: int) -> dict[str, Any]:
    if mode.params is not None:
        return {"temperature": TEMPERATURE, **mode.params}
    kinds: list[dict[str, Any]] = [
        {"top_k": 20 + row % 61, "top_p": 0.95, **PENALTIES},
        {"top_p": 0.8 + row % 16 / 100},
        {"temperature": 0},
        {"min_p": 0.02 + row % 9 / 100},
        {"top_p": 0.95, "presence_penalty": 0.5},
        {},
        {"top_k": 40, "logprobs": 1 + row % 5},
        {"top_k": 50, "logit_bias": {row % LIKELY_TOKENS: 2.0}, "min_tokens": 1000, "stop_token_ids": [2]},
    ]
    return {"temperature": 0.6 + row % 51 / 100, **kinds[row % len(kinds)]}


def _bitmask(allowed: float, rows: int, vocab_size: int, random: _Random) -> torch.Tensor:
    words = math.ceil(vocab_size / 32)
    if allowed < 1:
        bits = random.uniform(rows, 32 * words) < allowed
    else:
        bits = torch.zeros(rows, 32 * words, dtype=torch.bool, device=random.device)
        bits.scatter_(1, random.distinct_ids(rows, int(allowed), vocab_size), True)
    places = torch.arange(32, dtype=torch.int32, device=random.device)
    return (bits.view(rows, words, 32).int() << places).sum(2, dtype=torch.int32)

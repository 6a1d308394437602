"""What a caller asks for: sampling parameters and requests (specification, section 1)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _checks
from ._checks import TokenIds
from ._errors import InvalidParams, invalid
from ._request_body import read_request_body

_REAL_FIELDS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a finite number >= 0", lambda x: 0 <= x < math.inf),
    "top_p": ("a number from 0 to 1", lambda x: 0 <= x <= 1),
    "min_p": ("a number from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": ("a finite number > 0", lambda x: 0 < x < math.inf),
    "frequency_penalty": ("a finite number", math.isfinite),
    "presence_penalty": ("a finite number", math.isfinite),
}


class _FrozenBias(Mapping[int, float]):
    """A read-only mapping that, unlike MappingProxyType, can be hashed and pickled."""

    def __init__(self, values: dict[int, float]) -> None:
        self._values = values

    def __getitem__(self, token: int) -> float:
        return self._values[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request samples. Checked when built; token ids meet the vocabulary at admission.

    Lists are copied into tuples, so later changes to the caller's own have no effect.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[Any, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[Sequence[int]] | None = None
    min_tokens: int = 0
    stop_token_ids: Sequence[int] | None = None
    logprobs: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            name: _checks.real(name, getattr(self, name), accepted, holds)
            for name, (accepted, holds) in _REAL_FIELDS.items()
        }
        checked["top_k"] = _checks.integer(
            "top_k", self.top_k, -1, accepted="a positive integer, or 0 or -1 for off"
        )
        checked["min_tokens"] = _checks.integer("min_tokens", self.min_tokens, 0)
        for name, check in _OPTIONAL_FIELDS.items():
            if getattr(self, name) is not None:
                checked[name] = check(getattr(self, name))
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.min_tokens and not self.stop_token_ids:
            raise InvalidParams(f"min_tokens={self.min_tokens} needs stop_token_ids to hold back")

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> SamplingParams:
        """Read an OpenAI or vLLM request body, or a generation_config.json.

        Nulls and keys that have nothing to do with sampling are passed over. A sampling option that
        the library lacks raises `Unsupported`, and a misspelt one `InvalidParams`.
        """
        return cls(**read_request_body(body, [field.name for field in dataclasses.fields(cls)]))

    def fork(self, n: int) -> list[SamplingParams]:
        """Parameters for `n` completions of one prompt: seed + i each, or all unseeded."""
        count = _checks.integer("n", n, 1)
        seed = fixed_seed(self)
        if seed is None:
            return [self] * count
        return [self, *(dataclasses.replace(self, seed=(seed + i) % 2**64) for i in range(1, count))]


@dataclass(frozen=True, eq=False)
class Request:
    """One row of a batch. `prompt` and `output` are read when `id` is first seen, and may be left out later."""

    id: Hashable
    params: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    prompt: TokenIds = ()
    output: TokenIds = ()


def fixed_seed(params: SamplingParams) -> int | None:
    """The 64-bit seed that `params` asks for, or None if it is left to the OS."""
    return None if params.seed is None or params.seed == -1 else params.seed % 2**64


def _logit_bias(value: object) -> _FrozenBias:
    if not isinstance(value, Mapping):
        raise invalid("logit_bias", value, "a mapping from token id to bias")
    biases: dict[int, float] = {}
    for key, bias in value.items():
        is_digits = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20
        token = _checks.token_id("a key of logit_bias", int(key) if is_digits else key)
        if token in biases:
            raise InvalidParams(f"logit_bias names token {token} twice")
        biases[token] = _checks.real(
            f"logit_bias[{token}]", bias, "a finite number or -inf", lambda x: x < math.inf
        )
    return _FrozenBias(biases)


def _some_tokens(field: str, value: object) -> tuple[int, ...]:
    tokens = _checks.token_tuple(field, value)
    if not tokens:
        raise invalid(field, value, "a non-empty list of token ids")
    return tokens


def _bad_words(value: object) -> tuple[tuple[int, ...], ...]:
    words = _checks.items("bad_words", value, "a list of lists of token ids")
    return tuple(_some_tokens(f"bad_words[{index}]", word) for index, word in enumerate(words))


_OPTIONAL_FIELDS: dict[str, Callable[[object], object]] = {
    "logit_bias": _logit_bias,
    "allowed_token_ids": lambda value: _some_tokens("allowed_token_ids", value),
    "bad_words": _bad_words,
    "stop_token_ids": lambda value: _checks.token_tuple("stop_token_ids", value),
    "logprobs": lambda value: _checks.integer("logprobs", value, 0),
    "seed": lambda value: _checks.integer("seed", value, -(2**63), 2**64 - 1, "an integer in [-2^63, 2^64)"),
}

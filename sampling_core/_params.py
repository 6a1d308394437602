"""What a caller asks for: sampling parameters and requests (specification, section 1)."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _checks
from ._checks import TokenIds
from ._errors import InvalidParams, invalid
from ._fields import one_per_row, split_fields
from ._request_body import read_request_body

_REAL_FIELDS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a finite number >= 0", lambda x: 0 <= x < math.inf),
    "top_p": ("a number from 0 to 1", lambda x: 0 <= x <= 1),
    "min_p": ("a number from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": ("a finite number > 0", lambda x: 0 < x < math.inf),
    "frequency_penalty": ("a finite number", math.isfinite),
    "presence_penalty": ("a finite number", math.isfinite),
}


class _FrozenBias(dict[int, float]):
    """A read-only dict. Unlike MappingProxyType, it can be hashed, pickled and written as JSON."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("logit_bias is read-only: make new parameters with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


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
            raise InvalidParams(f"min_tokens={self.min_tokens} needs stop_token_ids, such as the EOS token's")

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
        forks = [self]
        for offset in range(1, count):
            # dataclasses.replace would check a vocabulary-sized list again for each one.
            forks.append(copy.copy(self))
            object.__setattr__(forks[-1], "seed", (seed + offset) % 2**64)
        return forks


FIELD_NAMES = tuple(field.name for field in dataclasses.fields(SamplingParams))


@dataclass(frozen=True, eq=False)
class Request:
    """One row of a batch. `prompt` and `output` are read at admission, and may be left out afterwards."""

    id: Hashable
    params: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    prompt: TokenIds = ()
    output: TokenIds = ()

    @staticmethod
    def from_fields(
        ids: Sequence[Hashable | None],
        prompts: Sequence[TokenIds | None] | None = None,
        outputs: Sequence[TokenIds | None] | None = None,
        **fields: Any,
    ) -> list[Request | None]:
        """A batch, from parameters that are held as one list for each field. An id of None is an idle row.

        A field that is no such list reaches every active row, but a seed only the first. None is the default.
        """
        row_ids = one_per_row("ids", ids.tolist() if hasattr(ids, "tolist") else ids, None)
        histories = [
            [None] * len(row_ids) if given is None else one_per_row(name, given, len(row_ids))
            for name, given in (("prompts", prompts), ("outputs", outputs))
        ]
        arguments = split_fields(fields, [each is not None for each in row_ids], FIELD_NAMES)
        batch: list[Request | None] = []
        for row, (request_id, own, *history) in enumerate(zip(row_ids, arguments, *histories, strict=True)):
            try:
                tokens = [() if each is None else each for each in history]
                batch.append(
                    None if request_id is None else Request(request_id, SamplingParams(**own), *tokens)
                )
            except InvalidParams as error:
                raise InvalidParams(f"row {row}: {error}") from None
        return batch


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
        # The plain case skips the full check, which is slow for a whole vocabulary.
        if type(bias) is not float or not bias < 1e38:
            bias = _checks.real(f"logit_bias[{token}]", bias, "a finite number or -inf", _below_infinity)
        biases[token] = bias
    return _FrozenBias(biases)


def _below_infinity(number: float) -> bool:
    return number < math.inf


_OPTIONAL_FIELDS: dict[str, Callable[[object], object]] = {
    "logit_bias": _logit_bias,
    "allowed_token_ids": lambda value: _checks.some_tokens("allowed_token_ids", value),
    "bad_words": lambda value: _checks.token_sequences("bad_words", value),
    "stop_token_ids": lambda value: _checks.token_tuple("stop_token_ids", value),
    "logprobs": lambda value: _checks.integer("logprobs", value, 0),
    "seed": lambda value: _checks.integer("seed", value, -(2**63), 2**64 - 1, "an integer in [-2^63, 2^64)"),
}

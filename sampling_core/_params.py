"""What a caller asks for: sampling parameters and requests (specification, section 1)."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ._errors import InvalidParams, invalid
from ._requests import checks
from ._requests.body import read_request_body
from ._requests.checks import TokenIds
from ._requests.fields import one_per_row, split_fields
from ._requests.model_facts import ModelFacts


class _FrozenBias(dict[int, float]):
    """A read-only dict. Unlike MappingProxyType, it can be hashed, pickled and written as JSON."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("logit_bias is read-only: make new parameters with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


_ORDERED_HISTORY = {"feature": "ordered_history"}
# These fields do nothing until another one switches their stage on, so every backend may take them.
_INERT = {"feature": None}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request samples. Checked when built; token ids are checked against the vocabulary at admission.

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
    dry_multiplier: float = dataclasses.field(default=0.0, metadata=_ORDERED_HISTORY)
    dry_base: float = dataclasses.field(default=1.75, metadata=_INERT)
    dry_allowed_length: int = dataclasses.field(default=2, metadata=_INERT)
    dry_breaker_ids: Sequence[int] | None = dataclasses.field(default=None, metadata=_INERT)
    dry_window: int | None = dataclasses.field(default=None, metadata=_INERT)
    no_repeat_ngram_size: int = dataclasses.field(default=0, metadata=_ORDERED_HISTORY)
    no_repeat_ngram_exempt_ids: Sequence[int] | None = dataclasses.field(default=None, metadata=_INERT)
    no_repeat_ngram_window: int | None = dataclasses.field(default=None, metadata=_INERT)
    thinking_token_budget: int | None = dataclasses.field(default=None, metadata={"feature": "thinking"})

    def __post_init__(self) -> None:
        # Most fields have their defaults, and a server builds these at every admission.
        self._take(
            {
                name: _checked(name, value)
                for name, default in _DEFAULTS.items()
                if (value := getattr(self, name)) is not default
                and (type(value) is not type(default) or value != default)
            }
        )

    def _take(self, checked: Mapping[str, object]) -> SamplingParams:
        """Sets fields whose values are checked already, on parameters that no caller holds yet."""
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        checks.stops_for_min_tokens("min_tokens", self.min_tokens, self.stop_token_ids)
        return self

    @classmethod
    def from_dict(
        cls,
        body: Mapping[str, Any],
        *,
        context_length: int | None = None,
        token_texts: Sequence[str] | None = None,
    ) -> SamplingParams:
        """Read an engine's request body, or a generation_config.json (docs/request-bodies.md).

        Nulls and keys that have nothing to do with sampling are passed over. A sampling option that
        the library lacks raises `Unsupported`, and a misspelt one `InvalidParams`.

        A window over the whole history needs `context_length`, the most tokens that prompt and output can
        come to. DRY's breakers as text need `token_texts`, the text of each token id in turn.
        """
        if context_length is not None:
            context_length = checks.integer("context_length", context_length, 1)
        if isinstance(token_texts, str) or not isinstance(token_texts, Sequence | None):
            raise invalid("token_texts", token_texts, "a list with the text of each token id")
        fields = tuple(field.name for field in dataclasses.fields(cls))
        return cls(**read_request_body(body, fields, ModelFacts(context_length, token_texts)))

    def fork(self, n: int) -> list[SamplingParams]:
        """Parameters for `n` completions of one prompt: seed + i each, or all unseeded."""
        count = checks.integer("n", n, 1)
        seed = fixed_seed(self.seed)
        if seed is None:
            return [self] * count
        # dataclasses.replace would check a vocabulary-sized list again for each one.
        return [self, *(copy.copy(self)._take({"seed": (seed + i) % 2**64}) for i in range(1, count))]


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(SamplingParams)}
FIELD_NAMES = tuple(_DEFAULTS)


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
        defaults = SamplingParams()
        # A value that rows share is checked and copied once, or a long list would cost its length in each.
        checked: dict[tuple[str, int], object] = {}

        def params_of(own: Mapping[str, object]) -> SamplingParams:
            for name, value in own.items():
                if (name, id(value)) not in checked:
                    checked[name, id(value)] = _checked(name, value)
            return copy.copy(defaults)._take({name: checked[name, id(value)] for name, value in own.items()})

        batch: list[Request | None] = []
        for row, (request_id, own, *history) in enumerate(zip(row_ids, arguments, *histories, strict=True)):
            try:
                tokens = [() if each is None else each for each in history]
                batch.append(None if request_id is None else Request(request_id, params_of(own), *tokens))
            except InvalidParams as error:
                raise InvalidParams(f"row {row}: {error}") from None
        return batch


def require_params(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise invalid("params", params, "a SamplingParams (SamplingParams.from_dict reads a dict)")
    return params


def fixed_seed(seed: int | None) -> int | None:
    """The 64-bit seed that a request asks for, or None if it is left to the OS."""
    return None if seed is None or seed == -1 else seed % 2**64


def _checked(name: str, value: object) -> object:
    """A field's value as SamplingParams keeps it. None passes where it is the default."""
    if value is None and getattr(SamplingParams, name) is None:
        return None
    checked = checks.FIELDS[name](name, value)
    return _FrozenBias(checked) if isinstance(checked, dict) else checked

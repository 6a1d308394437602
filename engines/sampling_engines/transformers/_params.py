"""Reads `custom_generate`'s `sampling_params` into the options that each row overrides in the config."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sampling_core import InvalidParams, SamplingParams, Unsupported

RowParams = SamplingParams | Mapping[str, Any]
_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]


@dataclasses.dataclass(frozen=True)
class Row:
    params: SamplingParams
    given: frozenset[str]
    """The options that `params` decides for this row, in place of the generation config."""
    stop_ids: tuple[int, ...]
    """The tokens that end this row, besides the config's end tokens."""


def read_rows(given: object, config: Any, rows: int) -> list[Row]:
    ends = end_ids(config)
    if given is None or isinstance(given, SamplingParams | Mapping):
        return _read(given, ends, rows)
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise _wrong_type("sampling_params", given, "a SamplingParams, a dict, or a list of them")
    copies = config.num_return_sequences or 1  # `generate` has repeated each prompt this often.
    if len(given) * copies != rows:
        raise InvalidParams(
            f"sampling_params has {len(given)} entries, but there are {rows // copies} prompts"
        )
    return [row for entry in given for row in _read(entry, ends, copies)]


def end_ids(config: Any) -> list[int]:
    return [] if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).flatten().tolist()


def _read(entry: object, ends: list[int], copies: int) -> list[Row]:
    if isinstance(entry, SamplingParams):
        # A SamplingParams replaces suppress_tokens too, since its logit_bias can say the same. A dict's
        # logit_bias applies as well as suppress_tokens.
        params, given = entry, frozenset([*_FIELDS, "suppress_tokens"])
    elif entry is None or isinstance(entry, Mapping):
        _refuse_unknown(entry or {})
        body = {name: value for name, value in (entry or {}).items() if value is not None}
        params = SamplingParams.from_dict(body | {"eos_token_id": [token for token in ends if token >= 0]})
        given = frozenset(body)
    else:
        raise _wrong_type("an entry of sampling_params", entry, "a SamplingParams, a dict or None")
    if params.logprobs is not None:
        raise Unsupported("logprobs have no place in generate's output: use output_logits=True")
    if params.seed in (None, -1):
        # The seed comes from torch's generator, so that `transformers.set_seed` still repeats a run.
        params = dataclasses.replace(params, seed=int(torch.randint(2**62, (), device="cpu")))
    stop_ids = tuple(sorted(set(params.stop_token_ids or ()) - set(ends)))
    return [Row(fork, given, stop_ids) for fork in params.fork(copies)]


def _refuse_unknown(entry: Mapping[str, Any]) -> None:
    """`from_dict` would pass over a key such as max_tokens, which nothing here could honour."""
    for name in entry:
        if name not in _FIELDS:
            meant = difflib.get_close_matches(str(name).lower(), _FIELDS, n=1)
            advice = f"did you mean {meant[0]!r}?" if meant else "SamplingParams has no such field"
            raise InvalidParams(f"unknown parameter {name!r}; {advice}")


def _wrong_type(name: str, value: object, accepted: str) -> InvalidParams:
    return InvalidParams(f"{name} must be {accepted}, got {type(value).__name__}")

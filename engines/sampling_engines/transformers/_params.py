"""Reads `custom_generate`'s `sampling_params` into the options that each row overrides in the config."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sampling_core import BackendConfig, CapacityError, InvalidParams, SamplingParams, Unsupported

RowParams = SamplingParams | Mapping[str, Any]
_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
_NGRAM_SIZE = "no_repeat_ngram_size"
_WINDOWS = {"dry_multiplier": "dry_window", _NGRAM_SIZE: "no_repeat_ngram_window"}


@dataclasses.dataclass(frozen=True)
class Row:
    params: SamplingParams
    given: frozenset[str]
    """The options that `params` decides for this row, in place of the generation config."""
    stop_ids: tuple[int, ...]
    """The tokens that end this row, besides the config's end tokens."""

    @property
    def history_window(self) -> int:
        """How many tokens the sampler must keep in order for this row, or 0 if it has no use for them."""
        return max(getattr(self.params, field) or 0 for field in _WINDOWS.values())


def read_rows(given: object, config: Any, rows: int, max_length: int) -> list[Row]:
    """`max_length` is the most tokens that a row's prompt and output can come to."""
    if given is None or isinstance(given, SamplingParams | Mapping):
        return _read(given, config, rows, max_length)
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise _wrong_type("sampling_params", given, "a SamplingParams, a dict, or a list of them")
    copies = config.num_return_sequences or 1  # `generate` has repeated each prompt this often.
    if len(given) * copies != rows:
        raise InvalidParams(
            f"sampling_params has {len(given)} entries, but there are {rows // copies} prompts"
        )
    return [row for entry in given for row in _read(entry, config, copies, max_length)]


def end_ids(config: Any) -> list[int]:
    return [] if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).flatten().tolist()


def _read(entry: object, config: Any, copies: int, max_length: int) -> list[Row]:
    ends = end_ids(config)
    if isinstance(entry, SamplingParams):
        # A SamplingParams replaces suppress_tokens too, since its logit_bias can say the same. A dict's
        # logit_bias applies as well as suppress_tokens.
        params, given = entry, frozenset([*_FIELDS, "suppress_tokens"])
        if (
            not params.no_repeat_ngram_size
        ):  # Leaving the field out must not lift a ban of the model's config.
            given -= {_NGRAM_SIZE}
    elif entry is None or isinstance(entry, Mapping):
        _refuse_unknown(entry or {})
        body = {name: value for name, value in (entry or {}).items() if value is not None}
        if body.keys() & {"no_repeat_ngram_window", "no_repeat_ngram_exempt_ids"}:
            body.setdefault(_NGRAM_SIZE, config.no_repeat_ngram_size or 0)
        own_ends = {"eos_token_id": [token for token in ends if token >= 0]}
        params = SamplingParams.from_dict(body | own_ends, context_length=max_length)
        given = frozenset(body)
    else:
        raise _wrong_type("an entry of sampling_params", entry, "a SamplingParams, a dict or None")
    if params.logprobs is not None:
        raise Unsupported("logprobs have no place in generate's output: use output_logits=True")
    if params.seed in (None, -1):
        # The seed comes from torch's generator, so that `transformers.set_seed` still repeats a run.
        params = dataclasses.replace(params, seed=int(torch.randint(2**62, (), device="cpu")))
    params = _with_windows(params, max_length)
    stop_ids = tuple(sorted(set(params.stop_token_ids or ()) - set(ends)))
    return [Row(fork, given, stop_ids) for fork in params.fork(copies)]


def _with_windows(params: SamplingParams, max_length: int) -> SamplingParams:
    """A stage that names no window sees the whole history, as transformers' own processors do."""
    windows: dict[str, Any] = {}
    for switch, field in _WINDOWS.items():
        window = min(getattr(params, field) or max_length, max_length) if getattr(params, switch) else None
        if (window or 0) > BackendConfig.max_history_window:
            raise CapacityError(
                f"{field} would have {window} tokens, and the limit is {BackendConfig.max_history_window}: "
                "give a shorter one, or lower max_new_tokens"
            )
        if window != getattr(params, field):
            windows[field] = window
    return dataclasses.replace(params, **windows) if windows else params


def _refuse_unknown(entry: Mapping[str, Any]) -> None:
    """`from_dict` would pass over a key such as max_tokens, which nothing here could honour."""
    for name in entry:
        if name not in _FIELDS:
            meant = difflib.get_close_matches(str(name).lower(), _FIELDS, n=1)
            advice = f"did you mean {meant[0]!r}?" if meant else "SamplingParams has no such field"
            raise InvalidParams(f"unknown parameter {name!r}; {advice}")


def _wrong_type(name: str, value: object, accepted: str) -> InvalidParams:
    return InvalidParams(f"{name} must be {accepted}, got {type(value).__name__}")

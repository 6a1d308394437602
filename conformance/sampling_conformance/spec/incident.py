"""One row on which a backend was wrong: in words, and as a script that shows it again."""

import dataclasses
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sampling_core import SamplingParams

from .twin import Row

# A script loads a longer list from a file.
_LONGEST_LIST_IN_SCRIPT = 130


@dataclass(frozen=True, eq=False)
class GivenRow(Row):
    """A row that a backend was given."""

    tensor: torch.Tensor = dataclasses.field(kw_only=True)
    """The logits as the backend got them: in their own type, and with their padding."""


@dataclass(frozen=True)
class Incident:
    """All that is needed to make a failed call again, on its wrong row alone."""

    backend: str
    options: dict[str, Any]
    """The shadowed sampler's arguments."""
    call: str
    seed: int
    row: GivenRow

    def script(self, device: str, data_file: Path | None) -> str | None:
        """Python that admits the request with its history, and makes the call on this row alone.

        `device` is a Python expression. Long lists are saved in `data_file`. If there are some and it is
        None, there is no script. Nor is there one for what a `Sampler` cannot be given: placeholders, or a
        position of the caller's.
        """
        row, long_values = self.row, {}
        ids = np.concatenate([row.prompt, row.output])
        if row.given_position is not None or ((ids < 0) | (ids >= len(row.logits))).any():
            return None

        def source(name: str, value: Any) -> str:
            if np.isscalar(value) or len(value) <= _LONGEST_LIST_IN_SCRIPT:
                return repr(value)
            long_values[name] = dict(value) if isinstance(value, dict) else value
            return f"data[{name!r}]"

        def tensor(name: str, values: Any, dtype: torch.dtype) -> str:
            return f"{name} = torch.tensor([{source(name, values.tolist())}], dtype={dtype})"

        params = given_fields(row.params) | {"seed": self.seed}
        history = {"prompt": row.prompt, "output": row.output}
        lines = [
            f"params = SamplingParams({', '.join(f'{k}={source(k, v)}' for k, v in params.items())})",
            *(f"{name} = {source(name, np.asarray(ids).tolist())}" for name, ids in history.items()),
            tensor("logits", row.tensor, row.tensor.dtype),
        ]
        if row.given_adjusted is not None:
            lines.append(tensor("adjusted", row.given_adjusted, torch.float32))
            call = "sample(adjusted, raw=logits)"
        elif row.bitmask is not None:
            lines.append(tensor("bitmask", row.bitmask, torch.int32))
            call = f"{self.call}(logits, bitmask=bitmask)"
        else:
            call = f"{self.call}(logits)"
        if long_values:
            if data_file is None:
                return None
            torch.save(long_values, data_file)
            lines.insert(0, f"data = torch.load({str(data_file)!r})")
        options = [f"{name}={value!r}" for name, value in self.options.items() if name != "device"]
        return "\n".join(
            [
                "from math import inf, nan",
                "import torch",
                "from sampling_conformance import ShadowedSampler",
                "from sampling_core import Request, SamplingParams"
                + (", ThinkingMarkers" if row.thinking else ""),
                *lines,
                f"with ShadowedSampler({self.backend!r}, device={device}, {', '.join(options)}) as sampler:",
                "    sampler.prepare_step([Request(0, params, prompt, output)])",
                f"    sampler.{call}",
            ]
        )


def describe(request_id: object, seed: int, row: Row) -> dict[str, str]:
    """The lines of a `Mismatch` that show the request and its inputs, with long lists cut short."""
    params = ", ".join(f"{name}={_brief(value)}" for name, value in given_fields(row.params).items())
    return {
        "request": f"{request_id!r}, seed {seed}, SamplingParams({params})",
        "prompt": f"{len(row.prompt)} tokens: {_brief(np.asarray(row.prompt).tolist())}",
        "output": f"{len(row.output)} tokens: {_brief(list(row.output))}",
        **({} if row.given_position is None else {"position": str(row.given_position)}),
        **describe_inputs(row),
    }


def describe_inputs(row: Row) -> dict[str, str]:
    arrays = {"logits": row.logits, "adjusted": row.given_adjusted, "bitmask": row.bitmask}
    return {name: _brief(array.tolist()) for name, array in arrays.items() if array is not None}


def _brief(value: object) -> str:
    brief = reprlib.Repr()
    brief.maxlist = brief.maxtuple = 64
    brief.maxother = 400
    return brief.repr(value)


def given_fields(params: SamplingParams) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = ((field, getattr(params, field.name)) for field in dataclasses.fields(params))
    return {field.name: value for field, value in values if value != field.default}

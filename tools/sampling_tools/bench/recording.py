"""A model's recorded rows of logits, and the text that came before each."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sampling_core import BackendConfig

from ..terminal import CommandError

LIKELY_TOKENS = 64
"""How many tokens of a row count as likely. No vocabulary may be smaller."""
_REPEATED_COLUMNS = 16_384

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Recording:
    logits: torch.Tensor
    """`[rows, vocabulary]`"""
    histories: list[Ids] | None = None
    """The ids that came before each row, if the file has them."""

    def to(self, device: torch.device) -> "Recording":
        return replace(self, logits=self.logits.to(device, torch.bfloat16))

    def spread(self, count: int) -> list[int]:
        """The numbers of `count` rows, any few of which in a run come from all over the recording.

        A stride near the golden section does that, whether a file's texts alternate or follow each other.
        Each lap starts one row later, so that batches as large as the recording differ too.
        """
        size = len(self.logits)
        stride = next(each for each in range(round(0.618 * size), 2 * size) if math.gcd(each, size) == 1)
        return [(place + place // size) * stride % size for place in range(count)]

    def at_vocabulary(self, rows: list[int], vocab_size: int) -> tuple[torch.Tensor, list[Ids]]:
        """Those rows and their histories, as a model with another vocabulary might have given them.

        A larger vocabulary adds rare tokens, so a row is widened with copies of its last logits, less 1.
        A smaller one cuts the row, and takes the ids that it lacks out of the history.
        """
        if self.histories is None:
            raise ValueError("this recording has no histories: make one with benchmarks/record_logits.py")
        recorded = self.logits[rows]
        logits = recorded.new_empty(len(rows), vocab_size)
        logits[:, : recorded.shape[1]] = recorded[:, :vocab_size]
        rare = recorded[:, -_REPEATED_COLUMNS:] - 1
        for start in range(recorded.shape[1], vocab_size, rare.shape[1]):
            logits[:, start : start + rare.shape[1]] = rare[:, : vocab_size - start]
        kept = {row: self.histories[row][self.histories[row] < vocab_size] for row in set(rows)}
        return logits, [kept[row] for row in rows]


def read_recording(path: Path) -> Recording:
    """Reads the file that `--logits` names: a tensor, or a dict with "logits" and perhaps "histories"."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise CommandError(f"--logits: cannot read {path}: {error.strerror or error}") from None
    except Exception:  # Unpickling can raise anything.
        raise CommandError(f"--logits: {path} is not a file of tensors from torch.save") from None
    fields = saved if isinstance(saved, dict) else {"logits": saved}
    logits, histories = _checked_logits(path, fields.get("logits")), fields.get("histories")
    if histories is None:
        return Recording(logits)
    if not isinstance(histories, list | tuple):
        raise CommandError(f"--logits: {path} must hold a list under 'histories'")
    if len(histories) != len(logits):
        raise CommandError(f"--logits: {path} has {len(logits)} rows, but {len(histories)} histories")
    return Recording(
        logits, [_checked_history(path, *each, logits.shape[1]) for each in enumerate(histories)]
    )


def _checked_logits(path: Path, logits: Any) -> torch.Tensor:
    if not (isinstance(logits, torch.Tensor) and logits.is_floating_point() and logits.ndim == 2):
        raise CommandError(f"--logits: {path} must hold floats [rows, vocabulary], alone or under 'logits'")
    if not len(logits) or logits.shape[1] < LIKELY_TOKENS:
        raise CommandError(
            f"--logits: {path} needs a row of {LIKELY_TOKENS} or more, and has {list(logits.shape)}"
        )
    if logits.shape[1] > BackendConfig.max_vocab_size:
        raise CommandError(
            f"--logits: {path} has rows of {logits.shape[1]}, and the limit is {BackendConfig.max_vocab_size}"
        )
    return logits.detach()


def _checked_history(path: Path, row: int, history: Any, vocab_size: int) -> Ids:
    ids = history.tolist() if isinstance(history, torch.Tensor) else history
    if not isinstance(ids, list | tuple) or not all(type(id) is int and 0 <= id < vocab_size for id in ids):
        raise CommandError(f"--logits: history {row} of {path} must list ids from 0 to {vocab_size - 1}")
    return np.array(ids, dtype=np.int64)

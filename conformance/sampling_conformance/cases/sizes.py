"""Vocabularies and batches that fill no word, tile or block, or just overflow one."""

from typing import Any

import torch

from sampling_core import Request, Status

from ..spec.mismatch import require_equal
from ._case import Needs, Profile, Trial
from ._declare import CaseList
from ._decoding import assorted_requests
from ._examples import greedy
from ._inputs import as_logits, bell_curve

CASES = CaseList()


def _declare(vocab_size: int, rows: int, profile: Profile) -> None:
    needs = Needs(vocab_size=vocab_size, rows=rows)

    @CASES.add(
        "2.4", "2.5", "3.2", "3.3", "4.2", needs=needs, variant=f"{rows}x{vocab_size}", profile=profile
    )
    def every_row_and_column_counts(trial: Trial) -> None:
        shadow, values = trial.open(vocab_size, rows), bell_curve(trial.seed, rows, vocab_size)
        # In every other row the last column leads by so much that a draw which misses it shows.
        values[0::2, -1] = 24
        shadow.prepare_step(assorted_requests(values, trial.seed))
        logits = as_logits(trial, values)
        shadow.step(logits)
        if trial.profile == "full" or (rows <= 3 and vocab_size <= 50_257):
            shadow.apply_penalties(logits)


for _vocab_size, _rows in [(1, 1), (31, 33), (33, 31), (50_257, 3), (151_936, 2), (262_144, 2)]:
    _declare(_vocab_size, _rows, "quick")
for _vocab_size, _rows in [(1, 33), (50_257, 33), (151_936, 31), (262_144, 33), (1_048_576, 8)]:
    _declare(_vocab_size, _rows, "full")


_HUGE_ROWS, _HUGE_VOCAB = 16_385, 131_072


def _is_large_gpu(device: Any) -> bool:
    """The logits take 4 GiB, the adjusted logits 8, and a backend's state some 10."""
    is_cuda = isinstance(device, torch.device) and device.type == "cuda"
    return is_cuda and torch.cuda.get_device_properties(device).total_memory >= 32 * 2**30


@CASES.add(
    "2.5", "4.1", needs=Needs(vocab_size=_HUGE_VOCAB, rows=_HUGE_ROWS), profile="full", runs_on=_is_large_gpu
)
def offsets_pass_32_bits(trial: Trial) -> None:
    # The results are written out, since the specification would take minutes over so many rows.
    shadow = trial.open(_HUGE_VOCAB, _HUGE_ROWS, max_biased_ids=0)
    sampler, params, others = shadow.sampler, greedy(presence_penalty=16), _HUGE_ROWS - 1
    sampler.prepare_step(Request(row, params) for row in range(_HUGE_ROWS))
    values = torch.zeros(_HUGE_ROWS, _HUGE_VOCAB, dtype=as_logits(trial, [0]).dtype, device=trial.device)
    values[-1, 7] = 9
    logits = sampler.from_torch(values)

    def require_rows(subject: str, actual: torch.Tensor, of_others: float, of_last: float) -> None:
        found = (sorted(set(actual[:others].tolist())), actual[others].item())
        require_equal("4.1", f"{subject} (the other rows, the last row)", found, ([of_others], of_last))

    for of_others, of_last in [(0, 7), (1, 0)]:
        result = sampler.step(logits).cpu()
        shadow.draws_compared += _HUGE_ROWS
        require_rows("tokens", result.tokens, of_others, of_last)
        require_rows("statuses", result.status, Status.OK, Status.OK)
    adjusted = sampler.to_torch(sampler.apply_penalties(logits))
    require_rows("sums of the adjusted logits", adjusted.sum(1), -32, -23)
    require_rows("lowest logits after the calls", sampler.to_torch(logits).amin(1), 0, 0)
    require_rows("highest logits after the calls", sampler.to_torch(logits).amax(1), 0, 9)

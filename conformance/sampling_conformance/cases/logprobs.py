"""Section 6. The shadowed sampler judges every value; the lists and ranks are also written out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sampling_core import SamplingParams, Status

from ..spec.mismatch import require_equal
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import assorted_requests
from ._examples import Example, ExampleBatch, greedy, probes
from ._expect import require_close
from ._inputs import INF, NAN, as_logits, bell_curve, padded, spikes

CASES = CaseList()

_LONG_ROW = 9001


class _Report(NamedTuple):
    example: Example
    logprob: float
    rank: int
    top_ids: Sequence[int]


def _check_reports(trial: Trial, clause: str, mode: str, reports: list[_Report]) -> None:
    result = ExampleBatch(trial, clause, [report.example for report in reports], logprobs_mode=mode).step()
    for row, report in enumerate(reports):
        # The tolerance is 10.1's, and as much again because the values are written to four places.
        require_close(clause, f"logprob of row {row}", float(result.logprobs[row]), report.logprob, 2e-4)
        require_equal("6.3", f"rank in row {row}", int(result.ranks[row]), report.rank)
        unused = [-1] * (result.top_ids.shape[1] - len(report.top_ids))
        require_equal(
            "6.3", f"top-n ids of row {row}", result.top_ids[row].tolist(), [*report.top_ids, *unused]
        )


def _reports_of_either_mode() -> list[_Report]:
    ties = probes([-0.0, 0.0, -INF, 0.0], SamplingParams(logprobs=20), {0, 1, 3}, [3])[0]
    return [
        _Report(ties, -math.log(3), 3, [0, 1, 3]),
        _Report(Example([NAN, 1, 1], greedy(logprobs=3), 1, status=Status.NAN), -math.log(2), 1, [1, 2]),
        _Report(Example([0, INF, INF], SamplingParams(logprobs=3, seed=1), 1), 0, 1, [1]),
        _Report(Example([2, 1, 0], greedy(), 0), -INF, 0, []),
        _Report(
            Example([1, -INF], greedy(logprobs=2, allowed_token_ids=[1]), 0, status=Status.EMPTY), -INF, 0, []
        ),
    ]


@CASES.add("6.1", "6.3", "6.4", needs=Needs(features=("logprobs",), vocab_size=4, rows=9))
def raw_logprobs_ignore_every_parameter(trial: Trial) -> None:
    filtered = SamplingParams(temperature=0.5, top_k=2, logprobs=3)
    banning = greedy(logprobs=1, logit_bias={0: -INF}, presence_penalty=4)
    reports = [
        _Report(probes([2, 1, 0], filtered, {0, 1}, [1])[0], -1.4076, 2, [0, 1, 2]),
        _Report(Example([2, 1, 0], greedy(logprobs=0), 0), -0.4076, 1, []),
        _Report(Example([2, 1, 0], banning, 2, output=[1]), -2.4076, 3, [0]),
        _Report(Example([INF, 1, 0], banning, 1), -INF, 2, [0]),
    ]
    _check_reports(trial, "6.1", "raw", reports + _reports_of_either_mode())


@CASES.add("6.2", "6.3", "6.4", needs=Needs(features=("logprobs",), vocab_size=4, rows=12))
def processed_logprobs_are_those_of_the_draw(trial: Trial) -> None:
    def drawing(row: list[float], token: int, params: SamplingParams) -> Example:
        return probes(row, params, {token}, [token])[0]

    reordered = greedy(logprobs=3, logit_bias={0: -INF}, presence_penalty=2)
    reports = [
        _Report(
            drawing([2, 1, 0], 1, SamplingParams(temperature=0.5, top_k=2, logprobs=3)), -2.1269, 2, [0, 1]
        ),
        _Report(drawing([0, 1, 2], 1, SamplingParams(top_p=0.8, logprobs=3)), -1.3133, 2, [2, 1]),
        _Report(drawing([0, 1, 2], 2, SamplingParams(min_p=0.2, logprobs=0)), -0.3133, 1, []),
        _Report(Example([2, 1, 0], reordered, 2, output=[1]), -0.3133, 1, [2, 1]),
        _Report(drawing([2, 1, 0], 0, SamplingParams(top_k=1, logprobs=3)), 0, 1, [0]),
        _Report(drawing([20, 24, -8], 1, SamplingParams(temperature=0.0002, logprobs=3)), 0, 1, [1, 0, 2]),
        _Report(
            drawing([2, 1, 0], 0, SamplingParams(temperature=1e-38, top_k=1, logprobs=3)),
            -0.4076,
            1,
            [0, 1, 2],
        ),
    ]
    _check_reports(trial, "6.2", "processed", reports + _reports_of_either_mode())


@CASES.add("6.1", "6.3", needs=Needs(features=("logprobs",), vocab_size=_LONG_ROW, rows=5))
def raw_lists_of_long_rows(trial: Trial) -> None:
    _check_long_rows(trial, "raw")


@CASES.add("6.2", "6.3", needs=Needs(features=("logprobs",), vocab_size=_LONG_ROW, rows=5))
def processed_lists_of_long_rows(trial: Trial) -> None:
    _check_long_rows(trial, "processed")


def _check_long_rows(trial: Trial, mode: str) -> None:
    """Lists longer than the default, a rank far down among ties, padding, and an idle row."""
    shadow = trial.open(_LONG_ROW, 4, logprobs_mode=mode, max_logprobs=40)
    values = bell_curve(trial.seed, 5, _LONG_ROW)
    values[1] = spikes(_LONG_ROW, {_LONG_ROW - 1: 1, 4096: 1})
    shadow.prepare_step(assorted_requests(values[:4], trial.seed, logprobs=40))
    result = shadow.step(padded(as_logits(trial, values), _LONG_ROW + 6))
    require_equal(
        "6.3", "top-n ids of tied tokens", result.top_ids[1].tolist(), [4096, _LONG_ROW - 1, *range(38)]
    )

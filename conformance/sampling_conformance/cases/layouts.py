"""The logits' types and layouts, and the caller's token buffer."""

import torch

from sampling_core import Request, SamplingParams, Status

from ..spec.mismatch import require_equal
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import assorted_requests
from ._examples import Example, ExampleBatch, greedy
from ._expect import require_same_bits, require_tokens
from ._inputs import (
    INF,
    LOGIT_DTYPES,
    NAN,
    as_logits,
    bell_curve,
    bitmask_of,
    guards,
    ids_of,
    padded,
    view_of,
)

CASES = CaseList()

_GUARD = -77


def _declare(dtype: str) -> None:
    @CASES.add("2.2", "2.5", "4.1", needs=Needs(logit_dtype=dtype, vocab_size=3, rows=4), variant=dtype)
    def every_bit_of_a_logit_counts(trial: Trial) -> None:
        limits = torch.finfo(LOGIT_DTYPES[dtype])
        top, subnormal = limits.max, limits.smallest_normal * limits.eps
        examples = [
            Example([1, 1 + limits.eps], greedy(), 1, adjusted=[1, 1 + limits.eps]),
            Example([-subnormal, 0, subnormal], greedy(), 2),
            Example([NAN, -top, -INF], SamplingParams(seed=1), 1, status=Status.NAN, adjusted=[-INF, -top]),
            # Arithmetic in 16 bits would lose this penalty.
            Example([1024, 1024], greedy(presence_penalty=0.125), 1, output=[0], adjusted=[1023.875, 1024]),
        ]
        ExampleBatch(trial, "2", examples, dtype).step()


for _dtype in LOGIT_DTYPES:
    _declare(_dtype)


@CASES.add("2.1", "4.5", needs=Needs(vocab_size=1001, rows=2))
def padding_and_strides_change_nothing(trial: Trial) -> None:
    shadow, values = trial.open(1001, 2), bell_curve(trial.seed, 2, 1001)
    shadow.prepare_step(assorted_requests(values, trial.seed))
    dense = as_logits(trial, values)
    expected = shadow.propose(dense)
    require_same_bits("2.1", "padded logits", shadow.propose(padded(dense, 1024)), expected)

    # The last position of [rows, positions, width], as engines pass it.
    positions = guards(dense, 3 * 1024)
    positions[:, 2048 : 2048 + 1001] = dense
    _, last_position = view_of(shadow, positions, slice(None), slice(2048, 2048 + 1008))
    shadow.apply_penalties(last_position)
    require_same_bits("2.1", "logits with a row stride", shadow.propose(last_position), expected)


@CASES.add("2.1", "7.3", needs=Needs(vocab_size=33, rows=3))
def out_takes_the_tokens_and_nothing_else(trial: Trial) -> None:
    shadow = trial.open(33, 2, exact=True)
    params = greedy(presence_penalty=64)
    shadow.prepare_step([Request(0, params), None, Request(2, params)])
    dense = as_logits(trial, [range(33), range(33), range(33, 0, -1)])

    buffer, out = view_of(shadow, torch.full((8,), _GUARD, dtype=torch.int64), slice(2, 5))
    require_tokens("7.3", shadow.step(dense, out=out), [32, 0, 0])
    require_equal("7.3", "guards around out", buffer.cpu()[[0, 1, 5, 6, 7]].tolist(), [_GUARD] * 5)

    # Here the logits and `out` begin at odd offsets, and take every second element.
    scattered = guards(dense, 69)
    scattered[:, 1:67:2] = dense
    _, logits = view_of(shadow, scattered, slice(None), slice(1, 67, 2))
    buffer, out = view_of(shadow, torch.full((7,), _GUARD, dtype=torch.int32), slice(1, 7, 2))
    require_tokens("7.3", shadow.step(logits, out=out), [31, 0, 1])
    require_equal("7.3", "guards between the places of out", buffer[::2].tolist(), [_GUARD] * 4)


@CASES.add("2.6", needs=Needs(features=("bitmask",), vocab_size=67, rows=2))
def a_bitmask_may_be_a_view(trial: Trial) -> None:
    shadow = trial.open(67, 2, exact=True)
    shadow.prepare_step([Request(0, greedy()), Request(1, greedy())])
    words = torch.full((2, 7), -1, dtype=torch.int32)
    words[:, 1:5:2] = bitmask_of([[3], [2, 40]], words=2)
    _, bitmask = view_of(shadow, words, slice(None), slice(1, 5, 2))
    require_tokens("2.6", shadow.step(as_logits(trial, [range(67)] * 2), bitmask), [3, 40])


@CASES.add("7.2", needs=Needs(vocab_size=4, rows=2))
def forced_tokens_may_be_a_view(trial: Trial) -> None:
    shadow = trial.open(4, 2, exact=True)
    shadow.prepare_step(Request(row, greedy(presence_penalty=-1)) for row in range(2))
    _, forced = view_of(shadow, ids_of([[0, 2, 0, 3, 0], [0, 1, 0, -1, 0]]), slice(None), slice(1, 5, 2))
    shadow.accumulate_counts(forced)
    require_tokens("7.2", shadow.step(as_logits(trial, [[0.5, 0, 0, 0.25]] * 2)), [3, 1])

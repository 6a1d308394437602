"""Clause 2.10: a thought ends when its budget is spent."""

from typing import Any

import torch

from sampling_core import Request, SamplingParams, Status, ThinkingMarkers

from ..spec.mismatch import require_equal
from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._decoding import PENALTIES, admit_from_table
from ._examples import Example, ExampleBatch, greedy
from ._expect import require_tokens
from ._inputs import INF, NAN, as_logits, bell_curve, bitmask_of, ids_of, spikes
from ._tours import Scene, tours

CASES = CaseList()

_THINKING = ("thinking",)
_SHORT = ThinkingMarkers([5], [6], [9, 6])
_LONG = ThinkingMarkers([4, 5], [6, 7], [9, 9, 8, 6, 7])
# Token 1 wins here unless another is forced.
_ROW = spikes(11, {1: 2})


def _budget(tokens: int | None, **params: Any) -> SamplingParams:
    return greedy(thinking_token_budget=tokens, **params)


@CASES.add("2.10", "7.2", needs=Needs(features=_THINKING, vocab_size=11, rows=3))
def the_end_is_forced_and_then_the_request_is_free(trial: Trial) -> None:
    shadow = trial.open(11, 3, exact=True, thinking=_SHORT)
    shadow.prepare_step(
        [Request(0, _budget(2), [5], [1, 1]), Request(1, _budget(2), [5, 1]), Request(2, _budget(None), [5])]
    )
    for tokens in ([9, 1, 1], [6, 9, 1], [1, 6, 1]):
        require_tokens("2.10", shadow.step(as_logits(trial, [_ROW] * 3)), tokens)
    # A second thought has a budget of its own.
    shadow.accumulate_counts(ids_of([[5, 1, 1], [1, 5, 1], [5, 1, 1]]))
    require_tokens("2.10", shadow.step(as_logits(trial, [_ROW] * 3)), [9, 1, 1])


@CASES.add("2.10", needs=Needs(features=_THINKING, vocab_size=11, rows=11))
def the_last_markers_decide(trial: Trial) -> None:
    examples = [
        Example(_ROW, _budget(0), 9, [4, 5], adjusted=[*[-INF] * 9, 0, -INF]),
        Example(_ROW, _budget(0), 1, adjusted=[0, 2]),
        Example(_ROW, _budget(1), 9, [0, 4], [5, 0]),
        Example(_ROW, _budget(0), 1, [4, 5, 6], [7]),
        Example(_ROW, _budget(0), 1, [4, 0, 5]),
        Example(_ROW, _budget(0), 9, [6, 7, 4, 5, 6, 0, 7]),
        Example(_ROW, _budget(2), 1, [4, 5, 0, 0, 4, 5, 0]),
        Example(_ROW, _budget(2**40), 1, [4, 5, 0]),
        # The forced end goes on from the most of it that is there, whoever wrote that.
        Example(_ROW, _budget(0), 8, [4, 5, 9], [9, 9]),
        Example(_ROW, _budget(1), 7, [4, 5], [9, 9, 8, 6]),
        Example(_ROW, _budget(1), 9, [4, 5], [9, 8, 6]),
    ]
    ExampleBatch(trial, "2.10", examples, thinking=_LONG).step()


@CASES.add("2.10", needs=Needs(features=_THINKING, vocab_size=11, rows=2))
def markers_may_share_tokens(trial: Trial) -> None:
    # Here `start` ends as the forced end begins, but only the tokens after it count.
    markers = ThinkingMarkers([5, 9], [6], [9, 6])
    examples = [Example(_ROW, _budget(0), 9, [5, 9]), Example(_ROW, _budget(0), 6, [5, 9, 9])]
    ExampleBatch(trial, "2.10", examples, thinking=markers).step()
    # A `start` that ends where an `end` does is no later than it.
    examples = [Example(_ROW, _budget(0), 1, [6], [5])] * 2
    batch = ExampleBatch(trial, "2.10", examples, thinking=ThinkingMarkers([5], [6, 5]))
    batch.step()
    batch.shadow.accumulate_counts(ids_of([[6, 5], [0, 5]]))
    require_tokens("2.10", batch.shadow.step(batch.logits), [1, 6])


def _declare_override(mode: str, size: int) -> None:
    @CASES.add(
        *("2.10", "5", "6.1" if mode == "raw" else "6.2"),
        needs=Needs(features=(*_THINKING, "bitmask", "bad_words", "logprobs"), vocab_size=size, rows=8),
        variant=f"{mode}-{size}",
        profile="quick" if size < 100 else "full",
    )
    def a_forced_token_beats_every_ban_and_logit(trial: Trial) -> None:
        end, row = size - 2, bell_curve(trial.seed, size)

        def forced(logits: Any, status: Status = Status.OK, **params: Any) -> Example:
            given = SamplingParams(thinking_token_budget=1, logprobs=2, seed=1, **params)
            return Example(logits, given, end, [end, 5], [1], status)

        examples = [
            forced(row, logit_bias={end: -INF}),
            forced(row, top_k=2, allowed_token_ids=[1], logit_bias={end: 7}, **PENALTIES),
            forced(row, temperature=0, bad_words=[[1, end]], min_tokens=9, stop_token_ids=[end]),
            forced(spikes(size, {1: INF, size - 1: INF}), top_p=0.5),
            forced(spikes(size, {end: -INF}), min_p=0.5),
            forced(spikes(size, {end: NAN}), Status.NAN),
            forced([-INF] * size),
            forced(row, temperature=0.25),
        ]
        batch = ExampleBatch(
            trial, "2.10", examples, thinking=ThinkingMarkers([5], [end]), logprobs_mode=mode
        )
        mask = bitmask_of([range(size)] * 7 + [[]], size // 32 + 1)
        batch.shadow.apply_penalties(batch.logits, mask)
        result = batch.step(mask)
        require_equal(
            "6", "rows with a logprob of 0", int((result.logprobs == 0).sum()), 0 if mode == "raw" else 8
        )


_declare_override("raw", 35)
_declare_override("processed", 35)
_declare_override("raw", 20_001)
_declare_override("processed", 20_001)


@CASES.add(
    *("2.7", "2.8", "2.9", "2.10"),
    needs=Needs(features=(*_THINKING, "ordered_history", "min_tokens_yields"), vocab_size=11, rows=3),
)
def a_forced_token_beats_the_other_stages(trial: Trial) -> None:
    history, only_stop = [0, 5, 9, 6, 0, 5], spikes(11, {1: 2}, floor=-INF)
    adjusted = [*[-INF] * 9, 0, -INF]
    examples = [
        Example(_ROW, _budget(0, dry_multiplier=8), 9, history, adjusted=adjusted),
        Example(_ROW, _budget(0, no_repeat_ngram_size=2), 9, history, adjusted=adjusted),
        Example(only_stop, _budget(0, min_tokens=9, stop_token_ids=[1]), 9, history, adjusted=adjusted),
    ]
    ExampleBatch(trial, "2.10", examples, thinking=_SHORT, min_tokens_yields=True).step()


@CASES.add("2.10", "7.1", needs=Needs(features=_THINKING, vocab_size=11, rows=4))
def pending_markers_are_followed_and_then_forgotten(trial: Trial) -> None:
    shadow, logits = trial.open(11, 4, exact=True, thinking=_LONG), as_logits(trial, [_ROW] * 4)
    prompts = [[4], [4, 5, 0, 6], [4, 5, 0], [4, 5]]
    shadow.prepare_step(Request(row, _budget(1), prompt) for row, prompt in enumerate(prompts))
    pending = ids_of([[-1, 5, 11, 0], [11, 7, -1, -1], [6, 7, 4, 5], [-1, 11, -1, -1]])
    require_tokens("2.10", shadow.propose(logits, pending), [9, 1, 1, 1])
    require_tokens("7.1", shadow.step(logits), [1, 9, 9, 1])


def _declare_distance(distance: int) -> None:
    @CASES.add(
        *("2.10", "7.2", "7.4", "7.5"),
        needs=Needs(features=_THINKING, vocab_size=11, rows=5),
        variant=str(distance),
        profile="quick" if distance < 5000 else "full",
    )
    def a_marker_may_lie_further_back_than_any_window(trial: Trial) -> None:
        shadow, rows = trial.open_slots(11, 5, exact=True, thinking=_LONG, history_window=1), list(range(5))
        logits, filler = as_logits(trial, [_ROW] * 5), [0] * distance
        pictures = [-1, 11, 2**32 + 6, 7]
        in_output = 2 if offers(trial.capabilities, "device_counts") else 0
        histories = [
            (_budget(distance), [0, 4], [5, *filler]),
            (_budget(distance + 1), [4, 5, *filler], []),
            (_budget(0), [4, 5, 0, 6], [7, *filler]),
            # Placeholders count for a budget, and are no part of a marker.
            (_budget(distance + 4), [4, 5, *filler, *pictures[: 4 - in_output]], pictures[4 - in_output :]),
            (_budget(0), [4, -1, 5, 2**32 + 4, 5], []),
        ]
        admit_from_table(shadow, histories, torch.int64)
        require_tokens("2.10", shadow.step(logits, rows=rows), [9, 1, 1, 9, 1])
        # The markers among these have left every ring by the end of the one call that appends them.
        markers = [[6, 7], [4, 5], [4, 5], [0, 0], [4, 0]]
        shadow.accumulate_counts(ids_of([[*own, *filler] for own in markers]), rows=rows)
        require_tokens("7.2", shadow.step(logits, rows=rows), [1, 1, 9, 9, 1])


_declare_distance(2500)
_declare_distance(70_001)


@CASES.add("2.10", "8", needs=Needs(features=_THINKING, vocab_size=201, rows=3), profile="full")
def markers_of_64_tokens(trial: Trial) -> None:
    start, end = list(range(10, 74)), list(range(100, 164))
    shadow = trial.open(201, 3, exact=True, thinking=ThinkingMarkers(start, end), history_window=1)
    prompts = [start[:-1], [0, *start[1:-1]], [*start, *end[:-2]]]
    shadow.prepare_step(Request(row, _budget(0), prompt) for row, prompt in enumerate(prompts))
    logits = as_logits(trial, [spikes(201, {73: 2})] * 3)[:, None].repeat(1, 66, 1)
    expected = [[73, *end, 73], [73, 73, *[-1] * 64], [162, 163, 73, *[-1] * 63]]
    require_tokens(
        "2.10",
        shadow.verify(logits, ids_of([expected[0][:-1], [73] + [0] * 64, [162, 163] + [0] * 63])),
        expected,
    )


def _scene(seed: int, size: int) -> Scene:
    """Within a few tokens, each request's thought opens, closes, or runs out of its budget."""
    a, b, c, d, e = size - 1, 1, size // 2, 33, size // 3
    markers = ThinkingMarkers([a, b], [c, d], [e, c, d])
    # Each row has its parameters, its prompt and output, and a token that it draws unless another is forced.
    rows: list[tuple[dict[str, Any], list[int], list[int], int]] = [
        ({"thinking_token_budget": 2, "temperature": 0}, [a], [b, 0], 7),
        ({"thinking_token_budget": 0, "top_k": 2}, [0], [a], b),
        ({"thinking_token_budget": 2, "top_p": 0.9}, [a, b], [c], d),
        ({"thinking_token_budget": 1, "logit_bias": {c: -INF}}, [a, b, 0], [e], 7),
        ({"thinking_token_budget": 43, "min_p": 0.1, **PENALTIES}, [a, b], [0] * 40, 7),
        ({"top_k": 50}, [a, b], [0] * 5, 7),
        ({"thinking_token_budget": 0, "top_k": 1000, "top_p": 0.8}, [a, b, c], [d], 7),
        ({"thinking_token_budget": 3, "temperature": 4}, [c, d, a], [b], 7),
    ]
    values, requests = bell_curve(seed, 8, size), []
    for row, (kind, prompt, output, favourite) in enumerate(rows):
        values[row, favourite] = 32
        params = SamplingParams(seed=(seed + row) % 2**63, logprobs=3, **kind)
        requests.append(Request(row, params, prompt, output))
    return Scene(requests, values, {"history_window": 1, "thinking": markers}, detour=[c, d, a, b])


CASES += tours("thinking", ("2.10",), Needs(features=_THINKING), _scene)

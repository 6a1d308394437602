"""What needs a history in order: DRY (2.7), n-gram bans (2.8), and bad words of any length."""

from typing import Any

import numpy as np
import torch

from sampling_core import Request, SamplingParams, Status

from ..spec.twin import PRESETS
from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._decoding import PENALTIES, admit_from_table
from ._examples import Example, ExampleBatch, greedy
from ._expect import require_tokens
from ._fences import Fences
from ._inputs import FLOAT32_MAX, INF, NAN, as_logits, bell_curve, ids_of, spikes
from ._seeds import seed_favouring
from ._tours import Scene, tours

CASES = CaseList()

_ORDERED = ("ordered_history",)
_WORDS = (*_ORDERED, "bad_words")


def _dry(multiplier: float = 1, base: float = 2, allowed: int = 2, **params: Any) -> SamplingParams:
    return greedy(dry_multiplier=multiplier, dry_base=base, dry_allowed_length=allowed, **params)


def _ngram(size: int, **params: Any) -> SamplingParams:
    return greedy(no_repeat_ngram_size=size, **params)


@CASES.add("2.7", needs=Needs(features=_ORDERED, vocab_size=5, rows=9))
def dry_penalizes_the_token_that_would_extend_a_repeat(trial: Trial) -> None:
    row, again = [0, 0, 0, 0.5, 0], [1, 2, 3, 1, 2]
    examples = [
        Example(row, greedy(dry_multiplier=0.8), 0, again[:3], again[3:], adjusted=[0, 0, 0, -0.3, 0]),
        Example(row, greedy(dry_multiplier=0.8), 0, output=[3] * 4, adjusted=[0, 0, 0, -0.9, 0]),
        Example(row, _dry(allowed=3), 3, again, adjusted=row),
        Example(row, _dry(dry_window=4), 3, again, adjusted=row),
        Example(row, _dry(dry_window=5), 0, [4, *again], adjusted=[0, 0, 0, -0.5, 0]),
        # Only a token's longest repeat counts, wherever it stands, and each token has its own.
        Example(
            row, _dry(allowed=1), 1, [2, 3, 4, *again, 3, 1, 2, 0, 4, 1, 2], adjusted=[-2, 0, 0, -3.5, 0]
        ),
        Example(row, _dry(base=1, allowed=1), 0, again, adjusted=[0, 0, 0, -0.5, 0]),
        # The places before a history begins must not read as token 0.
        Example(row, _dry(), 3, [0, 3, 0, 0], adjusted=row),
        Example(row, _dry(allowed=1), 3, adjusted=row),
    ]
    ExampleBatch(trial, "2.7", examples).step()


@CASES.add("2.7", needs=Needs(features=_ORDERED, vocab_size=67, rows=5))
def a_breaker_ends_a_repeat_and_is_never_penalized(trial: Trial) -> None:
    row, history = spikes(67, {3: 0.5}), [63, 1, 2, 3, 66, 63, 1, 2]
    examples = [
        Example(row, _dry(dry_breaker_ids=breakers), token, history, adjusted=[0, 0, 0, logit])
        for breakers, token, logit in [
            ([66, 31], 0, -1.5),
            ([63], 0, -0.5),
            ([1], 3, 0.5),
            ([2], 3, 0.5),
            ([3], 3, 0.5),
        ]
    ]
    ExampleBatch(trial, "2.7", examples).step()


def _declare_order(preset: str) -> None:
    @CASES.add(
        *("2.7", "9"),
        needs=Needs(features=_ORDERED, conventions=preset, vocab_size=3),
        variant=preset,
        profile="quick" if preset == "vllm" else "full",
    )
    def dry_comes_after_the_other_penalties_and_sees_the_prompt(trial: Trial) -> None:
        params = _dry(4, repetition_penalty=2, presence_penalty=1, logit_bias={0: 2})
        before = {"vllm": 3, "transformers": 3, "tt-metal": 3.5, "tokenspeed": 4}[preset]
        example = Example([6, -8, -8], params, 0, [1, 2], [0, 1, 2], adjusted=[before - 4])
        ExampleBatch(trial, "2.7", [example], conventions=preset).step()


for _preset in PRESETS:
    _declare_order(_preset)


@CASES.add("2", "2.7", "10.1", needs=Needs(features=_ORDERED, vocab_size=3, rows=6))
def a_loss_may_be_beyond_float32(trial: Trial) -> None:
    run, largest = [0] * 4, 2.0**127
    examples = [
        Example([1, -INF, -INF], _dry(largest, largest, 1), 0, [0] * 12, adjusted=[-FLOAT32_MAX]),
        Example([INF, 1, 0], _dry(largest, largest, 1), 0, run, adjusted=[INF]),
        Example([-INF, -INF, 0], _dry(largest, largest, 1), 2, run, adjusted=[-INF]),
        # This loss overflows, but the logit minus the loss does not.
        Example([0, -INF, -INF], _dry(largest, logit_bias={0: largest}), 0, run, adjusted=[-largest]),
        # Here the power overflows, but the loss does not.
        Example([1, 0, 0], _dry(2.0**-126, 2.0**64, 1), 1, run, adjusted=[-3]),
        Example([NAN, -1, -2], _dry(), 1, run, status=Status.NAN, adjusted=[-INF]),
    ]
    ExampleBatch(trial, "2.7", examples).step()


@CASES.add("2.7", "2.8", needs=Needs(features=_ORDERED, vocab_size=131, rows=7))
def a_match_counts_up_to_128_tokens(trial: Trial) -> None:
    def twice(length: int) -> list[int]:
        return [*range(3, 3 + length), 0, *range(3, 3 + length)]

    row, loop = spikes(131, {0: 1, 1: 0.5}), [0, 1, 2] * 100
    examples = [
        Example(row, _dry(allowed=126), 1, twice(127), adjusted=[-1]),
        Example(row, _dry(allowed=126), 1, twice(128), adjusted=[-3]),
        Example(row, _dry(allowed=126), 1, loop[:100], loop[100:], adjusted=[-3, 0.5, 0]),
        Example(row, _dry(allowed=128), 1, [0] * 300, adjusted=[0]),
        Example(row, _ngram(128), 0, twice(126)),
        Example(row, _ngram(128), 1, twice(127)),
        Example(row, _ngram(128), 1, [0] * 128),
    ]
    ExampleBatch(trial, "2.7", examples).step()


@CASES.add("2.8", needs=Needs(features=_ORDERED, vocab_size=5, rows=10))
def an_ngram_cannot_come_twice(trial: Trial) -> None:
    row, again = [0, 1, 2, 4, 3], [1, 2, 3, 1, 2]
    examples = [
        Example(row, _ngram(3), 4, again[:4], again[4:], adjusted=[0, 1, 2, -INF, 3]),
        Example(row, _ngram(3, no_repeat_ngram_window=4), 3, again),
        Example(row, _ngram(3, no_repeat_ngram_window=5), 4, [0, *again]),
        Example(row, _ngram(4), 3, again),
        Example(row, _ngram(2), 1, [2, 4, 2, 3, 2, 2], adjusted=[0, 1, -INF, -INF, -INF]),
        # An exempt token is never banned, but it matches like any other.
        Example(
            row, _ngram(2, no_repeat_ngram_exempt_ids=[2, 4]), 4, [2, 4, 2, 3, 2], adjusted=[0, 1, 2, -INF]
        ),
        Example(row, _ngram(1), 2, [3], [4], adjusted=[0, 1, 2, -INF, -INF]),
        Example(row, _ngram(1, no_repeat_ngram_window=1), 4, [4, 3]),
        Example(row, _ngram(3), 3, [0, 3, 0, 0]),
        Example(row, _ngram(1), 3, adjusted=row),
    ]
    ExampleBatch(trial, "2.8", examples).step()


@CASES.add("2.7", "2.8", needs=Needs(features=_ORDERED, vocab_size=5, rows=3))
def each_stage_has_its_own_window_and_list(trial: Trial) -> None:
    row, history = [0, 0, 0, 2, 0.5], [1, 2, 3, 1, 2, 4, 1, 2]

    def both(token: int, adjusted: list[float], **params: Any) -> Example:
        return Example(
            row, _dry(no_repeat_ngram_size=3, **params), token, history, adjusted=[0, 0, 0, *adjusted]
        )

    examples = [
        both(3, [1, -INF], no_repeat_ngram_window=5),
        both(3, [2, -0.5], dry_window=5, no_repeat_ngram_exempt_ids=[3, 4]),
        both(0, [-INF, -0.5], dry_breaker_ids=[3], no_repeat_ngram_exempt_ids=[4]),
    ]
    ExampleBatch(trial, "2.8", examples).step()


def _declare_filters(size: int) -> None:
    @CASES.add(
        *("2.7", "2.8", "4.1", "5"),
        needs=Needs(features=_ORDERED, vocab_size=size, rows=9),
        variant=str(size),
        profile="quick" if size < 100 else "full",
    )
    def a_stage_may_take_the_best_tokens_or_all(trial: Trial) -> None:
        taken, next_best = [size - 1, 1, size // 2], size // 3
        banning: dict[str, Any] = {"no_repeat_ngram_size": 1, "seed": seed_favouring(next_best, position=6)}
        lowering: dict[str, Any] = banning | {
            "no_repeat_ngram_size": 0,
            "dry_multiplier": 512,
            "dry_allowed_length": 1,
        }
        history = [0, taken[0], 0, taken[1], 0, taken[2], 0]
        high = spikes(size, dict.fromkeys(taken, 64.0) | {next_best: 1})
        infinite, alone = np.where(high == 64, INF, high), np.where(high == 64, high, -INF)
        examples = []
        kinds: list[dict[str, Any]] = [{"temperature": 0}, {"top_k": 2}, {}]
        for filters in kinds:
            examples += [
                Example(infinite, SamplingParams(**banning, **filters), next_best, history),
                Example(alone, SamplingParams(**banning, **filters), 0, history, status=Status.EMPTY),
                Example(high, SamplingParams(**lowering, **filters), next_best, history),
            ]
        ExampleBatch(trial, "2.8", examples).step()


_declare_filters(35)
_declare_filters(20_001)


@CASES.add("2.8", "2.9", needs=Needs(features=(*_ORDERED, "min_tokens_yields"), vocab_size=3, rows=4))
def min_tokens_yields_to_an_ngram_ban(trial: Trial) -> None:
    waiting: dict[str, Any] = {"min_tokens": 9, "stop_token_ids": [0, 1]}
    examples = [
        Example([2, 1, 0], _ngram(1, **waiting), 0, [2], adjusted=[2, 1, -INF]),
        Example([2, 1, 0], _ngram(1, **waiting), 1, [2, 0], adjusted=[-INF, 1, -INF]),
        Example([2, 1, 0], _ngram(1, **waiting), 0, [2, 0, 1], status=Status.EMPTY),
        # However much DRY takes, its token is still there.
        Example([2, 1, 0], _dry(2.0**127, 2.0**127, **waiting), 2, [2] * 5),
    ]
    ExampleBatch(trial, "2.9", examples, min_tokens_yields=True).step()


@CASES.add("2.7", "2.8", "7.5", needs=Needs(features=_ORDERED, vocab_size=3, rows=6))
def placeholders_take_a_place_and_match_nothing(trial: Trial) -> None:
    # The host refuses them in an output, but a device cannot.
    in_output = 3 if offers(trial.capabilities, "device_counts") else 0
    pictured = [-1, 1, 0, 2, -1, 1]
    histories = [
        (_dry(allowed=1), pictured, []),
        (_ngram(3), pictured[: 6 - in_output], pictured[6 - in_output :]),
        (_ngram(2), [3, 0, 3], []),
        (_ngram(1), [2**32, -1, 3, 2**20, -(2**32)], []),
        (_ngram(1, no_repeat_ngram_window=3), [0, 7, 7, 1], []),
        (_dry(allowed=1), [1, 3, 1, -1, 1], []),
    ]
    logits, rows = as_logits(trial, [[2, 0.5, 0]] * 6), list(range(6))
    with Fences() as fences:
        shadow = trial.open_slots(3, 6, exact=True)
        admit_from_table(shadow, histories, torch.int64)
        shadow.apply_penalties(logits, rows=rows)
        require_tokens("7.5", shadow.step(logits, rows=rows), [0] * 6)
    fences.require_intact("a step")


@CASES.add("2.7", "2.8", "7.4", needs=Needs(features=_ORDERED, vocab_size=3, rows=2))
def a_slot_forgets_its_last_request(trial: Trial) -> None:
    shadow, logits = trial.open(3, 2, exact=True), as_logits(trial, [[2, 1, 0]] * 2)
    listed = [_dry(8, dry_breaker_ids=[0]), _ngram(2, no_repeat_ngram_exempt_ids=[0])]
    in_turn = [(listed, [0] * 9, 0), ([_dry(8), _ngram(2)], [0] * 3, 1), ([_dry(8), _ngram(2)], [0], 0)]
    for settings, prompt, token in in_turn:
        shadow.release_all()
        shadow.prepare_step(Request(row, params, prompt) for row, params in enumerate(settings))
        require_tokens("7.4", shadow.step(logits), [token] * 2)


def _declare_window(window: int) -> None:
    @CASES.add(
        *("2.7", "2.8", "7.1", "7.2"),
        needs=Needs(features=_ORDERED, vocab_size=5, rows=4),
        variant=str(window),
        profile="quick" if window < 100 else "full",
    )
    def the_window_ends_exactly_however_long_the_history(trial: Trial) -> None:
        shadow = trial.open(5, 4, exact=True, history_window=window)
        logits, old = as_logits(trial, [[2, 1, 0, 0, 0]] * 4), [4] * 4999
        # In the odd rows the n-gram begins one token before the window does.
        recent = [[*[3] * (1 - row % 2), 1, 2, 0, *[3] * (window - 5 + row % 2), 1, 2] for row in range(4)]
        settings, tokens = [_dry(8), _dry(8), _ngram(3), _ngram(3)], [1, 0, 1, 0]
        shadow.prepare_step(Request(row, settings[row], old, recent[row]) for row in range(4))
        # A full ring must have room for these, or their undoing would cost the window its oldest tokens.
        shadow.propose(logits, ids_of([[4] * 112] * 4))
        require_tokens("2.8", shadow.step(logits), tokens)
        for _ in range(1 if trial.profile == "quick" else 3):
            shadow.accumulate_counts(
                ids_of([[*old[: 200 if window < 100 else None], *own] for own in recent])
            )
            require_tokens("7.2", shadow.step(logits), tokens)


for _window in (7, 2048, 2049, 32_768, 100_003):
    _declare_window(_window)


@CASES.add("2.7", "2.8", "7.2", needs=Needs(features=_WORDS, vocab_size=5, rows=4), profile="full")
def a_ring_may_wrap_many_times(trial: Trial) -> None:
    shadow, random = trial.open(5, 4, history_window=300), np.random.default_rng(trial.seed % 2**64)
    loop, logits = random.integers(0, 3, 41).tolist(), as_logits(trial, [[2, 1.5, 1, 0, 0]] * 4)
    words = [(loop * 3)[start : start + 60] for start in range(41)][:34]
    settings = [_dry(0.01, 1.04), _dry(dry_window=45), _ngram(50), greedy(bad_words=words)]
    shadow.prepare_step(Request(row, params, [3]) for row, params in enumerate(settings))
    appended = 0
    for count in random.integers(1, 700, 40).tolist():
        shadow.accumulate_counts(ids_of([[loop[(appended + each) % 41] for each in range(count)]] * 4))
        appended += count
        shadow.apply_penalties(logits)
        shadow.propose(logits, ids_of([[loop[(appended + each) % 41] for each in range(5)]] * 4))


def _declare_long(window: int) -> None:
    @CASES.add(
        *("2.7", "2.8", "10.1"),
        needs=Needs(features=_ORDERED, vocab_size=20_001, rows=6),
        variant=str(window),
        profile="full",
    )
    def long_windows_full_of_repeats(trial: Trial) -> None:
        size, random = 20_001, np.random.default_rng(trial.seed % 2**64)
        values, length = bell_curve(trial.seed, 6, size), window + 77
        few = np.argsort(-values[0])[:3]
        values[:, few] = 10
        # In the last history, one token has been followed by thousands of others.
        after_one = np.where(np.arange(length)[::-1] % 2, random.integers(0, size, length), few[0])
        loops = [np.resize(random.choice(few, period), length) for period in (1, 2, 127, 129)]
        shadow, logits = trial.open(size, 6, history_window=window), as_logits(trial, values)
        stages: list[dict[str, Any]] = [
            {"dry_multiplier": 0.3, "dry_base": 1.03, "dry_allowed_length": 1, "top_p": 0.9},
            {"no_repeat_ngram_size": 2, "top_k": 5},
            {"no_repeat_ngram_size": 11, "dry_multiplier": 0.8, **PENALTIES},
        ]
        for stage in stages:
            shadow.release_all()
            shadow.prepare_step(
                Request(row, SamplingParams(seed=row, **stage), history[:-9], history[-9:])
                for row, history in enumerate([*loops, random.choice(few, length), after_one])
            )
            shadow.apply_penalties(logits)
            shadow.step(logits)


_declare_long(2048)
_declare_long(32_768)


@CASES.add("2.7", "2.8", needs=Needs(features=_ORDERED, vocab_size=5, rows=2), profile="full")
def the_largest_window(trial: Trial) -> None:
    history = [4, 1, 2, 0, *[3] * (2**20 - 5), 1, 2]
    examples = [Example([2, 1, 0, 0, 0], params, 1, history) for params in (_dry(8), _ngram(3))]
    ExampleBatch(trial, "2.8", examples, history_window=2**20).step()


@CASES.add("2.6", "7.1", needs=Needs(features=_WORDS, vocab_size=5, rows=5))
def a_bad_word_may_be_longer_than_the_window(trial: Trial) -> None:
    row, stem, longest = [3, 2, 1, 0, 0], [4, *[3] * 15], [4, *[3, 2] * 1023]
    examples = [
        Example(row, greedy(bad_words=[[*stem, 0]]), 1, output=[1, *stem]),
        Example(row, greedy(bad_words=[[*stem, 0]]), 0, stem[:1], stem[1:]),
        Example(row, greedy(bad_words=[[*longest, 0]]), 1, [1] * 200, longest),
        Example(row, greedy(bad_words=[[*longest, 0]]), 0, output=[1, *longest[1:]]),
        # Only the words at both ends match.
        Example(row, greedy(bad_words=[[3, 1], [1, *longest[-999:], 2], [*stem, 0]]), 2, output=stem),
    ]
    batch = ExampleBatch(trial, "2.6", examples, history_window=1)
    if trial.profile == "full":
        batch.shadow.propose(batch.logits, ids_of([[1] * 112] * 5))
    batch.step()


def _scene(seed: int, size: int) -> Scene:
    """Each request has been going round three tokens, which lie far apart and have its best logits."""
    a, b, c, d = size - 1, 1, size // 2, 33
    values = bell_curve(seed, 8, size)
    values[:, [a, b, c, d]] = [14, 13.5, 13, 12.5]
    output = [b, c, *[a, b, c] * 8]
    # The first word turns the request away from its best token, and the others match only after that.
    words = [[*output[-17:], a], [*output[-20:], b, a], [*output[-18:], b, b, a], [*output, b, b, b]]
    kinds: list[dict[str, Any]] = [
        {"temperature": 0, "dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_breaker_ids": [d]},
        {"top_k": 2, "no_repeat_ngram_size": 2, "no_repeat_ngram_window": 7},
        {"temperature": 0, "bad_words": words},
        {
            "dry_multiplier": 2,
            "dry_base": 1.25,
            "dry_allowed_length": 1,
            "no_repeat_ngram_size": 3,
            **PENALTIES,
        },
        {"top_p": 0.9, "dry_multiplier": 1.5, "dry_allowed_length": 1, "dry_window": 5},
        {"top_k": 50},
        {"min_p": 0.05, "no_repeat_ngram_size": 1, "no_repeat_ngram_exempt_ids": [c]},
        {"top_k": 1000, "top_p": 0.8, "no_repeat_ngram_size": 2, "dry_multiplier": 3, "logit_bias": {a: 4}},
    ]
    requests = [
        Request(row, SamplingParams(seed=(seed + row) % 2**63, logprobs=3, **kind), [d, a], output)
        for row, kind in enumerate(kinds)
    ]
    return Scene(requests, values, {"history_window": 12}, detour=[d, c, d, a])


CASES += tours("repeats", ("2.6", "2.7", "2.8"), Needs(features=_WORDS), _scene)

"""Clauses 2.1 to 2.5: padding, NaN, bias and penalties."""

from collections import Counter

from sampling_core import Request, SamplingParams, Status

from ..spec.mismatch import require_equal
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import decode, seeded
from ._examples import Example, ExampleBatch, greedy
from ._expect import require_close, require_tokens
from ._inputs import FLOAT32_MAX, INF, NAN, as_logits
from ._seeds import seed_favouring

CASES = CaseList()

_PADDED_ROW = [-4, -2, -3, 0, 0, 0, 0, 0]


@CASES.add("2.1", needs=Needs(vocab_size=3, rows=5))
def padding_never_outranks_real_tokens(trial: Trial) -> None:
    shadow = trial.open(3, 5, exact=True)
    drawing = seeded([seed_favouring(token) for token in (0, 1, 2, 3)])
    shadow.prepare_step([Request("greedy", greedy()), *drawing])
    result = shadow.step(as_logits(trial, [_PADDED_ROW] * 5))
    require_equal("2.1", "tokens", result.tokens[:4].tolist(), [1, 0, 1, 2])


@CASES.add("2.1", "4.2", needs=Needs(vocab_size=3, rows=32), profile="full")
def padding_takes_no_probability(trial: Trial) -> None:
    shadow = trial.open(3, 32, exact=True)
    streams = decode(shadow, seeded(range(32)), as_logits(trial, [_PADDED_ROW] * 32), steps=64)
    counts = Counter(token for stream in streams for token in stream)
    for token, probability in enumerate([0.090, 0.665, 0.245]):
        deviation = (probability * (1 - probability) / counts.total()) ** 0.5
        share = counts[token] / counts.total()
        require_close("2.1", f"share of token {token}", share, probability, 4 * deviation)


@CASES.add("2.2", "2.3", "2.4", "2.5", needs=Needs(vocab_size=3, rows=3))
def nan_and_infinities_survive_adjusting(trial: Trial) -> None:
    lifting = greedy(logit_bias={0: 1e38}, repetition_penalty=0.5, presence_penalty=-1e38)
    sinking = greedy(logit_bias={1: -1e38}, repetition_penalty=1e38, frequency_penalty=3e38)
    examples = [
        Example([NAN, 1, 2], lifting, 2, output=[0], status=Status.NAN, adjusted=[-INF, 1, 2]),
        Example([-INF, 1, 2], lifting, 2, output=[0], adjusted=[-INF, 1, 2]),
        Example([1, INF, 2], sinking, 1, output=[1, 1], adjusted=[1, INF, 2]),
    ]
    ExampleBatch(trial, "2", examples).step()


@CASES.add("2.3", needs=Needs(vocab_size=3, rows=3))
def bias_is_added(trial: Trial) -> None:
    examples = [
        Example([2, 1, 0], greedy(logit_bias={2: 2.5}), 2, adjusted=[2, 1, 2.5]),
        Example([2, 1, 0], greedy(logit_bias={"0": -1.5, "2": 0}), 1, adjusted=[0.5, 1, 0]),
        Example([2, 1, 0], SamplingParams(logit_bias={1: 100}, seed=1), 1, adjusted=[2, 101, 0]),
    ]
    ExampleBatch(trial, "2.3", examples).step()


@CASES.add("2.4", needs=Needs(vocab_size=5, rows=4))
def repetition_follows_the_sign_and_acts_once(trial: Trial) -> None:
    row, halving = [3, 0.5, -0.5, 0, 1], greedy(repetition_penalty=2)
    examples = [
        Example(row, halving, 0, output=[0, 1, 1, 2, 3], adjusted=[1.5, 0.25, -1, 0, 1]),
        Example(row, halving, 0, prompt=[0, 0, 2], output=[0, 0], adjusted=[1.5, 0.5, -1, 0, 1]),
        Example([-1, -1.5], halving, 1, prompt=[0], adjusted=[-2, -1.5]),
        Example([-1, -1.5], greedy(repetition_penalty=0.5), 1, prompt=[1], adjusted=[-1, -0.75]),
    ]
    ExampleBatch(trial, "2.4", examples).step()


@CASES.add("2.5", needs=Needs(vocab_size=4, rows=4))
def frequency_and_presence_follow_the_counts(trial: Trial) -> None:
    both = greedy(frequency_penalty=0.5, presence_penalty=0.25)
    examples = [
        # A large penalty must not round its neighbours, nor a count be rounded to bfloat16.
        Example(
            [1, 1.25, 1.5, 0], greedy(frequency_penalty=2), 2, output=[0] * 256, adjusted=[-511, 1.25, 1.5, 0]
        ),
        Example(
            [0, 0.25],
            greedy(frequency_penalty=0.5),
            0,
            output=[0] * 256 + [1] * 257,
            adjusted=[-128, -128.25],
        ),
        Example([2, 2, 2, 1], both, 2, prompt=[2, 2], output=[0, 1, 0], adjusted=[0.75, 1.25, 2, 1]),
        Example([2, 0, 0], greedy(presence_penalty=-3), 1, output=[2, 2, 1], adjusted=[2, 3, 3]),
    ]
    ExampleBatch(trial, "2.5", examples).step()


@CASES.add("2.3", "2.4", "2.5", "5", needs=Needs(logit_dtype="float32", vocab_size=3, rows=4))
def finite_logits_saturate(trial: Trial) -> None:
    top = FLOAT32_MAX
    examples = [
        Example([-top] * 3, greedy(repetition_penalty=1.1), 0, output=[0, 1, 2], adjusted=[-top] * 3),
        Example([top, top], greedy(repetition_penalty=0.5), 0, prompt=[1], adjusted=[top, top]),
        Example([0, 0], greedy(frequency_penalty=3e38), 0, output=[0, 0, 0, 1, 1], adjusted=[-top, -top]),
        # It saturates after each clause, not once at the end.
        Example([top, 2e38], greedy(logit_bias={0: top}, repetition_penalty=2), 1, [0], adjusted=[top / 2]),
    ]
    ExampleBatch(trial, "2", examples, "float32").step()


@CASES.add("2.5", "7.2", needs=Needs(vocab_size=2, rows=2))
def counts_grow_past_256_and_65536(trial: Trial) -> None:
    shadow = trial.open(2, 2, exact=True)
    params = greedy(frequency_penalty=0.5)
    shadow.prepare_step(Request(n, params, output=[0] * (n - 1) + [1] * n) for n in (256, 65_536))
    for token in (0, 1, 0, 1):
        require_tokens("2.5", shadow.step(as_logits(trial, [[0, 0.25]] * 2)), [token, token])

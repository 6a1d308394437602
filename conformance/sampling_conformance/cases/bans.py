"""Clause 2.6: what becomes -inf."""

from sampling_core import Request, SamplingParams, Status

from ._case import Needs, Trial
from ._declare import CaseList
from ._examples import Example, ExampleBatch, greedy, probes
from ._expect import require_statuses, require_tokens
from ._inputs import INF, as_logits, bitmask_of, spikes
from ._seeds import seed_favouring

CASES = CaseList()


@CASES.add("2.6", needs=Needs(vocab_size=67, rows=7))
def bias_allow_list_and_stop_ids_ban(trial: Trial) -> None:
    stopping = greedy(min_tokens=2, stop_token_ids=[0, 2])
    examples = [
        Example([INF, 1, 0], greedy(logit_bias={0: -INF}), 1, adjusted=[-INF, 1, 0]),
        Example([INF, 1, 0], greedy(allowed_token_ids=[2], logit_bias={1: 9}), 2, adjusted=[-INF, -INF, 0]),
        Example([INF, 1, 2], stopping, 1, prompt=[1, 1], output=[1], adjusted=[-INF, 1, -INF]),
        Example([3, 1, 2], stopping, 0, output=[1, 1], adjusted=[3, 1, 2]),
        *probes([0] * 67, SamplingParams(allowed_token_ids=[66, 31, 31, 33]), {31, 33, 66}, [31, 32, 66]),
    ]
    ExampleBatch(trial, "2.6", examples).step()


@CASES.add("2.6", "7.2", needs=Needs(vocab_size=3, rows=3))
def stop_ids_return_at_min_tokens(trial: Trial) -> None:
    shadow = trial.open(3, 3, exact=True)
    waiting = greedy(min_tokens=2, stop_token_ids=[0])
    never_allowed = greedy(min_tokens=1, stop_token_ids=[0, 1], logit_bias={0: -INF})
    shadow.prepare_step(
        [Request("new", waiting, [1] * 5), Request("resumed", waiting, [1], [1]), Request(2, never_allowed)]
    )
    for tokens in ([1, 1, 2], [1, 0, 1], [0, 0, 1]):
        require_tokens("2.6", shadow.step(as_logits(trial, [[2, 1, 0]] * 3)), tokens)


@CASES.add("2.6", needs=Needs(features=("bitmask",), vocab_size=67, rows=4))
def grammar_bits_follow_xgrammar(trial: Trial) -> None:
    shadow = trial.open(67, 4, exact=True)
    drawing = SamplingParams(seed=seed_favouring(30))
    listed = greedy(allowed_token_ids=[1, 40, 66])
    shadow.prepare_step([Request(0, greedy()), Request(1, greedy()), Request(2, drawing), Request(3, listed)])
    logits = as_logits(trial, [spikes(67, {0: INF}), range(67), [0] * 67, range(67)])
    # Bit 31 is a word's sign; the bits past the vocabulary mean nothing.
    exact = bitmask_of([[31], [1, 32, 65, 67, 95], [63], [1, 2, 65]], words=3)
    shadow.apply_penalties(logits, exact)
    require_tokens("2.6", shadow.step(logits, exact), [31, 65, 63, 1])
    short = bitmask_of([[5], range(64), [31], range(64)], words=2)
    require_tokens("2.6", shadow.step(logits, short), [5, 63, 31, 40])
    long = bitmask_of([[66, 100], range(128), [32, 127], range(128)], words=4)
    require_tokens("2.6", shadow.step(logits, long), [66, 66, 32, 66])
    # A mask holds for its own step alone.
    require_tokens("2.6", shadow.step(as_logits(trial, [spikes(67, {9: 64})] * 4)), [9, 9, 9, 1])


@CASES.add("2.6", "5", needs=Needs(features=("bitmask",), vocab_size=4))
def grammar_and_stop_ids_can_ban_everything(trial: Trial) -> None:
    shadow = trial.open(4, 1, exact=True)
    params = greedy(min_tokens=6, stop_token_ids=[3], presence_penalty=4)
    shadow.prepare_step([Request("a", params, output=[1, 2])])
    logits = as_logits(trial, [[3, 2, 1, 5]])
    result = shadow.step(logits, bitmask_of([[3]], words=1))
    require_statuses("5", result, [Status.EMPTY])
    require_tokens("5", result, [0])
    # Had token 0 been appended, the presence penalty would put it behind token 1.
    require_tokens("5", shadow.step(as_logits(trial, [[0, 3, 1, 5]])), [0])


@CASES.add("2.6", needs=Needs(features=("bad_words",), vocab_size=4, rows=7))
def bad_words_match_the_end_of_the_output(trial: Trial) -> None:
    row, word = [INF, 2, 1, 0], greedy(bad_words=[[2, 3, 0]])
    examples = [
        Example(row, greedy(bad_words=[[0]]), 1, adjusted=[-INF, 2, 1, 0]),
        Example(row, word, 1, output=[1, 2, 3], adjusted=[-INF, 2, 1, 0]),
        Example(row, word, 0, output=[2, 3, 1]),
        Example(row, word, 0, output=[3, 2]),
        Example(row, word, 0, prompt=[2], output=[3]),
        # An empty output must not read as a run of token 0.
        Example(row, greedy(bad_words=[[0, 0], [0, 0, 0]]), 0),
        Example(row, greedy(bad_words=[[3, 0], [2, 3, 1], [1, 3, 2]]), 2, output=[2, 3]),
    ]
    ExampleBatch(trial, "2.6", examples).step()


@CASES.add("2.6", "7.2", needs=Needs(features=("bad_words",), vocab_size=3, rows=2))
def bad_words_move_with_the_output(trial: Trial) -> None:
    shadow = trial.open(3, 2, exact=True)
    # In the second request, two reasons ban token 0, and one of them ends first.
    overlapping = greedy(bad_words=[[1, 0]], min_tokens=3, stop_token_ids=[0, 2])
    shadow.prepare_step([Request(0, greedy(bad_words=[[0, 0, 0]])), Request(1, overlapping)])
    for tokens in ([0, 1], [0, 1], [1, 1], [0, 1]):
        require_tokens("2.6", shadow.step(as_logits(trial, [[2, 1, 0]] * 2)), tokens)

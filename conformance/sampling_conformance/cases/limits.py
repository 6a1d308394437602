"""Requests at the limits that docs/api.md gives."""

import numpy as np

from sampling_core import Request, SamplingParams

from ..spec.mismatch import require_equal
from ._case import Needs, Trial
from ._declare import CaseList
from ._examples import Example, ExampleBatch, greedy
from ._expect import require_tokens
from ._inputs import INF, as_logits, spikes
from ._seeds import seed_favouring

CASES = CaseList()


@CASES.add("2.6", needs=Needs(features=("bad_words",), vocab_size=201, rows=2))
def bad_words_128_of_16_tokens(trial: Trial) -> None:
    shadow = trial.open(201, 2, exact=True)
    stem = [*range(150, 163), 0]
    one_stem = greedy(bad_words=[[200, *stem, last] for last in range(1, 129)])
    # These differ in their first token, so only the last of them matches.
    many_stems = greedy(bad_words=[[first, *stem, 128 - first] for first in range(128)])
    shadow.prepare_step(
        [
            Request(0, one_stem, output=[7] * 200 + [200, *stem[:-1]]),
            Request(1, many_stems, output=[127, *stem[:-1]]),
        ]
    )
    require_tokens("2.6", shadow.step(as_logits(trial, [spikes(201, {0: 1})] * 2)), [0, 0])
    logits = as_logits(trial, [[-INF, *range(200, 0, -1)]] * 2)
    shadow.apply_penalties(logits)
    require_tokens("2.6", shadow.step(logits), [129, 2])


@CASES.add("2.6", needs=Needs(vocab_size=201))
def stop_ids_128(trial: Trial) -> None:
    params = greedy(min_tokens=1, stop_token_ids=range(128))
    batch = ExampleBatch(trial, "2.6", [Example(range(201, 0, -1), params, 128, adjusted=[-INF] * 128)])
    batch.step()
    require_tokens("2.6", batch.shadow.step(batch.logits), [0])


@CASES.add("2.3", "2.6", needs=Needs(vocab_size=9001, rows=3))
def allow_list_and_bias_as_long_as_the_vocabulary(trial: Trial) -> None:
    _check_vocabulary_sized_lists(trial, 9001)


@CASES.add("2.3", "2.6", needs=Needs(vocab_size=151_936, rows=3), profile="full")
def allow_list_and_bias_as_long_as_a_large_vocabulary(trial: Trial) -> None:
    _check_vocabulary_sized_lists(trial, 151_936)


def _check_vocabulary_sized_lists(trial: Trial, size: int) -> None:
    last, row = size - 1, spikes(size, {0: 2, size - 2: 1})
    examples = [
        Example(row, greedy(allowed_token_ids=range(1, size)), last - 1, adjusted=[-INF, 0]),
        Example(
            row, greedy(logit_bias={token: 1 + 2.0 * token for token in range(size)}), last, adjusted=[3, 3]
        ),
        Example(row, SamplingParams(logit_bias=dict.fromkeys(range(last), -INF), seed=1), last),
    ]
    ExampleBatch(trial, "2", examples, max_biased_ids=size).step()


@CASES.add("2.4", "2.5", "4.4", needs=Needs(vocab_size=9001))
def history_of_a_million_tokens(trial: Trial) -> None:
    shadow = trial.open(9001, 1, exact=True)
    random = np.random.default_rng(0)
    prompt, output = random.integers(0, 6000, 600_000), random.integers(3000, 8999, 400_000)
    # These two tokens occur only at the very start, so a backend that cuts the history short misses them.
    prompt[0], output[0] = 9000, 8999
    seed = seed_favouring(8999, position=999_999)
    params = SamplingParams(repetition_penalty=1.5, frequency_penalty=0.01, presence_penalty=0.5, seed=seed)
    shadow.prepare_step([Request("a", params, prompt, output)])
    logits = as_logits(trial, [[1] * 9001])
    shadow.apply_penalties(logits)
    require_tokens("4.4", shadow.step(logits), [8999])


@CASES.add("2.5", needs=Needs(logit_dtype="float32", vocab_size=2), profile="full")
def counts_are_exact_to_2_to_the_24(trial: Trial) -> None:
    # The results are written out, since 10.1 would let a count this large be off by 16.
    shadow = trial.open(2, 1)
    sampler = shadow.sampler
    sampler.prepare_step([Request("a", greedy(frequency_penalty=1), output=np.zeros(2**24 - 1, np.int32))])
    logits = sampler.from_torch(as_logits(trial, [[2**24, 0.5]], "float32"))
    tokens = [int(sampler.step(logits).cpu().tokens[0]) for _ in range(2)]
    shadow.draws_compared += len(tokens)
    require_equal("2.5", "tokens at counts of 2^24 - 1 and 2^24", tokens, [0, 1])

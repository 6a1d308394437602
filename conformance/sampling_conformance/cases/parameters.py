"""Section 1: what parameters mean at their edges, and that a refusal changes nothing."""

from sampling_core import InvalidParams, Request, SamplingParams

from ..spec.mismatch import Mismatch, require_equal
from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import decode, seeded
from ._examples import Example, ExampleBatch, greedy, probes
from ._expect import require_tokens
from ._inputs import as_logits

CASES = CaseList()


@CASES.add("1", "4.1", needs=Needs(vocab_size=2, rows=4))
def three_parameters_make_a_row_greedy(trial: Trial) -> None:
    examples = [
        *probes([0, 0], SamplingParams(temperature=9.9e-6), {0}, [1]),
        *probes([0, 0], SamplingParams(temperature=1e-5), {0, 1}, [1]),
        *probes([0, 0], SamplingParams(top_k=1), {0}, [1]),
        *probes([0, 0], SamplingParams(top_p=0), {0}, [1]),
    ]
    ExampleBatch(trial, "1", examples).step()


@CASES.add("1", needs=Needs(vocab_size=2, rows=8))
def parameters_keep_float32_precision(trial: Trial) -> None:
    """Each token would change if its row's parameter were rounded to 16 bits."""
    examples = [
        Example([1, 1], greedy(repetition_penalty=1.0002), 1, prompt=[0]),
        Example([2, 1], greedy(frequency_penalty=1.0002), 1, output=[0]),
        Example([2, 1], greedy(presence_penalty=1.0002), 1, output=[0]),
        Example([2, 1], greedy(logit_bias={1: 1.0002}), 1),
        *probes([0, 0], SamplingParams(top_p=0.5001), {0, 1}, [1]),
        # The weight of token 1 is 0.367879 at temperature 1, and 0.367953 at 1.0002.
        *probes([0, -1], SamplingParams(min_p=0.36786), {0, 1}, [1]),
        *probes([0, -1], SamplingParams(min_p=0.3679), {0}, [1]),
        *probes([0, -1], SamplingParams(min_p=0.36792, temperature=1.0002), {0, 1}, [1]),
    ]
    ExampleBatch(trial, "1", examples).step()


@CASES.add("1", "4.3", needs=Needs(vocab_size=1001, rows=6))
def all_64_bits_of_a_seed_count(trial: Trial) -> None:
    shadow = trial.open(1001, 6, exact=True)
    seeds = [2**31, 2**32, 2**53 + 1, 2**64 - 1, 2**63, -(2**63)]
    streams = decode(shadow, seeded(seeds), as_logits(trial, [[0] * 1001] * 6), steps=1)
    require_equal("1", "token of seed -2^63, which is 2^63 modulo 2^64", streams[5], streams[4])


@CASES.add("1", needs=Needs(vocab_size=3, rows=2))
def a_refused_batch_changes_nothing(trial: Trial) -> None:
    shadow = trial.open(3, 2, exact=True)
    shadow.prepare_step([None, Request("a", greedy(presence_penalty=4), output=[0])])
    outside_the_vocabulary = {
        "prompt": Request("b", prompt=[3]),
        "output": Request("b", output=[-1]),
        "logit_bias": Request("b", greedy(logit_bias={3: 1})),
        "allowed_token_ids": Request("b", greedy(allowed_token_ids=[0, 3])),
        "stop_token_ids": Request("b", greedy(min_tokens=1, stop_token_ids=[3])),
    }
    for field, request in outside_the_vocabulary.items():
        try:
            shadow.prepare_step([Request("a", greedy()), request])
        except InvalidParams:
            continue
        raise Mismatch("1", f"answer to an id outside the vocabulary in {field}", "accepted", "InvalidParams")
    require_tokens("1", shadow.step(as_logits(trial, [[2, 1, 0]] * 2)), [0, 1])

"""Section 3: the ranking, min-p, top-k and top-p.

A probe's seed favours one token, which is then drawn if and only if it is kept.
"""

import torch

from sampling_core import SamplingParams

from ._case import Needs, Trial
from ._declare import CaseList
from ._examples import Example, ExampleBatch, probes
from ._inputs import INF, ids_of, log_of, padded, spikes

CASES = CaseList()


@CASES.add("3.1", needs=Needs(vocab_size=4, rows=7))
def min_p_keeps_weights_at_or_above_it(trial: Trial) -> None:
    row = log_of([0.1, 0.5, 0.15, 0.25])
    examples = [
        *probes(row, SamplingParams(min_p=0.25), {1, 2, 3}, [0, 2]),
        # Weights are taken after the temperature: here 0.04, 1, 0.09 and 0.25.
        *probes(row, SamplingParams(min_p=0.2, temperature=0.5), {1, 3}, [2, 3]),
        *probes([1, 2, 2, 1.5], SamplingParams(min_p=1), {1, 2}, [1, 2, 3]),
    ]
    ExampleBatch(trial, "3.1", examples).step()


@CASES.add("3.2", needs=Needs(vocab_size=5, rows=8))
def top_k_keeps_the_first_k(trial: Trial) -> None:
    examples = [
        *probes([0, 3, 1, 4, 2], SamplingParams(top_k=3), {1, 3, 4}, [2, 4]),
        *probes([1, 2, 1, 1, 1], SamplingParams(top_k=3), {0, 1, 2}, [2, 3]),
        *probes([-0.0, -0.0, 0.0, 0.0], SamplingParams(top_k=2), {0, 1}, [1, 2]),
        *probes([-INF, 0, -INF, 1, -INF], SamplingParams(top_k=4), {1, 3}, [0, 1]),
    ]
    ExampleBatch(trial, "3.2", examples).step()


@CASES.add("1", "3.2", needs=Needs(vocab_size=64, rows=8))
def top_k_has_no_cap(trial: Trial) -> None:
    flat = [0] * 64
    examples = [
        *probes(flat, SamplingParams(), range(64), [32, 63]),
        *(probes(flat, SamplingParams(top_k=off), range(64), [63])[0] for off in (-1, 64, 2**40)),
        *probes(flat, SamplingParams(top_k=33), range(33), [32, 33]),
        *probes(flat, SamplingParams(top_k=63), range(63), [63]),
    ]
    ExampleBatch(trial, "3.2", examples).step()


@CASES.add("3.2", needs=Needs(vocab_size=64, rows=64), profile="full")
def all_of_64_equal_tokens_are_drawn(trial: Trial) -> None:
    ExampleBatch(trial, "3.2", probes([0] * 64, SamplingParams(), range(64), range(64))).step()


@CASES.add("3.3", needs=Needs(vocab_size=4, rows=8))
def top_p_keeps_no_token_too_many(trial: Trial) -> None:
    row = log_of([0.1, 0.5, 0.15, 0.25])
    examples = [
        *probes([0, 0, 0, 0], SamplingParams(top_p=0.5), {0, 1}, [1, 2]),
        # Without the factor of 1 - 2^-20, float64 would keep token 1 and float32 would not.
        *probes([20, 20, 0], SamplingParams(top_p=0.5), {0}, [1]),
        *probes(row, SamplingParams(top_p=0.8), {1, 2, 3}, [0, 2]),
        *probes(row, SamplingParams(top_p=0.8, temperature=0.5), {1, 3}, [2, 3]),
        *probes([0, -18], SamplingParams(top_p=1), {0, 1}, [1]),
    ]
    ExampleBatch(trial, "3.3", examples).step()


@CASES.add("3.2", "3.3", "7.3", "8", needs=Needs(vocab_size=4, rows=2))
def filters_combine_alike_on_every_path(trial: Trial) -> None:
    examples = probes(log_of([0.45, 0.25, 0.2, 0.1]), SamplingParams(top_k=2, top_p=0.6), {0}, [1, 2])
    batch = ExampleBatch(trial, "3.3", examples)
    sampled = batch.shadow.sample(batch.shadow.apply_penalties(batch.logits), batch.logits)
    batch.check(sampled.tokens, sampled.status)
    batch.step()
    batch.restart()
    logits = padded(torch.stack([batch.logits] * 3, dim=1), 8)
    verified = batch.shadow.verify(logits, ids_of([[1, 0], [2, 0]]))
    batch.check(verified.tokens[:, 0], verified.status)


@CASES.add("3.2", "4.1", "4.5", needs=Needs(vocab_size=128, rows=3))
def ties_go_by_id_across_shards(trial: Trial) -> None:
    two, three = spikes(128, {20: 512, 100: 512}), spikes(128, {20: 512, 70: 512, 100: 512})
    examples = [
        Example(two, SamplingParams(temperature=0), 20),
        *probes(three, SamplingParams(top_k=2), {20, 70}, [70, 100]),
    ]
    # By default a mesh shares the vocabulary out; the other widths leave whole chips with padding.
    for width in (None, 128, 160) if trial.capabilities.shards else (None,):
        ExampleBatch(trial, "4.5", examples, shard_width=width).step()

"""Rows and requests that strain the shards' protocol. The host tier and the simulated mesh share them."""

from dataclasses import fields

import torch

from sampling_conformance.spec.noise import noise
from sampling_core import Request, SamplingParams

FILTERS = {
    "greedy": {"temperature": 0},
    "top_k 1": {"top_k": 1},
    "no filter": {},
    "min_p": {"min_p": 0.02},
    "top_k 64": {"top_k": 64},
    "top_k 20, top_p, min_p": {"top_k": 20, "top_p": 0.8, "min_p": 0.05},
    "top_k 65": {"top_k": 65},
    "top_k 1100": {"top_k": 1100, "temperature": 3},
    "top_p": {"top_p": 0.7},
    "top_p near 1": {"top_p": 1 - 2**-24, "temperature": 2},
    "top_p, min_p": {"top_p": 0.9, "min_p": 0.1},
    "top_k 300, top_p": {"top_k": 300, "top_p": 0.6, "temperature": 2},
    "top_k 1100, top_p, min_p": {"top_k": 1100, "top_p": 0.95, "min_p": 0.03, "temperature": 2},
}


def usual(row):
    pass


def flat(row):
    row[:] = -1.5


def few_values(row):
    row.round_()


def tied_at_the_top(row):
    row[5 :: len(row) // 90] = 9


def only_the_last_columns(row):
    row[:-70] = -torch.inf


def three_tokens(row):
    row[:] = -torch.inf
    row[[0, len(row) // 2, -1]] = 2.0


def with_nans(row):
    row[[int(row.argmax()), -1]] = torch.nan


def with_infinities(row):
    row[[len(row) // 2, -2]] = torch.inf


def empty(row):
    row[:] = -torch.inf
    row[-1] = torch.nan


def far_apart(row):
    row[: len(row) // 2] -= 3e38
    row[len(row) // 2 : -200] -= 40


def tiny(row):
    row *= 1e-39


SHAPES = [usual, flat, few_values, tied_at_the_top, only_the_last_columns, three_tokens, with_nans]
SHAPES += [with_infinities, empty, far_apart, tiny]


def rows_of(shapes, vocab_size, seed=0):
    logits = 2 * torch.randn(len(shapes), vocab_size, generator=torch.Generator().manual_seed(seed))
    for shape, row in zip(shapes, logits, strict=True):
        shape(row)
    return logits


def staircase_row(tokens, vocab_size, seed):
    """Each of the tokens is a step, for a request with this seed that has one token of history."""
    ids = torch.tensor(tokens)
    noises, places = torch.from_numpy(noise(seed, 0, ids.numpy())).sort()
    row = torch.full((vocab_size,), -torch.inf)
    # Each token ranks below the one before, but gains twice as much noise as it loses in its logit.
    row[ids[places]] = -noises.float() / 2
    return row


def requests_of(settings, vocab_size):
    """One for each of the settings. Every other one has penalties, a bias and a banned stretch of ids."""
    adjustments = {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "logit_bias": {vocab_size - 3: 1.5} | dict.fromkeys(range(vocab_size // 3), -torch.inf),
    }
    prompt = range(0, vocab_size, 11)
    return [
        Request(row, SamplingParams(seed=row, **each, **(adjustments if row % 2 else {})), prompt)
        for row, each in enumerate(settings)
    ]


def bits_of(result):
    """Every field of a result, so that two compare equal only if they are the same bit for bit."""
    on_host = result.cpu()
    tensors = {each.name: getattr(on_host, each.name) for each in fields(on_host)}
    return {
        name: (each.view(torch.int32) if each.is_floating_point() else each).tolist()
        for name, each in tensors.items()
        if torch.is_tensor(each)
    }


def strained_results(sampler, vocab_size, seed):
    """Of a step, `kept` and `score` on one batch that has every filter twice, and every shape of row."""
    settings = [each | {"logprobs": 5} for each in FILTERS.values() for _ in range(2)]
    shapes = [SHAPES[(row + seed) % len(SHAPES)] for row in range(len(settings))]
    values = rows_of(shapes, vocab_size, seed)
    logits = sampler.from_torch(values.bfloat16() if seed % 2 else values)
    sampler.prepare_step(requests_of(settings, vocab_size))
    yield sampler.to_torch(sampler.kept(logits)).tolist()
    result = sampler.step(logits)
    yield bits_of(result)
    yield bits_of(sampler.score(logits, result.tokens, temperature=0.7, top=5))

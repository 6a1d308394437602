"""A continuous batch with mixed parameters, in which requests join, leave, move and change."""

import dataclasses
import itertools
import math
import random

import torch

from sampling_core import Request, SamplingParams

DRAWS = [
    {"temperature": 0},
    {"temperature": 1.3},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    {"top_k": 5, "min_p": 0.1},
    {"top_k": 1},
    {"top_k": 1000, "top_p": 0.95},
    {"top_k": 3000, "temperature": 2.0},
    {"top_p": 0.9},
    {"top_p": 0.3, "temperature": 1.5},
    {"min_p": 0.05},
    {"min_p": 0.001, "top_p": 0.8},
]


class Churn:
    def __init__(self, shadow, rows, vocab_size, seed=0):
        self.shadow, self.vocab_size = shadow, vocab_size
        self.random = random.Random(seed)
        self.batch = [None] * rows
        self.ids = itertools.count()

    def advance(self, logits):
        """Changes the batch and declares it. New histories and bans favour the best tokens of `logits`."""
        best = logits[:, : self.vocab_size].float().topk(min(8, self.vocab_size)).indices.tolist()
        self.random.shuffle(self.batch)
        for row, request in enumerate(self.batch):
            chance = self.random.random()
            if request is None and chance < 0.7:
                prompt, output = self.tokens(best[row], 200), self.tokens(best[row], 40)
                params = self.params(best[row], self.random.getrandbits(64))
                self.batch[row] = Request(next(self.ids), params, prompt, output)
            elif request is not None and chance < 0.1:
                self.shadow.release(request.id)
                self.batch[row] = None
            elif request is not None and chance < 0.25:
                params = self.params(best[row], request.params.seed)
                self.batch[row] = dataclasses.replace(request, params=params)
        self.shadow.prepare_step(self.batch)

    def bitmask(self):
        """Three quarters of the tokens for a few rows, and all of them for the others."""
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        shape = (2, len(self.batch), math.ceil(self.vocab_size / 32))
        first, second = torch.randint(-(2**31), 2**31, shape, generator=generator).int()
        return torch.where(torch.rand(len(self.batch), 1, generator=generator) < 0.2, first | second, -1)

    def tokens(self, best, most):
        pools = [best, range(min(self.vocab_size, 300)), range(self.vocab_size)]
        pool = self.random.sample(pools, 2)
        return [self.random.choice(self.random.choice(pool)) for _ in range(self.random.randint(1, most))]

    def params(self, best, seed):
        penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": -0.2}
        biases = {token: self.random.choice([-math.inf, -3.5, 2.25]) for token in self.tokens(best, 12)}
        options = [
            (0.5, penalties),
            (0.25, {"logit_bias": biases}),
            (0.1, {"allowed_token_ids": self.tokens(best, 500)}),
            (0.2, {"bad_words": [self.tokens(best, 2) for _ in range(6)]}),
            (0.2, {"min_tokens": 25, "stop_token_ids": best[:2]}),
            (0.3, {"logprobs": self.random.choice([0, 1, 5])}),
        ]
        fields = dict(self.random.choice(DRAWS))
        for chance, option in options:
            if self.random.random() < chance:
                fields |= option
        return SamplingParams(**fields, seed=seed)


def synthetic_logits(rows, vocab_size, generator):
    """bfloat16 rows from flat to peaked."""
    spread = torch.rand(rows, 1, generator=generator) * 4 + 0.2
    return (torch.randn(rows, vocab_size, generator=generator) * spread).bfloat16()

"""Churn with bad requests and NaN rows mixed in. --soak-steps 100000 makes it long."""

import dataclasses
import gc
import random
from pathlib import Path

import pytest
import torch

from sampling_core import Request, Sampler, SamplingError, SamplingParams, Status

VOCAB, ROWS = 300, 4
KINDS = [
    {"temperature": 0, "frequency_penalty": 0.3},
    {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2},
    {"top_p": 0.8, "presence_penalty": 0.5},
    {"min_p": 0.05, "logit_bias": {3: 2.0}, "bad_words": [[3, 3]]},
    {"temperature": 1.3, "min_tokens": 5, "stop_token_ids": [0]},
]
BAD_REQUESTS = [
    Request("bad", SamplingParams(logit_bias={VOCAB: 1.0})),
    Request("bad", prompt=[-1]),
    Request("bad", SamplingParams(logprobs=1000)),
    Request("bad", params={"top_k": 1}),
    "no request",
]
LOGITS = 3 * torch.randn(97, VOCAB, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass(eq=False)
class Life:
    params: SamplingParams
    prompt: list
    length: int
    is_broken: bool
    output: list = dataclasses.field(default_factory=list)

    def request(self):
        return Request(self, self.params, self.prompt, self.output)

    def logits(self):
        row = LOGITS[((self.prompt + self.output)[-1] + len(self.output)) % len(LOGITS)]
        return row.where(row > 8, torch.nan) if self.is_broken else row


class Soak:
    def __init__(self, sampler, alone, seed):
        self.sampler, self.alone, self.random = sampler, alone, random.Random(seed)
        self.live, self.evicted = [], []
        self.checked_tokens = self.refusals = self.broken_rows = 0

    def step(self):
        chance = self.random.random
        if self.live and chance() < 0.05:
            life = self.live.pop(0)
            life.params = dataclasses.replace(life.params, seed=self.sampler.seed_of(life))
            self.sampler.release(life)
            self.evicted.append(life)
        new = [self.evicted.pop() if self.evicted else self.new_life()] if len(self.live) < ROWS else []
        batch = [life if chance() < 0.9 else None for life in self.live] + new
        self.live += new
        self.random.shuffle(batch)
        requests = [life and life.request() for life in batch]
        if chance() < 0.1:
            with pytest.raises(SamplingError):
                self.sampler.prepare_step([*requests, self.random.choice(BAD_REQUESTS)])
            self.refusals += 1
        self.sampler.prepare_step(requests)
        logits = torch.stack([life.logits() if life else torch.full((VOCAB,), torch.nan) for life in batch])
        result = self.sampler.step(self.sampler.from_torch(logits)).cpu()
        for life, token, status in zip(batch, result.tokens.tolist(), result.status.tolist(), strict=True):
            assert status in (
                [Status.IDLE] if not life else [Status.NAN, Status.EMPTY] if life.is_broken else [Status.OK]
            )
            if life:
                self.broken_rows += life.is_broken
                life.output.append(token)
                if len(life.output) == life.length or status == Status.EMPTY:
                    self.finish(life)

    def new_life(self):
        draw = self.random
        params = SamplingParams(**draw.choice(KINDS), seed=draw.choice([None, draw.getrandbits(64)]))
        return Life(params, draw.choices(range(VOCAB), k=5), draw.randint(1, 12), draw.random() < 0.15)

    def finish(self, life):
        params = dataclasses.replace(life.params, seed=self.sampler.seed_of(life))
        self.sampler.release(life)
        self.live.remove(life)
        if not life.is_broken:
            again = Life(params, life.prompt, life.length, False)
            self.alone.prepare_step([again.request()])
            for _ in range(life.length):
                again.output.append(
                    int(self.alone.step(self.alone.from_torch(again.logits()[None])).cpu().tokens)
                )
            self.alone.release(again)
            assert life.output == again.output
            self.checked_tokens += life.length


def memory():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    return len(gc.get_objects()), resident, torch.cuda.memory_allocated() if torch.cuda.is_available() else 0


@pytest.mark.parametrize("backend", ["torch_ref", pytest.param("triton", marks=pytest.mark.gpu)])
def test_memory_stays_flat_and_good_requests_get_the_tokens_that_they_get_alone(backend, pytestconfig):
    steps = pytestconfig.getoption("--soak-steps")
    with (
        Sampler(backend, vocab_size=VOCAB, max_requests=ROWS + 1) as sampler,
        Sampler(backend, vocab_size=VOCAB, max_requests=1) as alone,
    ):
        soak = Soak(sampler, alone, pytestconfig.getoption("--soak-seed"))
        for step in range(steps):
            if step == steps // 5:
                before = memory()
            soak.step()
        objects, resident, on_gpu = (after - early for after, early in zip(memory(), before, strict=True))
    print(
        f"{steps:,} steps, {soak.checked_tokens:,} tokens checked; growth: {objects=}, {resident=}, {on_gpu=}"
    )
    assert soak.checked_tokens > steps and soak.refusals > steps // 20 and soak.broken_rows > steps // 20
    assert objects < 200 and resident < 8 * 2**20 and on_gpu <= 0

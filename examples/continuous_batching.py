"""A continuous-batching loop to copy: admission, eviction and resumption, a grammar, and logprobs.

It needs the `grammar` extra. Replace `ToyModel` with your own, and the rest stands.
"""

import dataclasses
import json
import zlib
from collections import deque

import torch
import xgrammar

from sampling_core import Request, Sampler, SamplingError, SamplingParams, Status

END = 128
VOCABULARY = [chr(code) for code in range(END)] + ["<end>"]
MAX_TOKENS = 48


@dataclasses.dataclass
class Sequence:
    name: str
    prompt: list[int]
    params: SamplingParams
    matcher: xgrammar.GrammarMatcher | None = None
    output: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    ending: str | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)


class ToyModel:
    """Logits that depend on a sequence's tokens alone, and favour letters."""

    def logits(self, batch: list[Sequence]) -> torch.Tensor:
        seeds = [zlib.crc32(bytes(each.prompt + each.output)) for each in batch]
        rows = [torch.randn(len(VOCABULARY), generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return torch.stack(rows) + torch.tensor(
            [6.0 * (text.islower() or text == " ") for text in VOCABULARY]
        )


class Engine:
    def __init__(self, sampler: Sampler, max_rows: int, cache_tokens: int) -> None:
        self.sampler, self.model = sampler, ToyModel()
        self.max_rows, self.cache_tokens = max_rows, cache_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.evictions = 0

    def run(self, sequences: list[Sequence]) -> None:
        self.waiting.extend(sequences)
        while self.waiting or self.running:
            self.evict()
            self.admit()
            if self.running:
                self.step()

    def fits(self, batch: list[Sequence]) -> bool:
        return len(batch) <= self.max_rows and sum(each.length + 1 for each in batch) <= self.cache_tokens

    def evict(self) -> None:
        while len(self.running) > 1 and not self.fits(self.running):
            victim = self.running.pop()
            # With its seed and its output, it goes on later as if it had never left.
            victim.params = dataclasses.replace(victim.params, seed=self.sampler.seed_of(victim.name))
            self.sampler.release(victim.name)
            self.waiting.appendleft(victim)
            self.evictions += 1

    def admit(self) -> None:
        while self.waiting and (not self.running or self.fits([*self.running, self.waiting[0]])):
            new = self.waiting.popleft()
            try:
                # One at a time, so that a refusal concerns this one. It leaves the others as they were.
                self.sampler.prepare_step([Request(new.name, new.params, new.prompt, new.output)])
            except SamplingError as error:
                new.ending = f"refused: {error}"
            else:
                self.running.append(new)

    def step(self) -> None:
        sampler, batch = self.sampler, self.running
        sampler.prepare_step([Request(each.name, each.params) for each in batch])
        bitmask = xgrammar.allocate_token_bitmask(len(batch), len(VOCABULARY))  # It starts by allowing all.
        for row, each in enumerate(batch):
            if each.matcher is not None:
                each.matcher.fill_next_token_bitmask(bitmask, row)
        result = sampler.step(sampler.from_torch(self.model.logits(batch)), sampler.from_torch(bitmask)).cpu()
        for row, each in enumerate(batch):
            if result.status[row] == Status.EMPTY:
                each.ending = "no token was left"
            else:
                self.append(each, int(result.tokens[row]), float(result.logprobs[row]))
            if each.ending:
                sampler.release(each.name)
        self.running = [each for each in batch if not each.ending]

    def append(self, sequence: Sequence, token: int, logprob: float) -> None:
        sequence.output.append(token)
        if sequence.params.logprobs is not None:
            sequence.logprobs.append(logprob)
        if sequence.matcher is not None:
            sequence.matcher.accept_token(token)
        if token == END or len(sequence.output) == MAX_TOKENS:
            sequence.ending = "stop" if token == END else "length"


def make_sequences() -> list[Sequence]:
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(VOCABULARY, stop_token_ids=[END]))
    schema = {"type": "object", "properties": {"hue": {"enum": ["red", "teal"]}}, "required": ["hue"]}
    grammar = compiler.compile_json_schema(json.dumps(schema), any_whitespace=False)
    at_length = {"min_tokens": 20, "stop_token_ids": [END]}
    return [
        Sequence("greedy", list(b"a"), SamplingParams(temperature=0, frequency_penalty=0.5, **at_length)),
        Sequence("nucleus", list(b"bb"), SamplingParams(top_p=0.9, seed=1, logprobs=0, **at_length)),
        Sequence("mistaken", list(b"c"), SamplingParams(logit_bias={9999: 1.0})),
        Sequence("json", list(b"d"), SamplingParams(seed=2), xgrammar.GrammarMatcher(grammar)),
        Sequence("top-k", list(b"ee"), SamplingParams(top_k=5, repetition_penalty=1.2, seed=3, **at_length)),
    ]


def main() -> None:
    sequences = make_sequences()
    with Sampler("auto", vocab_size=len(VOCABULARY), max_requests=3) as sampler:
        engine = Engine(sampler, max_rows=3, cache_tokens=36)
        engine.run(sequences)
    for each in sequences:
        text = "".join(VOCABULARY[token] for token in each.output if token != END)
        odds = f", logprob {sum(each.logprobs):.1f}" if each.logprobs else ""
        print(f"{each.name}: {text!r} ({each.ending}{odds})")
    print(f"{engine.evictions} evictions")


if __name__ == "__main__":
    main()

"""Times torch_ref on one CPU thread, beside transformers and beside the least that plain torch must do."""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from sampling_core import Sampler
from sampling_tools.bench.recording import read_recording
from sampling_tools.bench.steps import Bench
from sampling_tools.bench.workloads import COMMON_MODES, TEXT_MODES, Batch

ROWS, VOCAB_SIZE = (1, 32), 128_256
ROUNDS, SECONDS_A_TURN = 9, 0.02
FLOOR_CHUNK, FLOOR_K = 128, 50

Call = Callable[[], object]


def our_call(batch: Batch, sampler: Sampler) -> Call:
    sampler.prepare_step(batch.requests)
    return functools.partial(getattr(sampler, batch.mode.call), batch.logits)


def their_call(batch: Batch) -> Call:
    """What `generate` does with logits. It has no frequency or presence penalty, so it does less than we."""
    params = batch.requests[0].params
    wanted = [
        (transformers.RepetitionPenaltyLogitsProcessor, params.repetition_penalty, (1,)),
        (transformers.TemperatureLogitsWarper, params.temperature, (0, 1)),
        (transformers.TopKLogitsWarper, params.top_k, (0,)),
        (transformers.TopPLogitsWarper, params.top_p, (1,)),
        (transformers.MinPLogitsWarper, params.min_p, (0,)),
    ]
    processors = transformers.LogitsProcessorList(
        kind(value) for kind, value, off in wanted if value not in off
    )
    texts = [np.concatenate([request.prompt, request.output]).astype(np.int64) for request in batch.requests]
    # A shorter text is padded with its own first token, which leaves the penalty as it is.
    longest = max(map(len, texts))
    history = torch.from_numpy(np.stack([np.pad(ids, (longest - len(ids), 0), "edge") for ids in texts]))

    def call() -> object:
        scores = processors(history, batch.logits.float())
        tokens = (
            torch.multinomial(scores.softmax(-1), 1) if params.temperature else scores.argmax(-1)[:, None]
        )
        if params.logprobs is not None:
            return tokens, scores.log_softmax(-1).gather(1, tokens)
        return torch.cat([history, tokens], dim=-1) if batch.mode.call == "step" else tokens

    return call


def floor(logits: torch.Tensor) -> torch.Tensor:
    """Each row's 50 best logits, from the 50 chunks with the highest maxima. It draws nothing."""
    chunks = logits.float().view(len(logits), -1, FLOOR_CHUNK)
    chosen = chunks.amax(2).topk(FLOOR_K).indices
    return chunks[torch.arange(len(logits))[:, None], chosen].flatten(1).topk(FLOOR_K).values


def time_a_turn(calls: Sequence[Call]) -> float:
    """The mean time of a call. It is this thread's CPU time, which leaves out other processes' turns."""
    start, made = time.thread_time(), 0
    while (spent := time.thread_time() - start) < SECONDS_A_TURN:
        for call in calls:
            call()
        made += len(calls)
    return spent / made


def milliseconds(batches: list[Batch]) -> list[float]:
    """Ours, transformers' and the floor's. They take turns, so that a busy moment slows them all."""
    sampler = functools.partial(
        Sampler, "torch_ref", vocab_size=VOCAB_SIZE, max_requests=len(batches[0].logits)
    )
    rounds = []
    for _ in range(ROUNDS):
        # Each round has new samplers, so that the histories that a step appends to stay near their length.
        with contextlib.ExitStack() as stack:
            sides: list[list[Call]] = [
                [our_call(batch, stack.enter_context(sampler())) for batch in batches],
                [their_call(batch) for batch in batches],
                [functools.partial(floor, batch.logits) for batch in batches],
            ]
            rounds.append([time_a_turn(calls) for calls in sides])
    return [1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def main() -> None:
    modes = TEXT_MODES | COMMON_MODES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logits", type=Path, help="a file from record_logits.py, for the text- modes")
    parser.add_argument("--modes", nargs="+", choices=modes, help="by default, all that can run")
    arguments = parser.parse_args()
    names = arguments.modes or list(modes if arguments.logits else COMMON_MODES)
    if not arguments.logits and TEXT_MODES.keys() & names:
        parser.error("the text- modes need --logits")

    torch.set_num_threads(1)
    bench = Bench("torch_ref", "cpu", arguments.logits and read_recording(arguments.logits))
    print(f"ms a call on one thread, at vocabulary {VOCAB_SIZE:,}")
    print(f"{'mode':<28}{'rows':>4}{'torch_ref':>11}{'transformers':>14}{'floor':>8}", end="")
    print(f"{'theirs/ours':>13}{'ours/floor':>12}")
    for name in names:
        for rows in ROWS:
            batches = bench.batches(modes[name], rows, VOCAB_SIZE)
            bench.time(batches)  # This checks our tokens against the specification.
            ours, theirs, least = milliseconds(batches)
            print(f"{name:<28}{rows:>4}{ours:>11.3f}{theirs:>14.3f}{least:>8.3f}", end="")
            print(f"{theirs / ours:>13.2f}{ours / least:>12.1f}", flush=True)


if __name__ == "__main__":
    main()

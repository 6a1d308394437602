"""Times torch_ref on the CPU beside transformers' logits processors with multinomial, on the same rows."""

import functools

import numpy as np
import torch
import transformers

from sampling_tools.bench.steps import Bench
from sampling_tools.bench.timing import time_on_the_host
from sampling_tools.bench.workloads import COMMON_MODES, Batch

ROWS, VOCAB_SIZE = 32, 128_256


def processors_for(batch: Batch) -> transformers.LogitsProcessorList:
    """transformers has no frequency or presence penalty, so its full step does less than ours."""
    params = batch.requests[0].params
    wanted = [
        (transformers.RepetitionPenaltyLogitsProcessor, params.repetition_penalty, 1),
        (transformers.TemperatureLogitsWarper, params.temperature, 0),
        (transformers.TopKLogitsWarper, params.top_k, 0),
        (transformers.TopPLogitsWarper, params.top_p, 1),
        (transformers.MinPLogitsWarper, params.min_p, 0),
    ]
    return transformers.LogitsProcessorList(kind(value) for kind, value, off in wanted if value != off)


def their_step(
    batch: Batch, processors: transformers.LogitsProcessorList, history: torch.Tensor
) -> torch.Tensor:
    scores = processors(history, batch.logits.float())
    if batch.requests[0].params.temperature == 0:
        return scores.argmax(-1)
    return torch.multinomial(scores.softmax(-1), 1)


def main() -> None:
    bench = Bench("torch_ref", "cpu")
    print(f"ms a step, {ROWS} rows by {VOCAB_SIZE:,}; threads: {torch.get_num_threads()}")
    print(f"{'mode':<14}{'torch_ref':>10}{'transformers':>14}{'ratio':>8}")
    for name, mode in COMMON_MODES.items():
        (batch,) = batches = bench.batches(mode, ROWS, VOCAB_SIZE)
        history = torch.from_numpy(np.stack([request.output for request in batch.requests]))
        step = functools.partial(their_step, batch, processors_for(batch), history)
        step()
        ours, theirs = bench.time(batches).median / 1000, time_on_the_host(step).median / 1000
        print(f"{name:<14}{ours:>10.1f}{theirs:>14.1f}{theirs / ours:>8.2f}", flush=True)


if __name__ == "__main__":
    main()

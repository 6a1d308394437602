"""Times a turn of vLLM's sampler beside the plugin's, as the model runner calls them (docs/vllm.md).

A time is the wall time of one eager turn, from an idle GPU until the GPU is idle again. With a request
joining, it includes all that the runner does for its tokens and its parameters. It needs vLLM 0.35.0.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peers import vllm_on_cpu

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ.update(vllm_on_cpu.ENVIRONMENT)
    vllm_on_cpu.adapt()

from peers.vllm_runner import MAX_LENGTH, Runner  # noqa: E402
from vllm.sampling_params import SamplingParams  # noqa: E402

from sampling_core import SlotSampler  # noqa: E402
from sampling_engines.vllm._params import translate  # noqa: E402

DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
PROMPT_LENGTH, MAX_DRAFTS, ROUNDS = 800, 4, 25
TOP_P = {"temperature": 0.6, "top_p": 0.9}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1},
    "top-p": TOP_P,
    "full": {
        "temperature": 0.8,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
    },
    "logprobs": {"top_p": 0.95, "logprobs": 5},
    "verify": TOP_P,
}


class Workload:
    """Seeded requests and their logits. Under "verify" they have 4, 3, 2, 1, 0, 4, ... drafts."""

    def __init__(self, mode: str, rows: int, vocab_size: int) -> None:
        torch.manual_seed(rows)
        self.names = [str(row) for row in range(rows)]
        self.params = [SamplingParams(seed=row, **MODES[mode]) for row in range(rows)]
        self.prompt = torch.randint(vocab_size, (PROMPT_LENGTH,)).tolist()
        self.max_drafts = MAX_DRAFTS if mode == "verify" else 0
        counts = [1 + (self.max_drafts - row) % (self.max_drafts + 1) for row in range(rows)]
        self.logits = (3 * torch.randn(sum(counts), vocab_size, device=DEVICE)).bfloat16()
        self.runs = dict(zip(self.names, self.logits.split(counts), strict=True))
        # These are the drafts of a greedy drafter that knows the model.
        self.drafts = {name: run[:-1].argmax(1).tolist() for name, run in self.runs.items()}

    def start(self, backend: str | None, max_requests: int) -> Runner:
        """A runner whose requests have each drawn their first token."""
        runner = Runner(backend, DEVICE, self.logits.shape[1], max_requests, self.max_drafts)
        for name, params in zip(self.names, self.params, strict=True):
            runner.add(name, params, self.prompt)
        runner.flush()
        turn(runner, self.logits[: len(self.names)], runner.batch(self.names))
        return runner

    def different_requests(self, stock: Runner, ours: Runner) -> list[str]:
        """Those whose tokens differ after one more turn of ours. Stock gets no drafts."""
        turn(ours, self.logits, ours.batch(self.names, self.drafts))
        running, place = self.names, 0
        while running:
            logits = torch.stack([self.runs[name][place] for name in running])
            drawn = zip(running, turn(stock, logits, stock.batch(running)), strict=True)
            running = [name for name, token in drawn if token == self.drafts[name][place : place + 1]]
            place += 1
        return [name for name in self.names if stock.requests[name].tokens != ours.requests[name].tokens]

    def is_as_specified(self, name: str, ours: Runner) -> bool:
        """Whether the reference backend, on the CPU, draws the tokens that we gave this request."""
        row, tokens = self.names.index(name), ours.requests[name].tokens[PROMPT_LENGTH:]
        logits = torch.cat((self.logits[row : row + 1], self.runs[name])).cpu()
        with SlotSampler("torch_ref", vocab_size=logits.shape[1], max_requests=1, device="cpu") as reference:
            reference.admit(0, translate(self.params[row], MAX_LENGTH), self.prompt, seed=row)
            reference.prepare_step()
            return tokens == [reference.step(each[None], [0]).tokens.item() for each in logits[: len(tokens)]]

    def timed_turn(self, runner: Runner, joining: bool) -> Callable[[], object]:
        """A joining request takes the place of the last, in a turn that ends its prompt.

        It brings no drafts, unless it is alone and there would be nothing to verify.
        """
        is_draftless = joining and len(self.names) > 1
        drafts = self.drafts | ({self.names[-1]: []} if is_draftless else {})
        logits = self.logits[: len(self.names) + sum(map(len, drafts.values()))]

        def join() -> None:
            runner.add(self.names[-1], self.params[-1], self.prompt)
            runner.flush()

        def sample() -> object:
            if joining:
                join()
            return runner.sample(logits, batch)

        if joining:
            join()
        batch = runner.batch(self.names, drafts)
        return sample


def turn(runner: Runner, logits: torch.Tensor, batch: Any) -> list[list[int]]:
    return runner.commit(batch, runner.sample(logits, batch))


def microseconds(calls: list[Callable[[], object]], turns: int) -> list[float]:
    """Each call's median. Short rounds alternate, so that a drift of the machine reaches them alike."""
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, seconds, strict=True):
            call()
            wait()
            for _ in range(turns):
                start = time.perf_counter()
                call()
                wait()
                times.append(time.perf_counter() - start)
    return [1e6 * statistics.median(times) for times in seconds]


def measure(mode: str, rows: int, options: argparse.Namespace) -> dict[str, Any]:
    workload = Workload(mode, rows, options.vocab_size)
    runners = [workload.start(backend, max(options.rows)) for backend in (None, options.backend)]
    different = workload.different_requests(*runners)
    entry: dict[str, Any] = {"mode": mode, "rows": rows, "equal_requests": rows - len(different)}
    entry["different_as_specified"] = sum(workload.is_as_specified(name, runners[1]) for name in different)
    for name, joining in (("steady", False), ("joining", True)):
        stock, ours = microseconds(
            [workload.timed_turn(runner, joining) for runner in runners], options.turns
        )
        entry[name] = {
            "stock_us": round(stock, 1),
            "ours_us": round(ours, 1),
            "ratio": round(stock / ours, 2),
        }
    return entry


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--vocab-size", type=int, default=128_256)
    parser.add_argument("--turns", type=int, default=5, help=f"in each of {ROUNDS} rounds")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = (
        torch.cuda.get_device_name() if ON_GPU else "the CPU and Triton's interpreter: no times to report"
    )
    entries: list[dict[str, Any]] = []
    report = {
        "device": device,
        "torch": torch.__version__,
        "vocab_size": options.vocab_size,
        "entries": entries,
    }
    print(f"On {device}. Microseconds a turn: stock, ours, and their ratio; then the same with one joining.")
    for mode in options.modes:
        for rows in options.rows:
            entries.append(entry := measure(mode, rows, options))
            times = (
                "{stock_us:8.0f}{ours_us:8.0f}{ratio:7.2f}".format(**entry[k]) for k in ("steady", "joining")
            )
            print(
                f"{mode:<12}{rows:4} rows", *times, f"{entry['equal_requests']} equal", sep="  |", flush=True
            )
            if options.json:
                options.json.write_text(json.dumps(report, indent=1))
    # Equal logits at top-p's cut move a token now and then (docs/anchors.md).
    keys = ("rows", "equal_requests", "different_as_specified")
    total, equal, specified = (sum(entry[key] for entry in entries) for key in keys)
    print(f"{equal} of {total} requests had stock's tokens, and {specified} more had torch_ref's.")
    sys.exit(equal + specified < total)


if __name__ == "__main__":
    main()

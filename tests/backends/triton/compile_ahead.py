"""Compiles every kernel for a GPU that need not be there: compile_ahead.py BACKEND ARCH WARP_SIZE [SET].

It drives the real launch code up to the point where it has a binary, so no signature is repeated here.
It prints the size of each binary as JSON.
"""

import dataclasses
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from sampling_core import DraftProbs, SamplingParams, ScoreResult, StepPlan, StepResult
from sampling_core._configure import configure
from sampling_core._requests.encode import encode_settings
from sampling_core.backend import Drafts, Exchanges, RowParams, RowSelection, Shard, TokenHistory
from sampling_triton._draw import Draw
from sampling_triton._launch import Launcher
from sampling_triton._shard_launch import ShardLauncher
from sampling_triton._state import State
from sampling_triton._upload import Uploader

PLANNED = RowSelection()
VOCAB_SIZE = 128_256


class AbsentGpu:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(target):
    """Makes every launch stop at its binary, and returns the list that the binaries are added to."""
    compiled = []

    def note(binary):
        return lambda *arguments: compiled.append(binary)

    triton.runtime.driver.set_active(AbsentGpu(target))
    triton.compiler.CompiledKernel.run = property(note)
    return compiled


def make_config(vocab_size=VOCAB_SIZE, max_requests=1, **options):
    return configure(vocab_size=vocab_size, max_requests=max_requests, max_biased_ids=16, **options)


def make_launcher(config, nvidia_arch):
    return Launcher(config, State(config, torch.device("cpu")), nvidia_arch)


def make_shard_launcher(nvidia_arch, rank=1, **options):
    def gather(own):
        return own.expand(8, *own.shape).contiguous()

    shard = Shard(rank=rank, count=8, width=VOCAB_SIZE // 8, vocab_size=VOCAB_SIZE, gather=gather)
    config = dataclasses.replace(make_config(**options), shard=shard)
    return ShardLauncher(config, State(config, torch.device("cpu")), nvidia_arch, shard)


def make_sent_plan(config, requests=1):
    slots, tokens = tuple(range(requests)), torch.ones(1, dtype=torch.int32)
    plan = StepPlan(
        slots=slots,
        token_histories=dict.fromkeys(slots, TokenHistory(0, tokens, tokens.numpy())),
        settings=dict.fromkeys(slots, encode_settings(SamplingParams(bad_words=[[1, 2]]), config)),
    )
    return Uploader(config, State(config, torch.device("cpu"))).send(plan)


def make_result():
    return StepResult(
        tokens=torch.zeros(1, dtype=torch.int64),
        status=torch.zeros(1, dtype=torch.int32),
        logprobs=torch.zeros(1),
        ranks=torch.zeros(1, dtype=torch.int32),
        top_ids=torch.zeros(1, 20, dtype=torch.int64),
        top_logprobs=torch.zeros(1, 20),
    )


def make_scores():
    fields = {
        name: getattr(make_result(), name)
        for name in ("logprobs", "ranks", "top_ids", "top_logprobs", "status")
    }
    return ScoreResult(**fields, entropy=torch.zeros(1))


def launch_everything(nvidia_arch):
    logits, result = torch.zeros(1, VOCAB_SIZE, dtype=torch.bfloat16), make_result()
    launcher = make_launcher(make_config(min_tokens_yields=True), nvidia_arch)
    launcher.write_plan(make_sent_plan(make_config()))
    launcher.draw(Draw(logits, PLANNED, commit=True), (1,), make_result)
    launcher.write_adjusted(Draw(logits, PLANNED), logits.float())
    launcher.write_stop_ids(Draw(logits, PLANNED), logits.float())
    launcher.write_kept(Draw(logits, PLANNED), result.ranks[:, None])
    launcher.score(logits, result.tokens, 1.0, None, make_scores())
    launcher.append(result.tokens[:, None], PLANNED, result.status, undo=False)
    # The other side of each compile-time branch: `sample`, speculation, other logits, processed logprobs.
    other = Draw(logits.float(), PLANNED, raw=logits.half(), pending=result.tokens[:, None])
    make_launcher(make_config(logprobs_mode="processed"), nvidia_arch).draw(other, (1,), make_result)


def launch_the_optional_parts(nvidia_arch):
    """No call has all of these at once, but one variant compiles in a third of the time of four."""
    logits, ids = torch.zeros(1, VOCAB_SIZE, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.int32)
    draw = Draw(
        logits,
        PLANNED,
        draft_probs=DraftProbs(logits[None], 1.0),
        probs_out=logits.float(),
        params=RowParams(ids[None], ids),
    )
    trees = Drafts(ids[:1], 1, ids, ids[:1])
    make_launcher(make_config(), nvidia_arch).verify_trees(draw, trees, make_result(), make_result())


def launch_on_a_shard(nvidia_arch):
    logits, result = torch.zeros(1, VOCAB_SIZE // 8, dtype=torch.bfloat16), make_result()
    launcher = make_shard_launcher(nvidia_arch, min_tokens_yields=True)
    draw = Draw(logits, PLANNED, tokens=launcher.tokens, exchanges=Exchanges(5, True, True, True))
    launcher.draw(draw, (1,), make_result)
    launcher.write_adjusted(draw, logits.float())
    launcher.write_stop_ids(draw, logits.float())
    launcher.write_kept(draw, result.ranks[:, None])
    launcher.score(logits, result.tokens, 1.0, None, make_scores())


def launch_the_rest_on_a_shard(nvidia_arch):
    """The other side of each compile-time branch."""
    logits, ids = torch.zeros(1, VOCAB_SIZE // 8), torch.zeros(2, dtype=torch.int32)
    launcher = make_shard_launcher(nvidia_arch, logprobs_mode="processed")
    draw = Draw(logits, PLANNED, raw=logits.half(), tokens=launcher.tokens)
    launcher.verify_trees(draw, Drafts(ids[:1], 1, ids, ids[:1]), make_result(), make_result())


SETS = {
    "all": launch_everything,
    "optional": launch_the_optional_parts,
    "shard": launch_on_a_shard,
    "rest-of-shard": launch_the_rest_on_a_shard,
}


def parse_target(backend, arch, warp_size):
    """Returns the target, and the `nvidia_arch` that goes with it."""
    arch = int(arch) if arch.isdigit() else arch
    return GPUTarget(backend, arch, int(warp_size)), arch if backend == "cuda" else None


if __name__ == "__main__":
    target, nvidia_arch = parse_target(*sys.argv[1:4])
    kernels = compile_only(target)
    SETS[sys.argv[4] if sys.argv[4:] else "all"](nvidia_arch)
    print(json.dumps({kernel.name: len(kernel.kernel) for kernel in kernels}))

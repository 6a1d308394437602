"""Compiles every kernel for a GPU that need not be there: compile_ahead.py BACKEND ARCH WARP_SIZE.

It drives the real launch code with launches turned into compilations, so no signature is repeated here.
It prints the size of each binary as JSON.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from sampling_core import Request, SamplingParams, StepPlan, StepResult
from sampling_core._configure import configure
from sampling_core._encode import encode_history, encode_settings
from sampling_triton._launch import Draw, Launcher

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
    """Makes every launch a compilation, and returns the list that they are added to."""
    compiled = []
    run = triton.JITFunction.run

    def compile_kernel(kernel, *args, grid, warmup, **options):
        compiled.append(run(kernel, *args, grid=grid, warmup=True, **options))

    triton.runtime.driver.set_active(AbsentGpu(target))
    triton.JITFunction.run = compile_kernel
    return compiled


def make_launcher(logprobs_mode, nvidia_arch):
    config = configure(
        vocab_size=VOCAB_SIZE,
        max_requests=1,
        device=None,
        conventions="vllm",
        logprobs_mode=logprobs_mode,
        max_logprobs=20,
        max_biased_ids=16,
        shard_width=None,
        backend_options=None,
    )
    return config, Launcher(config, torch.device("cpu"), nvidia_arch)


def make_result():
    return StepResult(
        tokens=torch.zeros(1, dtype=torch.int64),
        status=torch.zeros(1, dtype=torch.int32),
        logprobs=torch.zeros(1),
        ranks=torch.zeros(1, dtype=torch.int32),
        top_ids=torch.zeros(1, 20, dtype=torch.int64),
        top_logprobs=torch.zeros(1, 20),
    )


def launch_everything(nvidia_arch):
    logits, result = torch.zeros(1, VOCAB_SIZE, dtype=torch.bfloat16), make_result()
    config, launcher = make_launcher("raw", nvidia_arch)
    request = Request("a", SamplingParams(bad_words=[[1, 2]]), prompt=[1])
    history, settings = encode_history(request, 0, config), encode_settings(request.params, config)
    launcher.upload(StepPlan(slots=(0,), histories={0: history}, settings={0: settings}))
    launcher.draw(Draw(logits, commit=True), result)
    launcher.adjust(logits, None, logits.float())
    launcher.append(result.tokens[:, None], result.status, undo=False)
    # The other side of each compile-time branch: `sample`, speculation, other logits, processed logprobs.
    other = Draw(
        logits.float(), False, None, logits.half(), result.tokens[:, None], launcher.new_scratch(logits)
    )
    make_launcher("processed", nvidia_arch)[1].draw(other, result)


if __name__ == "__main__":
    backend, arch, warp_size = sys.argv[1:]
    kernels = compile_only(GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp_size)))
    launch_everything(int(arch) if backend == "cuda" else None)
    print(json.dumps({kernel.name: len(kernel.kernel) for kernel in kernels}))

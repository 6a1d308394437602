"""Prints the key of many launches, ours beside Triton's own: compare_keys.py BACKEND ARCH WARP_SIZE."""

import itertools
import json
import sys

import torch
import triton
from compile_ahead import VOCAB_SIZE, AbsentGpu, make_launcher, make_result
from triton.backends.compiler import GPUTarget

from sampling_triton import _launch


def logits_in_every_form():
    # These pages are never touched, so they take no memory.
    huge = torch.empty(2**30 + 2**19, dtype=torch.bfloat16)
    for storage in (torch.empty(2**20, dtype=torch.bfloat16), torch.empty(2**20), huge):
        for offset, row_stride in itertools.product((0, 1, 8), (0, 1, 16, VOCAB_SIZE + 1, 2**31)):
            for column_stride in (0, 1, 2):
                yield storage.as_strided((1, VOCAB_SIZE), (row_stride, column_stride), offset)
        yield storage.as_strided((1, 1), (1, 2**31))
        yield storage.as_strided((1, 1), (1, 16))


def integers_in_every_form(dtype):
    huge = torch.empty(2**29 + 8, dtype=dtype)
    for storage in (torch.empty(64, dtype=dtype), huge):
        yield from (storage.as_strided((1, 1), (1, 1), 0), storage.as_strided((1, 16), (2**31, 2), 1))


def launch_everything(launcher):
    plain, result = torch.empty(1, VOCAB_SIZE), make_result()
    for logits in logits_in_every_form():
        launcher.draw(_launch.Draw(logits, True), result)
        launcher.draw(_launch.Draw(plain, False, raw=logits), result)
    for dtype in (torch.int32, torch.int64):
        for integers in integers_in_every_form(dtype):
            for logits in (plain, plain[:, None].expand(1, 16, -1)):
                scratch = launcher.new_scratch(logits)
                launcher.draw(_launch.Draw(logits, False, None, None, integers, scratch), result)
            with_out = make_result()
            with_out.tokens = integers[:, 0]
            launcher.draw(_launch.Draw(plain, True, integers if dtype == torch.int32 else None), with_out)


if __name__ == "__main__":
    backend, arch, warp_size = sys.argv[1:]
    arch = int(arch) if arch.isdigit() else arch
    triton.runtime.driver.set_active(AbsentGpu(GPUTarget(backend, arch, int(warp_size))))
    keys = set()

    def note(kernel, variant, grid, *arguments):
        *_, binder = kernel._function.device_caches[0]
        name = kernel._function.__name__
        keys.add((f"{name} {variant}", f"{name} {binder(*arguments)[1]}"))

    _launch._Kernel.launch = note
    launch_everything(make_launcher("raw", arch if backend == "cuda" else None)[1])
    print(json.dumps(sorted(keys)))

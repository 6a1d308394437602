"""Holds many launches against the signatures of their binaries: check_signatures.py BACKEND ARCH WARP_SIZE.

Binaries are cached by a cheap variant. A variant that tells too little apart would run a binary on arguments
that it was not compiled for, which fails an assertion here. Nothing is really compiled or run. It prints, as
JSON, how many binaries each series of launches added.
"""

import itertools
import json
import sys

import torch
import triton
from compile_ahead import (
    PLANNED,
    VOCAB_SIZE,
    AbsentGpu,
    make_config,
    make_launcher,
    make_result,
    make_scores,
    make_sent_plan,
    parse_target,
)

from sampling_core.backend import DraftProbs, Drafts, RowParams, RowSelection
from sampling_triton._compile import Address
from sampling_triton._draw import Draw
from sampling_triton._kernels.arguments import Words
from sampling_triton._results import ResultWithoutLogprobs

POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
BITS = {"i32": 32, "i64": 64}
binaries = []


class CheckingBinary:
    """Stands in for `triton.compile`. A launch checks all that the compiler was told."""

    def __init__(self, source, target, options):
        self.source, self.function, self.packed_metadata = source, None, None
        binaries.append(self)

    def run(self, x, y, z, stream, function, metadata, launch_metadata, on_enter, on_exit, *arguments):
        self.check((), tuple(self.source.signature.values()), arguments)

    def check(self, path, declared, value):
        where = f"argument {path} of {self.source.name}"
        if isinstance(value, Address):
            assert value == value.tensor.data_ptr(), where
            value = value.tensor
        if isinstance(declared, tuple):
            assert type(value) is type(declared), where
            annotations = getattr(declared, "__annotations__", {}).values()
            words = [place for place, annotation in enumerate(annotations) if annotation is Words]
            for place, (kind, member) in enumerate(zip(declared, value, strict=True)):
                if place in words:  # The kernel is told the element's size in another member.
                    assert (kind, getattr(member, "tensor", member).dtype) in (
                        ("*i32", torch.int32),
                        ("*i32", torch.int64),
                    ), where
                else:
                    self.check((*path, place), kind, member)
        elif declared == "constexpr":
            assert value is self.source.constants[path], where
        else:
            if isinstance(value, torch.Tensor):
                assert POINTER_TYPES[value.dtype] == declared, where
                value = value.data_ptr()
            else:
                assert abs(value) < 2 ** (BITS[declared] - 1), where
            for name, divisor in self.source.attrs.get(path, []):
                assert name == "tt.divisibility" and value % divisor == 0, where


def huge(dtype):
    """Over 2 GiB. Its pages are never touched, so it takes no memory."""
    return torch.empty((2**31 + 2**21) // dtype.itemsize, dtype=dtype)


def integers_in_every_form(dtype):
    for storage in (torch.empty(64, dtype=dtype), huge(dtype)):
        yield from (storage.as_strided((1, 1), (1, 1), 0), storage.as_strided((1, 16), (2**31, 2), 1))


def logits_in_every_form():
    for storage in (torch.empty(2**20, dtype=torch.bfloat16), torch.empty(2**20), huge(torch.bfloat16)):
        for offset, row_stride in itertools.product((0, 1, 8), (0, 1, 16, VOCAB_SIZE + 1, 2**31)):
            for column_stride in (1, 0, 2):
                yield storage.as_strided((1, VOCAB_SIZE), (row_stride, column_stride), offset)
        yield storage.as_strided((1, 1), (1, 2**31))


def make_every_call(launcher, logits, tokens, bitmask=None):
    result, with_out = make_result(), make_result()
    with_out.tokens = tokens[:, 0]

    def draw(call, result=result):
        launcher.draw(call, result.tokens.shape, lambda: result)

    adjusted, stacked = torch.empty(logits.shape), logits[:, None].expand(-1, tokens.shape[1] + 1, -1)
    for selection in (PLANNED, RowSelection(tokens[:, 0], tokens[:, 0])):
        draw(Draw(logits, selection, True, bitmask))
        draw(Draw(logits, selection, True, bitmask, out=with_out.tokens), with_out)
        draw(Draw(logits, selection), ResultWithoutLogprobs.of(result.tokens, result.status, 20))
        draw(Draw(logits, selection, False, bitmask, pending=tokens))
        draw(Draw(stacked, selection, True, pending=tokens))
        draw(Draw(logits, selection, True, pending=tokens[:, 0], offsets=tokens[0]))
        launcher.write_adjusted(Draw(logits, selection, bitmask=bitmask), adjusted)
        launcher.write_stop_ids(Draw(logits, selection, bitmask=bitmask), adjusted)
        launcher.write_kept(Draw(logits, selection, bitmask=bitmask), result.ranks[:, None])
        draw(Draw(adjusted, selection, raw=logits))
        launcher.append(tokens, selection, None, undo=True)
        launcher.append(tokens, selection, result.status, undo=False)
        trees = Drafts(tokens[:, 0], 1, tokens[0], tokens[:, 0])
        launcher.verify_trees(Draw(logits, selection, bitmask=bitmask), trees, result, result)
        for probs in (adjusted, logits.float()):
            draw(Draw(logits, selection, pending=tokens, probs_out=probs))
        for probs in (
            DraftProbs(adjusted),
            DraftProbs(stacked, 0.0, True),
            DraftProbs(logits, result.logprobs),
        ):
            draw(Draw(stacked, selection, True, pending=tokens, draft_probs=probs))
    ids, reals = tokens[:, 0], adjusted[:, 0]
    for params in (
        RowParams(result.tokens, ids),
        RowParams(result.top_ids.int(), ids, reals, ids, reals, reals),
    ):
        draw(Draw(logits, RowSelection(positions=ids), bitmask=bitmask, params=params))
    for temperature in (0.5, result.logprobs):
        launcher.score(logits, tokens, temperature, bitmask, make_scores())


def first_calls(nvidia_arch):
    launcher = make_launcher(make_config(min_tokens_yields=True), nvidia_arch)
    launcher.compile_admission()
    make_every_call(launcher, torch.empty(1, VOCAB_SIZE), torch.empty(1, 1, dtype=torch.int64))


def other_sizes_strides_and_bitmasks(nvidia_arch):
    storage = huge(torch.float32)
    for vocab_size, rows in itertools.product((8, 4096, 50_264), (1, 3, 16)):
        config = make_config(vocab_size=vocab_size, max_requests=rows, min_tokens_yields=True)
        launcher = make_launcher(config, nvidia_arch)
        launcher.write_plan(make_sent_plan(config, rows))
        make_every_call(launcher, torch.empty(rows, vocab_size), torch.empty(rows, 2, dtype=torch.int64))
        for row_stride, tokens in itertools.product((0, 8, 2**31), integers_in_every_form(torch.int64)):
            for bitmask in integers_in_every_form(torch.int32):
                make_every_call(
                    launcher, storage.as_strided((1, vocab_size), (row_stride, 1)), tokens, bitmask
                )


def other_types_and_alignments(nvidia_arch):
    launcher = make_launcher(make_config(), nvidia_arch)
    for logits, dtype in itertools.product(logits_in_every_form(), (torch.int32, torch.int64)):
        for tokens in integers_in_every_form(dtype):
            make_every_call(launcher, logits, tokens)


if __name__ == "__main__":
    target, nvidia_arch = parse_target(*sys.argv[1:])
    triton.runtime.driver.set_active(AbsentGpu(target))
    triton.compile = CheckingBinary
    added = {}
    for series in (first_calls, other_sizes_strides_and_bitmasks, other_types_and_alignments):
        series(nvidia_arch)
        added[series.__name__] = len(binaries)
        binaries.clear()
    print(json.dumps(added))

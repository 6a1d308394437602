"""Seeded tokens against vLLM's own kernels. It is opt-in: docs/anchors.md says how to run it."""

import contextlib
import os
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from anchor_rows import leaders, peaked_row, random_row
from vllm_differences import EQUAL, OUTCOMES, UNEXPLAINED, explain

from sampling_conformance.spec.noise import noise, token_hash
from sampling_conformance.spec.twin import Row
from sampling_core import SamplingParams

WHEEL = os.environ.get("SAMPLING_VLLM_WHEEL")
RECORDED = os.environ.get("SAMPLING_RECORDED_LOGITS")
if not WHEEL:
    pytest.skip("set SAMPLING_VLLM_WHEEL to vLLM 0.35.0's wheel", allow_module_level=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from vllm_kernels import interpretable_loops, load_kernels  # noqa: E402
from vllm_sampler import SMALL_BATCH, VllmBatch  # noqa: E402

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
# On a GPU, the recorded model's vocabulary: each other size would compile the largest kernels again.
SYNTHETIC_VOCAB_SIZE = 2_003 if INTERPRETED else 49_152
EDGE_SEEDS = [0, 1, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 2]

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.35, "presence_penalty": 0.6}
MODES = {
    "greedy, penalties": {"temperature": 0, **PENALTIES},
    "temperature": {"temperature": 0.8},
    "penalties, bias, bans": {"temperature": 1.3, **PENALTIES},
    "min-p": {"temperature": 1.2, "min_p": 0.05},
    "top-k": {"temperature": 1.5, "top_k": 50},
    "top-p": {"top_p": 0.9},
    "top-k, top-p": {"temperature": 1.2, "top_k": 50, "top_p": 0.9},
    "all filters, penalties": {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05, **PENALTIES},
}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    with interpretable_loops() if INTERPRETED else contextlib.nullcontext():
        yield load_kernels(WHEEL, tmp_path_factory.mktemp("vllm"), DEVICE)


@triton.jit
def noise_kernel(out, seeds, positions, noised_argmax: tl.constexpr, width: tl.constexpr):
    """Each column is a vocabulary of one token with logit 0, so its best score is the noise."""
    row, tokens = tl.program_id(0), tl.arange(0, width)
    zeros, keys = tl.zeros((1, width), tl.float32), tokens[None, :] * 1021
    seed, position = tl.load(seeds + row), tl.load(positions + row)
    scores, _ = noised_argmax(zeros, keys, keys >= 0, seed, position, 1.0, False, False, False)
    tl.store(out + row * width + tokens, scores)


def test_noise_is_vllms(kernels):
    seeds = np.array(EDGE_SEEDS * 8, dtype=np.uint64)
    positions = np.repeat([0, 1, 2, 511, 2**16, 2**31, 2**32 - 1, 2**32 + 5], len(EDGE_SEEDS))
    theirs = torch.empty(len(seeds), 1024, device=DEVICE)
    inputs = [torch.from_numpy(array.astype(np.int64)).to(DEVICE) for array in (seeds, positions)]
    noise_kernel[(len(seeds),)](theirs, *inputs, kernels.gumbel.gumbel_noised_argmax, 1024)

    draws = (seeds[:, None], positions[:, None] % 2**32, np.arange(1024) * 1021)
    errors = np.abs(theirs.cpu().numpy() - noise(*draws))
    # vLLM rounds u to float32. That tells only near 1, where the noise is lowest.
    rest = 1 - (token_hash(*draws) + 0.5) / 2.0**32
    rounding = np.where(rest < 0.5, 2.0**-24 / (rest * -np.log(rest)), 0.0)
    usual = errors[rest > 0.01].max()
    print(f"\n{errors.size} noise values differ by {usual:.1e} at most for u < 0.99, else {errors.max():.1e}")
    assert (errors <= 5e-6 + rounding).all()


def source_logits(source, count, rng):
    if source == "synthetic":
        makers = rng.choice([peaked_row, random_row], count)
        rows = torch.from_numpy(np.stack([make(rng, SYNTHETIC_VOCAB_SIZE) for make in makers]))
        return rows.bfloat16().float().numpy()
    if not RECORDED:
        pytest.skip("set SAMPLING_RECORDED_LOGITS to a file from benchmarks/record_logits.py")
    recorded = torch.load(RECORDED, mmap=True)["logits"]
    return recorded[rng.choice(len(recorded), count, replace=count > len(recorded))].float().numpy()


def request_row(mode, logits, rng):
    best, settings = leaders(logits, 12), MODES[mode]
    if "bias" in mode:
        settings = settings | {
            "logit_bias": {token: rng.normal(0, 2) for token in best[::2]},
            "allowed_token_ids": best[1:] if rng.random() < 0.5 else None,
            "min_tokens": int(rng.integers(8)),
            "stop_token_ids": best[1:3],
        }
    prompt = [*rng.choice(best, 3).tolist(), *rng.integers(len(logits), size=rng.integers(100)).tolist()]
    return Row(logits, SamplingParams(**settings), prompt, rng.choice(best, rng.integers(8)).tolist())


@pytest.mark.parametrize("source", ["synthetic", "recorded"])
@pytest.mark.parametrize("count", [SMALL_BATCH, 2 * SMALL_BATCH], ids=["small-batch", "large-batch"])
def test_seeded_tokens_are_vllms(kernels, source, count):
    rng = np.random.default_rng([count, len(source)])
    draws = 32 if not INTERPRETED else 8 if source == "synthetic" else 1
    modes = list(MODES) * (count // len(MODES))
    rows = [request_row(*pair, rng) for pair in zip(modes, source_logits(source, count, rng), strict=True)]
    seeds = rng.integers(2**64 - 1, size=(count, draws), dtype=np.uint64)
    seeds[1 :: len(MODES), 0][: len(EDGE_SEEDS)] = EDGE_SEEDS

    batch = VllmBatch(kernels, rows, DEVICE)
    theirs = torch.stack([batch.draw(column) for column in seeds.T.tolist()], dim=1).tolist()
    kept = (batch.processed > -torch.inf).cpu().numpy()

    tally, unexplained = defaultdict(Counter), []
    for index, (mode, row) in enumerate(zip(modes, rows, strict=True)):
        row_seeds = seeds[index].tolist()
        for seed, ours, token in zip(row_seeds, row.tokens(row_seeds).tolist(), theirs[index], strict=True):
            outcome = EQUAL if token == ours else explain(row, seed, token, kept[index])
            tally[mode][outcome] += 1
            if outcome == UNEXPLAINED:
                sizes = f"{kept[index].sum()} kept, not {len(row.kept)}"
                unexplained.append(f"row {index} ({mode}), seed {seed}: {token}, not {ours}; {sizes}")
    where = "Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name()
    print(f"\n{count} {source} rows of {kept.shape[1]} logits, on {where}")
    for mode, outcomes in [*tally.items(), ("total", sum(tally.values(), Counter()))]:
        counts = [f"{outcomes[outcome]} {outcome}" for outcome in OUTCOMES if outcomes[outcome]]
        print(f"  {mode:<24}{outcomes.total()} compared: {', '.join(counts)}")
    assert not unexplained, "\n".join(unexplained)

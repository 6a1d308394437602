"""Both torch-based backends against the specification, as requests come and go."""

import os

import pytest
import torch
from churn import Churn, synthetic_logits

from sampling_conformance import ShadowedSampler


def run_churn(backend, how, next_logits, steps, **options):
    rows, vocab_size = next_logits().shape
    with ShadowedSampler(backend, vocab_size=vocab_size, max_requests=rows, **options) as shadow:
        churn = Churn(shadow, rows, vocab_size)
        call = shadow.step_in_three_calls if how == "three calls" else shadow.step
        if how == "captured":
            call = shadow.capture(next_logits(), churn.bitmask())
        for _ in range(steps):
            logits = next_logits()
            churn.advance(logits)
            call(logits, churn.bitmask())
    print(f"{backend}, {how}: {shadow.draws_compared} draws compared, {shadow.draws_excused} excused")
    assert shadow.draws_compared > rows * steps // 2
    assert shadow.draws_excused <= 1


@pytest.mark.parametrize("backend", ["triton", "torch_ref"])
@pytest.mark.parametrize(
    ("how", "conventions", "logprobs_mode"),
    [("eager", "vllm", "raw"), ("captured", "tokenspeed", "processed"), ("three calls", "tt-metal", "raw")],
)
def test_a_small_batch(backend, how, conventions, logprobs_mode):
    generator = torch.Generator().manual_seed(0)
    options = {"conventions": conventions, "logprobs_mode": logprobs_mode}
    run_churn(backend, how, lambda: synthetic_logits(5, 6000, generator), 10, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch_ref"])
@pytest.mark.parametrize("how", ["eager", "captured"])
class TestTwoHundredSteps:
    def test_synthetic_rows(self, backend, how):
        generator = torch.Generator().manual_seed(0)
        run_churn(backend, how, lambda: synthetic_logits(12, 128_256, generator), 200, device="cuda")

    def test_recorded_rows(self, backend, how):
        if "SAMPLING_RECORDED_LOGITS" not in os.environ:
            pytest.skip("set SAMPLING_RECORDED_LOGITS to a file from benchmarks/record_logits.py")
        recorded = torch.load(os.environ["SAMPLING_RECORDED_LOGITS"])["logits"]
        generator = torch.Generator().manual_seed(0)

        def next_logits():
            return recorded[torch.randint(len(recorded), (12,), generator=generator)]

        run_churn(backend, how, next_logits, 200, device="cuda")

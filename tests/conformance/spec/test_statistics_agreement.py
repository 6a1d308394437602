"""benchmarks/agreement.py passes a right backend, and counts and fails wrong draws."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "agreement.py"
WITH_FROZEN_POSITIONS = f"""
import sys
sys.path.insert(0, {str(SCRIPT.parent)!r})
import agreement
agreement.Sampler.accumulate_counts = lambda self, tokens: None
sys.exit(agreement.main())
"""


@pytest.fixture
def run(tmp_path):
    generator = torch.Generator().manual_seed(0)
    logits = (2 * torch.randn(8, 200, generator=generator)).bfloat16()
    torch.save({"logits": logits, "tokens": logits.argmax(1)}, tmp_path / "logits.pt")

    def run(*program):
        options = ["--logits=logits.pt", "--backend=torch_ref", "--device=cpu", "--draws=1600", "--jobs=1"]
        done = subprocess.run(
            [sys.executable, *program, *options], cwd=tmp_path, capture_output=True, text=True
        )
        totals = re.search(r"^ all (.*)", done.stdout, re.M)
        assert totals, done.stdout + done.stderr
        compared, _, excused, wrong = map(int, totals[1].replace(",", "").split())
        return done.returncode, compared, excused, wrong

    return run


def test_a_right_backend_passes(run):
    assert run(SCRIPT) == (0, 1600, 0, 0)


def test_a_backend_whose_position_never_moves_fails(run):
    status, compared, excused, wrong = run("-c", WITH_FROZEN_POSITIONS)
    assert (status, compared, excused) == (1, 1600, 0)
    assert wrong > compared / 2

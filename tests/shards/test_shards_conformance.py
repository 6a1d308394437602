"""The conformance suite through gloo ranks, each of which must also give the very bits of one sampler."""

import pytest
import torch
from over_ranks import even_width, width_with_a_shard_of_padding

from sampling_conformance.cases import all_cases
from sampling_conformance.runner.case_run import run_case
from sampling_conformance.runner.report import failure_text
from sampling_conformance.runner.selection import select

QUICK = {case.name: case for case in select(all_cases(), "quick", [])}
LAYOUTS = {2: even_width, 3: even_width, 4: width_with_a_shard_of_padding, 8: even_width}


def runs():
    """Triton's interpreter is slow, so without a GPU each number of ranks takes a share of the cases."""
    for number, name in enumerate(QUICK):
        for ranks in (2, 3, 4):
            yield "torch_ref", ranks, name
            if torch.cuda.is_available() or number % 24 == 8 * (ranks - 2):
                yield "triton", ranks, name
        if number % 8 == 0:
            yield "torch_ref", 8, name


@pytest.mark.parametrize(("backend", "ranks", "name"), list(runs()))
def test_a_quick_case_passes(spread, backend, ranks, name):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cpu" if backend == "torch_ref" else None
    result = run_case(QUICK[name], spread(backend, ranks, LAYOUTS[ranks]), "quick", ranks, device)
    assert result.outcome == "passed", failure_text(result)

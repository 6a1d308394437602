"""The kernels' own C++, built for the host under sanitizers, against the specification."""

import pytest
from tt_lacks import needs_what_tt_lacks

from sampling_conformance.cases import all_cases
from sampling_conformance.runner.case_run import run_case
from sampling_conformance.runner.report import failure_text
from sampling_conformance.runner.selection import select

CASES = {case.name: case for case in all_cases()}
QUICK = [case.name for case in select(all_cases(), "quick", [])]
# Cases of the full profile, with their shards: long rows, ragged last tiles, and a shard of padding.
FUZZ = [
    ("fuzz/steps-vllm-processed-1031", 1),
    ("fuzz/steps-tt-metal-raw-4099", 3),
    ("fuzz/engine-tokenspeed-raw-33", 3),
    ("fuzz/engine-tt-metal-processed-515", 2),
    ("fuzz/slots-tokenspeed-raw-33", 2),
    ("fuzz/drafts-transformers-processed-65", 2),
    ("fuzz/steps-vllm-processed-11", 1),
    ("fuzz/steps-vllm-processed-1031", 8),
    ("fuzz/engine-tokenspeed-raw-33", 8),
    ("fuzz/drafts-vllm-processed-17001", 2),
    ("repeats.a_ring_may_wrap_many_times", 1),
    ("repeats.the_largest_window", 1),
    ("thinking.markers_of_64_tokens", 2),
    ("trees.a_tree_may_be_deeper_than_any_pending_tokens", 1),
    ("without_requests.a_row_draws_what_a_request_with_its_parameters_would.vllm-9001", 1),
]


@pytest.mark.parametrize("shards", [1, 2, 3])
@pytest.mark.parametrize("name", QUICK)
def test_a_quick_case_passes_or_is_refused_by_name(host_mesh, name, shards):
    result = run_case(CASES[name], "tt_host", "quick", shards - 1, host_mesh(shards))
    assert result.outcome == ("unsupported" if needs_what_tt_lacks(name) else "passed"), failure_text(result)


@pytest.mark.parametrize(("name", "shards"), FUZZ)
def test_a_long_fuzz_passes(host_mesh, name, shards):
    result = run_case(CASES[name], "tt_host", "full", 0, host_mesh(shards, cores=16))
    assert result.outcome == "passed", failure_text(result)

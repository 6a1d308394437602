"""`format_sampling_params` keeps tt-metal's lane rules, but not its cap on top-k."""

import dataclasses

import pytest
import torch

from sampling_engines.tt_metal import SamplingParams, format_sampling_params


def formatted(temperature, top_k=8, top_p=0.9, **more):
    return format_sampling_params(SamplingParams(temperature, top_k, top_p, **more), 32)


def test_a_single_value_reaches_the_active_lanes_and_a_single_seed_the_first():
    params = formatted([0.5, 0.0, 2.0], presence_penalty=0.25, seed=7, enable_log_probs=True)
    assert params.temperature == [2.0, 1.0, 0.5] + [1.0] * 29
    assert params.top_k == [8, 1, 8] + [1] * 29
    assert params.top_p == [0.9, 0.0, 0.9] + [0.0] * 29
    assert params.presence_penalty == [0.25] * 3 + [0.0] * 29
    assert params.seed == [7] + [None] * 31
    assert params.enable_log_probs == [True] * 32


def test_a_list_of_one_is_for_the_first_lane_and_other_short_lists_are_refused():
    assert formatted([1.0, 1.0], top_k=[8]).top_k[:2] == [8, 1]
    with pytest.raises(ValueError, match="top_k has 2 entries but temperature describes 3 active lanes"):
        formatted([1.0] * 3, top_k=[3, 3])
    with pytest.raises(ValueError, match="multiple of 32, got 8"):
        format_sampling_params(SamplingParams(1.0, 1, 1.0), 8)


def test_top_k_has_no_cap_and_the_other_ranges_are_tt_metals():
    params = formatted([1.0] * 3, top_k=[5000, -1, 0], top_p=[1.5, -1, 0.5], repetition_penalty=[0, 2, 1])
    assert params.top_k[:3] == [5000, 0, 0]
    assert params.top_p[:3] == [1.0, 0.0, 0.5]
    assert params.repetition_penalty[:3] == [1.0, 2, 1]


def test_another_dataclass_keeps_its_type_and_may_hold_tensors():
    theirs = dataclasses.make_dataclass("Theirs", ["temperature", "top_k", "top_p", "seed"])
    given = theirs(torch.tensor([0.5, 2.0]), [3, 4], (1.0, 1.0), None)
    expected = formatted([0.5, 2.0], [3, 4], 1.0)
    assert format_sampling_params(given, 32) == theirs(
        expected.temperature, expected.top_k, expected.top_p, expected.seed
    )
    assert given.top_k == [3, 4]

"""Samplers that are given no mesh, and open the mock chip themselves."""

import pytest
from tt_setting import random_logits, requests, ttnn

from sampling_core import CapacityError, InvalidParams, Sampler


@pytest.fixture
def events(monkeypatch):
    seen = []

    def watch(name):
        call = getattr(ttnn, f"{name}_mesh_device")

        def spy(*arguments, **options):
            seen.append(name)
            return call(*arguments, **options)

        monkeypatch.setattr(ttnn, f"{name}_mesh_device", spy)

    watch("open")
    watch("close")
    return seen


def test_samplers_share_one_mesh_and_the_last_closes_it(events):
    first, second = (Sampler("tt", vocab_size=64, max_requests=2) for _ in range(2))
    first.close()
    first.close()
    second.prepare_step(requests("greedy"))
    second.step(second.from_torch(random_logits(1, 64)))
    assert events == ["open"]
    second.close()
    second.close()
    assert events == ["open", "close"]


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (InvalidParams, {"backend_options": {"vocab_axis": 2}}),
        (InvalidParams, {"shard_width": 32}),
        (CapacityError, {"max_requests": 20_000}),
    ],
)
def test_a_failed_start_closes_the_mesh(events, error, arguments):
    with pytest.raises(error):
        Sampler("tt", vocab_size=2**20, **arguments)
    assert events == ["open", "close"]

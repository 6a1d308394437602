"""Samplers that are given no mesh, and open the mock chips themselves."""

import pytest
from tt_setting import opened, random_logits, requests, ttnn

from sampling_core import CapacityError, InvalidParams, Sampler

IS_MESH = ttnn.get_num_devices() > 1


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
        (CapacityError, {"max_requests": 40_000}),
    ],
)
def test_a_failed_start_closes_the_mesh(events, error, arguments):
    with pytest.raises(error):
        Sampler("tt", vocab_size=2**20, **arguments)
    assert events == ["open", "close"]


def test_several_chips_get_the_fabric_for_as_long_as_the_mesh_is_open(recwarn):
    with Sampler("tt", vocab_size=64, max_requests=2) as sampler:
        assert (ttnn.get_fabric_config() == ttnn.FabricConfig.FABRIC_1D) == IS_MESH
        assert ttnn.get_memory_view(sampler.device, ttnn.BufferType.L1_SMALL).total_bytes_per_bank
    assert ttnn.get_fabric_config() == ttnn.FabricConfig.DISABLED
    assert not [each for each in recwarn if "backend 'tt'" in str(each.message)]


@pytest.mark.parametrize(
    ("fabric", "l1_small_size", "complaint"),
    [("DISABLED", 1024, "through the host"), ("FABRIC_1D", 0, "l1_small_size")],
)
def test_a_borrowed_mesh_that_is_unfit_gets_one_warning(recwarn, fabric, l1_small_size, complaint):
    ttnn.set_fabric_config(getattr(ttnn.FabricConfig, fabric if IS_MESH else "DISABLED"))
    try:
        with (
            opened(1, ttnn.get_num_devices(), l1_small_size=l1_small_size) as mesh,
            Sampler("tt", vocab_size=64, max_requests=2, device=mesh) as sampler,
        ):
            sampler.prepare_step(requests("greedy"))
            for _ in range(2):
                sampler.step(sampler.from_torch(random_logits(1, 64)))
    finally:
        ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)
    assert sum(complaint in str(each.message) for each in recwarn) == IS_MESH

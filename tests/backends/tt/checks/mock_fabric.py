"""Mock meshes with the fabric on: ttnn checks and compiles each collective, and moves nothing."""

import types

import pytest
import torch
from tt_setting import (
    KINDS,
    bytes_in_use,
    compiling_and_allocating_nothing,
    cores,
    long_request,
    on_chips,
    opened,
    random_logits,
    requests,
    ttnn,
)

from sampling_core import InvalidParams, Request, Sampler, SamplingParams
from sampling_engines import tt_metal
from sampling_tt._mesh import Mesh

VOCAB, ROWS = 250, 32
# In bytes a row. An offer has room for the default `max_logprobs`.
OFFER, SUMS, TOP_K_CUT, TOP_P_CUT = [1024], [1088], [1024] * 4, [2048] * 4
# The shape of each mesh, and its vocab_axis, by the number of chips.
MESHES = {2: [(1, 2, None), (2, 1, None)], 8: [(1, 8, None), (2, 4, 0), (2, 4, 1)]}


@pytest.fixture(scope="module", params=MESHES[ttnn.get_num_devices()], ids=str)
def mesh_and_axis(request):
    *shape, axis = request.param
    ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
    with opened(*shape) as mesh:
        yield mesh, axis
    ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)


@pytest.fixture
def build(mesh_and_axis):
    mesh, axis = mesh_and_axis

    def build(options=None, **arguments):
        options = (options or {}) | ({} if axis is None else {"vocab_axis": axis})
        return Sampler(
            "tt", vocab_size=VOCAB, max_requests=8, device=mesh, backend_options=options, **arguments
        )

    return build


@pytest.fixture
def shards(mesh_and_axis):
    mesh, axis = mesh_and_axis
    return mesh.get_num_devices() if axis is None else mesh.shape[axis]


@pytest.fixture
def gathered(monkeypatch, shards):
    """The bytes a row of each all_gather's message. Nothing may go through the host instead."""
    sizes, all_gather = [], ttnn.all_gather

    def spy(*arguments, **options):
        result = all_gather(*arguments, **options)
        assert result.shape[0] == shards * arguments[0].shape[0] and result.dtype == ttnn.uint32
        sizes.append(4 * result.shape[1])
        return result

    monkeypatch.setattr(ttnn, "all_gather", spy)
    monkeypatch.setattr(Mesh, "fetch", lambda *_: pytest.fail("a tensor went to the host"))
    return sizes


def test_every_exchange_gathers_through_the_fabric(build, gathered):
    exchanges = {"top_k": OFFER, "min_p": OFFER, "top_p": OFFER + SUMS, "logprobs": OFFER + SUMS}
    exchanges["cut"] = OFFER + TOP_K_CUT + SUMS
    with build() as sampler:
        logits = sampler.from_torch(random_logits(ROWS, VOCAB))
        for kind, expected in exchanges.items():
            gathered.clear()
            sampler.prepare_step(requests("greedy", kind))
            assert list(sampler.step(logits).tokens.shape) == [ROWS]
            assert gathered == expected, kind


def test_processed_logprobs_kept_and_score_gather_through_the_fabric(build, gathered):
    with build(logprobs_mode="processed") as sampler:
        logits = sampler.from_torch(random_logits(ROWS, VOCAB))
        sampler.prepare_step([Request(0, SamplingParams(top_k=65, top_p=0.9, logprobs=1))])
        tokens = sampler.step(logits).tokens
        assert gathered == OFFER + TOP_K_CUT + SUMS + TOP_P_CUT
        gathered.clear()
        assert list(sampler.kept(logits).shape) == [ROWS, 8]
        assert gathered == [832, *TOP_K_CUT, *SUMS, *TOP_P_CUT, 64]
        gathered.clear()
        sampler.score(logits, tokens, top=8)
        # The rows borrow the sampler's eight slots.
        assert gathered == [192, 128] * (ROWS // 8)


def test_a_message_may_be_longer_than_a_packet_of_the_fabric(mesh_and_axis, gathered):
    mesh, axis = mesh_and_axis
    sizes = {"vocab_size": 32_768, "max_requests": 2, "max_logprobs": 4096}
    with Sampler(
        "tt", device=mesh, backend_options={} if axis is None else {"vocab_axis": axis}, **sizes
    ) as sampler:
        sampler.prepare_step([Request(0, SamplingParams(logprobs=4096))])
        sampler.step(sampler.from_torch(random_logits(2, 32_768)))
    assert gathered == [832 + 8 * 4096, *SUMS]


def test_draw_gathers_whole_rows(build):
    with build() as sampler:
        numbers = sampler.from_torch(torch.zeros(ROWS, dtype=torch.int32))
        seeds = sampler.from_torch(torch.zeros(ROWS, 2, dtype=torch.int32))
        result = sampler.draw(sampler.from_torch(random_logits(ROWS, VOCAB)), seeds=seeds, positions=numbers)
        assert list(result.tokens.shape) == [ROWS]


def test_close_frees_what_every_exchange_took(mesh_and_axis, build):
    def step_and_close():
        with build() as sampler:
            for kind in KINDS:
                sampler.prepare_step(requests(kind))
                sampler.step(sampler.from_torch(random_logits(ROWS, VOCAB)))
        return sampler

    step_and_close()  # ttnn keeps the programs that it caches, and their semaphores.
    before = bytes_in_use(mesh_and_axis[0])
    _closed_but_not_collected = step_and_close()
    assert bytes_in_use(mesh_and_axis[0]) == before


def test_collectives_take_sub_core_grids(build, gathered):
    with build({"sub_core_grids": cores((1, 0, 3, 3))}) as sampler:
        for kind in ("greedy", "top_p"):
            sampler.prepare_step(requests(kind))
            sampler.step(sampler.from_torch(random_logits(ROWS, VOCAB)))
    assert len(gathered) == 3


def test_collectives_are_told_the_sub_device(build, monkeypatch):
    named, all_gather = [], ttnn.all_gather

    def spy(*arguments, **options):
        named.append(options["subdevice_id"])
        return all_gather(*arguments, **options)

    monkeypatch.setattr(ttnn, "all_gather", spy)
    # ttnn crashes if a mock is divided, so this names the one sub-device that it has from the start.
    with build({"sub_device_id": 0}) as sampler:
        for kind in ("greedy", "top_p"):
            sampler.prepare_step(requests(kind))
            sampler.step(sampler.from_torch(random_logits(ROWS, VOCAB)))
    assert named == [ttnn.SubDeviceId(0)] * 3


def test_collectives_keep_their_semaphores_out_of_ordinary_l1(mesh_and_axis, build):
    mesh = mesh_and_axis[0]
    mesh.clear_program_cache()
    before = bytes_in_use(mesh)[1]
    with build() as sampler:
        logits = sampler.from_torch(random_logits(ROWS, VOCAB))
        sampler.warm_up(lambda: sampler.step(logits))
        assert bytes_in_use(mesh)[1] == before
        assert ttnn.get_memory_view(mesh, ttnn.BufferType.L1_SMALL).total_bytes_allocated_per_bank


def test_no_exchange_compiles_or_allocates_after_the_warm_up(mesh_and_axis, build):
    with build() as sampler:
        logits = sampler.from_torch(random_logits(ROWS, VOCAB))
        sampler.warm_up(lambda: sampler.step(logits))
        with compiling_and_allocating_nothing(mesh_and_axis[0]):
            for request in [*requests(*KINDS), long_request(VOCAB)]:
                sampler.prepare_step([request])
                result = sampler.step(logits)
        assert list(result.tokens.shape) == [ROWS]


def test_widths_and_axes_that_do_not_fit_are_refused(mesh_and_axis, build):
    mesh, axis = mesh_and_axis
    with pytest.raises(InvalidParams, match="multiple of 32"):
        build(shard_width=VOCAB)
    with build() as narrow, build(shard_width=512) as wide:
        narrow.prepare_step([])
        with pytest.raises(InvalidParams, match="512 columns on each chip"):
            narrow.step(wide.from_torch(random_logits(ROWS, VOCAB)))
    if axis is not None:
        with pytest.raises(InvalidParams, match="vocab_axis"):
            Sampler("tt", vocab_size=VOCAB, device=mesh)


def test_tt_metals_generator_compiles_all_in_precompile_with_one_group_or_many(
    mesh_and_axis, shards, gathered
):
    mesh, axis = mesh_and_axis
    groups, width = mesh.get_num_devices() // shards, 256 // shards
    args = types.SimpleNamespace(
        vocab_size=VOCAB, padded_vocab_size=256, sampling_all_gather_axis=axis, sampling_dp=groups
    )
    generator = tt_metal.SamplingGenerator(args=args, mesh_device=mesh, tt_ccl=None)
    logits = on_chips(mesh, random_logits(ROWS, width)[None, None], ttnn.bfloat8_b)
    tokens = on_chips(mesh, torch.zeros(1, 1, 1, ROWS), ttnn.uint32, ttnn.ROW_MAJOR_LAYOUT)
    generator.precompile(logits)
    gathered.clear()
    with compiling_and_allocating_nothing(mesh):
        for top_k, wants_logprobs in ((8, False), (0, False), (8, True)):
            params = tt_metal.SamplingParams([1.0], top_k, 0.9, 1.0, seed=1, enable_log_probs=wants_logprobs)
            generator.apply_decode_state(
                [params] * groups, reload_sampling_params=True, reset_sampling_state=True
            )
            generator.sample(logits, enable_trace=False, tt_out_tok=tokens)
    # This model has no top-n lists, so its offers have no room for one.
    assert gathered == [832, 832, *SUMS, 832, *SUMS]

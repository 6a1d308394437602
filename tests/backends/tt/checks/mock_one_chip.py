"""A borrowed mock chip. It validates, allocates and compiles, but computes nothing."""

import pytest
import torch
from tt_setting import (
    KINDS,
    bytes_in_use,
    cores,
    logit_forms,
    on_chips,
    opened,
    random_logits,
    recording,
    requests,
    ttnn,
)

from sampling_core import CapacityError, InvalidParams, Sampler, StepOrderError, Unsupported

VOCAB = 1024
FORMS = logit_forms(VOCAB)


@pytest.fixture(scope="module")
def mesh():
    with opened(1, 1) as mesh:
        yield mesh


@pytest.fixture
def sampler(mesh):
    with Sampler("tt", vocab_size=VOCAB, max_requests=8, device=mesh) as sampler:
        sampler.prepare_step(requests(*KINDS))
        yield sampler


@pytest.fixture
def logits(sampler):
    return sampler.from_torch(random_logits(32, VOCAB))


@pytest.fixture
def launches(monkeypatch):
    """The descriptor of each launch's data-movement kernel, which has the same cores as the others."""
    seen, launch = [], ttnn.generic_op

    def spy(tensors, program, **options):
        seen.append(program.kernels[0])
        return launch(tensors, program, **options)

    monkeypatch.setattr(ttnn, "generic_op", spy)
    return seen


def test_every_kernel_compiles_and_launches(sampler, logits, launches):
    bitmask = sampler.from_torch(torch.full((32, VOCAB // 32), -1, dtype=torch.int32))
    sampler.accumulate_counts(sampler.sample(sampler.apply_penalties(logits, bitmask), raw=logits))
    tokens = sampler.step(logits, bitmask).tokens
    sampler.kept(logits)
    sampler.score(logits, tokens)
    names = {dict(launch.defines)["SAMPLING_KERNEL"].partition(":")[0] for launch in launches}
    assert names == {"scan", "weigh", "penalties", "shortlist", "finish", "update", "keep", "score"}
    assert (list(tokens.shape), tokens.dtype, tokens.layout) == ([32], ttnn.uint32, ttnn.ROW_MAJOR_LAYOUT)
    assert sampler.device_info.kind == "mock"


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_logits_is_taken_and_left_allocated(mesh, sampler, form):
    dtype, memory = FORMS[form]
    logits = on_chips(mesh, random_logits(32, VOCAB)[None, None], dtype, memory=memory)
    assert list(sampler.step(logits).tokens.shape) == [32]
    assert logits.is_allocated()


def test_traces_are_refused_since_ttnn_cannot_record_on_a_mock(mesh, sampler, logits):
    with pytest.raises(Unsupported, match="capture"):
        sampler.capture(logits)
    with recording(mesh) as trace, pytest.raises(Unsupported, match="mock cluster"):
        sampler.step(logits)
    ttnn.release_trace(mesh, trace)


def test_calls_that_need_the_host_are_refused_in_a_trace(mesh, sampler):
    with recording(mesh) as trace:
        for call in (lambda: sampler.prepare_step([]), sampler.release_all):
            with pytest.raises(StepOrderError, match="cannot be recorded"):
                call()
    ttnn.release_trace(mesh, trace)


def test_close_frees_all_that_is_owned_and_nothing_borrowed(mesh):
    logits = on_chips(mesh, random_logits(32, VOCAB)[None, None], ttnn.bfloat8_b)
    out = on_chips(mesh, torch.zeros(1, 1, 1, 32, dtype=torch.int32), ttnn.uint32, ttnn.ROW_MAJOR_LAYOUT)

    def use_and_close():
        sampler = Sampler("tt", vocab_size=VOCAB, max_requests=8, device=mesh)
        sampler.prepare_step(requests(*KINDS))
        sampler.step(logits, out=out)
        in_use = bytes_in_use(mesh)
        sampler.close()
        sampler.close()
        return sampler, in_use

    use_and_close()  # ttnn keeps the programs that it caches in DRAM.
    before = bytes_in_use(mesh)
    _closed_but_not_collected, in_use = use_and_close()
    assert in_use != before == bytes_in_use(mesh)
    assert logits.is_allocated() and out.is_allocated()
    assert list(out.cpu().shape) == [1, 1, 1, 32]


def test_a_start_without_memory_leaves_nothing(mesh):
    before = bytes_in_use(mesh)
    with pytest.raises(CapacityError, match="max_requests"):
        Sampler("tt", vocab_size=2**20, max_requests=20_000, device=mesh)
    assert bytes_in_use(mesh) == before


def test_a_start_that_fails_halfway_leaves_nothing(mesh, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("the link is down")

    before = bytes_in_use(mesh)
    monkeypatch.setattr(ttnn, "copy_host_to_device_tensor", fail)
    # The error is held, and with it the frames that made the state.
    with pytest.raises(RuntimeError, match="link is down") as _held:
        Sampler("tt", vocab_size=VOCAB, device=mesh)
    assert bytes_in_use(mesh) == before


def test_a_slot_takes_at_most_seven_tenths_of_a_mebibyte(mesh):
    before = sum(bytes_in_use(mesh))
    with Sampler("tt", vocab_size=131_072, device=mesh):
        assert 0 < (sum(bytes_in_use(mesh)) - before) / 256 <= 0.7 * 2**20


@pytest.mark.parametrize("form", ["float32", "l1_sharded_bfloat8_b"])
def test_kernels_keep_to_sub_core_grids(mesh, launches, form):
    allowed = cores((1, 1, 2, 1), (4, 2, 4, 2))
    dtype, memory = FORMS[form]
    with Sampler("tt", vocab_size=VOCAB, device=mesh, backend_options={"sub_core_grids": allowed}) as sampler:
        sampler.prepare_step(requests(*KINDS))
        sampler.step(on_chips(mesh, random_logits(32, VOCAB)[None, None], dtype, memory=memory))
    used = {(core.x, core.y) for each in launches for core in ttnn.corerange_to_cores(each.core_ranges)}
    assert used == {(1, 1), (2, 1), (4, 2)}


@pytest.mark.parametrize(
    "options",
    [
        {"sub_core_grids": [(0, 0)]},
        {"sub_core_grids": cores()},
        {"sub_core_grids": cores((0, 0, 40, 0))},
        {"vocab_axis": 2},
        {"vocab_axis": True},
        {"command_queue": 2},
        {"command_queue": 1},
        {"sub_device_id": "workers"},
    ],
)
def test_bad_options_are_refused(mesh, options):
    with pytest.raises(InvalidParams, match=next(iter(options))):
        Sampler("tt", vocab_size=VOCAB, device=mesh, backend_options=options)


def test_bad_tensors_are_refused(mesh, sampler, logits):
    values = random_logits(32, VOCAB)[None, None]
    freed = on_chips(mesh, values, ttnn.bfloat16)
    ttnn.deallocate(freed)
    bad_logits = {
        "must be a ttnn.Tensor": values,
        "on the host": ttnn.from_torch(values, layout=ttnn.TILE_LAYOUT),
        "deallocated": freed,
        "tile layout": on_chips(mesh, values, ttnn.bfloat16, ttnn.ROW_MAJOR_LAYOUT),
        "got int32": on_chips(mesh, values.int(), ttnn.int32),
        "vocab_size is": on_chips(mesh, values[..., :64], ttnn.bfloat16),
        r"\[rows, width\]": on_chips(mesh, values.repeat(1, 2, 1, 1), ttnn.bfloat16),
    }
    for complaint, tensor in bad_logits.items():
        with pytest.raises(InvalidParams, match=complaint):
            sampler.step(tensor)
    with pytest.raises(InvalidParams, match="bitmask must be in row-major"):
        sampler.step(logits, on_chips(mesh, torch.zeros(32, 8, dtype=torch.int32), ttnn.int32))
    with pytest.raises(InvalidParams, match=r"out must be \[32\]"):
        sampler.step(logits, out=sampler.from_torch(torch.zeros(31, dtype=torch.int32)))

"""What the checks share. They run on real ttnn, in the children of test_tt_mock and test_tt_simulator."""

import contextlib
from unittest import mock

import torch

from sampling_core import Request, SamplingParams
from sampling_tt import _backend
from sampling_tt._mesh import Mesh
from sampling_tt._mesh_launch import MeshLauncher
from sampling_tt._needs import Needs
from sampling_tt._ttnn import ttnn  # Loaded with the backend's quiet settings.

# One request for each way of drawing, and so for each exchange of a mesh with raw logprobs.
KINDS = {
    "greedy": SamplingParams(temperature=0, frequency_penalty=1.5),
    "unfiltered": SamplingParams(seed=1, presence_penalty=0.75),
    "top_k": SamplingParams(seed=2, top_k=8, top_p=0.9, repetition_penalty=1.5, frequency_penalty=0.5),
    "min_p": SamplingParams(seed=3, min_p=0.1, bad_words=[[3]]),
    "top_p": SamplingParams(seed=4, top_p=0.8, logit_bias={5: 2.0}),
    "logprobs": SamplingParams(seed=5, logprobs=2),
    "cut": SamplingParams(seed=7, top_k=65, top_p=0.9),
}


def requests(*kinds):
    return [kind and Request(kind, KINDS[kind], prompt=[1, 2]) for kind in kinds]


def long_request(vocab_size):
    """It has a long prompt, and every table that a request can have."""
    params = SamplingParams(
        seed=6,
        top_p=0.9,
        repetition_penalty=1.25,
        logit_bias=dict.fromkeys(range(0, vocab_size, 5), 0.5),
        bad_words=[[1, 2]],
        min_tokens=999,
        stop_token_ids=[7],
        logprobs=3,
        dry_multiplier=0.5,
        dry_allowed_length=1,
        dry_breaker_ids=[9],
        no_repeat_ngram_size=2,
        no_repeat_ngram_exempt_ids=[2],
    )
    return Request("long", params, prompt=list(range(200)), output=[5, 1])


def random_logits(rows, width, seed=0):
    return (2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))).bfloat16()


@contextlib.contextmanager
def opened(*shape, **options):
    options = {"trace_region_size": 16 * 2**20, "l1_small_size": 32 * 1024} | options
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(*shape), **options)
    try:
        yield mesh
    finally:
        ttnn.close_mesh_device(mesh)


@contextlib.contextmanager
def recording(mesh):
    """A caller's own trace. It can be replayed once the block has ended, until it is released."""
    trace = ttnn.begin_trace_capture(mesh)
    try:
        yield trace
    finally:
        ttnn.end_trace_capture(mesh, trace)


@contextlib.contextmanager
def as_a_lone_shard():
    """A sampler on one chip then follows the shards' protocol. Its vocabulary must be a multiple of 32."""
    with (
        mock.patch.multiple(_backend, Launcher=MeshLauncher, Needs=lambda config, _: Needs(config, shards=2)),
        mock.patch.object(Mesh, "gather", lambda _, tensor, axis, into: ttnn.copy(tensor, into)),
    ):
        yield


def on_chips(mesh, values, dtype, layout=ttnn.TILE_LAYOUT, memory=ttnn.DRAM_MEMORY_CONFIG):
    mapper = ttnn.ReplicateTensorToMesh(mesh)
    on_host = ttnn.from_torch(values, dtype=dtype, layout=layout, mesh_mapper=mapper)
    return ttnn.to_device(on_host, mesh, memory)


def cores(*corners):
    ranges = [ttnn.CoreRange(ttnn.CoreCoord(*each[:2]), ttnn.CoreCoord(*each[2:])) for each in corners]
    return ttnn.CoreRangeSet(ranges)


def logit_forms(width):
    """The type and the memory of each form that 32 rows of logits may take."""
    halves = ttnn.ShardSpec(cores((0, 0, 1, 0)), [32, width // 2], ttnn.ShardOrientation.ROW_MAJOR)
    sharded = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, ttnn.BufferType.L1, halves)
    return {
        "float32": (ttnn.float32, ttnn.DRAM_MEMORY_CONFIG),
        "bfloat8_b": (ttnn.bfloat8_b, ttnn.DRAM_MEMORY_CONFIG),
        "l1": (ttnn.bfloat16, ttnn.L1_MEMORY_CONFIG),
        "l1_sharded": (ttnn.bfloat16, sharded),
        "l1_sharded_bfloat8_b": (ttnn.bfloat8_b, sharded),
    }


def bytes_in_use(mesh):
    kinds = ttnn.BufferType.DRAM, ttnn.BufferType.L1, ttnn.BufferType.TRACE
    views = [ttnn.get_memory_view(mesh, kind) for kind in kinds]
    return [view.total_bytes_allocated_per_bank * view.num_banks for view in views]


@contextlib.contextmanager
def compiling_and_allocating_nothing(mesh):
    programs, memory = mesh.num_program_cache_entries(), bytes_in_use(mesh)
    with mock.patch.object(ttnn, "allocate_tensor_on_device", side_effect=AssertionError("it allocated")):
        yield
    assert (mesh.num_program_cache_entries(), bytes_in_use(mesh)) == (programs, memory)

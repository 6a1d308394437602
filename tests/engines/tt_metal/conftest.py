"""These tests run on torch_ref behind a stand-in for ttnn, and again in the simulator tier."""

import importlib
import os
import sys

import pytest
import ttnn_stand_in
from tt_metal_model import Chips

from sampling_core import SlotSampler
from sampling_engines.tt_metal import _lanes


@pytest.fixture
def chips(monkeypatch):
    """SAMPLING_TT_MESH gives the simulated mesh's shape, as in 1x2."""
    if shape := os.environ.get("SAMPLING_TT_MESH"):
        ttnn = importlib.import_module("sampling_tt._ttnn").ttnn
        mesh = ttnn.open_mesh_device(ttnn.MeshShape(*map(int, shape.split("x"))), trace_region_size=2**24)
        yield Chips(ttnn, mesh)
        ttnn.close_mesh_device(mesh)
        return

    def on_the_cpu(backend, *, device, shard_width, backend_options, **arguments):
        return SlotSampler("torch_ref", device="cpu", **arguments)

    monkeypatch.setitem(sys.modules, "ttnn", ttnn_stand_in)
    for name in ("_tensors", "_logprobs"):
        monkeypatch.setattr(importlib.import_module(f"{_lanes.__package__}.{name}"), "ttnn", ttnn_stand_in)
    monkeypatch.setattr(_lanes, "SlotSampler", on_the_cpu)
    yield Chips(ttnn_stand_in, ttnn_stand_in.MESH)

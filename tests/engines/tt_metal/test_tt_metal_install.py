"""`install`, on a small package that has the names of tt-metal's."""

import importlib
import sys

import pytest

from sampling_core import Unsupported
from sampling_engines import tt_metal

GENERATOR = """
import dataclasses
SamplingParams = dataclasses.make_dataclass("SamplingParams", ["temperature", "top_k", "top_p"])
def format_sampling_params(sampling_params, max_batch_size): ...
def first_lane(): return SamplingParams(1.0, 1, 1.0)
class SamplingGenerator:
    def __init__(self, *, args, mesh_device, tt_ccl): ...
    def apply_decode_state(self, sampling_params_chunks, *, reload_sampling_params, reset_sampling_state): ...
"""
CLASS = "class {}:\n    def __init__(self, {}): ..."
FILES = {
    "common/sampling/tt_sampling.py": CLASS.format("TTSampling", "mesh_device, tt_ccl, args"),
    "common/sampling/tt_log_probs.py": CLASS.format("LogProbsResult", "topk_logprobs, topk_indices"),
    "common/modules/sampling/sampling_state_1d.py": CLASS.format("SamplingState1D", "sampling"),
    "llama.py": "from models.common.sampling.generator import SamplingGenerator as Sampler, first_lane",
}


@pytest.fixture
def checkout(chips, tmp_path, monkeypatch):
    def load(generator=GENERATOR):
        for name, text in (FILES | {"common/sampling/generator.py": generator}).items():
            path = tmp_path / "models" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("models.llama")

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "models"]:
        del sys.modules[name]


def test_it_reaches_modules_that_are_imported_already_and_may_be_repeated(checkout):
    llama = checkout()
    for _ in range(2):
        tt_metal.install()
    assert llama.Sampler is tt_metal.SamplingGenerator
    assert type(llama.first_lane()) is tt_metal.SamplingParams
    assert sys.modules["models.common.sampling.tt_sampling"].TTSampling is tt_metal.TTSampling
    state_1d = sys.modules["models.common.modules.sampling.sampling_state_1d"]
    assert state_1d.SamplingState1D is tt_metal.SamplingState1D


@pytest.mark.parametrize(
    ("generator", "message"),
    [
        (
            GENERATOR.replace("reload_sampling_params, reset_sampling_state", "reset_batch=False"),
            "apply_decode_state differs in reload_sampling_params",
        ),
        (GENERATOR.replace('"top_p"', '"top_p", ("min_p", float, 0.0)'), "SamplingParams differs in min_p"),
        (GENERATOR.replace("def format_", "def other_"), "format_sampling_params"),
        (GENERATOR + "class Galaxy(SamplingGenerator): ...", "Galaxy derives from"),
    ],
    ids=["older_commands", "new_field", "missing_name", "subclass"],
)
def test_another_version_is_refused_and_nothing_is_replaced(checkout, generator, message):
    llama = checkout(generator)
    with pytest.raises(Unsupported, match=message):
        tt_metal.install()
    assert llama.Sampler is not tt_metal.SamplingGenerator


def test_without_tt_metal_it_says_where_to_put_it():
    with pytest.raises(Unsupported, match="PYTHONPATH"):
        tt_metal.install()

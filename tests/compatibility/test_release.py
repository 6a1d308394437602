"""Programs, backends and files that were made for release 0.1.0 go on working.

The files in `release_0_1_0` were written by that release, and are never edited.
"""

import dataclasses
import hashlib
import json
import pickle
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import surface
import torch

import sampling_core
from sampling_core import Capabilities, Request, Sampler, SamplingParams, SlotSampler, Status
from sampling_tools.generate.order import read_order
from sampling_tools.generate.request_file import read_entries

RELEASE = Path(__file__).with_name("release_0_1_0")
RELEASED = json.loads((RELEASE / "surface.json").read_text("utf-8"))
EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend"


def test_every_released_name_takes_the_released_arguments():
    present = surface.names(surface.PUBLIC_MODULES)
    assert RELEASED["names"].keys() - present.keys() == set()
    for name, released in RELEASED["names"].items():
        if released is None:
            continue
        by_position = [each for each in released if each[1].startswith("POSITIONAL")]
        assert present[name][: len(by_position)] == by_position, name
        assert all(each in present[name] for each in released), name
        added = [each for each in present[name] if each not in released]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def test_every_released_flag_keeps_its_default_and_its_choices():
    present = surface.flags()
    for flag, (default, count, choices) in RELEASED["flags"].items():
        assert present[flag][:2] == [default, count], flag
        assert set(choices) <= set(present[flag][2]), flag


def test_released_pickles_load_and_give_the_released_tokens():
    saved = pickle.loads((RELEASE / "objects.pickle").read_bytes())
    assert (saved["default"], hash(saved["default"])) == (SamplingParams(), hash(SamplingParams()))
    assert dataclasses.replace(saved["params"]) == saved["params"]
    later = {field.name for field in dataclasses.fields(SamplingParams)} - vars(saved["params"]).keys()
    assert "dry_base" in later
    assert all(getattr(saved["params"], name) == getattr(SamplingParams(), name) for name in later)
    assert saved["params"].logit_bias == {1: 2.0, 2: -torch.inf}
    assert (saved["result"].cpu().tokens.tolist(), saved["status"]) == ([1], Status.NAN)
    assert saved["result"].reached is None and saved["result"].cpu().reached is None
    assert saved["capabilities"] == Capabilities(capture=True)
    assert isinstance(saved["request"], Request)
    with Sampler("torch_ref", vocab_size=8, max_logprobs=2) as sampler:
        sampler.prepare_step([saved["request"]])
        tokens = [sampler.step(torch.arange(8.0)[None] / 4).tokens.item() for _ in range(12)]
    assert tokens == [1, 6, 5, 5, 1, 4, 6, 0, 4, 5, 6, 1]
    with SlotSampler("torch_ref", vocab_size=8, max_logprobs=2) as slots:
        slots.admit(5, saved["request"].params, saved["request"].prompt, saved["request"].output)
        slots.prepare_step()
        assert [slots.step(torch.arange(8.0)[None] / 4, [5]).tokens.item() for _ in range(12)] == tokens


def test_a_released_request_file_asks_for_the_same():
    entries = read_entries(str(RELEASE / "requests.jsonl"))
    orders = [read_order(entry.value, {"max_tokens": 12}, "model", entry.place) for entry in entries]
    released = json.loads((RELEASE / "requests_as_read.json").read_text("utf-8"))
    for order, expected in zip(orders, released, strict=True):
        assert order.params([256], lambda word: [[98]]) == SamplingParams(**expected.pop("params"))
        assert json.loads(json.dumps({name: getattr(order, name) for name in expected})) == expected


def test_the_example_backend_is_the_released_one():
    """test_installed_wheel runs the suite on it, which shows that a version-1 backend still passes."""
    files = [EXAMPLE / "pyproject.toml", *sorted((EXAMPLE / "numpy_backend").glob("*.py"))]
    digest = hashlib.sha256("".join(path.read_text("utf-8") for path in files).encode())
    assert digest.hexdigest() == "3ac56e50d6df8bad6fdd34669e29ab6dfce60aec141efc57dac1f077ced7ca04"


def test_the_version_is_the_installed_one():
    assert sampling_core.__version__ == metadata.version("sampling-core")


def test_the_released_entries_still_lead_to_the_command_and_the_adapter():
    from sampling_engines.transformers import custom_generate

    assert sampling_core.custom_generate is custom_generate
    printed = subprocess.check_output([sys.executable, "-m", "sampling_core", "--version"], text=True)
    assert printed == f"sampling-core {sampling_core.__version__}\n"


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ("import sampling_core, sampling_engines", "torch numpy pluggy rich"),
        ("from sampling_core import check_request", "sampling_torch_ref sampling_triton sampling_tt triton"),
        ("from sampling_core import Sampler", "sampling_tools sampling_engines sampling_conformance rich"),
    ],
)
def test_an_import_loads_only_what_it_needs(program, absent):
    check = f"{program}; import sys; print(sorted(sys.modules.keys() & {absent.split()}))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"

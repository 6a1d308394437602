"""What the plugins do before they need their engines. So these also run where there is none."""

import importlib
import os
import subprocess
import sys
import types
from importlib import metadata

import pytest

from sampling_core import Unsupported

GROUPS = {"vllm": "vllm.general_plugins", "tokenspeed": "tokenspeed.plugins", "sglang": "sglang.srt.plugins"}


@pytest.mark.parametrize("engine", GROUPS)
@pytest.mark.parametrize("variable", [{}, {"SAMPLING_CORE_BACKEND": ""}], ids=["unset", "empty"])
def test_switched_off_a_plugin_imports_nothing(engine, variable):
    (point,) = metadata.entry_points(group=GROUPS[engine], name="sampling_core")
    program = f"import sys, {point.module}; {point.module}.{point.attr}(); print(*sys.modules)"
    others = {name: value for name, value in os.environ.items() if name != "SAMPLING_CORE_BACKEND"}
    modules = subprocess.check_output(
        [sys.executable, "-c", program], env=others | variable, text=True
    ).split()
    assert f"sampling_engines.{engine}" in modules
    assert not {"torch", "numpy", engine, "sampling_core"} & set(modules)


def register_in(engine, version, monkeypatch):
    for name in (engine, f"{engine}.version"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__version__=version))
    monkeypatch.setenv("SAMPLING_CORE_BACKEND", "auto")
    importlib.import_module(f"sampling_engines.{engine}").register()


@pytest.mark.parametrize("version", ["0.34.0", "0.35.1", "0.35.0rc1", "dev"])
def test_another_version_of_vllm_is_refused(version, monkeypatch):
    with pytest.raises(Unsupported, match=f"made for vLLM 0.35.0, and this is vLLM {version}"):
        register_in("vllm", version, monkeypatch)


@pytest.mark.parametrize(("engine", "wanted"), [("TokenSpeed", "0.1.1"), ("SGLang", "1.0.1")])
def test_another_version_ends_an_engine_that_would_pass_over_an_exception(engine, wanted, monkeypatch):
    with pytest.raises(SystemExit, match=f"made for {engine} {wanted}, and this is {engine} 0.1.0"):
        register_in(engine.lower(), "0.1.0", monkeypatch)


@pytest.mark.parametrize(("engine", "version"), [("tokenspeed", "0.1.1"), ("sglang", "1.0.1+cu130")])
def test_so_does_any_other_failure_of_the_plugin(engine, version, monkeypatch):
    with pytest.raises(SystemExit, match="SAMPLING_CORE_BACKEND is set, but the plugin failed: No module"):
        register_in(engine, version, monkeypatch)

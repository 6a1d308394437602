"""What the plugin does before it needs vLLM. So these also run where there is none."""

import os
import subprocess
import sys
import types
from importlib import metadata

import pytest

from sampling_core import Unsupported
from sampling_engines.vllm import register


@pytest.mark.parametrize("variable", [{}, {"SAMPLING_CORE_BACKEND": ""}], ids=["unset", "empty"])
def test_switched_off_it_imports_nothing(variable):
    (point,) = metadata.entry_points(group="vllm.general_plugins", name="sampling_core")
    program = f"import sys, {point.module}; {point.module}.{point.attr}(); print(*sys.modules)"
    others = {name: value for name, value in os.environ.items() if name != "SAMPLING_CORE_BACKEND"}
    modules = subprocess.check_output(
        [sys.executable, "-c", program], env=others | variable, text=True
    ).split()
    assert "sampling_engines.vllm" in modules
    assert not {"torch", "numpy", "vllm", "sampling_core"} & set(modules)


@pytest.mark.parametrize("version", ["0.34.0", "0.35.1", "0.35.0rc1", "dev"])
def test_another_version_of_vllm_is_refused(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__=version))
    monkeypatch.setenv("SAMPLING_CORE_BACKEND", "auto")
    with pytest.raises(Unsupported, match=f"made for vLLM 0.35.0, and this is vLLM {version}"):
        register()

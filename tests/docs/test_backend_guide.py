"""Code in the guide is either quoted from the example or run here, and the example is fit to be copied."""

import ast
import re
import textwrap
from pathlib import Path

import pytest
import torch

import sampling_core
from sampling_tools import main

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "numpy_backend"
MODULES = sorted((EXAMPLE / "numpy_backend").glob("*.py"))
GUIDE = (ROOT / "docs" / "writing-a-backend.md").read_text("utf-8")
BLOCKS = re.findall(r"```(?:python|toml)\n(.*?)```", GUIDE, re.S)
(ARRAY_BACKEND,) = (block for block in BLOCKS if "class ArrayBackend" in block)


@pytest.mark.parametrize("quote", [block for block in BLOCKS if block != ARRAY_BACKEND])
def test_quotes_match_the_example(quote):
    sources = "".join(path.read_text("utf-8") for path in [EXAMPLE / "pyproject.toml", *MODULES])
    assert quote in sources or textwrap.indent(quote, "    ") in sources


def test_the_array_backend_converts_and_describes():
    names = {}
    exec(ARRAY_BACKEND, names)
    backend_type = names["ArrayBackend"]
    backend_type.__abstractmethods__ = frozenset()
    backend, logits = backend_type(config=None), torch.tensor([[0.5, 2.0, -1.0]], dtype=torch.float16)
    array = backend.from_torch(logits)
    assert backend.describe("logits", array) == ((1, 3), "float16")
    assert torch.equal(backend.to_torch(array), logits)
    with pytest.raises(sampling_core.InvalidParams, match="logits must be a numpy array"):
        backend.describe("logits", logits)


@pytest.mark.parametrize("arguments", re.findall(r"^sampling-core (conformance .*)", GUIDE, re.M))
def test_the_commands_select_cases(arguments, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*arguments.split(), "--list"]) == 0
    assert "statistics/pooled" in capsys.readouterr().out


def test_the_example_takes_only_public_names_from_this_project():
    imported = set()
    for node in (node for path in MODULES for node in ast.walk(ast.parse(path.read_text("utf-8")))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {prefix + alias.name for alias in node.names}
    ours = {name for name in imported if name.startswith("sampling_")}
    assert "sampling_core.Backend" in ours
    assert ours <= {f"sampling_core.{name}" for name in sampling_core.__all__}

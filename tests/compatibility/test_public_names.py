"""import-linter keeps each package to the others' public modules. This keeps it to their public names."""

import ast
import importlib
from importlib import metadata
from pathlib import Path

import pytest

PACKAGES = sorted(
    name for name, projects in metadata.packages_distributions().items() if "sampling-core" in projects
)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_takes_only_exported_names_from_the_others(package):
    paths = list(Path(importlib.import_module(package).__file__).parent.rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            source = (
                node.module.partition(".")[0] if isinstance(node, ast.ImportFrom) and not node.level else ""
            )
            if source in PACKAGES and source != package:
                exported = {*importlib.import_module(node.module).__all__, "__version__"}
                assert {alias.name for alias in node.names} <= exported, path
            # A sampler's private attributes, such as its backend, are the library's alone.
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and package != "sampling_core":
                assert not ast.unparse(node.value).endswith("sampler"), f"{path}:{node.lineno}"


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("sampling_core", {"SlotSampler", "ScoreResult", "DraftProbs", "check_request"}),
        ("sampling_core.backend", {"Drafts", "RowParams", "RowSelection", "ScoreResult", "TokenHistory"}),
        ("sampling_conformance", {"ShadowedSlotSampler"}),
    ],
)
def test_the_names_for_engines_are_exported_and_every_export_exists(module, names):
    package = importlib.import_module(module)
    assert names <= set(package.__all__)
    assert [name for name in package.__all__ if not hasattr(package, name)] == []

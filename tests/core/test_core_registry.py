"""Finding backends through real entry points."""

import shutil
import subprocess
import sys

import pytest
import torch
from plugin_site import plugin_site, plugin_source

from sampling_core import BackendUnavailable, InvalidParams, Request, Sampler, available_backends


@pytest.fixture
def site(tmp_path):
    with plugin_site(tmp_path) as installed:
        yield installed


def build(name, device="cpu"):
    return Sampler(name, vocab_size=4, max_requests=1, device=device)


def acme(**overrides):
    return plugin_source("acme", **{"priority": 99} | overrides)


def test_a_third_partys_backend_is_selected_by_name(site):
    site.install("acme", plugin_source("acme", probe="lambda device: DeviceInfo(f'card {device}')"))
    sampler = build("acme", device=3)
    sampler.prepare_step([Request("a")])
    assert sampler.step(torch.tensor([[0.0, 0, 9, 0]])).tokens.tolist() == [2]
    assert (sampler.backend_name, sampler.device_info.name) == ("acme", "card 3")
    assert available_backends()[-2:] == ["torch_ref", "acme"]
    assert build("auto").backend_name == "torch_ref"


def test_auto_takes_the_highest_priority(site):
    site.install("acme", acme())
    assert build("auto").backend_name == available_backends()[0] == "acme"


@pytest.mark.parametrize("kind", ["interpreter", "simulator", "mock"])
def test_auto_takes_only_hardware(site, kind):
    site.install("acme", acme(probe=f"lambda device: DeviceInfo('slow', {kind!r})"))
    assert build("auto").backend_name == "torch_ref"
    assert build("acme").device_info.kind == kind
    with pytest.raises(BackendUnavailable, match=f"'acme' has only its {kind}"):
        build("auto", device=object())


BROKEN_AT_FIRST = {
    "import": ("import a_missing_driver", "a_missing_driver"),
    "syntax": ("def (", "SyntaxError"),
    "exit": ("raise SystemExit(3)", r"SystemExit\(3\)"),
    "no hook": ("", "no valid BackendEntry"),
    "misspelt hook": (acme().replace("sampling_core_backend", "sampling_backend"), "unknown hook"),
    "hook arguments": (acme().replace("_backend()", "_backend(extra)"), "extra"),
    "hook raises": (acme().replace("return Backend", "return 1 / 0, Backend"), "ZeroDivisionError"),
    "hook result": (acme().replace("return BackendEntry", "return dict"), "no valid BackendEntry"),
    "priority": (acme(priority="'high'"), "no valid BackendEntry"),
    "reserved name": (plugin_source("auto"), "may not call its backend 'auto'"),
    "version": (acme(interface_version=99), "interface version 99, and this sampling-core takes 1 to 2"),
    "probe refuses": (acme(probe="lambda _: fail(BackendUnavailable('install acme-sdk'))"), "acme-sdk"),
    "probe raises": (acme(probe="lambda _: fail(OSError('no card'))"), "no card"),
    "probe exits": (acme(probe="lambda _: sys.exit(1)"), "SystemExit"),
    "probe result": (acme(probe="lambda _: True"), "not DeviceInfo"),
}
BROKEN_ON_LOAD = {
    "raises": (acme(load="lambda: fail(ImportError('no kernels'))"), "no kernels"),
    "not a backend": (acme(load="lambda: dict"), "not a subclass of Backend"),
    "abstract": (acme(load="lambda: Backend"), "lacks accumulate_counts, apply_penalties"),
}


@pytest.mark.parametrize(("source", "reason"), BROKEN_AT_FIRST.values(), ids=BROKEN_AT_FIRST)
def test_a_broken_plugin_says_why_and_harms_no_other(site, source, reason):
    site.install("acme", source)
    with pytest.raises(BackendUnavailable, match=f"(?s)'acme'.*{reason}"):
        build("acme")
    assert "acme" not in available_backends()
    assert build("auto").backend_name == "torch_ref"


@pytest.mark.parametrize(("source", "reason"), BROKEN_ON_LOAD.values(), ids=BROKEN_ON_LOAD)
def test_auto_warns_as_it_passes_a_backend_that_does_not_load(site, source, reason):
    site.install("acme", source)
    with pytest.raises(BackendUnavailable, match=f"'acme'.*{reason}"):
        build("acme")
    assert "acme" not in available_backends()
    with pytest.warns(RuntimeWarning, match=reason):
        assert build("auto").backend_name == "torch_ref"


def test_damaged_metadata_harms_no_other_plugin(site):
    (site.install("acme", acme()) / "entry_points.txt").write_text("[sampling_core]\nno equals sign\n")
    assert build("auto").backend_name == "torch_ref"


def test_two_plugins_with_one_name_are_both_named(site):
    site.install("first", acme())
    site.install("second", acme())
    for name in ("acme", "auto"):
        with pytest.raises(BackendUnavailable, match=r"first_plugin \(from first-dist\) and second_plugin"):
            build(name)
    assert "acme" not in available_backends()
    assert build("torch_ref").backend_name == "torch_ref"


def test_one_installation_seen_twice_is_no_duplicate(site, monkeypatch):
    info = site.install("acme", acme())
    shutil.copytree(info, site.folder / "elsewhere" / info.name)
    monkeypatch.setattr(sys, "path", [*sys.path, str(site.folder / "elsewhere")])
    assert build("acme").backend_name == "acme"


def test_a_broken_plugin_cannot_spoil_a_working_ones_name(site):
    site.install("torch_ref", "import a_missing_driver")
    assert build("torch_ref").backend_name == "torch_ref"


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(BackendUnavailable, match=r"did you mean 'torch_ref'.*tt, triton, torch_ref"):
        build("torch-ref")
    with pytest.raises(InvalidParams, match="backend must be"):
        build(None)


WITHOUT_EXTRAS = """
import sys
import sampling_core

extras = ["triton", "ttnn", "transformers"]
print([name for name in extras if name in sys.modules])
sys.modules.update(dict.fromkeys(extras))  # Importing one now fails.
print(sampling_core.available_backends())
print(sampling_core.Sampler(vocab_size=4).backend_name)
try:
    sampling_core.Sampler("triton", vocab_size=4)
except sampling_core.BackendUnavailable as error:
    print(error)
"""


def test_the_core_neither_loads_nor_needs_the_extras():
    run = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    loaded, available, chosen, refusal = run.stdout.split("\n", 3)
    assert (loaded, available, chosen) == ("[]", "['torch_ref']", "torch_ref")
    assert "install" in refusal
    assert "[triton]" in refusal

"""`generate` and `checkup` on `tt`, as part of the tt simulator tier."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from sampling_tools.generate.command import DEFAULT_MODEL

pytestmark = pytest.mark.skipif(
    not (os.environ.get("TT_METAL_SIMULATOR") and importlib.util.find_spec("ttnn")),
    reason="the tt simulator tier needs ttnn and TT_METAL_SIMULATOR: see scripts/test-tt",
)


def test_the_simulator_prints_the_reference_text_and_nothing_else(models, command, tmp_path):
    arguments = [
        "generate",
        "Hi",
        "--model",
        models["chat"],
        "--seed",
        "3",
        "--top-k",
        "40",
        "--max-tokens",
        "5",
    ]
    settings = ("TT_LOGGER_LEVEL", "TT_METAL_DISABLE_SFPLOADMACRO")  # A user need not know of these.
    process = subprocess.run(
        [sys.executable, "-m", "sampling_core", *arguments, "--backend", "tt"],
        env={name: value for name, value in os.environ.items() if name not in settings},
        cwd=tmp_path,
        capture_output=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr.decode()
    assert process.stdout.decode() == command(*arguments, "--backend", "torch_ref", "--device", "cpu").out
    assert list(tmp_path.iterdir()) == []


@pytest.mark.model
def test_the_real_model_writes_json_with_drafts_verified_on_the_chip(command, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"enum": [{"city": "Paris"}, {"city": "Rome"}]}))
    arguments = ["generate", "Name France's capital in JSON.", "--seed", "3", "--top-k", "40"]
    arguments += ["--json-schema", str(tmp_path / "schema.json")]
    on_chip = [*arguments, "--backend", "tt", "--draft-model", DEFAULT_MODEL, "--draft-tokens", "2"]
    process = subprocess.run(
        [sys.executable, "-m", "sampling_core", *on_chip], capture_output=True, timeout=900
    )
    assert process.returncode == 0, process.stderr.decode()
    assert json.loads(process.stdout) in ({"city": "Paris"}, {"city": "Rome"})
    assert process.stdout.decode() == command(*arguments, "--backend", "torch_ref", "--device", "cpu").out


def test_a_checkup_says_that_it_was_simulated_and_what_did_not_run(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TT_METAL_SLOW_DISPATCH_MODE", "1")
    small = ["--case", "recording_counts_nothing", "--case", "bias_is_added", "--modes", "greedy"]
    outcome = command("checkup", *small, "--rows", 2, "--vocab-size", 256, "--json", tmp_path / "report.json")
    assert outcome.status == 0, outcome.out + outcome.err
    text = (tmp_path / "report.json").read_text()
    report = json.loads(text)
    (findings,) = report["findings"]
    assert (findings["device"]["kind"], findings["device"]["can_trace"]) == ("simulator", False)
    assert findings["device"]["architecture"] in ("BLACKHOLE", "WORMHOLE_B0")
    cells = [(cell["outcome"], cell["times_are_meaningless"]) for cell in findings["cells"]]
    assert cells == [("passed", True), ("not run", None)]
    assert [line.split(": ")[1] for line in report["not_run"]] == ["1 case", "1 traced cell"]
    assert os.environ["TT_METAL_SIMULATOR"] not in text

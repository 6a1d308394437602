import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch

from sampling_core import BackendUnavailable, Sampler, available_backends, probe_backend, registered_backends
from sampling_torch_ref._backend import TorchRefBackend


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "give a prompt"),
        ([""], 2, "prompt must be text that is not blank"),
        (["caf\udce9"], 2, "prompt is not valid Unicode"),
        (["two", "words"], 2, "needs quotes"),
        (["hi", "--requests", "file"], 2, "not both"),
        (["--requests", "no such file"], 2, "cannot read no such file"),
        (["hi", "--temprature", "1"], 2, "did you mean --temperature?"),
        (["hi", "--top_k=1"], 2, "did you mean --top-k?"),
        (["hi", "--temperature", "nan"], 2, "--temperature must be"),
        (["hi", "--max-tokens", "0"], 2, "--max-tokens must be"),
        (["hi", "--batch-size", "0"], 2, "--batch-size must be"),
        (["hi", "--logit-bias", "3"], 2, "expected pairs"),
        (["hi", "--logit-bias", "3=1,3=2"], 2, "twice"),
        (["hi", "--stop-token-ids", "a"], 2, "expected token ids"),
        (["hi", "--allowed-token-ids", "257"], 2, "--allowed-token-ids must be token ids from 0 to 256"),
        (["hi", "--min-tokens", "13"], 2, "--min-tokens is 13, which is more than --max-tokens, 12"),
        (["hi", "--system", "x", "--no-chat-template"], 2, "--system needs the chat template"),
        (["hi", "--model", "./absent"], 2, "there is no folder ./absent"),
        (["hi", "--model", __file__], 2, "is a file"),
        (["hi", "--model", os.path.dirname(__file__)], 2, "no config.json"),
        (["hi", "--model", "not a name"], 1, "cannot load not a name"),
        (["hi", "--backend", "torchref"], 1, "did you mean 'torch_ref'?"),
        (["hi", "--device", "toaster"], 1, "toaster"),
    ],
)
def test_a_mistake_gets_a_message_and_a_status(generate, arguments, status, message):
    outcome = generate(*arguments)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_a_lack_of_memory_names_the_batch_size(run_requests, monkeypatch):
    def no_room(*arguments):
        raise MemoryError

    monkeypatch.setattr(TorchRefBackend, "__init__", no_room)
    outcome = run_requests([{"prompt": "hi", "n": 9}], "--batch-size", 99)
    assert (outcome.status, outcome.err) == (1, "error: there is not enough memory for --batch-size 99\n")


def test_a_model_that_fails_as_it_runs_is_named(generate):
    # RoBERTa's positions start above 0, so they run out before its stated context does.
    outcome = generate("x" * 63, model="offset")
    assert outcome.status == 1 and "error: RobertaForCausalLM fails at 63 tokens: " in outcome.err


def test_a_chat_needs_a_template(generate, run_requests):
    assert "--system needs a chat template" in generate("hi", "--system", "x", model="plain").err
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    assert "line 1: messages needs a chat template" in run_requests([chat], model="plain").err


def drop_a_weight(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["transformer.ln_f.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "damage",
    [
        drop_a_weight,
        lambda folder: (folder / "config.json").write_text("{"),
        lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
        lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    ],
    ids=["a missing weight", "a bad config", "bad weights", "no tokenizer"],
)
def test_a_damaged_model_is_refused(generate, models, tmp_path, damage):
    folder = shutil.copytree(models["plain"], tmp_path / "model")
    damage(folder)
    outcome = generate("hi", model=folder)
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith(f"error: cannot load {folder}: ")


def test_missing_transformers_says_what_to_install(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    outcome = generate("hi")
    assert outcome.status == 1
    assert "pip install '.[hf]'" in outcome.err


def test_ctrl_c_ends_quietly(generate, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Sampler, "step", interrupt)
    outcome = generate("hi")
    assert (outcome.status, outcome.err.splitlines()[-1]) == (130, "interrupted")


def test_a_closed_pipe_ends_the_process_quietly_and_libraries_print_nothing(models):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["generate", "hi", "--model", models["chat"], "--device", "cpu"]
    process = subprocess.run(
        [sys.executable, "-m", "sampling_core", *arguments], stdout=writer, stderr=subprocess.PIPE, text=True
    )
    os.close(writer)
    assert process.returncode == 141
    (heading,) = process.stderr.splitlines()
    assert "sampled by torch_ref" in heading


def test_help_needs_no_transformers(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    outcome = command("generate", "--help")
    assert outcome.status == 0
    assert "--requests FILE" in outcome.out


def test_a_subcommand_is_required(command):
    outcome = command()
    assert outcome.status == 2
    assert "COMMAND" in outcome.err


def test_backends_lists_each_with_its_device_or_its_reason(command):
    outcome = command("backends")
    rows = {line.split()[0]: line for line in outcome.out.splitlines()[1:]}
    assert (outcome.status, list(rows)) == (0, registered_backends())
    for name, row in rows.items():
        assert (row.split()[1] != "no") == (name in available_backends())
        try:
            assert probe_backend(name).name in row
        except BackendUnavailable as reason:
            assert str(reason)[-20:] in row
    assert f" {Sampler(vocab_size=1).backend_name} " in next(row for row in rows.values() if "default" in row)

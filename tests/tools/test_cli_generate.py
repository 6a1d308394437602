import dataclasses
import io
import re
import shutil
import sys

import pytest
import safetensors.torch
import torch

from sampling_core import Sampler, SamplingParams

END = 256
LETTERS = ("--allowed-token-ids", ",".join(map(str, b"abcdefgh")))


def test_a_seed_repeats_the_text_and_another_changes_it(generate):
    first, again, other = (generate("hi", "--seed", seed, *LETTERS) for seed in (1, 1, 2))
    assert first.status == 0
    assert re.fullmatch(r"[a-h]{12}\n", first.out)
    assert first.out == again.out != other.out
    heading, *remarks = first.err.splitlines()
    assert "torch_ref" in heading
    assert remarks == ["stopped at --max-tokens 12"]


@pytest.mark.parametrize("unseeded", [(), ("--seed", -1)])
def test_an_unseeded_run_names_the_seed_that_repeats_it(generate, unseeded):
    first = generate("hi", *LETTERS, *unseeded)
    seed = re.search(r"--seed (\d+)", first.err)[1]
    assert generate("hi", *LETTERS, "--seed", seed).out == first.out


def test_every_sampling_field_has_a_flag_that_reaches_the_sampler(generate, monkeypatch):
    seen = []
    prepare_step = Sampler.prepare_step
    monkeypatch.setattr(
        Sampler, "prepare_step", lambda self, rows: prepare_step(self, seen.extend(rows) or rows)
    )
    flags = (
        "--temperature 0.5 --top-k 7 --top-p 0.75 --min-p 0.125 --repetition-penalty 1.5 --seed 9 "
        "--frequency-penalty -0.5 --presence-penalty 2 --logit-bias 97=1,98=-inf --logit-bias 99=2 "
        "--allowed-token-ids 97,98,99 --bad-words ca --min-tokens 3 --stop-token-ids 10 --logprobs 2 "
        "--dry-multiplier 0.5 --dry-base 2 --dry-allowed-length 3 --dry-breaker-ids 4 --dry-window 5 "
        "--no-repeat-ngram-size 6 --no-repeat-ngram-exempt-ids 99 --no-repeat-ngram-window 8 "
        "--thinking-token-budget 9"
    )
    assert generate("hi", *flags.split(), "--thinking-start", "<", "--thinking-end", ">").status == 0
    given = {flag[2:].replace("-", "_") for flag in flags.split() if flag.startswith("--")}
    assert given == {field.name for field in dataclasses.fields(SamplingParams)}
    assert seen[-1].params == SamplingParams(
        temperature=0.5,
        top_k=7,
        top_p=0.75,
        min_p=0.125,
        repetition_penalty=1.5,
        seed=9,
        frequency_penalty=-0.5,
        presence_penalty=2,
        logit_bias={97: 1, 98: -torch.inf, 99: 2},
        allowed_token_ids=[97, 98, 99],
        bad_words=[list(b"ca"), list(b" ca")],
        min_tokens=3,
        stop_token_ids=[10, END],
        logprobs=2,
        dry_multiplier=0.5,
        dry_base=2,
        dry_allowed_length=3,
        dry_breaker_ids=[4],
        dry_window=5,
        no_repeat_ngram_size=6,
        no_repeat_ngram_exempt_ids=[99],
        no_repeat_ngram_window=8,
        thinking_token_budget=9,
    )


def test_conventions_reach_the_sampler(generate):
    # Only tokenspeed's repetition penalty passes over the prompt.
    flags = ["a", "--no-chat-template", "--allowed-token-ids", "97,98", "--logit-bias", "97=200,98=100"]
    flags += ["--repetition-penalty", 10, "--temperature", 0, "--max-tokens", 1]
    assert generate(*flags, "--conventions", "tokenspeed").out == "a\n"
    assert generate(*flags).out == "b\n"


def test_the_template_and_system_message_make_the_prompt(generate):
    flags = ("--seed", 1, *LETTERS)
    spelt_out = generate("system:be brief|user:hi|assistant:", "--no-chat-template", *flags)
    assert generate("hi", "--system", "be brief", *flags).out == spelt_out.out != generate("hi", *flags).out


def test_a_model_without_a_template_gets_the_plain_prompt(generate):
    plain = generate("hi", "--seed", 1, "--no-chat-template", model="plain")
    assert plain.status == 0
    assert generate("hi", "--seed", 1, model="plain").out == plain.out


def test_the_prompt_can_come_from_standard_input(generate, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("héllo\r\n".encode("utf-16"))))
    assert generate("-", "--seed", 1).out == generate("héllo", "--seed", 1).out


def test_the_end_token_stops_the_text_once_min_tokens_allows(generate):
    flags = ["hi", "--allowed-token-ids", f"97,{END}", "--logit-bias", f"{END}=100"]
    assert generate(*flags).out == "\n"
    assert generate(*flags, "--min-tokens", 5).out == "aaaaa\n"


def test_a_stop_text_ends_the_text_before_it(generate):
    whole = generate("hi", "--seed", 3, *LETTERS).out
    stop = whole[6:9]
    assert generate("hi", "--seed", 3, *LETTERS, "--stop", stop).out == whole[: whole.index(stop)] + "\n"


def test_a_stop_text_that_is_a_special_token_ends_the_text(run_requests):
    request = {"prompt": "hi", "logit_bias": {257: 100}, "stop": "<turn>"}
    choices = run_requests([request, request | {"min_tokens": 2}], model="special").choices
    assert [(each["text"], each["token_ids"], each["finish_reason"]) for each in choices] == [
        ("", [257], "stop"),
        ("", [257] * 3, "stop"),
    ]


def test_text_stops_at_the_context_limit(generate):
    outcome = generate("x" * 60, *LETTERS, model="plain")
    assert (outcome.status, len(outcome.out)) == (0, 4 + 1)
    assert "context limit of 64" in outcome.err


def test_each_character_is_written_whole_and_before_the_next_step(generate, monkeypatch):
    events = []

    class Recorder(io.StringIO):
        def flush(self):
            events.extend(self.getvalue())
            self.seek(0)
            self.truncate()

    step = Sampler.step
    monkeypatch.setattr(Sampler, "step", lambda *arguments: events.append(".") or step(*arguments))
    monkeypatch.setattr(sys, "stdout", Recorder())
    # The penalty makes the two bytes of é take turns, and the bias starts with the first.
    turns = ["--allowed-token-ids", "195,169", "--logit-bias", "195=100", "--frequency-penalty", 200]
    generate("hi", *turns, "--max-tokens", 4)
    monkeypatch.undo()
    assert "".join(events) == "..é..é\n"


def test_show_probs_tabulates_on_stderr_and_leaves_the_text_alone(generate):
    flags = ["hi", "--allowed-token-ids", "97", "--max-tokens", 3, "--show-probs"]
    processed = generate(*flags, "--logprobs-mode", "processed")
    assert processed.out == "aaa\n"
    assert len(re.findall(r"'a' +97 +100% +1 +'a' 100%", processed.err)) == 3
    raw_rows = [line for line in generate(*flags).err.splitlines() if line.startswith(" 'a'")]
    assert [len(re.findall(r"\d%", row)) for row in raw_rows] == [1 + 5] * 3


def test_an_empty_row_is_reported_and_fails(generate):
    outcome = generate("hi", "--allowed-token-ids", "97", "--bad-words", "aaa")
    assert (outcome.status, outcome.out) == (1, "aa\n")
    assert "EMPTY after 2 tokens" in outcome.err


def test_nan_logits_are_reported(generate, models, tmp_path):
    weights_file = shutil.copytree(models["chat"], tmp_path / "nan") / "model.safetensors"
    weights = safetensors.torch.load(weights_file.read_bytes())
    weights["lm_head.weight"][97] = torch.nan
    safetensors.torch.save_file(weights, weights_file, {"format": "pt"})
    outcome = generate("hi", "--allowed-token-ids", "97,98", "--max-tokens", 3, model=weights_file.parent)
    assert (outcome.status, outcome.out) == (0, "bbb\n")
    assert "NAN at 3 steps" in outcome.err


def test_the_interpreted_or_real_triton_backend_gives_the_same_text(command, models):
    pytest.importorskip("triton")
    flags = ["generate", "hi", "--model", models["chat"], "--seed", 1, "--top-k", 20, "--max-tokens", 4]
    on_triton = command(*flags, "--backend", "triton")
    assert on_triton.status == 0, on_triton.err
    assert on_triton.out == command(*flags, "--backend", "torch_ref").out

import re
import shlex
from pathlib import Path

import pytest

from sampling_tools.generate.command import DEFAULT_MODEL

pytestmark = pytest.mark.model


def test_the_default_model_answers_and_a_seed_repeats_its_text(command):
    arguments = ["generate", "What is the capital of France?", "--seed", 1, "--top-k", 3, "--max-tokens", 12]
    first = command(*arguments)
    assert first.status == 0, first.err
    assert "Paris" in first.out
    assert command(*arguments).out == first.out


def test_a_batch_gives_each_request_the_text_that_it_gets_alone(run_requests):
    requests = [
        {"prompt": "Name a colour.", "seed": 1, "max_tokens": 4},
        {"prompt": "Write a haiku about the sea in winter.", "seed": 2, "top_p": 0.9, "max_tokens": 10},
        {"prompt": "Count to five.", "seed": 3, "repetition_penalty": 1.2, "max_tokens": 8},
    ]
    together = run_requests(requests, "--batch-size", 2, model=DEFAULT_MODEL).choices
    assert all(choice["text"] for choice in together)
    assert together == run_requests(requests, "--batch-size", 1, model=DEFAULT_MODEL).choices


def test_the_manuals_loop_and_its_cure_are_what_the_command_prints(command):
    manual = (Path(__file__).parents[2] / "docs/command-line.md").read_text(encoding="utf-8")
    shown = re.findall(r"```sh\nsampling-core (.*)\n```\n```text\n([^`]*)```", manual)
    assert len(shown) == 2
    for line, text in shown:
        assert command(*shlex.split(line)).out == text

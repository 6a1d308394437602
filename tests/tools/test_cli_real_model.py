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

"""DRY, n-gram bans, the thinking budget and long bad words, from flags and from request files."""

import pytest

from sampling_core import Sampler

# Left alone, this writes "a" for ever, and "b" is its second choice.
STUCK = ("--temperature", 0, "--logit-bias", "97=200,98=100", "--no-chat-template")
DRY = ("--dry-multiplier", 150, "--dry-base", 1)
MARKERS = ("--thinking-start", "<t>", "--thinking-end", "</t>")


@pytest.fixture
def admitted(monkeypatch):
    """The parameters of every request that the sampler was given."""
    seen, prepare_step = [], Sampler.prepare_step

    def record(sampler, rows):
        seen.extend(row.params for row in rows)
        prepare_step(sampler, rows)

    monkeypatch.setattr(Sampler, "prepare_step", record)
    return seen


@pytest.mark.parametrize("drafted", [False, True])
@pytest.mark.parametrize(
    ("prompt", "flags", "text"),
    [
        ("x", DRY, "aaabaa"),
        ("x", (*DRY, "--dry-sequence-breakers", "a"), "aaaaaa"),
        ("x", ("--no-repeat-ngram-size", 3, "--max-tokens", 4), "aaab"),
        ("x", ("--no-repeat-ngram-size", 3, "--no-repeat-ngram-window", 2), "aaaaaa"),
        ("x", ("--bad-words", "a" * 20, "--max-tokens", 21), "a" * 19 + "ba"),
        ("<t>x", (*MARKERS, "--thinking-token-budget", 2), "a</t>a"),
        ("<t>", (*MARKERS, "--thinking-token-budget", 0, "--thinking-forced-end", r"\n</t>"), "\n</t>a"),
        ("x", (*MARKERS, "--thinking-token-budget", 0), "aaaaaa"),
    ],
)
def test_a_stage_changes_the_text(generate, models, prompt, flags, text, drafted):
    drafter = ("--draft-model", models["plain"]) * drafted
    outcome = generate(prompt, *STUCK, "--max-tokens", 6, *flags, *drafter)
    assert outcome.out == text + "\n", outcome.err


@pytest.mark.parametrize(
    ("typed", "ids"),
    [("\n", (10,)), (r"\n", (10,)), (r"\t", (9,)), ("\\", (92,)), (r"\\", (92,)), ("<", (60, 256))],
)
def test_a_breaker_is_read_as_it_is_typed(generate, admitted, typed, ids):
    assert generate("x", *DRY, "--dry-sequence-breakers", typed, "--max-tokens", 1).status == 0
    assert admitted[-1].dry_breaker_ids == ids


def test_the_usual_markers_need_no_flags_if_the_model_has_them(run_requests):
    lines = [
        {"prompt": "<think>", "max_tokens": 3, "thinking_budget": 1},
        {"prompt": "<think>", "max_tokens": 3},
    ]
    choices = run_requests(lines, *STUCK, model="thinking").choices
    assert [choice["token_ids"] for choice in choices] == [[97, 258, 97], [97, 97, 97]]


def test_the_window_grows_to_the_job(run_requests):
    # This model has no limit to its context, and the only "a" lies beyond a sampler's default window.
    line = {"prompt": [97, *[120] * 2050], "max_tokens": 1, "vllm_xargs": {"no_repeat_ngram_size": 1}}
    assert run_requests([line], *STUCK, "--batch-size", 1, model="recurrent").choices[0]["text"] == "b"
    outcome = run_requests([line | {"max_tokens": 2**20}], "--batch-size", 1, model="recurrent")
    assert outcome.status == 2 and "the limit is 1048576: give a shorter one" in outcome.err


def test_each_engines_keys_replace_the_flags(run_requests, admitted):
    lines = [
        {"dry_penalty_last_n": -1, "dry_sequence_breakers": [":"]},
        {"extra_body": {"vllm_xargs": {"ngram_size": 4, "window_size": 9000, "dry_multiplier": 2}}},
        {"sampling_params": {"custom_params": {"thinking_budget": 7, "mine": 1}}, "dry_multiplier": 0},
    ]
    flags = (*DRY, "--dry-window", 3, "--dry-sequence-breakers", "*", "--no-repeat-ngram-size", 2, *MARKERS)
    lines = [line | {"prompt": [1] * 5, "max_tokens": 1} for line in lines]
    assert run_requests(lines, *flags, "--thinking-token-budget", 1).status == 0
    names = "dry_multiplier dry_window dry_breaker_ids no_repeat_ngram_size no_repeat_ngram_window".split()  # noqa: SIM905
    assert [
        [getattr(params, name) for name in [*names, "thinking_token_budget"]] for params in admitted[:3]
    ] == [
        [150, 6, (58,), 2, 6, 1],
        [2, 3, (42,), 4, 6, 1],
        [0, None, None, 2, 6, 7],
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--dry-base", 2), "--dry-base does nothing without --dry-multiplier"),
        (("--no-repeat-ngram-window", 2), "does nothing without --no-repeat-ngram-size"),
        (("--no-repeat-ngram-size", 129), "--no-repeat-ngram-size must be an integer from 0 to 128"),
        ((*DRY, "--dry-window", 0), "--dry-window must be"),
        ((*DRY, "--dry-breaker-ids", 257), "--dry-breaker-ids must be token ids from 0 to 256"),
        (
            (*DRY, "--dry-sequence-breakers", r"\n,:"),
            r"--dry-sequence-breakers has '\n,:', which no single token",
        ),
        ((*DRY, "--dry-sequence-breakers", ""), "expected some valid Unicode text"),
        (("--thinking-token-budget", 3), "needs --thinking-start and --thinking-end"),
        (MARKERS, "do nothing without --thinking-token-budget"),
        (("--thinking-token-budget", 3, "--thinking-forced-end", "So."), "must end with '</think>'"),
        (
            ("--thinking-token-budget", 3, *MARKERS, "--thinking-start", "x" * 65),
            "--thinking-start comes to 65",
        ),
        (("--thinking-token-budget", 3, "--json-schema", "any.json"), "--json-schema forbids"),
    ],
)
def test_a_mistake_names_its_flag(generate, flags, message):
    outcome = generate("x", *flags)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


def test_an_extra_argument_that_nothing_reads_is_refused(run_requests):
    outcome = run_requests([{"prompt": "x", "vllm_xargs": {"ngram_size": 3, "top_k": 1}}])
    assert outcome.status == 2 and "vllm_xargs.top_k would change the output" in outcome.err

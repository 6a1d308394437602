"""generate's --draft-model and --json-schema."""

import json
import re

import jsonschema
import pytest

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
}
SAMPLING = ["--seed", 4, "--top-k", 20, "--frequency-penalty", 0.5]


@pytest.fixture
def schema_file(tmp_path):
    def save(contents=SCHEMA, encoding="utf-8"):
        text = contents if isinstance(contents, str) else json.dumps(contents, indent=1)
        (tmp_path / "schema.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        return tmp_path / "schema.json"

    return save


def accepted(outcome):
    return tuple(map(int, re.search(r"accepted (\d+) of (\d+) draft tokens", outcome.err).groups()))


@pytest.mark.parametrize("draft", ["chat", "plain", "sliding"])
def test_drafts_change_no_result(run_requests, models, draft):
    requests = [
        {"prompt": "Hi", "n": 2, "logprobs": 1},
        {"prompt": "Hello", "max_tokens": 99, "ignore_eos": True},
    ]
    plain, drafted = (
        run_requests(requests, *SAMPLING, *more) for more in ([], ["--draft-model", models[draft]])
    )
    for expected, choice in zip(plain.choices, drafted.choices, strict=True):
        odds = [[entry.pop("logprob") for entry in each.pop("logprobs", [])] for each in (expected, choice)]
        assert choice == expected and odds[1] == pytest.approx(odds[0], abs=1e-3)
    assert drafted.choices[2]["finish_reason"] == "context"
    # A model that drafts for itself has its own noise, and so is never wrong.
    assert (accepted(drafted)[0] == accepted(drafted)[1] > 0) == (draft == "chat")


def test_a_run_that_ends_empty_keeps_its_tokens(run_requests, models):
    requests = [{"prompt": "Hi", "allowed_token_ids": [7], "bad_words": [[7, 7, 7]]}]
    outcome = run_requests(requests, "--draft-model", models["plain"])
    (choice,) = json.loads(outcome.out)["choices"]
    assert (outcome.status, choice["token_ids"], choice["finish_reason"]) == (1, [7, 7], "empty")


@pytest.mark.model
def test_a_real_draft_model_gives_the_same_text(command):
    arguments = [
        "generate",
        "The lighthouse keeper",
        "--model",
        "openai-community/gpt2",
        "--max-tokens",
        24,
        *SAMPLING,
    ]
    drafted = command(*arguments, "--draft-model", "distilbert/distilgpt2")
    assert (drafted.status, drafted.out) == (0, command(*arguments).out)
    assert accepted(drafted)[0] > 0


@pytest.mark.model
@pytest.mark.parametrize("backend", ["torch_ref", "triton"])
def test_the_real_model_writes_json_that_validates(command, schema_file, backend):
    arguments = ["Describe France's capital in JSON.", "--json-schema", schema_file(), "--backend", backend]
    outcome = command("generate", *arguments, *SAMPLING)
    assert outcome.status == 0, outcome.err
    jsonschema.validate(json.loads(outcome.out), SCHEMA)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_batch_and_drafts_keep_to_the_schema(run_requests, schema_file, models, encoding):
    requests = [{"prompt": "Hi", "n": 3, "max_tokens": 40, "ignore_eos": True}]
    flags = [*SAMPLING, "--json-schema", schema_file(encoding=encoding)]
    plain, drafted = (
        run_requests(requests, *flags, *more).choices for more in ([], ["--draft-model", models["plain"]])
    )
    assert plain == drafted
    for choice in plain:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)


def test_json_that_is_cut_short_or_breaks_the_schema_is_a_failure(generate, schema_file):
    short = generate("Hi", "--json-schema", schema_file())
    assert short.status == 1 and "before its JSON is complete; raise --max-tokens" in short.err
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    broken = generate("Hi", "--json-schema", schema_file(twins))
    assert broken.status == 1 and "breaks the schema" in broken.err


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        ('{\n"type": }', "line 2: not JSON"),
        ("[]", "must hold a JSON object"),
        ({"type": "text"}, "is no schema at $.type"),
        ({"$ref": "other.json"}, "refers to other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be compiled"),
    ],
)
def test_a_bad_schema_is_named(generate, schema_file, contents, complaint):
    outcome = generate("Hi", "--json-schema", schema_file(contents))
    assert (outcome.status, outcome.out) == (2, "") and complaint in outcome.err


def test_bad_draft_flags_are_named(generate, models):
    for flags, complaint in [
        (["--draft-tokens", 2], "needs --draft-model"),
        (["--draft-model", models["plain"], "--draft-tokens", 113], "--draft-tokens must be"),
        (["--draft-model", "./nowhere"], "--draft-model: there is no folder"),
        (["--draft-model", models["recurrent"]], "leave out --draft-model"),
    ]:
        outcome = generate("Hi", *flags)
        assert outcome.status == 2 and complaint in outcome.err, outcome.err

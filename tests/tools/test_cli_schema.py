"""generate's --json-schema."""

import json

import jsonschema
import pytest

from sampling_tools.generate.schema import Schema

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
}
SAMPLING = ["--seed", 4, "--top-k", 20, "--frequency-penalty", 0.5]
END, TURN = 256, 257
BOOLEAN = {"type": "boolean"}


def nested(depth):
    return '{"items":' * (depth - 1) + '{"type": "null"}' + "}" * (depth - 1)


def optional(count):
    return {"type": "object", "properties": {f"p{index}": True for index in range(count)}}


def several(count, part):
    return {"anyOf": [part] * count}


@pytest.mark.model
@pytest.mark.parametrize("backend", ["torch_ref", "triton"])
def test_the_real_model_writes_json_that_validates(command, schema_file, backend):
    arguments = [
        "Describe France's capital in JSON.",
        "--json-schema",
        schema_file(SCHEMA),
        "--backend",
        backend,
    ]
    outcome = command("generate", *arguments, *SAMPLING)
    assert outcome.status == 0, outcome.err
    jsonschema.validate(json.loads(outcome.out), SCHEMA)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_batch_and_drafts_keep_to_the_schema(run_requests, schema_file, models, encoding):
    requests = [{"prompt": "Hi", "n": 3, "max_tokens": 40, "ignore_eos": True}]
    flags = [*SAMPLING, "--json-schema", schema_file(SCHEMA, encoding)]
    plain, drafted = (
        run_requests(requests, *flags, *more).choices for more in ([], ["--draft-model", models["plain"]])
    )
    assert plain == drafted
    for choice in plain:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)


def test_json_that_is_cut_short_or_breaks_the_schema_is_a_failure(generate, schema_file):
    short = generate("Hi", "--json-schema", schema_file(SCHEMA))
    assert short.status == 1 and "before its JSON is complete; raise --max-tokens" in short.err
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    broken = generate("Hi", "--json-schema", schema_file(twins))
    assert broken.status == 1 and "breaks the schema" in broken.err


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        ('{\n"type": }', "line 2: not JSON"),
        ('{"maximum": Infinity}', "JSON has no Infinity"),
        ("[]", "must hold a JSON object"),
        ({"type": "text"}, "is no schema at $.type"),
        ({"$ref": "other.json"}, "refers to other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be compiled: Invalid range"),
        ({"$schema": 7, "type": "null"}, "its $schema must be a string"),
        ({"properties": {"const": {"$ref": "a.json"}}}, "refers to a.json"),
        ({"$ref": "#/parts/a", "parts": {"a": {"$ref": "b.json"}}}, "refers to b.json"),
        ({"$ref": "#/parts/a", "parts": {"a": {"type": "text"}}}, "is no schema"),
        ({"$ref": "#/$defs/absent"}, "refers to #/$defs/absent, which it does not have"),
        ({"city": "Paris"}, "constrains nothing: it has 'city'"),
        ({"name": "a", "schema": {"city": "string"}}, "constrains nothing: it has 'city'"),
        ({"$defs": {"a": BOOLEAN}}, "constrains nothing"),
        *[(nested(depth), "more than 64 deep") for depth in (65, 200, 100_000)],
        (several(10_000, {}), "10,001 JSON objects, and the limit is 10,000"),
        ({"enum": list(range(10_001))}, "10,001 enum values, and the limit is 10,000"),
        (several(51, optional(100)), "5,100 optional properties, and the limit is 5,000"),
        (optional(1001), "too many optional properties side by side"),
        (several(5, optional(500)), "too many optional properties side by side"),
        (optional(101) | {"minProperties": 1}, "too many optional properties side by side"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_schema_is_named(generate, schema_file, contents, complaint):
    outcome = generate("Hi", "--json-schema", schema_file(contents))
    assert (outcome.status, outcome.out) == (2, "") and complaint in outcome.err


@pytest.mark.parametrize(
    "contents",
    [nested(64), optional(1000), optional(100) | {"maxProperties": 3}, {}, {"title": "Any"}],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_at_a_limit_or_without_constraints_is_read(schema_file, contents):
    path = schema_file(contents)
    assert Schema(str(path)).contents == json.loads(path.read_text())


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "a", "strict": True, "schema": BOOLEAN},
        {"type": "json_schema", "name": "a", "schema": BOOLEAN},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": BOOLEAN}}},
        {"type": "function", "function": {"name": "a", "description": "b", "parameters": BOOLEAN}},
        {"name": "a", "input_schema": BOOLEAN},
        BOOLEAN | {"schema": {"type": "null"}},
    ],
)
def test_a_schema_is_found_in_an_apis_wrapper(generate, schema_file, wrapped):
    assert generate("Hi", "--json-schema", schema_file(wrapped)).out in ("true\n", "false\n")


@pytest.mark.parametrize("data", [{"const": {"$ref": "a.json"}}, {"enum": [{"$ref": "a.json"}]}])
def test_a_ref_in_data_is_only_data(generate, schema_file, data):
    schema = data | {"default": {"$ref": "b.json"}, "examples": [{"$ref": "c.json"}]}
    outcome = generate("Hi", "--json-schema", schema_file(schema), "--max-tokens", 20)
    assert (outcome.status, json.loads(outcome.out)) == (0, {"$ref": "a.json"})


@pytest.fixture(params=["alone", "with drafts"])
def choices(request, run_requests, schema_file, models):
    def run(schema, *requests):
        drafts = ["--draft-model", models["special"]] if request.param == "with drafts" else []
        lines = [{"prompt": "Hi", "temperature": 0} | each for each in requests]
        return run_requests(lines, "--json-schema", schema_file(schema), *drafts, model="special").choices

    return run


def test_nothing_that_would_break_a_string_is_drawn_in_it(choices):
    def wanting(token):
        return {"logit_bias": {token: 200, ord("a"): 100}}

    requests = [wanting(ord("\t")), wanting(0), wanting(TURN), wanting(END)]
    requests += [wanting(98) | {"stop_token_ids": [98]}, wanting(97) | {"stop": ["a", '"']}]
    drawn = choices({"type": "string", "minLength": 2, "maxLength": 8}, *requests)
    assert [each["token_ids"] for each in drawn] == [[*b'"aaaaaaaa"', END]] * len(requests)
    assert {each["text"] for each in drawn} == {'"aaaaaaaa"'}


def test_a_stop_token_counts_once_the_json_is_complete(choices):
    request = {"logit_bias": {ord("7"): 200, ord("1"): 100}, "stop_token_ids": [ord("7")]}
    (choice,) = choices({"type": "integer"}, request)
    assert (choice["text"], choice["token_ids"]) == ("1", list(b"17"))


def test_min_tokens_gives_way_only_when_nothing_else_is_left(choices):
    eager = {"min_tokens": 8, "logit_bias": {END: 200, ord("1"): 100}}
    requests = [
        {"min_tokens": 8, "logit_bias": {ord("t"): 100}},
        eager,
        eager | {"allowed_token_ids": [ord("1"), END], "bad_words": ["111"]},
    ]
    drawn = choices({"type": ["boolean", "integer"]}, *requests)
    assert [each["token_ids"] for each in drawn] == [[*text, END] for text in (b"true", b"1" * 8, b"11")]
    assert {each["finish_reason"] for each in drawn} == {"stop"}

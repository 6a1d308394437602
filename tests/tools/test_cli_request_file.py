import json

import pytest

from sampling_tools.generate.request_file import read_entries

REQUESTS = [{"prompt": "caf\u00e9\u2028two", "seed": 1}, {"prompt": "b", "top_p": 0.5}]
FIRST, SECOND = (json.dumps(request, ensure_ascii=False) for request in REQUESTS)
LINES = f"{FIRST}\n{SECOND}\n"

SAVED_AS = {
    "utf-8 with a mark": (LINES.encode("utf-8-sig"), [1, 2]),
    "utf-16": (LINES.encode("utf-16"), [1, 2]),
    "utf-16 big-endian without a mark": (LINES.encode("utf-16-be"), [1, 2]),
    "utf-32": (LINES.encode("utf-32"), [1, 2]),
    "crlf": (LINES.replace("\n", "\r\n").encode(), [1, 2]),
    "cr": (LINES.replace("\n", "\r").encode(), [1, 2]),
    "blank lines and no last newline": (f"\n{FIRST}\n \t\n\n{SECOND}".encode(), [2, 5]),
    "two files joined": (f"\ufeff{FIRST}\n\ufeff{SECOND}\n".encode(), [1, 2]),
    "an array on one line": (json.dumps(REQUESTS).encode(), [1, 1]),
    "an indented array": (json.dumps(REQUESTS, indent=2).encode(), [2, 6]),
    "indented objects": ("\n".join(json.dumps(each, indent=2) for each in REQUESTS).encode(), [1, 5]),
}


@pytest.mark.parametrize(("data", "lines"), SAVED_AS.values(), ids=SAVED_AS)
def test_files_read_the_same_however_they_were_saved(tmp_path, data, lines):
    (tmp_path / "saved").write_bytes(data)
    entries = list(read_entries(str(tmp_path / "saved")))
    assert [entry.value for entry in entries] == REQUESTS
    assert [entry.place.line for entry in entries] == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n\n", "holds no requests"),
        (b"[]", "holds no requests"),
        (b'{"prompt": "a"}\r\n{"prompt": "caf\xe9"}', "line 2: not valid UTF-8"),
        (b'{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: not valid JSON"),
        (b'{"prompt": "a", "seed": 1, "seed": 2}', "line 1: 'seed' is given twice"),
        (b'[{"prompt": "a"},\n{"prompt": "b"}', "line 2: the file ends before"),
        (b'[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: there is more after the array"),
        (b'[{"prompt": "a"}, {"prompt": "b", "n": 0}]', "line 1 (item 2): n must be"),
        pytest.param(b'{"prompt": ' + b"[" * 100_000, "line 1: its objects and arrays are nested", id="deep"),
        (b'"just a prompt"', "line 1: a request must be a JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(run_requests, data, message):
    outcome = run_requests(data)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert outcome.err.count("error:") == 1


USER = {"role": "user", "content": "hi"}

REFUSED_AT_ONCE = [
    ({"temprature": 1}, "did you mean 'temperature'?"),
    ({"max_token": 1}, "did you mean 'max_tokens'?"),
    ({"promt": "x"}, "did you mean 'prompt'?"),
    ({"topP": 1}, "did you mean 'top_p'?"),
    ({"category": "x"}, "unknown parameter 'category'"),
    ({"top_p": 2}, "top_p must be"),
    ({"extra_body": {"min_p": 2}}, "min_p must be"),
    ({"sampling_params": {"max_tokens": 0}}, "max_tokens must be"),
    ({"temperature": "0.5"}, "temperature must be"),
    ({"max_tokens": 0}, "max_tokens must be"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
    ({"min_tokens": 13}, "min_tokens is 13, which is more than --max-tokens"),
    ({"min_new_tokens": 3, "n_predict": 2}, "min_new_tokens is 3, which is more than n_predict"),
    ({"max_completion_tokens": 0}, "max_completion_tokens must be"),
    ({"options": {"num_predict": 0}}, "num_predict must be"),
    ({"custom_id": 1.5}, "custom_id must be"),
    ({"add_special_tokens": False}, "add_special_tokens would change the output"),
    ({"n": True}, "n must be"),
    ({"stop": [""]}, "stop must be"),
    ({"ignore_eos": "no"}, "ignore_eos must be"),
    ({"typical_p": 0.5}, "typical_p"),
    ({"response_format": {"type": "json_object"}}, "response_format would change the output"),
    ({"echo": True}, "echo would change the output"),
    ({"model": "another"}, "model is 'another'"),
    ({"prompt": " "}, "prompt must be"),
    ({"prompt": ["a", "b"]}, "prompt must be one string"),
    ({"prompt": "\ud800"}, "prompt is not valid Unicode"),
    ({"prompt": None}, "needs prompt or messages"),
    ({"messages": [USER]}, "not both"),
    ({"prompt": None, "messages": [USER | {"role": "usr"}]}, "messages[0].role must be"),
    ({"prompt": None, "messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
    ({"prompt": None, "messages": [USER | {"tool_calls": [{}]}]}, "messages[0] has 'tool_calls'"),
]

REFUSED_WITH_THE_MODEL = [
    ({"prompt": [257]}, "prompt must be token ids from 0 to 256"),
    ({"logit_bias": {"257": 1}}, "logit_bias must be token ids"),
    ({"stop_token_ids": [999]}, "stop_token_ids must be token ids"),
    ({"end_id": 999}, "end_id must be token ids"),
    ({"suppress_tokens": [999]}, "suppress_tokens must be token ids"),
    ({"stop_token_ids": list(range(128)), "min_tokens": 1}, "has 128 ids, and min_tokens can hold back 127"),
    ({"bad_words": [f"w{index}" for index in range(65)]}, "has 65 words, and there is room for 64 texts"),
    ({"bad_words": ["x" * 1024]}, "comes to 2049 tokens, since each text is banned with and without"),
    ({"top_logprobs": 258}, "top_logprobs must be at most"),
    ({"bad_words": [[1] * 2049]}, "bad_words has 2049 tokens"),
    ({"logprobs": 258}, "logprobs must be at most"),
    ({"prompt": [1] * 64}, "no room in the model's context of 64"),
    ({"prompt": None, "messages": [USER, USER | {"role": "system"}]}, "system must be first"),
]


@pytest.mark.parametrize(("change", "message"), REFUSED_AT_ONCE + REFUSED_WITH_THE_MODEL)
def test_a_bad_request_is_named_by_line_and_field_before_anything_runs(run_requests, change, message):
    outcome = run_requests([{"prompt": "fine"}, {"prompt": "hi"} | change])
    assert (outcome.status, outcome.out) == (2, "")
    (problem,) = outcome.err.splitlines()
    assert "requests.jsonl, line 2: " in problem
    assert message in problem


def test_all_bad_lines_are_named_before_the_model_is_looked_for(run_requests, tmp_path):
    data = b'{"prompt": \n{"prompt": "a", "n": 0}\n{"prompt": "a"}\n{prompt}\n'
    problems = run_requests(data, model=tmp_path / "absent").err.splitlines()
    assert [problem.split(", line ")[1][0] for problem in problems] == ["1", "2", "4"]


def test_a_long_list_of_problems_is_cut_short(run_requests):
    problems = run_requests([{}] * 50).err.splitlines()
    assert (len(problems), problems[-1]) == (21, "error: and more; the rest was not checked")


def test_a_bad_flag_is_reported_once_and_blamed_on_no_line(run_requests):
    outcome = run_requests([{"prompt": "a"}] * 3, "--top-p", 2)
    assert outcome.err == "error: --top-p must be a number from 0 to 1, got 2.0\n"

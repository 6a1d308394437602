"""The work and the memory that large inputs take, counted in calls and in live objects."""

import json
import weakref

import pytest
import transformers

from sampling_core import Sampler
from sampling_tools.generate import completion


def test_refusing_a_long_file_takes_no_more_parsing_than_a_short_one(run_requests, monkeypatch):
    calls = []
    raw_decode = json.JSONDecoder.raw_decode
    monkeypatch.setattr(json.JSONDecoder, "raw_decode", lambda *given: calls.append(1) or raw_decode(*given))
    outcome = run_requests(b"{'prompt': 'Hello'}\n" * 15_000)
    assert (outcome.status, len(calls)) == (2, 21)


@pytest.mark.parametrize(
    "request_",
    [{"prompt": "x" * 5_000_000}, {"prompt": "x", "bad_words": ["x" * 5_000_000]}],
    ids=["prompt", "word"],
)
@pytest.mark.parametrize("model", ["chat", "plain"])
def test_a_huge_text_is_refused_from_its_start(run_requests, monkeypatch, model, request_):
    lengths = []
    encode = transformers.PreTrainedTokenizerFast.encode

    def counting_encode(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "encode", counting_encode)
    outcome = run_requests([request_], model=model)
    assert outcome.status == 2 and "no room in the model's context of 64" in outcome.err
    assert 0 < sum(lengths) < 50_000


def test_only_the_requests_that_are_running_hold_grammars(run_requests, schema_file, monkeypatch):
    alive, counts = weakref.WeakSet(), []

    class Counted(completion.GrammarState):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.add(self)
            counts.append(len(alive))

    monkeypatch.setattr(completion, "GrammarState", Counted)
    # The first request is the slowest, so the results of the others wait for it.
    slow = {"prompt": "x", "min_tokens": 40, "max_tokens": 50, "logit_bias": {256: 100, ord("1"): 50}}
    requests = [slow] + [slow | {"min_tokens": 0, "n": 4}] * 10
    flags = ["--json-schema", schema_file({"type": "integer"}), "--batch-size", 4]
    assert len(run_requests(requests, *flags, model="plain").choices) == len(counts) == 41
    assert max(counts) <= 4 + 4


def test_the_sampler_is_told_of_each_request_a_fixed_number_of_times(run_requests, monkeypatch):
    rows = []
    prepare_step = Sampler.prepare_step
    monkeypatch.setattr(
        Sampler, "prepare_step", lambda self, batch: prepare_step(self, rows.extend(batch) or batch)
    )
    assert len(run_requests([{"prompt": "x", "max_tokens": 1}] * 100).results) == 100
    assert len(rows) == 2 * 100

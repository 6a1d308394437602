"""The engine in examples/, and through it xgrammar's own bitmasks on every backend."""

import json

import pytest
from continuous_batching import END, VOCABULARY, Engine, main, make_sequences

from sampling_core import Sampler


def run(backend, cache_tokens, chosen=slice(None)):
    sequences = make_sequences()[chosen]
    with Sampler(backend, vocab_size=len(VOCABULARY), max_requests=3) as sampler:
        engine = Engine(sampler, 3, cache_tokens)
        engine.run(sequences)
    return engine.evictions, {each.name: (each.output, each.logprobs, each.ending) for each in sequences}


def test_eviction_changes_no_token_and_no_logprob():
    (evictions, crowded), (none, roomy) = run("torch_ref", 36), run("torch_ref", 1000)
    assert evictions > 0 == none and crowded == roomy
    assert len(crowded["nucleus"][1]) == len(crowded["nucleus"][0]) >= 20
    assert crowded["mistaken"][2].startswith("refused: request 'mistaken': logit_bias")


@pytest.mark.parametrize("backend", ["torch_ref", "triton"])
def test_a_grammar_gives_json(backend):
    tokens, _, ending = run(backend, 1000, slice(3, 4))[1]["json"]
    assert (ending, tokens[-1]) == ("stop", END)
    assert json.loads(bytes(tokens[:-1])) in ({"hue": "red"}, {"hue": "teal"})


def test_the_example_runs(capsys):
    main()
    assert """json: '{"hue": """ in capsys.readouterr().out

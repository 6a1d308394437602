"""The `transformers` preset against transformers itself.

`generate` runs on a model whose logits are scripted, so the processors and their order are its own.
"""

import numpy as np
import pytest
import torch
from anchor_rows import leaders, peaked_row, random_row, repetitive_history
from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel, NoRepeatNGramLogitsProcessor

from sampling_conformance.spec.judge import Judge
from sampling_conformance.spec.twin import Row
from sampling_core import SamplingParams

VOCAB_SIZE = 1_003
STEPS = 8
FILTERS = {
    "temperature": {"temperature": 0.7},
    "top-k": {"top_k": 50},
    "top-p": {"temperature": 1.3, "top_p": 0.9},
    "min-p": {"temperature": 0.8, "min_p": 0.05},
    "top-k, top-p": {"top_k": 20, "top_p": 0.7},
    "top-p, min-p": {"top_p": 0.8, "min_p": 0.1},
    "all": {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
}


def generate(script, prompt, **settings):
    """For each row of `script`, the output so far and the scores that transformers then chose from."""
    sizes = {"vocab_size": len(script[0]), "n_embd": 4, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    rows = iter(script)
    model.lm_head.register_forward_hook(lambda _, __, logits: torch.tensor(next(rows)).expand_as(logits))
    config = GenerationConfig(
        max_new_tokens=len(script), output_scores=True, return_dict_in_generate=True, **settings
    )
    inputs = torch.tensor([prompt])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        result = model.generate(inputs, attention_mask=torch.ones_like(inputs), generation_config=config)
    output = result.sequences[0, len(prompt) :].tolist()
    return [(output[:step], scores[0].numpy()) for step, scores in enumerate(result.scores)]


def our_row(logits, prompt, output, **params):
    logits = np.asarray(logits, dtype=np.float32)
    checked = SamplingParams(**params, logprobs=len(logits))
    return Row(logits, checked, prompt, output, "transformers", logprobs_mode="processed")


def alive(values):
    return np.flatnonzero(values > -np.inf).tolist()


def scripted_request(make_row):
    """Rows, a prompt, and every adjustment that both libraries have, in their words and in ours."""
    rng = np.random.default_rng(0)
    base = make_row(rng, VOCAB_SIZE)
    script = [base + rng.normal(0, 0.2, VOCAB_SIZE).astype(np.float32) for _ in range(STEPS)]
    best, worst = leaders(base, 8), int(base.argmin())
    # Two biases carry a logit of the prompt across zero, so their order with the penalty shows.
    bias = {best[1]: 0.7, best[2]: -30.0, worst: 11.7}
    words = [[best[3]], *([token, best[4]] for token in best)]
    theirs = {
        "sequence_bias": [[[token], amount] for token, amount in bias.items()],
        "suppress_tokens": [best[5]],
        "bad_words_ids": words,
        "min_new_tokens": STEPS - 1,
        "eos_token_id": best[0],
        "pad_token_id": best[0],
    }
    our_words = {"logit_bias": bias | {best[5]: -np.inf}, "bad_words": words}
    our_words |= {"min_tokens": STEPS - 1, "stop_token_ids": [best[0]]}
    prompt = [best[2], best[1], best[2], int(np.argsort(base)[1]), worst]
    penalty = {"repetition_penalty": 1.3}
    return script, prompt, theirs | penalty, our_words | penalty


@pytest.mark.parametrize("make_row", [random_row, peaked_row])
def test_adjusted_logits_are_theirs(ours, make_row):
    script, prompt, settings, params = scripted_request(make_row)
    steps = generate(script, prompt, do_sample=False, **settings)
    for logits, (output, theirs) in zip(script, steps, strict=True):
        row = our_row(logits, prompt, output, **params)
        Judge(row).check_adjusted(theirs)
        np.testing.assert_allclose(ours(row)[0], theirs, rtol=1e-6, atol=0)


@pytest.mark.parametrize("filters", FILTERS.values(), ids=FILTERS)
@pytest.mark.parametrize("make_row", [random_row, peaked_row])
def test_kept_sets_and_their_odds_are_theirs(ours, make_row, filters):
    script, prompt, settings, params = scripted_request(make_row)
    steps = generate(script, prompt, do_sample=True, **{"top_k": 0} | filters | settings)
    for logits, (output, theirs) in zip(script, steps, strict=True):
        row = our_row(logits, prompt, output, **filters, **params)
        logprobs = ours(row)[1]
        assert alive(logprobs) == alive(theirs)
        np.testing.assert_allclose(logprobs, torch.tensor(theirs).double().log_softmax(0), rtol=0, atol=1e-5)


def test_the_rows_tell_this_presets_order_of_filters_from_the_default():
    script, prompt, settings, params = scripted_request(random_row)
    filters = FILTERS["top-p, min-p"]
    _, theirs = generate(script, prompt, do_sample=True, top_k=0, **filters, **settings)[0]
    by_default = Row(script[0], SamplingParams(**filters, **params), prompt)
    assert by_default.kept.tolist() != alive(theirs)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 30])
def test_ngram_bans_are_theirs(ours, size):
    rng, with_bans = np.random.default_rng(size), 0
    for length in [*range(1, 8), *rng.integers(8, 2049, 93).tolist()]:
        history, logits, cut = repetitive_history(rng, 50, length), random_row(rng, 50), rng.integers(length)
        theirs = NoRepeatNGramLogitsProcessor(size)(torch.tensor([history]), torch.tensor(logits)[None])[0]
        row = our_row(logits, history[:cut], history[cut:], no_repeat_ngram_size=size)
        assert ours(row)[0].tolist() == theirs.tolist()
        with_bans += bool(theirs.isinf().any())
    assert with_bans >= 5


def test_ngram_bans_follow_their_generate(ours):
    base = peaked_row(np.random.default_rng(0), VOCAB_SIZE)
    prompt = leaders(base, 2) * 2
    steps = generate([base] * 30, prompt, do_sample=False, no_repeat_ngram_size=3)
    for output, theirs in steps:
        assert alive(ours(our_row(base, prompt, output, no_repeat_ngram_size=3))[0]) == alive(theirs)
    assert len(set(steps[-1][0])) > 2


def their_scores(logits, prompt=(0,), **settings):
    return generate([logits], list(prompt), **{"do_sample": True, "top_k": 0} | settings)[0][1]


def test_they_keep_every_tie_at_the_kth_place(ours):
    logits = [1.0, 3.0, 1.0, 0.0, 1.0]
    assert alive(their_scores(logits, top_k=2)) == [0, 1, 2, 4]
    assert alive(ours(our_row(logits, [0], [], top_k=2))[1]) == [0, 1]


def test_they_keep_as_many_ties_at_top_ps_cut_but_not_the_lowest_ids(ours):
    logits = [1.0, 3.0, 1.0, 0.0, 1.0]
    assert alive(their_scores(logits, top_p=0.75)) == [1, 4]
    assert alive(ours(our_row(logits, [0], [], top_p=0.75))[1]) == [0, 1]


def test_their_bad_words_may_begin_in_the_prompt(ours):
    logits = [0.0, 1.0, 2.0]
    assert alive(their_scores(logits, prompt=[0, 1], bad_words_ids=[[1, 2]])) == [0, 1]
    assert alive(ours(our_row(logits, [0, 1], [], bad_words=[[1, 2]]))[0]) == [0, 1, 2]


def test_they_drop_a_bad_word_that_is_the_end_token(ours):
    logits = [0.0, 1.0, 2.0]
    assert alive(their_scores(logits, bad_words_ids=[[1], [2]], eos_token_id=2, pad_token_id=2)) == [0, 2]
    assert alive(ours(our_row(logits, [0], [], bad_words=[[1], [2]], stop_token_ids=[2]))[0]) == [0]


def test_they_pass_a_nan_on(ours):
    logits = [0.0, float("nan"), 2.0]
    assert np.isnan(generate([logits], [0], do_sample=False)[0][1][1])
    assert ours(our_row(logits, [0], []))[0].tolist() == [0.0, -np.inf, 2.0]

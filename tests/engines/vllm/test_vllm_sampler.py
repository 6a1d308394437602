"""The plugin's samplers beside vLLM's own, on requests that the library serves."""

import functools
from unittest import mock

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams
from vllm_decoding import (
    DEVICE,
    MAX_DRAFTS,
    MAX_REQUESTS,
    PROMPT,
    VOCAB_SIZE,
    assert_same,
    decode,
    drafter_from,
    ids_of,
    model,
    ours,
    params,
    stock,
)

from sampling_core import SlotSampler

MODES = ["raw_logprobs", "processed_logprobs"]
REQUESTS = {
    "greedy": params(temperature=0, logprobs=2),
    "temperature": params(seed=-(2**63)),
    "top-p": params(temperature=1.3, top_p=0.8, logprobs=5),
    "top-k and min-p": params(top_k=3, min_p=0.2, logprobs=20, seed=2**63 - 1),
    "penalties": params(repetition_penalty=1.7, frequency_penalty=0.9, presence_penalty=-0.4, logprobs=0),
    "bias": params(logit_bias={900: 9.0, 2: -20.0}, allowed_token_ids=[0, 2, 3, 900], logprobs=5),
    "bad words": params(allowed_token_ids=[1, 2, 3], bad_words=[[1, 2], [3, 3], [2, 1, 1]]),
    "min_tokens": params(min_tokens=3, stop_token_ids=[4], logit_bias={4: 20.0}),
    "min_tokens without stop ids": params(min_tokens=3),
    "named ids": params(top_k=4, presence_penalty=1, logprob_token_ids=[0, 5, 999]),
    "many named ids, greedy": params(temperature=0, logprob_token_ids=list(range(30))),
    "resumed": (params(repetition_penalty=2, frequency_penalty=1, logprobs=1), PROMPT, [0, 2, 2, 6]),
}


@functools.cache
def by_stock(mode):
    return decode(stock(logprobs_mode=mode), REQUESTS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("chunk", [2, 100], ids=["chunked", "whole"])
def test_tokens_and_logprobs_are_stocks(mode, chunk, log):
    runner = ours(logprobs_mode=mode)
    with mock.patch.object(runner.sampler.stock, "add_request") as admitted_to_stock:
        assert_same(decode(runner, REQUESTS, chunk=chunk), by_stock(mode))
    assert not admitted_to_stock.called and "hands" not in log.text


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_alone_in_a_used_slot_gives_the_same(name):
    runner = ours()
    decode(
        runner, {"before": params(logprob_token_ids=[1, 2, 3, 4], frequency_penalty=2, bad_words=[[1]])}, 2
    )
    assert_same(decode(runner, {name: REQUESTS[name]}), {name: by_stock(MODES[0])[name]})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("chunk", [2, 100], ids=["chunked", "whole"])
def test_drafts_change_nothing(mode, chunk):
    # With drafts, processed logprobs of named ids are vLLM's to give, and its drafts do change the text.
    expected = {
        name: each for name, each in by_stock(mode).items() if mode == MODES[0] or "named" not in name
    }
    runner = ours(logprobs_mode=mode, max_drafts=MAX_DRAFTS)
    requests = {name: REQUESTS[name] for name in expected}
    assert_same(decode(runner, requests, drafter=drafter_from(expected), chunk=chunk), expected)


def test_right_drafts_are_accepted_and_wrong_ones_counted_as_rejected():
    runner, names = ours(max_drafts=MAX_DRAFTS), ["right", "half", "blank", "none"]
    first, *rest = ids_of(decode(runner, {"alone": params()})["alone"])
    for name in names:
        runner.add(name, params(), PROMPT, [first])
    runner.flush()
    for name in names:
        runner.requests[name].computed = len(PROMPT)
    drafts = {"right": rest[:3], "half": [rest[0], 999, rest[2]], "blank": [-1, -1], "none": []}
    known = [*PROMPT, first]
    logits = torch.stack([model(known + each[:n]) for each in drafts.values() for n in range(len(each) + 1)])
    batch = runner.batch(names, drafts)
    batch.has_prefill = False
    output = runner.sample(logits.to(DEVICE), batch)
    assert runner.commit(batch, output) == [rest[:4], rest[:2], rest[:1], rest[:1]]
    assert output.num_rejected.tolist() == [0, 2, 2, 0]


def test_sampled_drafts_are_accepted_as_often_as_by_stock():
    from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

    def accepted(runner):
        """A perfect drafter, a useless one and a greedy request's wrong one, in slots other than the rows."""
        temperatures = {"perfect": 0.7, "useless": 1.0, "greedy": 0.0}
        for name, temperature in temperatures.items():
            runner.add(name, params(temperature=temperature), PROMPT)
        runner.flush()
        names, logits = list(temperatures), torch.zeros(VOCAB_SIZE, device=DEVICE)
        logits[:2], logits[500:] = 1, -100
        runner.commit(batch := runner.batch(names), runner.sample(logits.repeat(3, 1), batch))
        cache = DraftLogitsCache(
            MAX_REQUESTS, MAX_DRAFTS, VOCAB_SIZE, dtype=logits.dtype, fill=0, device=DEVICE
        )
        cache.values[runner.req_states.req_id_to_index["perfect"]] = logits
        cache.values[runner.req_states.req_id_to_index["useless"], :, 7] = 100
        batch = runner.batch(names, {"perfect": [0, 1, 400], "useless": [7, 7, 7], "greedy": [0, 1, 0]})
        return runner.sample(logits.repeat(12, 1), batch, cache).num_sampled.tolist()

    options = {"max_drafts": MAX_DRAFTS, "draft_sample_method": "probabilistic"}
    assert accepted(ours(**options)) == accepted(stock(**options)) == [4, 1, 2]


def test_drafts_within_the_prompt_are_placeholders():
    runner = ours(max_drafts=MAX_DRAFTS)
    runner.add("loaded", params(allowed_token_ids=[0]), PROMPT)
    runner.flush()
    batch = runner.batch(["loaded"], {"loaded": [0, 0]})
    assert runner.commit(batch, runner.sample(torch.zeros(3, VOCAB_SIZE, device=DEVICE), batch)) == [[0]]


@pytest.mark.parametrize("name", ["penalties", "bad words", "min_tokens"])
def test_a_preempted_request_keeps_its_tokens(name):
    whole = ids_of(by_stock(MODES[0])[name])
    resumed = decode(ours(), {name: (REQUESTS[name], PROMPT, whole[:2])}, 4, chunk=3)
    assert ids_of(resumed[name]) == whole[2:]


def test_placeholders_in_a_prompt_count_for_the_position_alone():
    def sample(prompt):
        request = (params(repetition_penalty=3), prompt)
        return decode(ours(), {"a": request}, logits_of=lambda tokens: model(tokens[3:]))

    assert sample([1, VOCAB_SIZE + 5, -1]) == sample([1, 1, 1])


def test_a_seed_past_int64_which_n_can_give_wraps_round():
    tokens = decode(ours(), {"past": params(seed=2**63)})
    assert tokens["past"] == by_stock(MODES[0])["temperature"]


def test_unseeded_requests_take_vllms_seeds_which_its_drafters_read():
    runner = ours(max_drafts=MAX_DRAFTS)
    tokens = decode(runner, {name: params(seed=None, temperature=1.5) for name in "ab"}, 12)
    states = runner.sampler.sampling_states
    assert states.temperature.gpu[-2:].tolist() == [1.5, 1.5]
    seeded = {
        name: params(seed=seed, temperature=1.5)
        for name, seed in zip("ba", states.seeds.gpu[-2:].tolist(), strict=True)
    }
    assert tokens["a"] != tokens["b"] and decode(ours(), seeded, 12) == tokens


@pytest.mark.parametrize("drafts", [0, MAX_DRAFTS])
def test_the_sampling_mask_is_stocks(drafts):
    options = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    requests = {
        "narrow": params(top_k=3, frequency_penalty=2),
        "top-p": params(top_k=50, top_p=0.9, bad_words=[[0, 1], [2, 3]], logprobs=1),
        "the last id": params(top_k=2, logit_bias={VOCAB_SIZE - 1: 8.0}),
    }
    expected = decode(stock(**options), requests)
    assert all(token.id in token.mask for tokens in expected.values() for token in tokens)
    drafter = drafter_from(expected) if drafts else None
    assert_same(decode(ours(max_drafts=drafts, **options), requests, drafter=drafter, chunk=3), expected)


def under_a_grammar(tokens):
    """It has two choices at first, and then allows only the end token, 4."""
    allowed = [0, 7] if len(tokens) < len(PROMPT) + 2 else [4]
    return torch.full((VOCAB_SIZE,), -torch.inf).index_copy(0, torch.tensor(allowed), model(tokens)[allowed])


def test_a_narrow_grammar_has_real_ids_in_its_lists_and_ends_before_min_tokens():
    grammar = StructuredOutputsParams(choice=["a", "b"])
    requests = {"a": params(logprobs=5, min_tokens=4, stop_token_ids=[4], structured_outputs=grammar)}
    mine, theirs = (
        decode(make(), requests, 3, logits_of=under_a_grammar, grammar=True) for make in (ours, stock)
    )
    assert_same(mine, theirs)
    assert mine["a"][2].id == 4


@pytest.mark.parametrize("drafts", [0, MAX_DRAFTS])
@pytest.mark.parametrize("cause", ["bans", "grammar"])
def test_a_row_with_nothing_left_gives_token_0_and_the_history_keeps_step(cause, drafts):
    def logits_of(tokens):
        is_dead_end = cause == "grammar" and len(tokens) in (7, 8, 11)
        return torch.full((VOCAB_SIZE,), -torch.inf) if is_dead_end else model(tokens)

    bans = {"allowed_token_ids": [1, 2, 3], "bad_words": [[1, 1], [1, 2], [1, 3], [0, 2]]}
    requests = {
        "stuck": params(frequency_penalty=0.5, **(bans if cause == "bans" else {})),
        "neighbour": (params(), list(range(20))),
    }
    options = {"length": 10, "logits_of": logits_of, "grammar": cause == "grammar"}
    expected = decode(stock(), requests, **options)
    assert 0 in ids_of(expected["stuck"])[:-3]
    drafter = drafter_from(expected) if drafts else None
    assert_same(decode(ours(max_drafts=drafts), requests, drafter=drafter, **options), expected)


@pytest.mark.parametrize("drafts", [[], [5, 6]])
def test_nans_are_counted_and_never_drawn(drafts, monkeypatch):
    monkeypatch.setattr(
        "vllm.v1.worker.gpu.sample.sampler.envs.VLLM_COMPUTE_NANS_IN_LOGITS", True, raising=False
    )
    runner = ours(max_drafts=MAX_DRAFTS)
    for name in ("some", "all"):
        runner.add(name, params(temperature=0, logprobs=3), PROMPT)
    runner.flush()
    logits = torch.full((2 + len(drafts), VOCAB_SIZE), torch.nan, device=DEVICE)
    logits[0, 10:] = -torch.arange(10, VOCAB_SIZE)
    batch = runner.batch(["some", "all"], {"all": drafts})
    output = runner.sample(logits, batch)
    assert runner.commit(batch, output) == [[10], [0]]
    assert output.num_nans.tolist()[:2] == [10, VOCAB_SIZE]
    assert output.logprobs_tensors.logprob_token_ids.min() >= 0


@pytest.mark.parametrize(
    ("mode", "length"), [(MODES[0], 0), (MODES[0], 4), (MODES[0], -1), ("raw_logits", 2)]
)
def test_prompt_logprobs_are_stocks(mode, length):
    logits = torch.stack([model(PROMPT[: end + 1]) for end in range(len(PROMPT))]).to(DEVICE)

    def score(runner):
        request, worker, states = (
            params(prompt_logprobs=length),
            runner.prompt_logprobs_worker,
            runner.req_states,
        )
        runner.add("a", request, PROMPT)
        worker.add_request("a", states.req_id_to_index["a"], request)
        runner.flush()
        tables = states.all_token_ids.gpu, states.num_computed_tokens.gpu, states.prompt_len.np
        return worker.compute_prompt_logprobs(lambda rows: rows, logits, runner.batch(["a"]), *tables)["a"]

    with mock.patch(
        "sampling_core.SlotSampler.score", autospec=True, side_effect=SlotSampler.score
    ) as scored:
        mine, theirs = score(ours(logprobs_mode=mode)), score(stock(logprobs_mode=mode))
    assert scored.called == (mode == MODES[0] and length >= 0)
    assert mine.logprob_token_ids.tolist() == theirs.logprob_token_ids.tolist()
    assert mine.selected_token_ranks.tolist() == theirs.selected_token_ranks.tolist()
    torch.testing.assert_close(mine.logprobs, theirs.logprobs, atol=2e-4, rtol=0)


def test_an_ordinary_turn_is_one_call_of_the_library():
    runner = ours()
    runner.add("a", params(top_k=50, top_p=0.9, repetition_penalty=1.1), PROMPT)
    runner.flush()
    batch, logits = runner.batch(["a"]), model(PROMPT)[None].to(DEVICE)
    with mock.patch.object(runner.sampler, "_core", wraps=runner.sampler._core) as core:
        runner.sample(logits, batch)
    ((name, arguments, _),) = core.mock_calls
    assert name == "step" and arguments[0] is logits and arguments[1] is batch.idx_mapping

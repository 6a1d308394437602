"""Decodes through vLLM's real sampler classes, with a scripted model, and reads the outputs as vLLM does."""

import os
from typing import NamedTuple

import pytest
import torch
from peers.vllm_runner import MAX_LENGTH, Runner
from vllm.sampling_params import SamplingParams

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BACKEND = os.environ.get("SAMPLING_CORE_BACKEND") or "auto"
VOCAB_SIZE, MAX_REQUESTS, MAX_DRAFTS = 1000, 16, 3
PROMPT = [3, 1, 4, 1, 5]


def ours(**options):
    return Runner(BACKEND, DEVICE, VOCAB_SIZE, MAX_REQUESTS, **options)


def stock(**options):
    return Runner(None, DEVICE, VOCAB_SIZE, MAX_REQUESTS, **options)


def params(bad_words=None, **fields):
    return SamplingParams(**{"seed": 7, "max_tokens": 100, "_bad_words_token_ids": bad_words} | fields)


def model(tokens):
    """Logits that depend on the whole history. The first ids are likely, so that tokens repeat."""
    logits = torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(hash(tuple(tokens)) % 2**63))
    logits[:8] += 6
    return logits


class Token(NamedTuple):
    id: int
    logprobs: dict | None
    """By id, as vLLM reports them."""
    rank: int | None
    mask: list | None


def decode(runner, requests, length=6, *, drafter=None, chunk=MAX_LENGTH, logits_of=model, grammar=False):
    """Each request's first `length` tokens. A request is its parameters, or those, a prompt and an output.

    `drafter(name, count)` gives the drafts that follow `count` new tokens. Finished requests leave the batch.
    """
    requests = {name: each if isinstance(each, tuple) else (each, PROMPT) for name, each in requests.items()}
    for name, request in requests.items():
        runner.add(name, *request)
    runner.flush()
    tokens = {name: [] for name in requests}
    while names := [name for name in requests if len(tokens[name]) < length]:
        if len(tokens[names[0]]) % 2:  # vLLM reorders its batch all the time.
            names.reverse()
        drafts = {name: drafter(name, len(tokens[name])) for name in names if drafter and tokens[name]}
        batch = runner.batch(names, drafts, chunk)
        batch.has_structured_output_reqs = grammar
        rows = []
        for name in names:
            known, guesses = runner.requests[name].tokens, drafts.get(name, [])
            rows += [logits_of(known + guesses[:place]) for place in range(len(guesses) + 1)]
        output = runner.sample(torch.stack(rows).to(DEVICE), batch)
        assert output.sampled_token_ids.dtype == torch.int64
        assert output.num_sampled.dtype == output.num_rejected.dtype == torch.int32
        for index, (name, ids) in enumerate(zip(names, runner.commit(batch, output), strict=True)):
            tokens[name] += _read(output, index, ids, requests[name][0].num_logprobs)
    for name in requests:
        runner.remove(name)
    return {name: each[:length] for name, each in tokens.items()}


def _read(output, index, ids, wanted):
    tables, ranks, masks = ([None] * len(ids) for _ in range(3))
    if ids and wanted is not None:
        columns, values, ranks, _ = output.logprobs_tensors.tolists().slice_request(index, len(ids))
        width = None if wanted == -1 else wanted + 1
        assert columns[:, 0].tolist() == ids and (columns[:, :width] >= 0).all()
        pairs = zip(columns[:, :width].tolist(), values[:, :width].tolist(), strict=True)
        tables = [dict(zip(*pair, strict=True)) for pair in pairs]
    if ids and output.sampling_mask_tensors is not None:
        lists = output.sampling_mask_tensors.tolists(output.num_sampled.cpu().numpy())
        masks = lists.slice_request(index, len(ids)).to_nested_list()
    return [Token(*fields) for fields in zip(ids, tables, ranks, masks, strict=True)]


def ids_of(tokens):
    return [token.id for token in tokens]


def drafter_from(expected):
    """Drafts 0 to 3 of the right tokens, and spoils the last one of every third run."""

    def drafter(name, count):
        turn = count + list(expected).index(name)
        drafts = ids_of(expected[name])[count : count + (turn + 2) % (MAX_DRAFTS + 1)]
        return [*drafts[:-1], drafts[-1] + 1] if drafts and turn % 3 == 0 else drafts

    return drafter


def assert_same(actual, expected):
    """Only the ids that fill a short list may differ, since any of probability 0 will do."""
    assert {name: ids_of(each) for name, each in actual.items()} == {
        name: ids_of(each) for name, each in expected.items()
    }
    for name in expected:
        for mine, theirs in zip(actual[name], expected[name], strict=True):
            assert (mine.rank, mine.mask) == (theirs.rank, theirs.mask), name
            assert len(mine.logprobs or ()) == len(theirs.logprobs or ()), name
            assert _finite(mine) == pytest.approx(_finite(theirs), abs=2e-4), name


def _finite(token):
    return {id: value for id, value in (token.logprobs or {}).items() if value > -torch.inf}

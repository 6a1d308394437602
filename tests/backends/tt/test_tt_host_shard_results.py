"""Shards give the results of one chip, bit for bit."""

import itertools

import pytest
import torch
from host_chips import HostChips
from shard_cases import FILTERS, SHAPES, bits_of, few_values, flat, requests_of, rows_of, usual

from sampling_core import Request, Sampler, SamplingParams, ThinkingMarkers

VOCAB = 1500
# The numbers of shards, with their widths. The last two of the eight are all padding.
SPLITS = [(2, None), (3, 736), (8, 256)]
MODES = ["raw", "processed"]


@pytest.fixture
def compare(host_mesh):
    def compare(calls, splits=SPLITS, **sizes):
        """`calls` takes a sampler, and yields what must be equal. Returns what one chip gave."""

        def run(shards, width):
            arguments = {"vocab_size": VOCAB, "max_requests": 32, "shard_width": width} | sizes
            with Sampler("tt_host", device=host_mesh(shards, cores=3), **arguments) as sampler:
                return list(calls(sampler))

        expected = run(1, None)
        for split in splits:
            for number, (given, wanted) in enumerate(zip(run(*split), expected, strict=True)):
                assert given == wanted, f"result {number} on {split}"
        return expected

    return compare


@pytest.mark.parametrize("conventions", ["vllm", "transformers"])
@pytest.mark.parametrize("mode", MODES)
def test_every_filter_on_every_kind_of_row(compare, mode, conventions):
    """A batch has one filter, so it makes no exchange that only another filter needs."""
    shapes = [shape for shape in SHAPES for _ in range(2)]

    def calls(sampler):
        for seed, settings in enumerate(FILTERS.values()):
            values = rows_of(shapes, VOCAB, seed)
            logits = sampler.from_torch(values.bfloat16() if seed % 2 else values)
            for logprobs in (None, 20):
                sampler.release_all()
                sampler.prepare_step(requests_of([settings | {"logprobs": logprobs}] * len(shapes), VOCAB))
                yield bits_of(sampler.step(logits))
            if mode == "raw":
                yield sampler.to_torch(sampler.kept(logits)).tolist()

    compare(calls, logprobs_mode=mode, conventions=conventions)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("recorded", ["by capture", "by the caller"])
def test_a_recording_serves_any_mix_of_requests(compare, monkeypatch, mode, recorded):
    mixes = [[each] for each in FILTERS.values()] + [[each | {"logprobs": 3} for each in FILTERS.values()]]

    def calls(sampler):
        logits = sampler.from_torch(rows_of([few_values] * (len(FILTERS) + 1), VOCAB))
        replay = sampler.capture(logits) if recorded == "by capture" else None
        for mix in mixes:
            sampler.release_all()
            sampler.prepare_step([None, *requests_of(mix, VOCAB)])
            with monkeypatch.context() as patch:
                patch.setattr(HostChips, "is_recording", lambda _: not replay)
                yield bits_of(replay() if replay else sampler.step(logits))

    compare(calls, SPLITS[1:2], logprobs_mode=mode)


@pytest.mark.parametrize("mode", MODES)
def test_lists_longer_than_an_offers_least_room_and_than_the_sorters(compare, mode):
    def calls(sampler):
        logits = sampler.from_torch(rows_of([usual, flat, few_values, few_values], 2500))
        for top in (64, 65, 300, 2500):
            filters = [{}, {"top_p": 0.6}, {"top_k": 1100}, {"top_k": 200, "top_p": 0.9}]
            sampler.release_all()
            sampler.prepare_step(requests_of([each | {"logprobs": top} for each in filters], 2500))
            yield bits_of(sampler.step(logits))

    splits = [(2, None), (8, None)]
    *_, longest = compare(calls, splits, vocab_size=2500, max_logprobs=2500, logprobs_mode=mode)
    assert sorted(longest["top_ids"][0]) == list(range(2500))


@pytest.mark.parametrize("mode", MODES)
def test_a_forced_token_whatever_its_own_logit(compare, mode):
    forced = 900

    def calls(sampler):
        values = rows_of(SHAPES, VOCAB)
        values[0, forced] = torch.nan
        logits = sampler.from_torch(values)
        for settings in ({"temperature": 0}, {"top_k": 300, "top_p": 0.5}):
            params = SamplingParams(seed=1, thinking_token_budget=0, logprobs=4, **settings)
            sampler.release_all()
            sampler.prepare_step([Request(row, params, [7]) for row in range(len(SHAPES))])
            yield sampler.to_torch(sampler.kept(logits)).tolist()
            yield bits_of(sampler.step(logits))

    *_, result = compare(calls, logprobs_mode=mode, thinking=ThinkingMarkers([7], [forced]))
    assert result["tokens"] == [forced] * len(SHAPES)


@pytest.mark.parametrize("mode", MODES)
def test_sample_propose_chains_and_trees(compare, mode):
    settings = [each | {"logprobs": 2} for each in FILTERS.values()]
    rows, shapes = len(settings), list(itertools.islice(itertools.cycle(SHAPES[:8]), 3 * len(settings)))

    def calls(sampler):
        on_chips, values = sampler.from_torch, rows_of(shapes, VOCAB).view(rows, 3, VOCAB).bfloat16()
        sampler.prepare_step(requests_of(settings, VOCAB))
        first = on_chips(values[:, 0])
        yield bits_of(sampler.sample(sampler.apply_penalties(first), raw=first))
        for parents in ("a chain", None, torch.tensor([-1, 0, 0] * rows)):
            # The first draft is right, and the second is what the third row of logits would give at once.
            right = sampler.propose(first).cpu().tokens
            proposed = sampler.propose(on_chips(values[:, 1]), pending=on_chips(right[:, None]))
            yield bits_of(proposed)
            drafts = torch.stack([right, proposed.cpu().tokens], 1)
            if isinstance(parents, str):
                yield bits_of(sampler.verify(on_chips(values), on_chips(drafts)))
                continue
            yield bits_of(
                sampler.verify_packed(
                    on_chips(values.flatten(0, 1)),
                    inputs=on_chips(torch.cat([right[:, None], drafts], 1).flatten()),
                    offsets=on_chips(torch.arange(0, 3 * rows + 1, 3)),
                    parents=None if parents is None else on_chips(parents),
                    max_length=3,
                )
            )

    _, _, chains, _, packed, _, trees = compare(calls, logprobs_mode=mode)
    assert (chains["lengths"], packed["lengths"], trees["lengths"]) == ([3] * rows, [3] * rows, [2] * rows)


@pytest.mark.parametrize("top", [0, 70, VOCAB])
def test_score(compare, top):
    generator, rows = torch.Generator().manual_seed(0), len(SHAPES)
    tokens = torch.randint(VOCAB, (rows, 20), generator=generator)
    tokens[:, :5] = torch.tensor([-1, VOCAB, 0, VOCAB // 2, VOCAB - 1])
    bitmask = torch.randint(-(2**31), 2**31, (rows, 40), generator=generator).int()

    def calls(sampler):
        on_chips, values = sampler.from_torch, rows_of(SHAPES, VOCAB)
        yield bits_of(sampler.score(on_chips(values), on_chips(tokens), top=top))
        temperatures, masks = on_chips(torch.linspace(0.3, 3, rows)), on_chips(bitmask)
        yield bits_of(sampler.score(on_chips(values.bfloat16()), on_chips(tokens[:, 5]), temperatures, masks))

    compare(calls, max_requests=4)

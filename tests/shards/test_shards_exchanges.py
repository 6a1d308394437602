"""What a rank sends, what it keeps, and what happens when it loses another."""

import itertools

import pytest
import torch

from sampling_core import BackendUnavailable, CapacityError, Request, Sampler, SamplingParams, check_request
from sampling_core._configure import configure
from sampling_core._ranks import Ranks
from sampling_core.backend import Exchanges, Shard, backend_of

VOCAB = 200
CUTS = [
    ("raw", {"top_k": 65, "top_p": 0.9}, 6, "top_p under a top_k above 64"),
    ("processed", {"top_k": 65, "logprobs": 0}, 6, "processed logprobs under a top_k above 64"),
    ("processed", {"top_p": 0.9, "logprobs": 0}, 6, "processed logprobs under top_p without a top_k"),
    ("processed", {"top_k": 65, "top_p": 0.9, "logprobs": 0}, 10, "top_p under a top_k above 64"),
]
OTHERS = [
    ("raw", {"temperature": 0}, 1),
    ("raw", {"top_k": 64, "top_p": 0.9}, 1),
    ("raw", {"min_p": 0.1}, 1),
    ("raw", {}, 1),
    ("raw", {"top_k": 150}, 2),
    ("raw", {"top_p": 0.9, "logprobs": 64}, 2),
    ("processed", {"top_k": 64, "top_p": 0.9, "logprobs": 64}, 2),
    ("processed", {"min_p": 0.1, "logprobs": 5}, 2),
]


def logits(*shape):
    return torch.randn(*shape, VOCAB, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def on_rank(monkeypatch):
    """Builds a sampler as rank 0 of `count`, whose collective is `gather`."""

    def build(backend, gather, count=1, vocab_size=VOCAB, **options):
        width = vocab_size // count
        shard = Shard(rank=0, count=count, width=width, vocab_size=vocab_size, gather=gather)
        for name, method in {
            "__init__": lambda *_: None,
            "agree": lambda *_: None,
            "shard": lambda *_: shard,
        }.items():
            monkeypatch.setattr(Ranks, name, method)
        return Sampler(backend, vocab_size=vocab_size, process_group=object(), shard_width=width, **options)

    return build


def sent_in_a_step(on_rank, backend, params, **options):
    sent = []
    with on_rank(
        backend, lambda own: sent.append(own.nbytes) or own[None], max_logprobs=64, **options
    ) as sampler:
        sampler.prepare_step([Request(row, SamplingParams(**params, seed=row)) for row in range(2)])
        sampler.step(sampler.from_torch(logits(2)))
    return [size // 2 for size in sent]


@pytest.mark.parametrize(("mode", "params", "collectives"), OTHERS)
def test_most_requests_send_under_4_kb_a_row_in_two_collectives(on_rank, backend, mode, params, collectives):
    sent = sent_in_a_step(on_rank, backend, params, logprobs_mode=mode, extra_exchanges=False)
    assert len(sent) == collectives and sum(sent) <= 4000


@pytest.mark.parametrize(("mode", "params", "collectives", "cause"), CUTS)
def test_a_cut_takes_four_more_or_is_refused(on_rank, backend, mode, params, collectives, cause):
    sent = sent_in_a_step(on_rank, backend, params, logprobs_mode=mode)
    assert len(sent) == collectives and max(sent) <= 2048
    with pytest.raises(CapacityError, match=f"{cause}, and the sampler has extra_exchanges=False"):
        sent_in_a_step(on_rank, backend, params, logprobs_mode=mode, extra_exchanges=False)
    with pytest.raises(CapacityError, match=cause):
        check_request(SamplingParams(**params), vocab_size=VOCAB, logprobs_mode=mode, extra_exchanges=False)


@pytest.mark.parametrize(
    ("options", "cuts"),
    [
        ({}, (True, False)),
        ({"logprobs_mode": "processed"}, (True, True)),
        ({"logprobs_mode": "processed", "extra_exchanges": False}, (False, False)),
    ],
)
def test_a_recording_makes_every_exchange_that_an_admitted_request_may_need(options, cuts):
    assert Exchanges.serving_any(configure(vocab_size=VOCAB, **options)) == Exchanges(
        20, cuts[0], True, cuts[1]
    )


def test_a_rank_keeps_only_its_own_counts(on_rank, backend):
    def state_bytes(count):
        with on_rank(backend, None, count, vocab_size=131_072, max_requests=1) as sampler:
            own = backend_of(sampler)
            return (own._state.memory if backend == "triton" else own._histories._occurrences).nbytes

    assert state_bytes(1) - state_bytes(8) == 4 * 131_072 * 7 // 8


CALLS = {
    "step": lambda sampler, given, drafts: sampler.step(given[:, 0]),
    "propose": lambda sampler, given, drafts: sampler.propose(given[:, 0], drafts),
    "verify": lambda sampler, given, drafts: sampler.verify(given, drafts),
    "trees": lambda sampler, given, drafts: sampler.verify_packed(
        given[0], drafts[0].repeat(2), drafts.new_tensor([0, 2]), 2, parents=drafts.new_tensor([-1, 0])
    ),
    "draft_probs": lambda sampler, given, drafts: sampler.verify(
        given, drafts, draft_probs=given[:, :1].softmax(2)
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_rank_that_is_lost_in_any_exchange_changes_nothing(on_rank, backend, call):
    def lose_a_rank_in(lost):
        numbers = itertools.count()

        def gather(own):
            if next(numbers) == lost:
                raise BackendUnavailable("another rank has failed")
            return own[None]

        with on_rank(backend, gather, max_requests=1) as sampler:
            sampler.prepare_step(
                [Request(0, SamplingParams(seed=1, top_p=0.9, frequency_penalty=2, logprobs=0))]
            )
            given = sampler.from_torch(logits(1, 2).index_fill(2, torch.tensor([7]), 20.0))
            arguments = sampler, given, sampler.from_torch(torch.tensor([[7]]))
            if lost is not None:
                with pytest.raises(BackendUnavailable):
                    CALLS[call](*arguments)
            tokens, collectives = CALLS[call](*arguments).cpu().tokens.tolist(), next(numbers)
            return (tokens, sampler.apply_penalties(given[:, 0]).tolist()), collectives

    expected, collectives = lose_a_rank_in(None)
    assert collectives >= 2
    for lost in range(collectives):
        assert lose_a_rank_in(lost)[0] == expected

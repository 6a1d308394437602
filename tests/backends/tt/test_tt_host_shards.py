"""What each chip holds, and what travels between chips."""

import pytest
import torch
from host_chips import HostChips

from sampling_core import Request, Sampler, SamplingParams

VOCAB, ROWS = 2000, 3
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.25}
# In bytes a row. An offer has room for the default `max_logprobs`.
OFFER, SUMS, TOP_K_CUT, TOP_P_CUT = [1024], [1088], [1024] * 4, [2048] * 4


def sent(mesh):
    """The bytes a row of each exchange since this was last asked."""
    specs, mesh.exchanged = mesh.exchanged, []
    assert {(spec.shape[0], spec.dtype) for spec in specs} <= {(ROWS, "uint32")}
    return [4 * spec.shape[1] for spec in specs]


def admit(sampler, settings, vocab_size=VOCAB):
    params = SamplingParams(seed=7, **PENALTIES, **settings)
    sampler.release_all()
    sampler.prepare_step([Request(row, each, [row]) for row, each in enumerate(params.fork(ROWS))])
    values = torch.randn(ROWS, vocab_size, generator=torch.Generator().manual_seed(0))
    return sampler.from_torch(values)


@pytest.mark.parametrize("vocab_size", [VOCAB, 20_000])
@pytest.mark.parametrize(
    ("settings", "mode", "expected"),
    [
        ({"temperature": 0}, "raw", OFFER),
        ({}, "raw", OFFER),
        ({"min_p": 0.001}, "raw", OFFER),
        ({"top_k": 64, "top_p": 0.9, "min_p": 0.01}, "raw", OFFER),
        ({"top_k": 65}, "raw", OFFER + SUMS),
        ({"top_p": 0.9}, "raw", OFFER + SUMS),
        ({"top_p": 0.9, "logprobs": 20}, "raw", OFFER + SUMS),
        ({"top_k": 64, "top_p": 0.9, "logprobs": 20}, "processed", OFFER + SUMS),
        ({"min_p": 0.001, "logprobs": 20}, "processed", OFFER + SUMS),
        ({"top_k": 65, "top_p": 0.9}, "raw", OFFER + TOP_K_CUT + SUMS),
        ({"top_k": 65, "logprobs": 0}, "processed", OFFER + TOP_K_CUT + SUMS),
        ({"top_p": 0.9, "logprobs": 0}, "processed", OFFER + SUMS + TOP_P_CUT),
        ({"top_k": 65, "top_p": 0.9, "logprobs": 0}, "processed", OFFER + TOP_K_CUT + SUMS + TOP_P_CUT),
    ],
    ids=str,
)
def test_only_summaries_travel(host_mesh, settings, mode, expected, vocab_size):
    mesh, sizes = host_mesh(3), {"vocab_size": vocab_size, "max_requests": ROWS, "logprobs_mode": mode}
    with Sampler("tt_host", device=mesh, **sizes) as sampler:
        tokens = sampler.step(admit(sampler, settings, vocab_size)).cpu().tokens
    with Sampler("torch_ref", device="cpu", **sizes) as reference:
        assert tokens.tolist() == reference.step(admit(reference, settings, vocab_size)).tokens.tolist()
    assert sent(mesh) == expected


def test_an_offer_has_room_for_the_batchs_lists_and_not_for_the_samplers_longest(host_mesh):
    mesh = host_mesh(2)
    with Sampler("tt_host", vocab_size=VOCAB, max_requests=ROWS, max_logprobs=VOCAB, device=mesh) as sampler:
        for logprobs, most_bytes in [(64, 2560), (256, 4096)]:
            sampler.step(admit(sampler, {"top_p": 0.9, "logprobs": logprobs}))
            assert 8 * logprobs < sum(sent(mesh)) <= most_bytes


def test_score_and_kept_send_no_logits(host_mesh):
    mesh, bitmask = host_mesh(2), [1024 // 8]
    with Sampler("tt_host", vocab_size=VOCAB, max_requests=ROWS, device=mesh) as sampler:
        for settings, cuts in [
            ({"top_k": 9}, []),
            ({"top_k": 99}, TOP_K_CUT),
            ({"top_p": 0.5}, SUMS + TOP_P_CUT),
        ]:
            sampler.kept(admit(sampler, settings))
            assert sent(mesh) == [832, *cuts, *bitmask]
        sampler.score(admit(sampler, {}), sampler.from_torch(torch.arange(ROWS)), top=20)
        assert sent(mesh) == [320, 128]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, OFFER + TOP_K_CUT + SUMS),
        ({"logprobs_mode": "processed"}, OFFER + TOP_K_CUT + SUMS + TOP_P_CUT),
        ({"logprobs_mode": "processed", "extra_exchanges": False}, OFFER + SUMS),
    ],
    ids=str,
)
def test_a_callers_trace_serves_any_request_and_a_replay_only_its_own(
    host_mesh, monkeypatch, sizes, expected
):
    mesh = host_mesh(2)
    with Sampler("tt_host", vocab_size=VOCAB, max_requests=ROWS, device=mesh, **sizes) as sampler:
        logits = admit(sampler, {"temperature": 0})
        replay = sampler.capture(logits)
        sent(mesh)
        replay()
        assert sent(mesh) == OFFER
        with monkeypatch.context() as patch:
            patch.setattr(HostChips, "is_recording", lambda _: True)
            sampler.step(logits)
        assert sent(mesh) == expected
        sampler.prepare_step([])
        sampler.step(logits)
        assert sent(mesh) == expected


def test_no_request_allocates_after_the_warm_up(host_mesh, monkeypatch):
    sizes = {"vocab_size": VOCAB, "max_requests": ROWS, "max_logprobs": 300, "logprobs_mode": "processed"}
    with Sampler("tt_host", device=host_mesh(2), **sizes) as sampler:
        logits = sampler.from_torch(torch.zeros(ROWS, VOCAB))
        sampler.warm_up(lambda: (sampler.step(logits), sampler.kept(logits)))
        for settings in [{}, {"top_p": 0.5, "logprobs": 65}, {"top_k": 99, "top_p": 0.5, "logprobs": 300}]:
            admit(sampler, settings)
            with monkeypatch.context() as patch:
                patch.setattr(HostChips, "empty", lambda *_: pytest.fail("it allocated"))
                assert not sampler.step(logits).cpu().status.any()
                assert sampler.to_torch(sampler.kept(logits)).any()


def bytes_a_slot_on_each_chip(mesh):
    """With the default sizes, at vocabulary 131,072."""
    with Sampler("tt_host", vocab_size=131_072, device=mesh):
        return sum(tensor.size for tensor in mesh.tensors) / 256


def test_a_slot_takes_at_most_seven_tenths_of_a_mebibyte(host_mesh):
    assert 4 * 131_072 < bytes_a_slot_on_each_chip(host_mesh(1)) <= 0.7 * 2**20


@pytest.mark.parametrize("shards", [2, 4])
def test_counts_are_divided_among_shards(host_mesh, shards):
    saved = bytes_a_slot_on_each_chip(host_mesh(1)) - bytes_a_slot_on_each_chip(host_mesh(shards))
    assert saved >= 4 * (131_072 - 131_072 // shards)

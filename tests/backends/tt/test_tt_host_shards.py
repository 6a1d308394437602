"""What each chip holds, and what travels between chips."""

import pytest
import torch
from host_chips import HostChips

from sampling_core import Request, Sampler, SamplingParams
from sampling_tt._layout import CANDIDATE_WORDS

VOCAB, ROWS = 2000, 3
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.25}


def tokens_of(backend, device, settings):
    with Sampler(backend, vocab_size=VOCAB, max_requests=ROWS, device=device) as sampler:
        params = SamplingParams(seed=7, **PENALTIES, **settings)
        sampler.prepare_step([Request(row, each, [row]) for row, each in enumerate(params.fork(ROWS))])
        logits = sampler.from_torch(torch.randn(ROWS, VOCAB, generator=torch.Generator().manual_seed(0)))
        return [sampler.step(logits).cpu().tokens.tolist() for _ in range(3)]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {},
        {"min_p": 0.001},
        {"top_k": 64},
        {"top_k": 64, "top_p": 0.9, "min_p": 0.01},
    ],
    ids=str,
)
def test_only_candidates_travel(host_mesh, settings):
    mesh = host_mesh(3)
    assert tokens_of("tt_host", mesh, settings) == tokens_of("torch_ref", "cpu", settings)
    assert set(mesh.exchanged) == {((ROWS, CANDIDATE_WORDS), "uint32", False)}


@pytest.mark.parametrize("settings", [{"top_k": 65}, {"top_p": 0.9}], ids=str)
def test_wider_cases_gather_the_adjusted_logits(host_mesh, settings):
    mesh = host_mesh(3)
    assert tokens_of("tt_host", mesh, settings) == tokens_of("torch_ref", "cpu", settings)
    assert set(mesh.exchanged) == {((1, 1, ROWS, 672), "float32", True)}


def test_a_callers_trace_takes_the_widest_exchange(host_mesh, monkeypatch):
    mesh = host_mesh(2)
    with Sampler("tt_host", vocab_size=VOCAB, max_requests=1, device=mesh) as sampler:
        logits = sampler.from_torch(torch.zeros(1, VOCAB))
        sampler.prepare_step([])
        sampler.step(logits)
        warmed = mesh.exchanged.copy()
        sampler.prepare_step([Request(0, SamplingParams(temperature=0))])
        monkeypatch.setattr(HostChips, "is_recording", lambda _: True)
        sampler.step(logits)
    assert [spec.tiled for spec in warmed] == [True, True] and mesh.exchanged == warmed * 2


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

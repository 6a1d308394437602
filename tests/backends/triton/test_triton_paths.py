"""Rows that leave the kernels' shortcuts, or sit on the edge of one."""

import dataclasses
import math
import pickle

import pytest
import torch

from sampling_conformance import ShadowedSampler
from sampling_core import Request, Sampler, SamplingParams, Status
from sampling_core._configure import configure
from sampling_triton._kernels.layout import MAX_FEW_MATCHES
from sampling_triton._state import Geometry

VOCAB_SIZE = 9000


def noise(size=VOCAB_SIZE):
    return torch.randn(size, generator=torch.Generator().manual_seed(1))


ROWS = {
    "equal": lambda: torch.zeros(VOCAB_SIZE),
    "signed zeros": lambda: noise().sign() * 0.0,
    "two values": lambda: (noise() > 0.5).float(),
    "ascending": lambda: torch.arange(VOCAB_SIZE) / 4096,
    "likely tokens in a few chunks": lambda: noise() + 9 * (torch.arange(VOCAB_SIZE) < 400),
    "ten tokens left": lambda: noise().where(torch.arange(VOCAB_SIZE) % 900 == 7, -math.inf),
    "denormal": lambda: noise() * 1e-42,
    "huge": lambda: (noise() * 1e38).clamp(-3e38, 3e38),
    "nan and infinities": lambda: noise().index_put(
        (torch.tensor([5, 4100, 8000, 8999]),), torch.tensor([math.nan, math.inf, -math.inf, math.inf])
    ),
}
DRAWS = [
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 129},
    {"top_k": 2049, "top_p": 0.7, "temperature": 3e38},
    {"top_p": 0.001},
    {"top_p": 0.6, "min_p": 0.3},
    {"temperature": 0},
]


def check_step(rows, requests, **options):
    with ShadowedSampler("triton", vocab_size=rows.shape[1], max_requests=len(rows), **options) as shadow:
        shadow.prepare_step(requests)
        result = shadow.step(rows)
    assert shadow.draws_compared == len(requests)
    return result


@pytest.mark.parametrize("logprobs_mode", ["raw", "processed"])
@pytest.mark.parametrize("row", ROWS)
def test_every_filter_is_exact(row, logprobs_mode):
    requests = [Request(i, SamplingParams(**draw, seed=i, logprobs=2)) for i, draw in enumerate(DRAWS)]
    check_step(ROWS[row]().expand(len(DRAWS), -1), requests, logprobs_mode=logprobs_mode)


@pytest.mark.parametrize("marked", [1, 2, 3, 32])
def test_chunks_with_any_number_of_marked_tokens_give_what_the_three_calls_give(marked):
    tokens = [4127 - lane for lane in range(marked)]
    params = SamplingParams(
        top_p=0.9, repetition_penalty=1.3, logit_bias=dict.fromkeys(tokens[::2], 7.5), logprobs=3, seed=1
    )
    logits = noise()[None].bfloat16()
    with ShadowedSampler("triton", vocab_size=VOCAB_SIZE, logprobs_mode="processed") as shadow:
        shadow.prepare_step([Request("a", params, prompt=tokens)])
        in_parts, fused = shadow.sample(shadow.apply_penalties(logits)), shadow.step(logits)
    assert fused.top_ids[0, 0] in tokens
    assert torch.equal(fused.tokens, in_parts.tokens)
    assert torch.equal(fused.top_logprobs, in_parts.top_logprobs)


@pytest.mark.parametrize("penalised", [10, 300, VOCAB_SIZE])
@pytest.mark.parametrize("penalty", [3.0, -3.0])
def test_penalties_that_move_the_best_tokens_past_the_floor(penalised, penalty):
    logits = noise()
    history = logits.topk(penalised).indices.tolist()
    draws = [{"temperature": 0}, {"top_k": 5}, {"top_k": 50, "top_p": 0.9}, {"top_k": 700}, {"top_p": 0.5}]
    requests = [
        Request(i, SamplingParams(**draw, presence_penalty=penalty, seed=i, logprobs=1), output=history)
        for i, draw in enumerate(draws)
    ]
    check_step(logits.expand(len(draws), -1), requests)


@pytest.mark.parametrize("logprobs_mode", ["raw", "processed"])
@pytest.mark.parametrize("row", ["ascending", "two values", "ten tokens left"])
def test_a_long_top_n_list_is_written_in_pages(row, logprobs_mode):
    requests = [Request(0, SamplingParams(top_k=280, seed=1, logprobs=300))]
    check_step(ROWS[row]()[None], requests, max_logprobs=300, logprobs_mode=logprobs_mode)


@pytest.mark.parametrize("top_k", [3000, 8000])
def test_a_cutoff_is_found_where_the_sample_sees_no_token(top_k):
    sampled = torch.arange(256) * VOCAB_SIZE // 256
    logits = noise().index_fill(0, sampled, -math.inf).where(torch.arange(VOCAB_SIZE) < 7000, -math.inf)
    requests = [Request(0, SamplingParams(top_k=top_k, top_p=0.99, seed=1, logprobs=0))]
    check_step(logits[None], requests, logprobs_mode="processed")


def test_drafts_move_bans_in_every_block_of_the_scan():
    logits = torch.zeros(1, 4, VOCAB_SIZE)
    logits[..., [8999, 5000, 7, 3]] = torch.tensor([4.0, 3, 2, 1])
    params = SamplingParams(
        temperature=0, min_tokens=3, stop_token_ids=[8999], bad_words=[[5000, 5000], [7, 5000], [7, 7]]
    )
    with ShadowedSampler("triton", vocab_size=VOCAB_SIZE, exact=True) as shadow:
        shadow.prepare_step([Request("a", params)])
        assert shadow.verify(logits, torch.tensor([[5000, 7, 3]])).tokens.tolist() == [[5000, 7, 3, 8999]]


@pytest.mark.gpu  # The interpreter would take a minute over its 131 positions.
def test_a_run_longer_than_the_ring_is_appended_whole():
    logits = torch.tensor([1.0, 0]).expand(1, 131, 2)
    params = SamplingParams(temperature=0, min_tokens=130, stop_token_ids=[0], frequency_penalty=-1)
    with ShadowedSampler("triton", vocab_size=2, exact=True) as shadow:
        shadow.prepare_step([Request("a", params)])
        assert shadow.verify(logits, torch.tensor([[1] * 129 + [0]])).lengths.tolist() == [130]
        assert shadow.apply_penalties(logits[:, 0]).tolist() == [[1.0, 130.0]]


def test_a_row_of_several_segments():
    logits = noise(140_000)
    logits[-1] = 20
    draws = [{"top_k": 3, "logprobs": 2}, {"top_p": 0.9}]
    requests = [Request(i, SamplingParams(**draw, seed=i)) for i, draw in enumerate(draws)]
    assert check_step(logits.expand(2, -1), requests).tokens.tolist() == [139_999, 139_999]


def test_the_race_scores_contenders_that_have_the_same_place_in_their_segments():
    contenders = torch.tensor([70, 131_072 + 70, 262_144 + 70])
    logits = torch.full((270_000,), -math.inf).index_fill(0, contenders, 0.0)
    requests = [Request(i, SamplingParams(seed=i)) for i in (0, 1, 2, 3)]
    assert len(check_step(logits.expand(4, -1), requests).tokens.unique()) > 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("vocab_size", [3, 37, 4095, 4099])
def test_rows_that_start_anywhere_in_a_vector_take_nothing_from_their_neighbours(dtype, vocab_size):
    # The odd stride gives each row another shift. Its likely tokens are at both ends, next to the NaNs.
    rows = torch.full((8, vocab_size + 2), math.nan, dtype=dtype)
    rows[:, 1:-1] = noise(8 * vocab_size).view(8, -1)
    rows[:, [1, 2, -3, -2]] += 7
    draws = [{"top_p": 0.9, "presence_penalty": 1}, {"top_k": 2}, {"temperature": 3}]
    requests = [
        Request(i, SamplingParams(**draws[i % 3], seed=i, logprobs=i % 2 * 3), output=[vocab_size - 1])
        for i in range(8)
    ]
    with Sampler("triton", vocab_size=vocab_size, max_requests=8) as sampler:
        sampler.prepare_step(requests)
        result = sampler.step(sampler.from_torch(rows)[:, 1:-1]).cpu()
    expected = check_step(rows[:, 1:-1].contiguous(), requests)
    assert result.status.tolist() == [Status.OK] * 8
    for field in ("tokens", "logprobs", "ranks", "top_ids", "top_logprobs"):
        assert torch.equal(getattr(result, field), getattr(expected, field)), field


@pytest.mark.parametrize("penalty", [0, 1.5])
def test_winners_from_a_long_tail_are_judged_while_it_is_only_partly_read(penalty):
    # As in real text, the weight falls with the id, and the history crowds the first chunks.
    logits = noise(40_000) - 1.1 * torch.arange(1, 40_001).log()
    history = (40_000 ** torch.rand(600, generator=torch.Generator().manual_seed(2))).long().tolist()
    requests = [
        Request(i, SamplingParams(top_p=0.5 + i / 25, presence_penalty=penalty, seed=i), output=history)
        for i in range(12)
    ]
    check_step(logits.expand(12, -1), requests)


@pytest.mark.parametrize(("in_each_chunk", "penalised"), [(4, 0), (1, 28)])
def test_a_floor_with_too_many_or_too_few_candidates_is_moved(in_each_chunk, penalised):
    likely = (torch.arange(128)[:, None] * 32 + torch.arange(in_each_chunk)).flatten()
    logits = noise().index_put((likely,), 9 - likely / 4096)
    params = SamplingParams(top_k=50, presence_penalty=5, seed=1)
    check_step(logits[None], [Request(0, params, output=likely[:penalised].tolist())])


def test_a_penalised_token_wins_its_tie_in_a_row_that_was_scanned_again():
    logits = torch.full((1, 64), -math.inf).index_put(
        (torch.tensor(0), torch.tensor([1, 2])), torch.tensor([3.0, 2])
    )
    params = SamplingParams(temperature=0, presence_penalty=1, min_tokens=5, stop_token_ids=[1, 2])
    assert check_step(logits, [Request(0, params, output=[1])], min_tokens_yields=True).tokens.item() == 1


def test_a_top_k_of_1_keeps_one_of_many_ties_behind_a_penalised_token():
    request = Request(0, SamplingParams(top_k=1, presence_penalty=1, logprobs=1), output=[0])
    result = check_step(torch.zeros(1, 512), [request], logprobs_mode="processed")
    assert (result.tokens.item(), result.logprobs.item()) == (1, 0.0)


def test_appending_more_than_the_ring_holds_keeps_the_newest_tokens():
    with ShadowedSampler("triton", vocab_size=8) as shadow:
        shadow.prepare_step([Request("a", SamplingParams(temperature=0, bad_words=[[3, 4, 0]]))])
        shadow.accumulate_counts(torch.tensor([[1] * 254 + [-1, 3, 8, 2**32 + 5, 4]]))
        logits = torch.tensor([[9.0, 0, 5, 0, 0, 0, 0, 0]])
        assert shadow.propose(logits, pending=torch.full((1, 112), 6)).tokens.item() == 0
        assert shadow.step(logits).tokens.item() == 2


def test_new_breakers_and_exempt_ids_replace_the_old_ones_and_leave_the_counts_that_share_their_words():
    stages = {"dry_multiplier": 1, "dry_allowed_length": 1, "no_repeat_ngram_size": 3}
    penalties = {"temperature": 0, "repetition_penalty": 2, "frequency_penalty": 0.25}
    history, logits = [1, 2, 8999, 5, 2, 4100, 1, 2], torch.ones(1, VOCAB_SIZE)
    in_turn = [
        ({}, [-0.75, -math.inf]),
        ({"dry_breaker_ids": [6, 4100], "no_repeat_ngram_exempt_ids": [8999]}, [0.25, -1.25]),
        ({"dry_breaker_ids": [8999], "no_repeat_ngram_exempt_ids": [8999]}, [-0.75, 0.5]),
    ]
    with ShadowedSampler("triton", vocab_size=VOCAB_SIZE) as shadow:
        for lists, adjusted in [*in_turn, in_turn[0]]:
            params = SamplingParams(**stages, **penalties, **lists)
            shadow.prepare_step([Request("a", params, history[:4], history[4:])])
            assert shadow.apply_penalties(logits)[0, [6, 4100, 8999]].tolist() == [1, *adjusted]


@pytest.mark.parametrize("window", [MAX_FEW_MATCHES.value, MAX_FEW_MATCHES.value + 1])
def test_a_match_at_every_distance_fits_the_room_that_its_window_has(window):
    history = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(1))[:window].tolist()
    biases = {token: token / 1024 for token in range(3, 1024, 7)}
    params = SamplingParams(no_repeat_ngram_size=1, logit_bias=biases, top_k=5, seed=1)
    with ShadowedSampler("triton", vocab_size=VOCAB_SIZE, history_window=window) as shadow:
        shadow.prepare_step([Request("a", params, history)])
        banned = shadow.apply_penalties(noise()[None])[0].isneginf().nonzero().flatten()
        assert banned.tolist() == sorted(history)
        assert shadow.step(noise()[None]).tokens.item() not in history


def test_a_slot_takes_at_most_0_7_mib():
    geometry = Geometry.of(configure(vocab_size=131_072))
    assert (geometry.slot_size + geometry.scratch_size) * 4 <= 0.7 * 2**20


def test_a_result_without_logprobs_is_a_whole_result_and_pickles_as_a_plain_one():
    with Sampler("triton", vocab_size=8, max_logprobs=2) as sampler:
        sampler.prepare_step([Request("a", SamplingParams(temperature=0))])
        result = sampler.step(sampler.from_torch(torch.eye(8)[3:4]))
    assert b"sampling_triton" not in pickle.dumps(result)
    for each in (result, pickle.loads(pickle.dumps(result)), dataclasses.replace(result), result.cpu()):
        assert (each.tokens.tolist(), each.ranks.tolist(), each.top_ids.tolist()) == ([3], [0], [[-1, -1]])
        assert (each.logprobs.tolist(), each.top_logprobs.tolist()) == ([-math.inf], [[-math.inf] * 2])

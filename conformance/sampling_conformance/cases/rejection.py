"""Clause 8.2: drafts that come with the distributions that they were drawn from."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sampling_core import DraftProbs, Request, SamplingParams, Status

from ..spec.mismatch import require_equal
from ..spec.rejection import ACCEPTANCE_ID, RESIDUAL_IDS
from ..spec.result_checks import HostResult
from ..spec.twin import Row
from ._case import Needs, Profile, Trial
from ._declare import CaseList
from ._decoding import admit, assorted_requests, seeded
from ._expect import require_statuses, require_tokens
from ._fences import Fences
from ._graphs import recorded
from ._inputs import INF, NAN, as_logits, bell_curve, ids_of, padded, strided
from ._seeds import seed_with_hash
from .statistics import (
    REQUESTS,
    VOCAB_SIZE,
    p_of_counts,
    probabilities,
    require_p_values,
    require_possible,
    zipf_logits,
)

CASES = CaseList()

_FEATURE = ("draft_probs",)
# These give the first four tokens a probability of a quarter each.
_EVEN = [0, 0, 0, 0, -INF]


def _seed_with_u(u: float) -> int:
    return seed_with_hash(min(int(u * 2**32), 2**32 - 1), ACCEPTANCE_ID)


def _require_lengths(result: HostResult, expected: list[int]) -> None:
    require_equal("8.2", "lengths", None if result.lengths is None else result.lengths.tolist(), expected)


def _one_draft_each(trial: Trial, seeds: list[int], drafts: list[int], probs: Any) -> HostResult:
    shadow = trial.open(5, len(seeds), exact=True)
    shadow.prepare_step(seeded(seeds))
    logits = padded(as_logits(trial, [[_EVEN] * 2] * len(seeds)), 8)
    return shadow.verify(logits, ids_of(drafts)[:, None], draft_probs=probs)


@CASES.add("8.2", needs=Needs(features=_FEATURE, vocab_size=5, rows=6))
def a_draft_is_accepted_while_u_is_under_p_over_q(trial: Trial) -> None:
    # The draft is twice as likely under q, a little less likely, far likelier, and one that p rules out.
    double, less, rare = [0.5, 0.25, 0, 0.25, 0], [0.24, 0.26, 0.5, 0, 0], [1, 0, 0, 0, 1e-30]
    seeds = [_seed_with_u(u) for u in (0.49, 0.51, 1, 0, 1, 0)]
    probs = padded(torch.tensor([double, double, less, rare, double, rare]), 8)[:, None]
    result = _one_draft_each(trial, seeds, [0, 0, 0, 0, 0, 4], probs)
    _require_lengths(result, [2, 1, 2, 2, 1, 1])
    require_equal("8.2", "tokens in place of a draft", result.tokens[[1, 4], 0].tolist(), [2, 2])


@CASES.add("4.3", "8.2", needs=Needs(features=_FEATURE, vocab_size=5, rows=3))
def a_replacement_has_noise_of_its_own(trial: Trial) -> None:
    # Each seed gives one token the highest noise among the replacements, and q leaves out the first of them.
    seeds = [seed_with_hash(0, RESIDUAL_IDS + token) for token in (1, 2, 3)]
    result = _one_draft_each(trial, seeds, [4] * 3, torch.tensor([[[0, 0.5, 0.24, 0.24, 0.02]]] * 3))
    require_equal("8.2", "replacements", result.tokens[1:, 0].tolist(), [2, 3])


@CASES.add("8.2", needs=Needs(features=_FEATURE, vocab_size=5, rows=6))
def a_draft_without_a_distribution_follows_exact_matching(trial: Trial) -> None:
    # At this seed `step` draws token 1. Rejection sampling would keep every draft below.
    seeds, good = [seed_with_hash(0, 1)] * 6, [0.125, 0.125, 0.25, 0.25, 0.25]
    broken = [[0.125, 0, 0, 0, NAN], [0.125, 0, 0, 3, 0], [0.125, 0, -0.5, 0, 0], [0, 1, 0, 0, 0], good, good]
    result = _one_draft_each(trial, seeds, [0, 0, 0, 0, -1, 0], torch.tensor(broken)[:, None])
    require_equal("8.2", "first tokens", result.tokens[:, 0].tolist(), [1, 1, 1, 1, 1, 0])
    flat = [-4, 0, 0, 0, 0]
    logits = as_logits(trial, [[-4, 0, 0, 0, NAN], [-4, 0, 0, 0, INF], [-INF] * 5, flat, flat, flat])
    probs = DraftProbs(logits[:, None], torch.tensor([1, 1, 1, 0, INF, 2]))
    result = _one_draft_each(trial, seeds, [0] * 6, probs)
    require_equal("8.2", "first tokens", result.tokens[:, 0].tolist(), [1, 1, 1, 1, 1, 0])


@CASES.add("8.2", needs=Needs(features=_FEATURE, vocab_size=5, rows=2))
def with_no_replacement_the_run_ends_with_the_token_of_a_step(trial: Trial) -> None:
    seed = _seed_with_u(0.9)
    token = Row(np.array(_EVEN), SamplingParams()).token(seed)
    result = _one_draft_each(trial, [seed] * 2, [token, 3 - token], torch.tensor([[[1.0] * 5]] * 2))
    require_tokens("8.2", result, [[token, -1], [token, -1]])


@CASES.add("8.1", "8.2", needs=Needs(features=(*_FEATURE, "verify_packed"), vocab_size=5, rows=7))
def packed_chains_find_their_distributions_by_request_slot_or_row(trial: Trial) -> None:
    # Every draft is token 0, which the first of these may keep, and the other all but rules out.
    keeps, replaces = [0.125, 0.125, 0.25, 0.25, 0.25], [1, 0.25, 0.25, 0, 0]
    forms = [
        DraftProbs(torch.tensor([[keeps, replaces], [replaces, keeps], [keeps, keeps]])),
        DraftProbs(torch.tensor([[replaces, keeps], [keeps, keeps], [keeps, replaces]]), by_slot=True),
        DraftProbs(torch.tensor([replaces, keeps, replaces, keeps, replaces, replaces, keeps])),
    ]
    shadow, logits = trial.open_slots(5, 3, exact=True), as_logits(trial, [[-8, 0, 0, 0, -INF]] * 7)
    logits[[0, 5]] = as_logits(trial, _EVEN)
    for probs in forms:
        admit(shadow, seeded([1, 2, 3]))
        inputs, offsets = ids_of([0] * 7), ids_of([0, 3, 5, 7])
        result = shadow.verify_packed(logits, inputs, offsets, 3, draft_probs=probs, rows=[2, 0, 1])
        _require_lengths(result, [2, 1, 2])


def _declare(mode: str, size: int, profile: Profile) -> None:
    @CASES.add(
        *("6.1" if mode == "raw" else "6.2", "7.1", "8.2"),
        needs=Needs(features=(*_FEATURE, "logprobs"), vocab_size=size, rows=8),
        variant=f"{mode}-{size}",
        profile=profile,
    )
    def drafts_from_propose_are_judged_under_every_filter(trial: Trial) -> None:
        shadow, values = trial.open(size, 8, logprobs_mode=mode), bell_curve(trial.seed, 8, size)
        shadow.prepare_step(assorted_requests(values, trial.seed, logprobs=3))
        target = as_logits(trial, values)[:, None].repeat(1, 3, 1)
        for turn in range(1 if profile == "quick" else 6):
            drafter = target + as_logits(trial, bell_curve(turn, 8, 3, size, spread=0.5))
            probs, drafts = padded(torch.zeros(8, 2, size), size + 3), torch.zeros(8, 0, dtype=torch.int64)
            for place in range(2):
                pending = drafts if place else None
                drawn = shadow.propose(drafter[:, place].contiguous(), pending, probs_out=probs[:, place])
                drafts = torch.cat([drafts, drawn.tokens[:, None]], 1)
            given = DraftProbs(strided(shadow, drafter), 0.9) if turn % 2 else probs
            result = shadow.verify(target, drafts, draft_probs=given)
            require_statuses("8.2", result, [Status.OK] * 8)
        shadow.apply_penalties(target[:, 0].contiguous())


_declare("raw", 67, "quick")
_declare("raw", 9001, "full")
_declare("processed", 5003, "full")


@CASES.add("8.2", needs=Needs(features=(*_FEATURE, "device_rows"), vocab_size=33, rows=3), profile="full")
def a_callers_graph_serves_later_distributions(trial: Trial) -> None:
    shadow, fences = trial.open_slots(33, 3), Fences()
    sampler, rows = shadow.sampler, ids_of([2, 0, 1])
    target, drafter = (as_logits(trial, bell_curve(seed, 6, 33)) for seed in (1, 2))
    on_device = [sampler.from_torch(each) for each in (target, drafter[:3], rows, ids_of([0, 2, 4, 6]))]
    inputs, probs = sampler.from_torch(ids_of([0] * 6)), sampler.from_torch(torch.zeros(3, 1, 33))

    def turn() -> Any:
        inputs[1::2] = sampler.propose(on_device[1], on_device[2], probs_out=probs[:, 0]).tokens
        return sampler.verify_packed(on_device[0], on_device[2], inputs, on_device[3], 2, draft_probs=probs)

    turn()
    replay = recorded(shadow, fences, turn)
    for params in ({}, {"top_k": 4, "presence_penalty": 1}, {"top_p": 0.8}):
        admit(shadow, seeded([1, 2, 3], **params))
        for _ in range(3):
            result = replay()
            shadow.check_packed(result, target, inputs, on_device[3], 2, draft_probs=probs, rows=rows)
    fences.require_intact("a recorded propose and verify_packed")


def _declare_statistics(name: str, params: SamplingParams, drafter: Any) -> None:
    @CASES.add("8.2", needs=Needs(features=_FEATURE, vocab_size=VOCAB_SIZE), variant=name, profile="full")
    def tokens_follow_the_target(trial: Trial) -> None:
        """`propose` gives each draft the noise that `step` would use, so any reuse of that shows here."""
        logits, rows = zipf_logits(), min(REQUESTS, trial.capabilities.max_rows or REQUESTS)
        sampler, expected = trial.open(VOCAB_SIZE, rows).sampler, probabilities(logits, params)
        sampler.prepare_step([Request(row, replace(params, seed=row), [0]) for row in range(rows)])
        target = sampler.from_torch(as_logits(trial, logits).repeat(rows, 2, 1))
        poor = sampler.from_torch(as_logits(trial, drafter(logits)).repeat(rows, 1))
        probs, emitted = sampler.from_torch(torch.zeros(rows, 1, VOCAB_SIZE)), []
        for _ in range(64):
            drafts = sampler.propose(poor, probs_out=probs[:, 0]).tokens[:, None]
            emitted.append(sampler.verify(target, drafts, draft_probs=probs).cpu().tokens)
        first, second = torch.cat(emitted).numpy().T
        require_possible(np.concatenate([first, second[second >= 0]]), expected)
        p_values = {
            "first": p_of_counts(first, expected),
            "second": p_of_counts(second[second >= 0], expected),
        }
        require_p_values(trial, "8.2", len(first), p_values)


_declare_statistics("flat-drafter", SamplingParams(), np.zeros_like)
_declare_statistics("sharp-drafter", SamplingParams(top_p=0.9), lambda logits: 2 * logits)
_declare_statistics("wrong-drafter", SamplingParams(top_k=200), lambda logits: logits[::-1])

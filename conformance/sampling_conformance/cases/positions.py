"""Clause 4.4 where the caller gives the positions."""

import torch

from sampling_core import Request, SamplingParams

from ._case import Needs, Trial
from ._declare import CaseList
from ._decoding import admit, assorted_requests
from ._expect import part_of, require_same_bits, require_tokens
from ._inputs import as_logits, bell_curve, ids_of, strided
from ._seeds import seed_favouring

CASES = CaseList()

_POSITIONS = ("positions",)
# Token 2 lies so far down that it wins only with the highest noise, which it has at one position.
_ROW = [12, 0, 0]


def _winning_at(slot: int, position: int) -> Request:
    return Request(slot, SamplingParams(seed=seed_favouring(2, position)), prompt=[0])


@CASES.add("4.4", needs=Needs(features=_POSITIONS, vocab_size=3, rows=2))
def given_positions_hold_for_their_call_alone(trial: Trial) -> None:
    shadow, logits = trial.open_slots(3, 2, exact=True), as_logits(trial, [_ROW] * 2)
    admit(shadow, [_winning_at(0, 2), _winning_at(1, 2**32 - 1)])
    # A position belongs to the row, not to the slot, and is taken modulo 2^32.
    wide = strided(shadow, torch.tensor([-1, 2**32 + 2]))
    require_tokens("4.4", shadow.step(logits, rows=[1, 0], positions=wide), [2, 2])
    narrow = ids_of([2, -1])
    # Pending tokens do not move a given position.
    require_tokens("4.4", shadow.propose(logits, ids_of([1, 1]), rows=[0, 1], positions=narrow), [2, 2])
    require_tokens("4.4", shadow.step_in_three_calls(logits, rows=[0, 1], positions=narrow), [2, 2])
    require_tokens("4.4", shadow.step(logits, rows=[0, 1]), [2, 0])


@CASES.add("4.4", "8", needs=Needs(features=_POSITIONS, vocab_size=3, rows=2))
def each_place_of_verify_has_its_own(trial: Trial) -> None:
    shadow, logits = trial.open_slots(3, 2, exact=True), as_logits(trial, [[_ROW] * 2] * 2)
    admit(shadow, [_winning_at(0, 70), _winning_at(1, 9)])
    result = shadow.verify(logits, ids_of([[0], [2]]), rows=[0, 1], positions=ids_of([[5, 70], [9, 9]]))
    require_tokens("4.4", result, [[0, 2], [2, 2]])


@CASES.add("4.4", "8.1", needs=Needs(features=(*_POSITIONS, "verify_packed"), vocab_size=3, rows=3))
def each_packed_row_has_its_own(trial: Trial) -> None:
    shadow, logits = trial.open_slots(3, 2, exact=True), as_logits(trial, [_ROW] * 3)
    admit(shadow, [_winning_at(0, 70), _winning_at(1, 9)])
    positions = strided(shadow, torch.tensor([9, 5, 2**32 + 70]))
    result = shadow.verify_packed(
        logits, ids_of([0] * 3), ids_of([0, 1, 3]), 2, rows=[1, 0], positions=positions
    )
    require_tokens("4.4", result, [[2, -1], [0, 2]])


@CASES.add("4.4", "4.5", needs=Needs(features=(*_POSITIONS, "capture"), vocab_size=3), profile="full")
def a_replay_reads_its_positions_anew(trial: Trial) -> None:
    shadow = trial.open_slots(3, 1, exact=True)
    admit(shadow, [_winning_at(0, 70)])
    replay = shadow.capture(as_logits(trial, [_ROW]), rows=[0], positions=ids_of([0]))
    for position, token in ((70, 2), (71, 0), (70, 2)):
        require_tokens("4.4", replay(positions=ids_of([position])), [token])


@CASES.add("4.4", "4.5", "8", needs=Needs(features=_POSITIONS, vocab_size=9001, rows=8), profile="full")
def the_requests_own_positions_change_nothing(trial: Trial) -> None:
    shadow, values = trial.open_slots(9001, 8), bell_curve(trial.seed, 8, 9001)
    requests, logits, rows = assorted_requests(values, trial.seed), as_logits(trial, values), list(range(8))
    admit(shadow, requests)
    plain = [shadow.step(logits, rows=rows) for _ in range(2)]
    admit(shadow, requests)
    # Each request has five tokens, and the positions lie column by column in memory.
    positions = shadow.sampler.from_torch(torch.tensor([[4] * 8, [5 - 2**32] * 8]).T)
    runs = logits[:, None].repeat(1, 2, 1)
    verified = shadow.verify(runs, plain[0].tokens[:, None], rows=rows, positions=positions)
    for row in rows:
        for place in range(2):
            require_same_bits("4.4", f"row {row}", part_of(verified, row, place), part_of(plain[place], row))
    for position in (0, 2**31 - 1, 2**31, 2**63 - 1, -(2**63)):
        shadow.step(logits, rows=rows, positions=torch.full((8,), position))

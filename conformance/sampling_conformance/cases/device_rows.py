"""Clause 4.5 for `rows` in a tensor, which the host cannot check: whatever it holds must be harmless."""

import torch

from sampling_core import Request, Status

from ..spec.shadow import ShadowedSlotSampler
from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._decoding import admit, assorted_requests
from ._examples import greedy
from ._expect import require_same_bits, require_statuses, require_tokens
from ._fences import Fences
from ._graphs import recorded
from ._inputs import as_logits, bell_curve, ids_of, strided

CASES = CaseList()

_ROWS = ("device_rows",)


def _counting(trial: Trial) -> ShadowedSlotSampler:
    """Slots 1 and 3 go through the tokens one by one, from different starts. Slots 0 and 2 hold nothing."""
    shadow = trial.open_slots(4, 4, exact=True)
    params = greedy(frequency_penalty=4)
    admit(shadow, [Request(1, params), Request(3, params, output=[0])])
    return shadow


@CASES.add("4.5", "5", needs=Needs(features=_ROWS, vocab_size=4, rows=9))
def rows_without_a_request_of_their_own_are_idle(trial: Trial) -> None:
    logits = as_logits(trial, [[3, 2, 1, 0]] * 9)
    with Fences() as fences:
        shadow = _counting(trial)
        # The logits have one row more, and the element behind these rows names a live slot.
        rows = strided(shadow, torch.tensor([2**32 + 1, -1, 3, 4, 2, 3, -(2**32) + 1, 1]), filler=1)
        result = shadow.step(logits, rows=rows)
    fences.require_intact("a step")
    require_statuses("4.5", result, [Status.OK if row in (2, 7) else Status.IDLE for row in range(9)])
    shadow.apply_penalties(logits[:2], rows=ids_of([1, 3]))


@CASES.add("4.5", "7.1", "7.2", "7.3", "8", needs=Needs(features=_ROWS, vocab_size=4, rows=3))
def every_call_follows_the_tensor(trial: Trial) -> None:
    shadow = _counting(trial)
    logits = as_logits(trial, [[3, 2, 1, 0]] * 3)
    # The list stays with the backend, which must not fall back on it.
    shadow.accumulate_counts(ids_of([-1, -1]), rows=[1, 3])
    rows = ids_of([3, 3, 1])
    require_tokens("7.1", shadow.propose(logits, ids_of([1, 2, 0]), rows=rows), [2, 0, 1])
    require_tokens("7.3", shadow.step_in_three_calls(logits, rows=rows), [1, 0, 0])
    shadow.accumulate_counts(ids_of([2, 3, -1]), rows=rows)
    verified = shadow.verify(logits[:, None].repeat(1, 2, 1), ids_of([[3], [3], [0]]), rows=rows)
    require_tokens("8", verified, [[3, 0], [-1, -1], [1, -1]])
    # Nor may it keep the tensor.
    require_tokens("4.5", shadow.step(logits[:2], rows=[1, 3]), [2, 1])


@CASES.add("4.5", "7.4", needs=Needs(features=(*_ROWS, "capture"), vocab_size=4, rows=2))
def a_replay_reads_its_rows_anew(trial: Trial) -> None:
    shadow = _counting(trial)
    replay = shadow.capture(as_logits(trial, [[3, 2, 1, 0]] * 2), rows=ids_of([-1, -1]))
    require_tokens("4.5", replay(rows=ids_of([3, 1])), [1, 0])
    admit(shadow, [Request(0, greedy(logit_bias={3: 9}))])
    require_tokens("4.5", replay(rows=ids_of([1, 0])), [1, 3])


@CASES.add("4.5", "5", needs=Needs(features=_ROWS, vocab_size=1001, rows=6), profile="full")
def a_callers_graph_serves_later_rows(trial: Trial) -> None:
    shadow, values = trial.open_slots(1001, 8), bell_curve(trial.seed, 8, 1001)
    sampler, fences = shadow.sampler, Fences()
    logits, pending = as_logits(trial, values[:6]), ids_of([[1, 2]] * 6)
    buffers = {"rows": sampler.from_torch(ids_of([-1] * 6))}
    if offers(trial.capabilities, "positions"):
        buffers["positions"] = sampler.from_torch(torch.zeros(6, dtype=torch.int64))
    on_device, pending_on_device = sampler.from_torch(logits), sampler.from_torch(pending)
    # An engine warms up and records before any request has come.
    shadow.step(logits, **buffers)
    shadow.propose(logits, pending, **buffers)
    step = recorded(shadow, fences, lambda: sampler.step(on_device, **buffers))
    propose = recorded(
        shadow, fences, lambda: sampler.propose(on_device, pending=pending_on_device, **buffers)
    )
    logprobs = 3 if offers(trial.capabilities, "logprobs") else None
    admit(shadow, assorted_requests(values, trial.seed, logprobs=logprobs))
    for rows in ([0, 1, 2, 3, 4, 5], [7, 7, -1, 6, 99, 0], [5, 4, 3, 2, 1, 0]):
        for buffer in buffers.values():
            buffer.copy_(ids_of(rows))
        shadow.check_proposal(propose(), logits, pending, None, **buffers)
        shadow.check_step(step(), logits, None, None, **buffers)
    fences.require_intact("recorded calls")


def _declare(dtype: torch.dtype) -> None:
    name = str(dtype).removeprefix("torch.")

    @CASES.add(
        "4.5", "7.3", "8", needs=Needs(features=_ROWS, vocab_size=5003, rows=12), variant=name, profile="full"
    )
    def every_call_equals_that_with_a_list(trial: Trial) -> None:
        listed, on_device = trial.open_slots(5003, 9), trial.open_slots(5003, 9)
        values = bell_curve(trial.seed, 12, 5003)
        logprobs = 3 if offers(trial.capabilities, "logprobs") else None
        for shadow in (listed, on_device):
            admit(shadow, assorted_requests(values[:8], trial.seed, logprobs=logprobs))
        limits = torch.iinfo(dtype)
        for rows in ([7, 6, 5, 4, 3, 2, 1, 0], [limits.max, 2, 8, 9, limits.min, 2, 0, -2, 0, 5, 2], [], [4]):
            logits, drafts = as_logits(trial, values), ids_of(values.argmax(1)[:, None].tolist())
            tensor = strided(on_device, torch.tensor(rows, dtype=dtype), filler=1)
            calls = {
                "step": (logits,),
                "step_in_three_calls": (logits,),
                "propose": (logits, drafts[: len(rows)]),
                "verify": (logits[:, None].repeat(1, 2, 1), drafts),
            }
            for call, inputs in calls.items():
                actual = getattr(on_device, call)(*inputs, rows=tensor)
                require_same_bits("4.5", call, actual, getattr(listed, call)(*inputs, rows=rows))


for _dtype in (torch.int32, torch.int64):
    _declare(_dtype)


@CASES.add("4.5", needs=Needs(features=_ROWS, vocab_size=33, rows=1024), profile="full")
def a_slot_is_found_again_however_far_back(trial: Trial) -> None:
    shadow = trial.open_slots(33, 300, exact=True)
    admit(shadow, (Request(slot, greedy(frequency_penalty=1)) for slot in range(300)))
    logits = as_logits(trial, [[0] * 33] * 1024)
    rows = torch.arange(1024) * 7 % 300
    for token in range(2):
        require_tokens("4.5", shadow.step(logits, rows=rows), [token] * 300 + [0] * 724)
        rows = rows.flip(0)

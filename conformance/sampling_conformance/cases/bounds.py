"""Section 5's "no row disturbs another", for memory: nothing is read or written past a tensor's end."""

import dataclasses

import torch

from sampling_core import Request, SamplingParams, StepResult
from sampling_core.backend import backend_of

from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._examples import greedy
from ._expect import require_tokens
from ._fences import Fences
from ._graphs import recorded
from ._inputs import as_logits, bell_curve, ids_of

CASES = CaseList()


@CASES.add("5", needs=Needs(vocab_size=33, rows=3))
def no_call_writes_outside_what_it_allocated(trial: Trial) -> None:
    params = SamplingParams(top_k=5, frequency_penalty=1, logit_bias={32: 1}, seed=1)
    # The last slot and the last token are in use, and the logits have a row more than the batch.
    logits, drafts = as_logits(trial, bell_curve(trial.seed, 3, 2, 33)), ids_of([[32]] * 3)
    first = logits[:, 0].contiguous()
    with Fences() as fences:
        shadow = trial.open(33, 2)
        shadow.prepare_step(Request(row, params, prompt=[32], output=[0, 32]) for row in range(2))
        shadow.step(first)
        shadow.step_in_three_calls(first)
        shadow.propose(first, drafts[:2])
        shadow.verify(logits, drafts)
        shadow.accumulate_counts(drafts)
    fences.require_intact("the calls of a step")


@CASES.add("4.5", "5", "7.1", needs=Needs(vocab_size=3, rows=4))
def token_ids_may_have_fewer_rows_than_the_logits(trial: Trial) -> None:
    """A tensor of ids needs only as many rows as the batch has.

    A call that the caller records in a graph is replayed for later batches, which may have more rows.
    """
    shadow = trial.open(3, 4, exact=True)
    sampler, backend = shadow.sampler, backend_of(shadow.sampler)
    requests = [Request(row, greedy(presence_penalty=4)) for row in range(4)]
    logits = as_logits(trial, [[2, 1, 0]] * 4)
    # The ids behind the first row are guards: a row that read one would draw token 1.
    ids = sampler.from_torch(ids_of([[0]] * 4))
    ids = ids[:1] if isinstance(ids, torch.Tensor) else sampler.from_torch(ids_of([[0]]))
    on_device = sampler.from_torch(logits)

    shadow.prepare_step(requests[:1])
    shadow.check_proposal(sampler.propose(on_device, ids), logits, ids_of([[0]]))
    if not offers(trial.capabilities, "caller_graphs"):
        return

    fences = Fences()
    propose = recorded(shadow, fences, lambda: backend.propose(on_device, ids, None))
    append = recorded(shadow, fences, lambda: backend.accumulate_counts(ids))
    shadow.prepare_step(requests)
    result = propose()
    # This result has not come through the sampler, so it cannot copy the backend's own tensors itself.
    names = [field.name for field in dataclasses.fields(StepResult) if field.default is not None]
    proposed = StepResult(**{name: sampler.to_torch(getattr(result, name)) for name in names})
    fences.require_intact("a recorded propose")
    require_tokens("7.1", shadow.check_proposal(proposed, logits, ids_of([[0]])), [1, 0, 0, 0])
    append()
    shadow.requests[0].output.append(0)
    require_tokens("7.2", shadow.step(logits), [1, 0, 0, 0])

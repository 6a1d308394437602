"""After any exception the state is as before, or else the sampler refuses to go on and says why."""

import contextlib
import itertools

import pytest
import torch
from failing_lines import failing_at

from sampling_core import BackendUnavailable, Request, Sampler, SamplingParams, StepOrderError, _ranks
from sampling_core.backend import backend_of
from sampling_torch_ref._history import Histories

COUNTING = SamplingParams(temperature=0, frequency_penalty=1)
BIASED = SamplingParams(temperature=0, frequency_penalty=1, logit_bias={3: 50})
LOGITS = torch.tensor([[9.0, 1, 0, 0]] * 2)
RUN = LOGITS[:, None].repeat(1, 3, 1)
ZEROS = torch.zeros(2, 2, dtype=torch.int64)

CALLS = {
    "prepare_step": lambda sampler: sampler.prepare_step([Request("c"), Request("a", BIASED)]),
    "release": lambda sampler: sampler.release("a"),
    "release_all": lambda sampler: sampler.release_all(),
    "step": lambda sampler: sampler.step(LOGITS),
    "accumulate_counts": lambda sampler: sampler.accumulate_counts(ZEROS),
    "propose": lambda sampler: sampler.propose(LOGITS, ZEROS),
    "verify": lambda sampler: sampler.verify(RUN, ZEROS),
    "replay": lambda sampler: sampler.capture(LOGITS)(),
}


def ready():
    sampler = Sampler("torch_ref", vocab_size=4, max_requests=3)
    sampler.prepare_step([Request("a", COUNTING, output=[1]), Request("b", COUNTING)])
    return sampler


def state(sampler):
    first = sampler.apply_penalties(LOGITS).tolist()
    sampler.prepare_step([Request("b", COUNTING), Request("a", COUNTING)])
    return first, sampler.apply_penalties(LOGITS).tolist()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("name", CALLS)
def test_wherever_a_call_fails_the_state_is_whole_or_the_sampler_refuses(name, error):
    before, refusals = state(ready()), 0
    # Verify repeats the lines of a step three times, so every third line covers it.
    for line in itertools.count(step=3 if name == "verify" else 1):
        sampler = ready()
        with contextlib.suppress(error), failing_at(line, error):
            CALLS[name](sampler)
            break
        try:
            assert state(sampler) == before, line
        except StepOrderError as refusal:
            assert f"an earlier {name} was cut short by {error.__name__}" in str(refusal)
            refusals += 1
    assert 0 < refusals < line


def run_out_of_memory_at_draw(sampler, monkeypatch, number):
    backend, draws = backend_of(sampler), itertools.count(1)
    adjust = backend._adjusted

    def failing(*arguments):
        if next(draws) == number:
            raise torch.OutOfMemoryError("no room")
        return adjust(*arguments)

    monkeypatch.setattr(backend, "_adjusted", failing)


@pytest.mark.parametrize("name", ["step", "propose", "verify"])
def test_a_call_that_runs_out_of_memory_before_it_appends_can_be_made_again(name, monkeypatch):
    sampler = ready()
    run_out_of_memory_at_draw(sampler, monkeypatch, 1)
    with pytest.raises(torch.OutOfMemoryError):
        CALLS[name](sampler)
    assert state(sampler) == state(ready())


def test_after_a_verify_that_fails_at_its_last_position_only_cleaning_up_is_left(monkeypatch):
    sampler = ready()
    seed = sampler.seed_of("a")
    run_out_of_memory_at_draw(sampler, monkeypatch, 3)
    with pytest.raises(torch.OutOfMemoryError):
        sampler.verify(RUN, ZEROS)
    for name in CALLS.keys() - {"release", "release_all"}:
        with pytest.raises(StepOrderError, match=r"verify was cut short by OutOfMemoryError.*new sampler"):
            CALLS[name](sampler)
    assert sampler.seed_of("a") == seed
    sampler.release("a")
    sampler.close()


def test_a_fault_in_allocating_is_not_called_a_lack_of_memory(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Histories, "__init__", fail)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        ready()


@pytest.mark.parametrize(
    ("message", "reported"),
    [
        ("[pair.cc:534] Connection closed by peer [127.0.0.1]:4000", BackendUnavailable),
        ("Timed out waiting 60000ms for recv operation to complete", BackendUnavailable),
        ("NCCL error: remote process exited or there was a network error", BackendUnavailable),
        ("No backend type associated with device type cpu", RuntimeError),
        ("CUDA error: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_another_rank_is_blamed_only_when_it_was_lost(message, reported):
    with pytest.raises(reported) as caught, _ranks._reporting_lost_ranks():
        raise RuntimeError(message)
    assert message in str(caught.value)

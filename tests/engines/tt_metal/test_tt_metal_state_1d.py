"""`SamplingState1D`, called in the order that tt-metal's runtime calls it."""

import dataclasses

import pytest
from tt_metal_model import LANES, Job, assert_as_if_alone, controller_on, positions_of, prepare, three_jobs


class Runtime:
    def __init__(self, chips):
        self.chips, self.controller = chips, controller_on(chips)
        self.state = self.controller.create_state()

    def prefill(self, job, slot):
        prepared, rows = prepare([job]), [None] * ((len(job.prompt) - 1) % LANES) + [job]
        self.controller.admit_prefill(self.state, prepared, slots=[slot])
        tokens, _ = self.controller.prefill_forward(self.chips.logits(rows), self.state, prepared)
        self.chips.hand_out(tokens, rows)

    def decode(self, jobs, steps=1, reset_batch=False, slot_remap=None):
        for step in range(steps):
            prepared = prepare(jobs, slot_remap=None if step else slot_remap)
            prepared = self.controller.synchronize_decode(
                self.state, prepared, reset_batch=reset_batch and not step
            )
            self.controller.refresh_dynamic_inputs(self.state, prepared, positions=positions_of(jobs))
            self.step(jobs, positions=positions_of(jobs))

    def step(self, jobs, **options):
        tokens, _ = self.controller.decode_forward(
            self.chips.logits(jobs), self.state, prepare(jobs), **options
        )
        self.chips.hand_out(tokens, jobs)


def test_requests_keep_their_text_through_prefills_a_remap_and_a_cleanup(chips):
    runtime, (greedy, penalised, plain) = Runtime(chips), three_jobs()
    runtime.prefill(plain, 0)
    runtime.decode([plain], 2)
    runtime.prefill(greedy, 1)
    runtime.prefill(penalised, 2)
    runtime.decode([plain, greedy, penalised], 2, reset_batch=True)
    runtime.decode([penalised, greedy], 2, slot_remap=[2, *range(1, LANES)])
    runtime.controller.cleanup(runtime.state, [0], prepared=prepare([penalised]))
    runtime.decode([penalised], 2)
    assert runtime.state.active_slots == (0,)
    assert_as_if_alone(greedy, penalised, plain)


def test_a_salted_seed_moves_with_its_request(chips):
    runtime, first, second = Runtime(chips), Job([1], seed=3), Job([1], seed=3)
    runtime.decode([first, second], reset_batch=True)
    runtime.decode([second], 3, slot_remap=[1, *range(1, LANES)])
    second.fields["seed"] = 4
    assert_as_if_alone(first, second)


@pytest.mark.parametrize("penalised_first", [True, False])
def test_a_decode_must_give_back_the_histories_that_a_prefill_replaced(chips, penalised_first):
    runtime, (_, penalised, plain) = Runtime(chips), three_jobs()
    first, second = (penalised, plain) if penalised_first else (plain, penalised)
    runtime.decode([first], reset_batch=True)
    runtime.prefill(second, 1)
    with pytest.raises(RuntimeError, match="requires reset_batch=True with complete output history"):
        runtime.decode([first, second])
    runtime.decode([first, second], reset_batch=True)
    assert_as_if_alone(first, second)


def test_cancelled_and_failed_steps_count_nothing_and_a_step_in_parts_counts_once(chips):
    runtime, jobs = Runtime(chips), three_jobs()
    controller, state, prepared, logits = runtime.controller, runtime.state, prepare(jobs), chips.logits(jobs)
    controller.admit(state, prepared)
    runtime.step(jobs)

    _, cancelled = controller.before_sampling(logits, state, prepared)
    with pytest.raises(RuntimeError, match="must be completed or cancelled first"):
        runtime.step(jobs)
    controller.cancel_sampling(state, sample_id=cancelled)
    with pytest.raises(ValueError, match="out must"):
        runtime.step(jobs, tt_out_tok=logits)

    adjusted, sample_id = controller.before_sampling(logits, state, prepared)
    tokens, _ = controller.sample(adjusted, state)
    with pytest.raises(RuntimeError, match="is not the pending sampling step"):
        controller.after_sampling(state, tokens, sample_id=cancelled)
    controller.after_sampling(state, tokens, sample_id=sample_id)
    with pytest.raises(RuntimeError, match="is not the pending sampling step"):
        controller.after_sampling(state, tokens, sample_id=sample_id)
    chips.hand_out(tokens, jobs)
    for _ in range(3):
        runtime.step(jobs)
    assert_as_if_alone(*jobs)


def test_refused_calls_change_nothing(chips):
    runtime, jobs = Runtime(chips), three_jobs()
    controller, state, prepared = runtime.controller, runtime.state, prepare(jobs)
    runtime.decode(jobs, reset_batch=True)
    twice = dataclasses.replace(prepared, slot_remap=[5, 5, *range(2, LANES)])
    refused = {
        "prompt_tokens are required": lambda: controller.reset(state, prepare(jobs, prompt_tokens=None)),
        "does not cover active slot 2": lambda: controller.admit(state, prepare(jobs, output_tokens=[[1]])),
        "must be active": lambda: controller.admit(state, prepared, slots=[9]),
        "exactly one active request": lambda: controller.admit_prefill(state, prepared, slots=[9]),
        "multiple destinations": lambda: controller.apply_slot_remap(state, twice),
        "require reset_batch=True": lambda: runtime.decode([*jobs, Job([1])]),
        "do not cover active seed slot 1": lambda: runtime.step(jobs, positions=[3]),
        "static identity changed": lambda: runtime.step(jobs[2:]),
        "must match the active rows": lambda: controller.cleanup(state, [0], prepared=prepared),
        "already live": controller.create_state,
    }
    for message, call in refused.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    runtime.step(jobs)
    assert_as_if_alone(*jobs)


def test_a_released_state_is_refused_and_a_new_one_starts_empty(chips):
    runtime, job = Runtime(chips), three_jobs()[1]
    runtime.decode(three_jobs(), reset_batch=True)
    for _ in range(2):
        runtime.controller.release(runtime.state)
    with pytest.raises(RuntimeError, match="was released"):
        runtime.prefill(job, 0)
    runtime.state = runtime.controller.create_state()
    assert runtime.state.seed_state.active == [False] * LANES
    runtime.prefill(job, 0)
    assert_as_if_alone(job)

"""The adapter in real traces. The simulator tier runs this under ttnn's allocation tracker."""

import contextlib
from unittest import mock

import pytest
from tt_metal_model import Model, assert_as_if_alone, controller_on, positions_of, prepare, three_jobs


@contextlib.contextmanager
def recording(chips):
    trace = chips.ttnn.begin_trace_capture(chips.mesh)
    yield lambda: chips.ttnn.execute_trace(chips.mesh, trace, blocking=False)
    chips.ttnn.end_trace_capture(chips.mesh, trace)


def test_seeded_steps_with_penalties_stay_in_the_trace_and_leave_the_logits_alone(chips):
    model, jobs = Model(chips), three_jobs()
    model.sampling.capture_trace(model.logits, tt_out_tok=model.tokens, skip_precompile=True)
    model.ready(jobs, reloads=True)
    before = chips.read(chips.logits(jobs, model.logits))
    with mock.patch.object(chips.ttnn, "generic_op", side_effect=AssertionError("an eager launch")):
        for _ in range(4):
            chips.hand_out(model.sampling.sample(model.logits)[0], jobs)
            model.ready(jobs)
    assert chips.read(model.logits) == before
    assert_as_if_alone(*jobs)


def test_each_bucket_has_a_trace_of_its_own_logits(chips):
    model, jobs = Model(chips), three_jobs()
    model.ready(jobs, reloads=True)
    buckets = {8: chips.logits(jobs), 32: chips.logits(jobs)}
    for bucket in (8, 32, 8):
        model.sampling.set_trace_bucket(bucket)
        chips.hand_out(model.sampling.sample(buckets[bucket])[0], jobs)
        model.ready(jobs)
    with pytest.raises(ValueError, match="does not match the tensor used during trace capture"):
        model.sampling.sample(buckets[32])
    model.sampling.reset_trace()
    chips.hand_out(model.sampling.sample(buckets[32])[0], jobs)
    assert_as_if_alone(*jobs)


def test_a_model_records_the_generator_in_its_own_trace_before_any_request(chips):
    model, jobs = Model(chips), three_jobs()
    chips.logits(jobs, model.logits)
    with recording(chips) as replay:
        model.sampling.sample(model.logits, enable_trace=False, tt_out_tok=model.tokens)
    for step in range(4):
        model.ready(jobs, reloads=step == 0)
        replay()
        chips.hand_out(model.tokens, jobs)
    assert_as_if_alone(*jobs)


def test_the_runtime_records_a_decode_and_frees_the_outputs_of_eager_ones(chips):
    controller, jobs = controller_on(chips), three_jobs()
    state, logits = controller.create_state(), chips.logits(jobs)

    def prepared():
        return prepare(jobs, enable_log_probs=(True,) * 32, log_probs_enabled=True)

    def eager(**options):
        output = controller.decode_forward(logits, state, prepared(), **options)
        drawn = chips.read(output[0])
        for tensor in output:
            chips.ttnn.deallocate(tensor)
        return drawn

    controller.reset(state, prepared())
    eager(count_tokens=False, advance_seeds=False)
    with recording(chips) as replay:
        tokens, logprobs = controller.decode_forward(logits, state, prepared(), advance_seeds=False)
    for step in range(5):
        controller.synchronize_decode(state, prepared(), reset_batch=step == 0)
        if step == 2:
            for job, token in zip(jobs, eager(positions=positions_of(jobs)), strict=False):
                job.output.append(token)
            continue
        controller.refresh_dynamic_inputs(state, prepared(), positions=positions_of(jobs))
        replay()
        chips.hand_out(tokens, jobs)
    assert chips.read(logprobs)[0] == pytest.approx(jobs[0].last_logprob(), abs=1e-4)
    assert_as_if_alone(*jobs)

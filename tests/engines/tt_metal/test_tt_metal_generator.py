"""`SamplingGenerator`, called in the order that tt-metal's models call it."""

import dataclasses

import pytest
import torch
from tt_metal_model import LANES, VOCAB, Job, Model, assert_as_if_alone, params_of, table, three_jobs

from sampling_engines.tt_metal import TTSampling, format_sampling_params


def test_requests_keep_their_text_through_prefills_and_a_remap(chips):
    model, (greedy, penalised, plain) = Model(chips), three_jobs()
    model.prefill(plain, 0)
    model.prefill(greedy, 1)
    model.decode([plain, greedy], 3)
    model.prefill(penalised, 2)
    model.decode([plain, greedy, penalised], 3)
    model.sampling.apply_slot_remap(torch.tensor([2, *range(1, LANES)]))
    with pytest.raises(
        ValueError, match="requires reload_sampling_params=True and reset_sampling_state=True"
    ):
        model.ready([penalised, greedy])
    model.decode([penalised, greedy], 3)
    assert_as_if_alone(greedy, penalised, plain)


def test_an_uncounted_sample_and_a_failed_one_leave_no_trace(chips):
    model, jobs = Model(chips), three_jobs()
    model.decode(jobs, 2)
    model.ready(jobs)
    model.sample(jobs, count_tokens=False)
    uncounted = [job.output.pop() for job in jobs]
    with pytest.raises(ValueError, match="grammar_bitmask must be"):
        model.sample(jobs, grammar_bitmask=torch.zeros(1, 1, dtype=torch.int32), enable_trace=False)
    for _ in range(3):
        model.ready(jobs, aligns=True)
        model.sample(jobs)
    assert uncounted == [job.output[2] for job in jobs]
    assert_as_if_alone(*jobs)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"output_tokens": [[VOCAB]]}, "output_tokens holds 250"),
        ({"prompt_tokens": torch.zeros(200, 1, dtype=torch.int64)}, "200 rows"),
        ({"prompt_tokens": [[1], [1, 2]]}, "padded with -1"),
        ({"sampling_state_slots": [999]}, "slot 999"),
        ({"sampling_params_chunks": [params_of([None, Job([1], temperature=-1)])]}, "lane 1: temperature"),
    ],
)
def test_a_refused_reload_changes_nothing(chips, wrong, message):
    model, jobs = Model(chips), three_jobs()
    model.decode(jobs, 1)
    given = {"sampling_params_chunks": [params_of([Job([1])])], "prompt_tokens": [[1]]} | wrong
    with pytest.raises(ValueError, match=message):
        model.sampling.apply_decode_state(reload_sampling_params=True, reset_sampling_state=True, **given)
    model.ready(jobs)
    model.sample(jobs)
    assert_as_if_alone(*jobs)


def test_a_batched_prefill_does_not_count_its_padding(chips):
    model, (greedy, penalised, plain) = Model(chips), three_jobs()
    jobs = [penalised, None, plain, greedy]
    in_request_order = params_of([plain, penalised, greedy]).seed
    model.sampling.apply_prefill_state(
        sampling_params=format_sampling_params(
            dataclasses.replace(params_of(jobs), seed=in_request_order), LANES
        ),
        prompt_tokens=table([job.prompt if job else [] for job in jobs], padding=0),
        empty_slots=[2, 0, 3],
        replicate_seeds=False,
    )
    model.sample(jobs)
    assert greedy.output == [0]
    assert_as_if_alone(greedy, penalised, plain)


def test_a_prompt_that_is_given_once_serves_every_row_of_a_prefill(chips):
    model, job = Model(chips), three_jobs()[1]
    params = format_sampling_params(params_of([job] * LANES), LANES)
    model.sampling.apply_prefill_state(sampling_params=params, prompt_tokens=[job.prompt], empty_slots=[5])
    model.sample([job] * LANES)
    assert set(job.output) == {job.expected()[0]}


def test_an_unseeded_prefill_does_not_take_the_noise_of_the_request_in_its_row(chips):
    model, running = Model(chips), [Job([1], spread=0.0, seed=seed) for seed in range(LANES)]
    model.decode(running, 1)
    rows = [Job([2], spread=0.0) for _ in range(LANES)]
    params = format_sampling_params(params_of(rows), LANES)
    model.sampling.apply_prefill_state(sampling_params=params, prompt_tokens=[[2]], empty_slots=[0])
    model.sample(rows)
    model.decode([None, *running[1:]], 1)
    assert sum(row.output[0] == job.output[-1] for row, job in zip(rows, running, strict=True)) < LANES // 2


def test_a_partial_reset_leaves_the_other_lanes_their_counts(chips):
    model, (greedy, penalised, _), newcomer = Model(chips), three_jobs(), three_jobs()[0]
    model.decode([greedy, penalised], 2)
    jobs = [newcomer, penalised]
    model.sampling.reset_prompt_tokens(table([newcomer.prompt]), slots=[0])
    model.sampling.reset_output_state(slots=[0])
    for _ in range(3):
        model.ready(jobs)
        model.sample(jobs)
    assert_as_if_alone(*jobs)


def test_without_histories_the_positions_come_from_the_seed_manager(chips):
    model, job = Model(chips), three_jobs()[2]
    model.prefill(job, 0)
    model.decode([job], 3, with_histories=False)
    assert_as_if_alone(job)


def test_a_seed_without_a_history_does_not_start_from_that_of_the_last_request(chips):
    model, job = Model(chips), Job([], spread=0.0, seed=1)
    model.prefill(Job([1, 2, 3], seed=2), 0)
    model.sampling.seed_manager.reset_seed([1], [0])
    for _ in range(2):
        model.sampling.seed_manager.get_new_values()
        model.sample([job])
    assert_as_if_alone(job)


@pytest.mark.parametrize(("salts", "second_seed"), [(True, 4), (False, 3)])
def test_a_duplicate_seed_is_salted_unless_the_model_says_not(chips, salts, second_seed):
    jobs = [Job([1], seed=3), Job([1], seed=3)]
    Model(chips, salt_duplicate_seeds=salts).decode(jobs, 3)
    jobs[1].fields["seed"] = second_seed
    assert_as_if_alone(*jobs)


def test_unseeded_lanes_share_no_noise_with_each_other_or_with_their_last_step(chips):
    model, jobs = Model(chips), [Job([1], spread=0.0) for _ in range(LANES)]
    model.prefill(Job([1], seed=1), 0)
    model.decode(jobs, 1)
    for _ in range(2):  # tt-metal's callers need not ask for new values when no lane has a seed.
        model.sample(jobs, enable_trace=False)
    assert len({job.output[0] for job in jobs}) > LANES // 2
    assert sum(len(set(job.output)) == 3 for job in jobs) > LANES // 2


def test_device_seeds_fix_the_noise(chips):
    model, jobs = Model(chips), [Job([1], spread=0.0) for _ in range(LANES)]
    model.ready(jobs, reloads=True)
    for first in (0, 0, 100):
        model.sampling.seed_manager.write_device_seed_values(range(first, first + LANES))
        model.sample(jobs)
    first, again, other = zip(*(job.output for job in jobs), strict=True)
    assert first == again != other


def test_a_grammar_binds_only_the_lanes_and_steps_that_it_is_given_for(chips):
    model, jobs = Model(chips), [Job([1], temperature=0.0), Job([2], temperature=0.0)]
    model.ready(jobs, reloads=True)
    for token in (33, 70, None):
        mask = torch.zeros(1, 8, dtype=torch.int32)
        mask[0, (token or 0) // 32] = 1 << (token or 0) % 32
        model.sample(jobs, grammar_bitmask=mask if token else None)
    assert jobs[0].output == [33, 70, jobs[0].expected()[2]]
    assert_as_if_alone(jobs[1])


def test_logprobs_come_only_while_some_lane_asks(chips):
    model, jobs = Model(chips), three_jobs()
    assert model.decode(jobs, 1) is None
    logprobs = model.decode(jobs, 1, enable_log_probs=[False, True, False])
    assert tuple(logprobs.shape) == (1, 1, 1, LANES)
    expected = [job.last_logprob() for job in jobs]
    assert chips.read(logprobs)[:3] == pytest.approx(expected, abs=1e-4)


def test_the_best_logprobs_always_include_the_drawn_token(chips):
    jobs = [Job([1], temperature=0.0), Job([2], temperature=50.0, seed=1)]
    on_host = Model(chips, use_topk_logprobs=True).decode(jobs, 1, enable_log_probs=True).cpu()
    for lane, job in enumerate(jobs):
        logprobs, ids = on_host.extract_user(lane).to_torch_pair()
        best = job.raw_logprobs().sort(descending=True, stable=True).indices.tolist()
        assert (job.output[0] in best[:32]) == (lane == 0)
        assert ids.tolist() == (best[:32] if lane == 0 else best[:31] + job.output)
        assert logprobs.tolist() == pytest.approx(job.raw_logprobs()[ids].tolist(), abs=1e-4)


def test_tt_sampling_alone_takes_inverse_temperatures_and_any_top_k(chips):
    job = Job([1], spread=0.0)
    job.logits[:100] = 1
    ones = torch.ones(LANES)
    sampling = TTSampling(chips.mesh, None, chips.args(), k=100 * ones, p=ones, temp=0.01 * ones)
    tokens, logprobs = sampling(chips.logits([job] * LANES))
    assert 32 < max(chips.read(tokens)) < 100 and logprobs is None


def test_sampling_dp_must_match_the_mesh(chips):
    with pytest.raises(ValueError, match="sampling_dp is 5"):
        Model(chips, sampling_dp=5)

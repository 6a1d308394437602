"""The golden streams: that they are unchanged, that they hold, and that they are fit to judge by."""

import dataclasses
import hashlib

import numpy as np
import pytest
import torch

from sampling_conformance.cases._case import Trial
from sampling_conformance.cases.golden import CASES, golden_batches, golden_logits, golden_text
from sampling_conformance.spec import judge, near_ties
from sampling_conformance.spec.mismatch import Mismatch
from sampling_conformance.spec.twin import PRESETS, Row
from sampling_core import Sampler, SamplingParams, _slots

BATCHES = {batch.name: batch for batch in golden_batches()}
every_batch = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)


def test_the_file_is_unchanged():
    # Users store seeds and expect the same tokens from every release and backend. The file was made once
    # by the specification, so making it again would bless the very change that it is there to catch.
    # If a stream fails, mend the code. New streams go in a new file.
    checksum = hashlib.sha256(golden_text().encode()).hexdigest()
    assert checksum == "f43c65c3c0718924c515c3293d34874f37e9436469cdec94b558f03efa925cf5"


def rows_of(batch, stream):
    for step in range(len(stream.tokens)):
        logits = golden_logits(stream.logits_key, step, batch.vocab_size)
        yield Row(
            logits, stream.params, stream.prompt, stream.output + stream.tokens[:step], batch.conventions
        )


def holds(batch, stream):
    drawn = (row.token(stream.seed_in_use) for row in rows_of(batch, stream))
    return all(token == golden for token, golden in zip(drawn, stream.tokens, strict=True))


def run_on_torch_ref(case, profile):
    with Sampler("torch_ref", vocab_size=1, device="cpu") as sampler:
        trial = Trial("torch_ref", sampler.device, sampler.device_info, sampler.capabilities, profile, seed=0)
    try:
        case.run(trial)
    finally:
        for shadow in trial.samplers:
            shadow.close()
    return sum(shadow.draws_compared for shadow in trial.samplers)


@every_batch
def test_the_specification_gives_every_stream_and_no_draw_is_near_a_tie(batch, monkeypatch):
    for module in (judge, near_ties):
        monkeypatch.setattr(module, "NEAR_TIE", 100 * module.NEAR_TIE)
    for stream in batch.streams:
        for row, token in zip(rows_of(batch, stream), stream.tokens, strict=True):
            assert row.token(stream.seed_in_use) == token, stream.name
            assert judge.Judge(row).accepted_tokens(stream.seed_in_use) == {token}, stream.name


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_torch_ref_gives_every_stream(case):
    streams = BATCHES[case.name.removeprefix("golden/")].streams
    assert run_on_torch_ref(case, "full") == sum(len(stream.tokens) for stream in streams)


def test_the_quick_profile_takes_a_small_part():
    assert sum(run_on_torch_ref(case, "quick") for case in CASES if case.profile == "quick") == 70


def test_another_salt_is_caught(monkeypatch):
    # The specification takes a salted seed as it finds it, so only the file can see this.
    monkeypatch.setattr(_slots, "_salted", lambda seed: seed + 1)
    with pytest.raises(Mismatch, match="seed of golden stream 'second 7'"):
        run_on_torch_ref(next(case for case in CASES if case.name == "golden/salted-seeds"), "quick")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_are_exact_in_every_type(dtype):
    for batch in BATCHES.values():
        for stream in batch.streams:
            logits = torch.from_numpy(np.stack([row.logits for row in rows_of(batch, stream)]))
            assert torch.equal(logits.to(dtype).float(), logits), stream.name


@pytest.mark.parametrize("preset", PRESETS)
def test_the_quick_part_tells_each_preset_from_the_others(preset):
    batch = BATCHES[preset]
    streams = [dataclasses.replace(each, tokens=each.tokens[: batch.quick_steps]) for each in batch.streams]
    for other in PRESETS:
        swapped = dataclasses.replace(batch, conventions=other)
        assert all(holds(swapped, stream) for stream in streams[: batch.quick_rows]) == (other == preset)


@every_batch
def test_every_parameter_of_a_stream_matters(batch):
    for stream in batch.streams:
        for field in dataclasses.fields(SamplingParams):
            is_set = getattr(stream.params, field.name) != field.default
            if is_set and field.name not in ("seed", "stop_token_ids"):
                params = dataclasses.replace(stream.params, **{field.name: field.default})
                assert not holds(batch, dataclasses.replace(stream, params=params)), (stream.name, field.name)

"""Tensor parallelism, with gloo processes on loopback."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rank_program import PARAMS, VOCAB, drive, drive_slots

from sampling_core import InvalidParams, Sampler, SlotSampler, Status

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def run_ranks(scenario, ranks, folder, environment=ENVIRONMENT):
    program = Path(__file__).with_name("rank_program.py")
    commands = [[sys.executable, program, scenario, str(rank), str(ranks), folder] for rank in range(ranks)]
    children = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        statuses = [child.wait(300) for child in children]
    finally:
        for child in children:
            child.kill()
    return [None if status else torch.load(folder / f"{rank}.pt") for rank, status in enumerate(statuses)]


def assert_slots_agree(runs):
    seeds = runs[0]["slot_seeds"]
    params = {name: dataclasses.replace(each, seed=seeds[name]) for name, each in PARAMS.items()}
    with SlotSampler("torch_ref", vocab_size=VOCAB) as single:
        expected = drive_slots(single, lambda values: values, params)
    assert len(set(seeds.values())) == 4 and expected[0]["lengths"][0] == 2
    for run in runs:
        assert run["slot_seeds"] == seeds
        torch.testing.assert_close(run["slot_results"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_gets_what_a_single_sampler_does(ranks, tmp_path):
    seen = run_ranks("agreement", ranks, tmp_path)
    refusals = [each.pop("refusals") for each in seen]
    for (backend, width), first in seen[0].items():
        seeds = first["seeds"]
        assert seeds["seeded"] == 5 and len(set(seeds.values())) == 4
        assert (first["collectives"] == 0) == (width is None)
        assert first["results"][0]["status"].tolist() == [Status.NAN, *[Status.OK] * 3, Status.IDLE]
        params = {name: dataclasses.replace(each, seed=seeds[name]) for name, each in PARAMS.items()}
        with Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as single:
            expected = drive(single, lambda values: values, params)
        torch.testing.assert_close(
            first["results"], expected, rtol=0, atol=0 if backend == "torch_ref" else 1e-4
        )
        for other in seen[1:]:
            assert other[backend, width]["seeds"] == seeds
            torch.testing.assert_close(other[backend, width]["results"], first["results"], rtol=0, atol=0)
        if backend == "torch_ref":
            assert_slots_agree([each[backend, width] for each in seen])
    assert len({run["seeds"]["unseeded"] for run in seen[0].values()}) == len(seen[0])
    expected = [
        "InvalidParams: vocab_size is 70 on rank 0, but 71 on rank 1",
        f"InvalidParams: shard_width is 20, so {ranks} ranks cannot hold a vocab_size of 70",
        "InvalidParams: logits has 70 columns on this rank, but the sampler's shard_width is 40: "
        "pad the last shards",
    ]
    assert refusals == [expected] * ranks


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_get_the_bits_of_a_single_sampler(tmp_path):
    for results, seeds in run_ranks("sharing_a_gpu", 3, tmp_path, os.environ | {"GLOO_SOCKET_IFNAME": "lo"}):
        params = {name: dataclasses.replace(each, seed=seeds[name]) for name, each in PARAMS.items()}
        with Sampler("triton", vocab_size=VOCAB) as single:
            torch.testing.assert_close(results, drive(single, lambda values: values, params), rtol=0, atol=0)


def test_a_rank_that_dies_gives_the_others_an_error(tmp_path):
    first, dead, last = run_ranks("death", 3, tmp_path)
    assert dead is None
    for error in (first, last):
        assert error.startswith("BackendUnavailable: another rank of process_group has failed")


def test_what_is_no_group_is_refused():
    with pytest.raises(InvalidParams, match="process_group"):
        Sampler("torch_ref", vocab_size=4, process_group="world")


def test_the_torchrun_example_prints_the_same_tokens_on_each_rank():
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--local-addr",
        "127.0.0.1",
    ]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    finished = subprocess.run(
        [*torchrun, *meeting, example], env=ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert finished.returncode == 0, finished.stderr
    lines = sorted(line for line in finished.stdout.splitlines() if line.startswith("rank "))
    assert [line[:7] for line in lines] == ["rank 0:", "rank 1:"] and lines[0][7:] == lines[1][7:]

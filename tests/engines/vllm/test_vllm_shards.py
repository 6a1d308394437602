"""Two gloo ranks on the CPU, which sample from their shards, beside one rank that has whole rows."""

import os
import pickle
import subprocess
import sys

import pytest
from peers import vllm_on_cpu
from vllm_decoding import VOCAB_SIZE, ids_of

SECONDS = 900
WIDTH = 504
PROGRAM = """
from peers import vllm_on_cpu
vllm_on_cpu.adapt()
from vllm_rank_scenarios import main
main({folder!r}, {rank}, {count})
"""


def run_ranks(folder, count):
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    environment = os.environ | vllm_on_cpu.ENVIRONMENT | loopback | {"PYTHONPATH": os.pathsep.join(sys.path)}
    programs = [PROGRAM.format(folder=str(folder), rank=rank, count=count) for rank in range(count)]
    ranks = [subprocess.Popen([sys.executable, "-c", program], env=environment) for program in programs]
    try:
        assert [rank.wait(SECONDS) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("alone"), 1)[0]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("pair"), 2)


@pytest.fixture(scope="module")
def agreed(pair, alone):
    """Gives a scenario's outcome on two ranks, once both have shown one rank's result, bit for bit."""
    first, second = pair

    def outcome(name):
        assert first[name]["result"] == alone[name]["result"]
        assert second[name] == first[name]
        return first[name]

    return outcome


@pytest.mark.parametrize(
    "name",
    [
        *("raw logprobs", "processed logprobs", "sampling masks", "prompt logprobs", "NaNs"),
        *("grammars", "masked ids", "masked ids of one shard", "drafts", "drafts and grammars"),
    ],
)
def test_shards_give_one_ranks_results_without_vllms_gather(agreed, name):
    outcome = agreed(name)
    assert f"this rank's {WIDTH} columns" in outcome["log"]
    assert outcome["gathered"] == []


def test_tokens_come_from_both_shards_and_masks_act_on_both(agreed):
    def drawn(name, request):
        return set(ids_of(agreed(name)["result"][request]))

    assert {token // WIDTH for token in drawn("raw logprobs", "penalties")} == {0, 1}
    assert drawn("drafts and grammars", "top-p") == {503, 504}
    assert drawn("grammars", "greedy") == {700}
    assert drawn("masked ids", "greedy") <= {502, 505}
    assert agreed("NaNs")["result"][1] == [5, VOCAB_SIZE]


@pytest.mark.parametrize("name", ["overflow", "overflow among drafts"])
def test_a_row_that_overflows_gives_token_0_and_goes_on_as_after_an_empty_one(agreed, name):
    assert ids_of(agreed(name)["result"]["a"]).index(0) == 2


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("start-up", 1),
        ("one handed over", 1),
        ("all handed over", 1),
        ("all prompt logprobs", 5),
        ("prompt logits", 5),
    ],
)
def test_only_the_rows_that_vllms_own_code_takes_are_gathered(agreed, name, rows):
    assert set(agreed(name)["gathered"]) == {(rows, WIDTH)}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("LoRA", "LoRA adds"),
        ("sampled drafts", "sampled drafts are judged"),
        ("no local logits", "ModelWithoutLocalLogits has no compute_logits_local"),
        ("inherited local logits", "HalvingModel has no compute_logits_local"),
        ("another model state", "HalvingState computes them"),
        ("a replicated head", "the model's head does not split"),
        ("a backend without summaries", "lacks the feature shard_summaries"),
    ],
)
def test_a_server_that_needs_whole_rows_keeps_the_gather_and_says_why(agreed, name, reason):
    log = agreed(name)["log"]
    assert log.count(reason) == 1 and "without a gather" not in log


@pytest.mark.parametrize("name", ["warm-up with drafts", "warm-up with processed logprobs"])
def test_each_ranks_warm_up_is_complete_and_wastes_nothing(pair, name):
    for outcomes in pair:
        assert "without a gather" in outcomes[name]["log"]
        outcomes[name]["result"].assert_warmed_exactly()


def test_one_rank_says_nothing_of_shards(alone):
    assert not any("gather" in outcome["log"] for outcome in alone.values())

"""The real server with the plugin, beside the real server without it, through the `openai` client.

SAMPLING_VLLM_MODEL names a model to serve in place of the tiny one.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from vllm_server import NAME, build_model, serve

BACKEND = os.environ.get("SAMPLING_CORE_BACKEND") or "auto"
PROMPT = "Once upon a time"
SPECULATION = (
    '--speculative-config={"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 2}'
)
LONG_WORD = "q0 x9 z8 j7 k6 v5 w4 y3 b2 f1"
REQUESTS = {
    "greedy": {"temperature": 0, "logprobs": 2},
    "top-p": {"seed": 1, "temperature": 0.8, "top_p": 0.9, "logprobs": 5},
    "top-k, min-p and n": {"seed": 2, "top_k": 20, "min_p": 0.05, "n": 2},
    "penalties": {"seed": 3, "repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 0.5},
    "bias and bans": {
        "seed": 4,
        "logit_bias": {"70": 9, "71": 9},
        "allowed_token_ids": [70, 71, 72],
        "bad_words": ["gg"],
    },
    "min_tokens": {"seed": 5, "min_tokens": 3, "stop_token_ids": [70], "logit_bias": {"70": 50}},
    "a grammar": {"seed": 6, "structured_outputs": {"regex": "[a-f]{2}-[0-9]+"}},
    "named ids": {"seed": 7, "logprobs": 2, "logprob_token_ids": [70, 80]},
    "a chunked prompt": {"seed": 8, "prompt": list(range(40, 100)), "prompt_logprobs": 2},
    "a long bad word": {"seed": 11, "bad_words": [LONG_WORD]},
    "a thinking budget": {"seed": 12, "prompt": "Well <t>", "thinking_token_budget": 1},
    # These have only two tokens to choose from, so that an n-gram drafter is often right.
    "repetitive": {
        "seed": 9,
        "prompt": [70, 71, 71, 70, 70] * 5,
        "allowed_token_ids": [70, 71],
        "max_tokens": 14,
        "logprobs": 1,
    },
    "repetitive too": {
        "seed": 10,
        "prompt": [71, 70, 70, 71] * 7,
        "allowed_token_ids": [70, 71],
        "max_tokens": 14,
        "frequency_penalty": 0.3,
    },
}
TROUBLESOME = {
    "a tiny repetition_penalty": {"repetition_penalty": 1e-50},
    "many logprobs": {"logprobs": 200},
    "min_tokens without stop ids": {"min_tokens": 4, "ignore_eos": True},
    "fewer choices than logprobs": {"structured_outputs": {"choice": ["yes", "no"]}, "logprobs": 5},
    "a grammar that ends before min_tokens": {"structured_outputs": {"choice": ["y", "n"]}, "min_tokens": 4},
}
ALL_PROMPT_LOGPROBS = {"all prompt logprobs": {"prompt": [40, 200, 90], "prompt_logprobs": -1}}
# Stock's worker raises on the first, and reports NaN for the second.
BEYOND_STOCK = {
    "n seeds past int64": {"seed": 2**63 - 1, "n": 2},
    "nothing left": {
        "allowed_token_ids": [70],
        "logit_bias": {"70": 1},
        "bad_words": ["gg", "g"],
        "logprobs": 2,
    },
}


def answer(server, fields):
    """Each choice's tokens, and all the finite logprobs that came with them."""
    choices, logprobs = server.complete(**{"prompt": PROMPT, "seed": 0} | fields).choices, {}
    for choice in choices:
        for place, table in enumerate(choice.logprobs.top_logprobs if choice.logprobs else []):
            logprobs |= {(place, id): value for id, value in table.items() if value > -9999}
        for place, table in enumerate(choice.prompt_logprobs or []):
            logprobs |= {(place, id, entry["rank"]): entry["logprob"] for id, entry in (table or {}).items()}
    return [(choice.token_ids, choice.text, choice.finish_reason) for choice in choices], logprobs


def answers(server, requests):
    """The requests are all in flight together."""
    with ThreadPoolExecutor(len(requests)) as pool:
        return dict(
            zip(requests, pool.map(lambda fields: answer(server, fields), requests.values()), strict=True)
        )


def assert_same(actual, expected):
    for name, (choices, logprobs) in actual.items():
        assert choices == expected[name][0], name
        assert logprobs == pytest.approx(expected[name][1], abs=1e-3), name


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    model = os.environ.get("SAMPLING_VLLM_MODEL") or build_model(tmp_path_factory.mktemp("model"))
    markers = '--reasoning-config={"reasoning_start_str": "<t>", "reasoning_end_str": "</t>"}'
    return lambda *arguments: serve(tmp_path_factory.mktemp("server"), model, *arguments, markers)


@pytest.fixture(scope="module")
def by_stock(start):
    with start("", "--no-async-scheduling") as server:
        assert "sampling-core" not in server.log
        return answers(server, REQUESTS | TROUBLESOME) | answers(server, ALL_PROMPT_LOGPROBS)


class TestOneWorker:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, start, by_stock):
        with start(BACKEND, "--no-async-scheduling") as server:
            yield server

    def test_seeded_text_and_logprobs_are_stocks(self, server, by_stock):
        assert_same(answers(server, REQUESTS), by_stock)
        assert "Sampling through sampling-core" in server.log
        assert "vLLM's own" not in server.log
        assert "</t>" in by_stock["a thinking budget"][0][0][1]

    def test_dry_and_ngram_bans_come_in_vllm_xargs(self, server):
        def tokens(**extra):
            stuck = {"prompt": [40], "temperature": 0, "logit_bias": {"70": 100, "71": 50}, "max_tokens": 4}
            return server.complete(**stuck, vllm_xargs=extra).choices[0]

        plain, dry = tokens(), {"dry_multiplier": 90, "dry_base": 1}
        assert tokens(**dry).token_ids == tokens(no_repeat_ngram_size=3).token_ids == [70, 70, 70, 71]
        assert tokens(**dry, dry_sequence_breakers=[plain.text[0]]).token_ids == plain.token_ids == [70] * 4
        with pytest.raises(openai.BadRequestError, match="ngram_size must be an integer from 0 to 128"):
            tokens(ngram_size=129)

    @pytest.mark.parametrize("name", TROUBLESOME)
    def test_a_troublesome_request_gets_stocks_answer_and_so_does_the_next(self, server, by_stock, name):
        assert_same(answers(server, {name: TROUBLESOME[name]}), by_stock)
        assert_same(answers(server, {"penalties": REQUESTS["penalties"]}), by_stock)

    def test_all_logprobs_are_served_and_the_log_says_by_whom(self, server):
        messages = [{"role": "user", "content": PROMPT}]
        chat = server.client.chat.completions.create(
            model=NAME, messages=messages, max_tokens=1, logprobs=True, top_logprobs=-1
        )
        assert len(chat.choices[0].logprobs.content[0].top_logprobs) >= 257
        assert server.log.count("vLLM's own sampler because of logprobs=-1") == 1

    @pytest.mark.parametrize("name", BEYOND_STOCK)
    def test_a_request_with_no_answer_from_stock_gets_one(self, server, by_stock, name):
        choices, _ = answer(server, BEYOND_STOCK[name])
        assert all(tokens for tokens, _, _ in choices)
        assert_same(answers(server, {"penalties": REQUESTS["penalties"]}), by_stock)

    def test_a_list_that_would_end_the_engine_is_a_bad_request(self, server, by_stock):
        with pytest.raises(
            openai.BadRequestError, match="allowed_token_ids has 1200 ids, and the limit is 1024"
        ):
            answer(server, {"allowed_token_ids": [70, 71] * 600})
        assert_same(answers(server, {"penalties": REQUESTS["penalties"]}), by_stock)

    def test_an_aborted_request_leaves_nothing_in_its_slot(self, server, by_stock):
        before = server.metric("generation_tokens_total")
        with server.complete(PROMPT, 100, stream=True, ignore_eos=True, frequency_penalty=2) as stream:
            next(stream)
        while server.metric("num_requests_running"):
            time.sleep(0.1)
        assert server.metric("generation_tokens_total") - before < 100
        assert_same(answers(server, {"penalties": REQUESTS["penalties"]}), by_stock)


class TestSpeculationWithAsynchronousSchedulingAndLittleCache:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, start, by_stock):
        with start(BACKEND, SPECULATION, "--async-scheduling", "--num-gpu-blocks-override=6") as server:
            yield server

    def test_the_text_is_that_of_no_speculation(self, server, by_stock):
        assert_same(answers(server, REQUESTS), by_stock)
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_decode_num_draft_tokens_total")

    def test_preempted_requests_keep_their_text(self, server, by_stock):
        # Each of these outgrows its first block of the cache, and there are too few for a second one each.
        before = server.metric("num_preemptions_total")
        for name in ("repetitive", "repetitive too"):
            together = answers(server, dict.fromkeys(range(4), REQUESTS[name]))
            assert_same(together, dict.fromkeys(together, by_stock[name]))
        assert server.metric("num_preemptions_total") > before

    def test_neighbours_of_handed_over_requests_keep_their_text(self, server, by_stock):
        neighbours = {name: REQUESTS[name] for name in ("repetitive", "top-p")}
        causes = ("a tiny repetition_penalty", "many logprobs")
        odd = {name: REQUESTS["repetitive"] | TROUBLESOME[name] for name in causes}
        together = answers(server, odd | neighbours)
        assert_same({name: together[name] for name in neighbours}, by_stock)
        assert all(len(together[name][0][0][0]) == 14 for name in odd)
        assert server.log.count("vLLM's own sampler because of a value of repetition_penalty") == 1


def test_two_ranks_sample_from_their_shards_and_agree_with_one(start, by_stock):
    with start(BACKEND, "--tensor-parallel-size=2") as server:
        assert_same(answers(server, REQUESTS), by_stock)
        assert_same(answers(server, TROUBLESOME | ALL_PROMPT_LOGPROBS), by_stock)
        assert server.log.count("Sampling through sampling-core") == 2
        assert server.log.count("columns of the logits, without a gather") == 2


def test_two_ranks_verify_drafts_on_their_shards(start, by_stock):
    with start(BACKEND, "--tensor-parallel-size=2", SPECULATION, "--async-scheduling") as server:
        assert_same(answers(server, REQUESTS), by_stock)
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
        assert server.log.count("columns of the logits, without a gather") == 2


def test_an_unknown_backend_stops_the_server(start):
    with pytest.raises(RuntimeError, match="SAMPLING_CORE_BACKEND is 'tritn'"), start("tritn"):
        pass

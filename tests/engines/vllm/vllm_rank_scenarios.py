"""What test_vllm_shards.py has each rank do, in a process of its own."""

import dataclasses
import functools
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from engines.launches import recorded_launches
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm_decoding import MAX_DRAFTS, PROMPT, VOCAB_SIZE, decode, drafter_from, model, params
from vllm_rank import Model, ModelWithoutLocalLogits, Rank
from vllm_traffic import serve, start_up

from sampling_conformance.spec.noise import noise
from sampling_core import Capabilities, SlotSampler
from sampling_engines.vllm._log import logger

EDGE = list(range(500, 508))
"""The likely tokens. Half of them lie in each of two shards."""
REQUESTS = {
    "greedy": params(temperature=0, logprobs=2),
    "top-p": params(seed=1, top_p=0.9, logprobs=5),
    "top-p under a large top-k": params(seed=2, top_k=200, top_p=0.95, temperature=2, logprobs=0),
    "penalties": params(seed=3, top_k=20, repetition_penalty=1.5, frequency_penalty=1),
    "bias and bans": params([[503, 504]], seed=4, logit_bias={999: 5}, allowed_token_ids=[3, *EDGE, 999]),
}
NAMED = {"named ids": params(seed=5, top_k=9, logprobs=3, logprob_token_ids=[503, 504, 999])}
ALLOWED = {"top-p": [31, 503, 504, 511, 512, 535, 536, 999], "greedy": [700]}


def logits_of(tokens):
    return model(tokens).roll(EDGE[0])


def decoded(requests=REQUESTS | NAMED, **options):
    return decode(Rank(**options), requests, 4, logits_of=logits_of, chunk=3)


def speculated(**options):
    expected = decode(Rank(**options), REQUESTS, logits_of=logits_of)
    runner = Rank(max_drafts=MAX_DRAFTS, **options)
    return decode(runner, REQUESTS, logits_of=logits_of, drafter=drafter_from(expected))


def prompt_logprobs(length, **options):
    runner, prompt = Rank(**options), [3, 503, 504, 999, 0]
    request, worker, states = params(prompt_logprobs=length), runner.prompt_logprobs_worker, runner.req_states
    runner.add("a", request, prompt)
    worker.add_request("a", states.req_id_to_index["a"], request)
    runner.flush()
    hidden_states = torch.stack([logits_of(prompt[: end + 1]) for end in range(len(prompt))])
    tables = states.all_token_ids.gpu, states.num_computed_tokens.gpu, states.prompt_len.np
    scores = worker.compute_prompt_logprobs(
        runner.model.compute_logits, hidden_states, runner.batch(["a"]), *tables
    )
    return [tensor.tolist() for tensor in scores["a"][:3]]


def nans():
    with mock.patch("vllm.envs.VLLM_COMPUTE_NANS_IN_LOGITS", True, create=True):
        runner = Rank()
    for name in ("some", "all"):
        runner.add(name, params(), PROMPT)
    runner.flush()
    logits = torch.stack([logits_of(PROMPT), torch.full((VOCAB_SIZE,), torch.nan)])
    logits[0, 501:506] = torch.nan
    output = runner.sample(logits, runner.batch(["some", "all"]))
    return output.sampled_token_ids.tolist(), output.num_nans.tolist()


def overflow(max_drafts):
    """The third token's row overflows on shards, and is empty for one rank."""

    def with_odd_row(tokens):
        if len(tokens) != len(PROMPT) + 2:
            return logits_of(tokens)
        logits = torch.full((VOCAB_SIZE,), -torch.inf)
        if get_tp_group().world_size > 1:
            # Each of these tokens beats all that rank before it, so all are candidates.
            gumbel = torch.from_numpy(noise(7, len(tokens) - 1, np.arange(VOCAB_SIZE))).float()
            steps = gumbel.argsort()[::10]
            logits[steps] = -0.5 * gumbel[steps]
        return logits

    requests = {"a": params(top_p=0.9, logit_bias={1: 0.0})}
    expected = decode(Rank(), requests, logits_of=with_odd_row)
    drafter = drafter_from(expected) if max_drafts else None
    return decode(Rank(max_drafts=max_drafts), requests, logits_of=with_odd_row, drafter=drafter)


def after_start_up():
    """vLLM's first trial turns go round `sample`, and bring whole rows."""
    runner = Rank(starting_up=True, max_drafts=MAX_DRAFTS)
    runner.add("trial", params().for_sampler_warmup(), PROMPT)
    runner.flush()
    runner.sampler(logits_of(PROMPT)[None], runner.batch(["trial"]))
    runner.remove("trial")
    runner.sampler.end_start_up()
    return decode(runner, REQUESTS, 2, logits_of=logits_of)


def warmed_exactly(**options):
    if get_tp_group().world_size > 1:  # test_vllm_warm_up.py has the cases of one rank.
        with recorded_launches() as launches:
            runner = Rank(backend="triton", starting_up=True, **options)
            start_up(runner)
            serve(runner, runner.model.compute_logits)
        return launches


class HalvingModel(Model):
    def compute_logits(self, hidden_states):
        return super().compute_logits(hidden_states) / 2


class HalvingState(DefaultModelState):
    def compute_sample_logits(self, hidden_states):
        return super().compute_sample_logits(hidden_states) / 2


def without_summaries():
    features = ("device_rows", "score")
    with mock.patch.object(
        SlotSampler, "capabilities", dataclasses.replace(Capabilities(), features=features)
    ):
        return briefly()


briefly = functools.partial(decoded, {"top-p": REQUESTS["top-p"]})
SCENARIOS = {
    "raw logprobs": decoded,
    "processed logprobs": lambda: decoded(logprobs_mode="processed_logprobs"),
    "sampling masks": lambda: decoded(NAMED, logprobs_mode="processed_logprobs", return_sampling_mask=True),
    "grammars": lambda: decoded(allowed=ALLOWED),
    "masked ids": lambda: decoded(masked=[500, 501, 503, 504, 506, 507]),
    "masked ids of one shard": lambda: briefly(masked=EDGE[4:]),
    "drafts": speculated,
    "drafts and grammars": lambda: speculated(allowed=ALLOWED),
    "prompt logprobs": lambda: prompt_logprobs(3),
    "NaNs": nans,
    "overflow": lambda: overflow(0),
    "overflow among drafts": lambda: overflow(MAX_DRAFTS),
    "start-up": after_start_up,
    "warm-up with drafts": lambda: warmed_exactly(max_drafts=1),
    "warm-up with processed logprobs": lambda: warmed_exactly(logprobs_mode="processed_logprobs"),
    "one handed over": lambda: decoded(REQUESTS | {"odd": params(logprobs=-1)}),
    "all handed over": lambda: briefly(logprobs_mode="raw_logits"),
    "all prompt logprobs": lambda: prompt_logprobs(-1),
    "prompt logits": lambda: prompt_logprobs(2, logprobs_mode="raw_logits"),
    "LoRA": lambda: briefly(lora=object()),
    "sampled drafts": lambda: briefly(max_drafts=MAX_DRAFTS, draft_sample_method="probabilistic"),
    "no local logits": lambda: briefly(model=ModelWithoutLocalLogits()),
    "inherited local logits": lambda: briefly(model=HalvingModel()),
    "another model state": lambda: briefly(state=HalvingState),
    "a replicated head": lambda: briefly(model=Model(disable_tp=True)),
    "a backend without summaries": without_summaries,
}


def main(folder, rank, count):
    """Writes each scenario's result, its log, and the shapes of the logits that vLLM gathered for it."""
    outcomes = {}
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(count, rank, f"file://{folder}/store", rank, "gloo")
        initialize_model_parallel(count)
        group = get_tp_group()
        for name, scenario in SCENARIOS.items():
            with (
                mock.patch.object(group, "all_gather", wraps=group.all_gather) as gather,
                mock.patch.object(logger, "info") as info,
            ):
                result = scenario()
            sent = [call.args[0] for call in gather.mock_calls]
            outcomes[name] = {
                "result": result,
                "log": "\n".join(call.args[0] % call.args[1:] for call in info.mock_calls),
                "gathered": [tuple(each.shape) for each in sent if each.is_floating_point()],
            }
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))

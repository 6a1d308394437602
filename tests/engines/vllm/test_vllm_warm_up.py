"""The warm-up launches just those binaries of the triton backend that a server's requests can need."""

from types import SimpleNamespace

import pytest
import torch
from engines.launches import recorded_launches
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm_decoding import DEVICE, MAX_REQUESTS, VOCAB_SIZE, stock
from vllm_traffic import serve, start_up

from sampling_engines.vllm._attach import attach

# The interpreter warns of the infinities that the kernels compute on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SERVERS = {
    "plain": {},
    "processed logprobs": {"logprobs_mode": "processed_logprobs"},
    "logits for logprobs": {"logprobs_mode": "raw_logits"},
    "drafts": {"max_drafts": 1},
    "drafts and masks": {
        "max_drafts": 1,
        "logprobs_mode": "processed_logprobs",
        "return_sampling_mask": True,
    },
    "sampled drafts": {"max_drafts": 1, "draft_sample_method": "probabilistic"},
}


@pytest.mark.parametrize("name", SERVERS)
def test_the_warm_up_is_complete_and_wastes_nothing(name):
    runner, dtype, cache = stock(**SERVERS[name]), torch.bfloat16, None
    if name == "sampled drafts":
        cache = DraftLogitsCache(MAX_REQUESTS, 1, VOCAB_SIZE, dtype=torch.float32, fill=0, device=DEVICE)
    runner.speculator = SimpleNamespace(draft_logits=cache)
    with recorded_launches() as launches:
        attach(runner, "triton")
        start_up(runner, dtype)
        serve(runner, lambda rows: rows, dtype, draft_logits=cache)
    launches.assert_warmed_exactly()

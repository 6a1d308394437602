"""Every kernel once, under ttnn's watcher. That slows the simulator a hundredfold, so the rows are short."""

import torch
from tt_setting import KINDS, long_request, random_logits, requests

from sampling_conformance import ShadowedSampler
from sampling_core import Request, SamplingParams, ThinkingMarkers

VOCAB = 70


def test_every_kernel_gives_the_right_results():
    forced = Request("forced", SamplingParams(thinking_token_budget=0, logprobs=1), prompt=[8])
    batch = [*requests(*KINDS), long_request(VOCAB), forced]
    logits, thinking = random_logits(len(batch), VOCAB), ThinkingMarkers([8], [9])
    with ShadowedSampler("tt", vocab_size=VOCAB, max_requests=len(batch), thinking=thinking) as shadow:
        shadow.prepare_step(batch)
        shadow.apply_penalties(logits)
        shadow.kept(logits)
        shadow.score(logits.float(), torch.arange(len(batch)), top=2)
        assert not shadow.step(logits).status.any()

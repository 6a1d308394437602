"""Every kernel once, under ttnn's watcher. That slows the simulator a hundredfold, so the rows are short."""

import torch
from tt_setting import KINDS, random_logits, requests

from sampling_conformance import ShadowedSampler
from sampling_core import Request, SamplingParams, ThinkingMarkers

VOCAB = 70
# Token 1 is drawn and ends a repeat, so the finish has matches to list. The next token is forced.
ORDERED = SamplingParams(
    temperature=0,
    logit_bias={1: 99},
    bad_words=[[1, 3]],
    dry_multiplier=1,
    dry_breaker_ids=[4],
    no_repeat_ngram_size=4,
    thinking_token_budget=4,
)


def test_every_kernel_gives_the_right_results():
    batch = [*requests(*KINDS), Request("ordered", ORDERED, prompt=[8, 2, 1, 2])]
    logits, thinking = random_logits(len(batch), VOCAB), ThinkingMarkers([8], [9])
    with ShadowedSampler("tt", vocab_size=VOCAB, max_requests=len(batch), thinking=thinking) as shadow:
        shadow.prepare_step(batch)
        shadow.apply_penalties(logits)
        shadow.kept(logits)
        shadow.score(logits.float(), torch.arange(len(batch)), top=2)
        assert not shadow.step(logits).status.any()

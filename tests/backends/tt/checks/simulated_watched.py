"""Every kernel once, under ttnn's watcher. That slows the simulator a hundredfold, so the rows are short."""

import torch
from tt_setting import KINDS, random_logits, requests

from sampling_conformance import ShadowedSampler

VOCAB = 70


def test_every_kernel_gives_the_right_results():
    logits = random_logits(len(KINDS), VOCAB)
    with ShadowedSampler("tt", vocab_size=VOCAB, max_requests=len(KINDS)) as shadow:
        shadow.prepare_step(requests(*KINDS))
        shadow.apply_penalties(logits)
        shadow.kept(logits)
        shadow.score(logits.float(), torch.arange(len(KINDS)), top=2)
        assert not shadow.step(logits).status.any()

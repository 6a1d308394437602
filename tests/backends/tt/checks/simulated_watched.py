"""Every kernel once, under ttnn's watcher. That slows the simulator a hundredfold, so the rows are short."""

import pytest
import torch
from tt_setting import KINDS, as_a_lone_shard, random_logits, requests, ttnn

from sampling_conformance import ShadowedSampler
from sampling_core import Request, SamplingParams, ThinkingMarkers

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


def assert_every_call_is_right(vocab_size):
    # A round of a cut takes a minute here. Top-p's in `kept` runs the same code as top-k's would.
    kinds = [kind for kind in KINDS if kind != "cut"]
    batch = [*requests(*kinds), Request("ordered", ORDERED, prompt=[8, 2, 1, 2])]
    logits, thinking = random_logits(len(batch), vocab_size), ThinkingMarkers([8], [9])
    with ShadowedSampler("tt", vocab_size=vocab_size, max_requests=len(batch), thinking=thinking) as shadow:
        shadow.prepare_step(batch)
        shadow.apply_penalties(logits)
        shadow.kept(logits)
        shadow.score(logits.float(), torch.arange(len(batch)), top=2)
        assert not shadow.step(logits).status.any()


def test_every_kernel_gives_the_right_results():
    assert_every_call_is_right(70)


@pytest.mark.skipif(
    ttnn.get_arch_name() != "wormhole_b0", reason="two simulated Blackholes run these kernels"
)
def test_so_does_every_kernel_of_a_mesh():
    with as_a_lone_shard():
        assert_every_call_is_right(96)

"""Clause 2.10 against vLLM's own thinking-budget kernels. The plugin takes no part in this."""

import numpy as np
import pytest
import torch
from vllm.v1.worker.gpu.sample.thinking_budget import apply_thinking_budget
from vllm_decoding import DEVICE

from sampling_conformance import ShadowedSlotSampler
from sampling_core import SamplingParams, ThinkingMarkers

VOCAB_SIZE, MAX_LENGTH = 12, 2600
MARKERS = {
    "one token": ThinkingMarkers([1], [2]),
    "several tokens": ThinkingMarkers([1, 3, 5], [1, 4, 5]),
    "a longer forced end": ThinkingMarkers([1, 3], [4, 2], [6, 6, 7, 4, 2]),
}


def ids(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Theirs:
    """One request. vLLM's kernels keep the places of its last markers from call to call."""

    def __init__(self, markers, budget):
        self._budget, self._cache = ids([budget]), [ids([-1]), ids([-1]), ids([0])]
        self._markers = [ids(each) for each in (markers.start, markers.end, markers.forced_end)]

    def adjusted(self, history, drafts=(), logit=0.0):
        """A row of logits for the token after the history, and one after each draft."""
        places = len(drafts) + 1
        logits = torch.full((places, VOCAB_SIZE), logit, device=DEVICE)
        table = ids([history + [0] * (MAX_LENGTH - len(history))])
        request = ids([0]), ids([0] * places), self._budget, table, ids([len(history)])
        inputs = ids([history[-1], *drafts]), ids(range(places))
        apply_thinking_budget(logits, *request, *inputs, *self._cache, *self._markers)
        return logits.cpu()

    def forced(self, history, drafts=()):
        return [int(row.argmax()) if row.any() else None for row in self.adjusted(history, drafts)]


class Ours:
    """The same on `torch_ref`, with every result held against the float64 twin."""

    def __init__(self, markers, budget, prompt):
        self.sampler = ShadowedSlotSampler(
            "torch_ref", vocab_size=VOCAB_SIZE, max_requests=1, thinking=markers
        )
        self.sampler.admit(0, SamplingParams(temperature=0, thinking_token_budget=budget), prompt)
        self.sampler.prepare_step()

    def forced(self, drafts=()):
        # No marker holds token 0, which wins unless another is forced.
        logits = torch.zeros(1, VOCAB_SIZE)
        pending = [torch.tensor([[-1, *drafts[:place]]]) for place in range(len(drafts) + 1)]
        return [int(self.sampler.propose(logits, each, rows=[0]).tokens) or None for each in pending]


def some_tokens(rng, markers):
    """A marker, the beginning of one, or other tokens."""
    piece = [markers.start, markers.start, markers.end, markers.forced_end, (0, 8), (9,)][rng.integers(6)]
    return list(piece if rng.random() < 0.7 else piece[: rng.integers(len(piece)) + 1])


@pytest.mark.parametrize("markers", MARKERS.values(), ids=MARKERS)
def test_the_same_tokens_are_forced_at_the_same_places(markers):
    rng, forced = np.random.default_rng(0), []
    for budget, filler in [(0, 0), (1, 0), (2, 0), (4, 0), (2500, 2499)]:
        history = [*some_tokens(rng, markers), *markers.start, *[0] * filler]
        theirs, ours = Theirs(markers, budget), Ours(markers, budget, history)
        for _ in range(4 if filler else 15):
            drafts = some_tokens(rng, markers)
            expected = theirs.forced(history, drafts)
            assert ours.forced(drafts) == expected, (budget, history[-20:], drafts)
            forced += expected
            taken = expected[:1] if expected[0] is not None and rng.random() < 0.8 else drafts
            ours.sampler.accumulate_counts(torch.tensor([taken]), rows=[0])
            history = history + taken
    print(f"{len(forced)} places, of which {len(forced) - forced.count(None)} were forced")
    assert set(forced) == {None, *markers.forced_end}


@pytest.mark.parametrize(
    ("markers", "history", "by_vllm", "by_us"),
    [
        pytest.param(ThinkingMarkers([5], [6, 5]), [6, 5], 6, None, id="an end that holds a start"),
        pytest.param(ThinkingMarkers([6, 5], [6]), [6, 5], None, 6, id="a start that holds an end"),
        pytest.param(
            ThinkingMarkers([5, 9], [6], [9, 6]), [5, 9], 6, 9, id="a start that runs into the forced end"
        ),
    ],
)
def test_markers_that_overlap_are_read_differently(markers, history, by_vllm, by_us):
    assert Theirs(markers, 0).forced(history) == [by_vllm]
    assert Ours(markers, 0, history).forced() == [by_us]


def test_they_raise_the_forced_logit_and_leave_the_others():
    markers = MARKERS["one token"]
    assert Theirs(markers, 0).adjusted([1], logit=3.0)[0, :4].tolist() == [3, 3, 1e9, 3]
    adjusted = Ours(markers, 0, [1]).sampler.apply_penalties(torch.full((1, VOCAB_SIZE), 3.0), rows=[0])
    assert adjusted[0, :4].tolist() == [-np.inf, -np.inf, 0, -np.inf]

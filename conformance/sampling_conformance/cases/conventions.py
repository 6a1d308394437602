"""Section 9: the four switches of each preset."""

from typing import NamedTuple

from sampling_core import SamplingParams

from ._case import Needs, Trial
from ._declare import CaseList
from ._examples import Example, ExampleBatch, greedy, probes
from ._inputs import log_of

CASES = CaseList()


class _Results(NamedTuple):
    """Token 0's adjusted logit in each of the first three examples below, and the kept set of the last."""

    emitted: float
    in_the_prompt: float
    biased: float
    kept: set[int]


_RESULTS = {
    "vllm": _Results(0.25, 1.25, 2, {0}),
    "transformers": _Results(0.25, 1.25, 2, {0, 1}),
    "tt-metal": _Results(0.75, 1.25, 2, {0}),
    "tokenspeed": _Results(0.25, 2.5, 3, {0, 1}),
}


def _declare(preset: str, right: _Results) -> None:
    @CASES.add("9", needs=Needs(conventions=preset, vocab_size=4, rows=4), variant=preset)
    def stages_come_in_order(trial: Trial) -> None:
        penalties = greedy(repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.5)
        biased = greedy(logit_bias={0: 2}, repetition_penalty=2)
        # Token 1 lies between the presets' values, so that the fused step shows which it took.
        examples = [
            Example([2.5, 0.5], penalties, int(right.emitted < 0.5), output=[0], adjusted=[right.emitted]),
            Example([2.5, 2], penalties, int(right.in_the_prompt < 2), [0], adjusted=[right.in_the_prompt]),
            Example([2, 2.5], biased, int(right.biased < 2.5), output=[0], adjusted=[right.biased]),
            *probes(log_of([0.5, 0.3, 0.1, 0.1]), SamplingParams(min_p=0.3, top_p=0.6), right.kept, [1]),
        ]
        ExampleBatch(trial, "9", examples, conventions=preset).step()


for _preset, _right in _RESULTS.items():
    _declare(_preset, _right)

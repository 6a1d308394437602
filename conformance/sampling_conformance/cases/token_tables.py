"""Histories that are given as tensors (7.5). A backend with "device_counts" reads them on its device.

The others get them counted on the host, so these cases run on every backend.
"""

import numpy as np
import torch

from sampling_core import SamplingParams

from ..spec.twin import PRESETS
from ._case import Needs, Trial, offers
from ._declare import CaseList
from ._decoding import PENALTIES, GivenHistory, admit_from_table
from ._examples import greedy
from ._expect import require_tokens
from ._fences import Fences
from ._inputs import as_logits, bell_curve, ids_of
from ._seeds import seed_favouring

CASES = CaseList()


def _declare(preset: str) -> None:
    @CASES.add(
        *("2.4", "2.5", "4.4", "7.5", "9"),
        needs=Needs(conventions=preset, vocab_size=67, rows=2),
        variant=preset,
        # Only one switch bears on counting, and these two presets differ in it.
        profile="quick" if preset in ("vllm", "tokenspeed") else "full",
    )
    def views_are_counted(trial: Trial) -> None:
        shadow, logits = trial.open_slots(67, 2, conventions=preset), as_logits(trial, [[1] * 67] * 2)
        layouts = [(torch.int32, 1), (torch.int64, 3), (torch.int64, 1), (torch.int32, 2)]
        for turn, (dtype, stride) in enumerate(layouts[: 4 if trial.profile == "full" else 2]):
            # The second history is shorter, and each admission must clear the last.
            prompt, output = [66, 5 + turn, 5 + turn, -1, 67, 32], [31, 32, 31, 66, 9 + turn, 31]
            drawing = SamplingParams(seed=seed_favouring(40, position=2), **PENALTIES)
            histories = [(greedy(**PENALTIES), prompt, output), (drawing, prompt[1:2], output[3:5])]
            admit_from_table(shadow, histories, dtype, stride)
            shadow.apply_penalties(logits, rows=[0, 1])
        require_tokens("7.5", shadow.step(logits, rows=[0, 1]), [0, 40])


for _preset in PRESETS:
    _declare(_preset)


@CASES.add("2.6", "7.5", needs=Needs(features=("bad_words",), vocab_size=4, rows=4))
def bans_see_the_end_of_the_output(trial: Trial) -> None:
    shadow = trial.open_slots(4, 4, exact=True)
    word, waiting = greedy(bad_words=[[2, *[3] * 14, 0]]), greedy(min_tokens=3, stop_token_ids=[0])
    histories: list[GivenHistory] = [
        (word, [1], [1] * 120 + [2] + [3] * 14),
        (word, [1, 2], [3] * 14),
        (waiting, [1] * 9, [1, 1]),
        (waiting, [], [1, 1, 1]),
    ]
    admit_from_table(shadow, histories, torch.int32, stride=2)
    require_tokens("2.6", shadow.step(as_logits(trial, [[2, 1, 0, 0]] * 4), rows=[0, 1, 2, 3]), [1, 0, 1, 0])


@CASES.add("2.6", "5", "7.5", needs=Needs(features=("bad_words",), vocab_size=4, rows=2))
def ids_outside_the_vocabulary_match_nothing(trial: Trial) -> None:
    outside = [-1, 4, 2**20, 2**31, -(2**63), 2**32 + 3]
    # The host refuses them in an output, but a device cannot.
    output = [3, *outside] if offers(trial.capabilities, "device_counts") else [3, *[2] * 6]
    params = greedy(bad_words=[[3, 0]], min_tokens=7, stop_token_ids=[0], frequency_penalty=0.25)
    logits = as_logits(trial, [[2, 1, 0, 1]] * 2)
    with Fences() as fences:
        shadow = trial.open_slots(4, 2, exact=True)
        admit_from_table(shadow, [(params, [], output), (greedy(**PENALTIES), outside, [])], torch.int64)
    fences.require_intact("an admission")
    shadow.apply_penalties(logits, rows=[0, 1])
    require_tokens("7.5", shadow.step(logits[:1], rows=[0]), [0])


@CASES.add(
    "2.4",
    "2.5",
    "2.6",
    "7.5",
    needs=Needs(features=("bad_words",), vocab_size=70_001, rows=8),
    profile="full",
)
def long_and_short_histories_join_together(trial: Trial) -> None:
    size, random = 70_001, np.random.default_rng(trial.seed % 2**64)
    lengths = [(100_000, 0), (0, 0), (1, 1), (4096, 4097), (0, 70_000), (1023, 127), (1025, 128), (5, 129)]
    logits, rows = as_logits(trial, bell_curve(trial.seed, 8, size)), list(range(8))
    with Fences() as fences:
        shadow = trial.open_slots(size, 8)
        for dtype, stride in ((torch.int32, 1), (torch.int64, 2)):
            histories = []
            for counts in random.permutation(lengths):
                # Real histories crowd the low ids, so that many places add to one count.
                prompt, output = ((size * random.random(count) ** 8).astype(int).tolist() for count in counts)
                words = [[*output[-15:], size - 1], [*output[-1:], 7, 8]]
                params = SamplingParams(seed=len(prompt), bad_words=words, **PENALTIES)
                histories.append((params, prompt, output))
            admit_from_table(shadow, histories, dtype, stride)
            shadow.apply_penalties(logits, rows=rows)
            shadow.propose(logits, ids_of([7] * 8), rows=rows)
            shadow.step(logits, rows=rows)
    fences.require_intact("an admission")


@CASES.add("2.4", "2.5", "7.5", needs=Needs(vocab_size=67, rows=4), profile="full")
def lists_and_tensors_may_be_mixed(trial: Trial) -> None:
    shadow, params = trial.open_slots(67, 4), SamplingParams(seed=trial.seed % 2**63, **PENALTIES)
    shadow.admit(0, params, [1, 2, -1], ids_of([2, 3, 3]))
    shadow.admit(1, params, torch.tensor([4, 5, 99]), [5, 6, 6])
    shadow.admit(2, params, np.array([7, 8]), torch.tensor([9]).expand(300))
    shadow.admit(3, params, torch.tensor([10, 11], dtype=torch.int16), ids_of([]))
    shadow.prepare_step()
    shadow.step_in_three_calls(as_logits(trial, [[1] * 67] * 4), rows=[0, 1, 2, 3])

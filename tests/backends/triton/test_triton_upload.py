"""How a plan reaches the slots: through the mailbox, and then through programs that share the vocabulary."""

import numpy as np
import pytest
import torch

from sampling_conformance import ShadowedSampler
from sampling_core import Request, SamplingParams
from sampling_triton._mailbox import Mailbox


class SlowReader:
    """Stands in for a GPU that reads the plans only when it is told to."""

    def __init__(self):
        self.mailbox = Mailbox(torch.device("cpu"))
        self.mailbox._mark_stream = self.mark
        self.posted, self.read, self.marks = [], 0, 0

    def mark(self):
        self.marks += 1
        before = len(self.posted)
        return lambda: self.read >= before

    def post(self, words):
        plan = np.full(words, len(self.posted), np.int32)
        self.posted.append((plan, *self.mailbox.post(bytearray(plan.tobytes()))))

    def catch_up(self, but=0):
        while self.read < len(self.posted) - but:
            plan, buffer, start = self.posted[self.read]
            assert start % 2 == 0 and np.array_equal(buffer[start : start + len(plan)], plan)
            self.read += 1


@pytest.mark.parametrize("lag", [0, 1, 7, 1000])
def test_a_plan_stays_whole_until_it_is_read(lag):
    reader = SlowReader()
    for words in np.random.default_rng(lag).choice([0, 2, 50, 6000, 16_384, 16_386, 70_000], 300):
        reader.post(words)
        reader.catch_up(but=lag)
    reader.catch_up()
    assert reader.read == 300


def test_small_plans_take_turns_in_two_buffers_and_seldom_ask_the_gpu():
    reader = SlowReader()
    for _ in range(5000):
        reader.post(50)
        reader.catch_up(but=3)
    assert len({buffer.data_ptr() for _, buffer, _ in reader.posted}) == 2
    assert reader.marks <= 5000 / 200


@pytest.mark.parametrize("vocab_size", [2049, 16_385, 40_000])
def test_each_token_is_counted_once_whichever_program_owns_it(vocab_size):
    edges = [token for start in range(0, vocab_size, 2048) for token in (start, max(start - 1, 0))]
    params = SamplingParams(repetition_penalty=2, frequency_penalty=0.25, seed=2**63 + 2**31 + 5)
    logits = torch.ones(1, vocab_size)
    with ShadowedSampler("triton", vocab_size=vocab_size, max_requests=1) as shadow:
        # The first request leaves a count on every token, and the second must clear them all.
        for name, output in enumerate([list(range(vocab_size)), [*edges, vocab_size - 1] * 3]):
            prompt = [token + 1 for token in edges[:-2]]
            shadow.prepare_step([Request(name, params, prompt, output)])
            shadow.apply_penalties(logits)
            shadow.step(logits)
            shadow.release(name)
    assert shadow.draws_compared == 2

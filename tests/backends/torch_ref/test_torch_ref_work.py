"""torch_ref does no needless work, judged by the sizes of the operations that it runs."""

from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sampling_core import Request, Sampler, SamplingParams
from sampling_torch_ref._chunks import CHUNK

VOCAB = 8192
NOISE = "ceil"  # Nothing else calls it.
KEYS = "rsub"  # Nor this, which reverses the ids.


class Operations(TorchDispatchMode):
    """By operation, the number of elements that each call gave."""

    def __init__(self):
        super().__init__()
        self.sizes = defaultdict(list)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **(kwargs or {}))
        first = output[0] if isinstance(output, tuple | list) else output
        if isinstance(first, torch.Tensor) and not operation.is_view:
            self.sizes[operation.overloadpacket.__name__.rstrip("_")].append(first.numel())
        return output


def operations_of(logits, params, bitmask=None):
    sampler = Sampler("torch_ref", vocab_size=logits.shape[1], max_requests=len(params))
    sampler.prepare_step(
        [Request(row, each, prompt=[1, 2], output=[2, 3]) for row, each in enumerate(params)]
    )
    with Operations() as operations:
        sampler.step(logits, bitmask)
    return operations.sizes


def random_rows(rows=1):
    return torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))


def ten_likely_tokens():
    return random_rows().index_fill(1, torch.arange(0, 1000, 100), 30.0)


@pytest.mark.parametrize("logits", [random_rows(), torch.zeros(1, VOCAB)], ids=["distinct", "all tied"])
def test_top_k_sorts_and_scores_only_k_tokens(logits):
    sizes = operations_of(logits, [SamplingParams(top_k=50, top_p=0.9)])
    assert max(sizes["topk"] + sizes["sort"] + sizes["exp"] + sizes[NOISE]) == 50


@pytest.mark.parametrize("logits", [random_rows(), torch.zeros(1, VOCAB)], ids=["distinct", "all tied"])
def test_top_k_looks_into_only_k_chunks(logits):
    assert operations_of(logits, [SamplingParams(top_k=5)])[KEYS] == [VOCAB // CHUNK, 5 * CHUNK]


def test_a_neighbour_with_a_huge_k_costs_a_row_nothing():
    sizes = operations_of(random_rows(2), [SamplingParams(top_k=5), SamplingParams(top_k=4000)])
    assert sorted(sizes[NOISE]) == [5, 4000]


def test_top_p_sorts_only_tokens_that_could_be_in_the_nucleus():
    sizes = operations_of(ten_likely_tokens(), [SamplingParams(top_p=0.5)])
    assert (sizes["topk"], sizes["sort"], sizes[NOISE]) == ([10], [], [10])


def test_top_p_sorts_little_more_than_the_nucleus_of_a_flat_row():
    logits = random_rows()
    nucleus = (logits.softmax(1).sort(descending=True).values.cumsum(1) < 0.5).sum()
    (ranked,) = operations_of(logits, [SamplingParams(top_p=0.5)])["topk"]
    assert nucleus < ranked < 1.2 * nucleus


def test_min_p_sorts_nothing():
    sizes = operations_of(ten_likely_tokens(), [SamplingParams(min_p=0.1)])
    assert (sizes["sort"], sizes["topk"], sizes[NOISE]) == ([], [], [10])


def test_banned_tokens_get_no_noise():
    sizes = operations_of(random_rows(), [SamplingParams()], torch.tensor([[0b10101]], dtype=torch.int32))
    assert sizes[NOISE] == [3]


def test_a_greedy_row_needs_no_noise_and_no_weights():
    sizes = operations_of(random_rows(), [SamplingParams(temperature=0)])
    assert sizes["max"] == [1]
    assert sizes["sort"] + sizes["topk"] + sizes["exp"] + sizes[NOISE] == []


def test_penalties_touch_only_the_seen_tokens_of_penalized_rows():
    params = [SamplingParams(temperature=0, repetition_penalty=penalty) for penalty in (1, 2, 1)]
    assert operations_of(random_rows(3), params)["div"] == [3]


def test_the_search_for_seen_tokens_skips_the_chunks_that_have_none():
    sampler = Sampler("torch_ref", vocab_size=VOCAB, max_requests=1)
    sampler.prepare_step([Request(0, SamplingParams(repetition_penalty=2), prompt=[1, 2, VOCAB - 1])])
    with Operations() as operations:
        sampler.apply_penalties(random_rows())
    assert max(operations.sizes["index_select"]) == 2 * 32


def test_the_search_for_repeats_reads_the_history_and_not_the_room_for_it():
    def largest(history_window):
        sampler = Sampler("torch_ref", vocab_size=8, max_requests=1, history_window=history_window)
        params = SamplingParams(temperature=0, dry_multiplier=1, no_repeat_ngram_size=3)
        sampler.prepare_step([Request(0, params, prompt=[1, 2, 3] * 10)])
        with Operations() as operations:
            sampler.apply_penalties(torch.zeros(1, 8))
        return max(max(calls) for calls in operations.sizes.values())

    assert largest(2**20) == largest(30)


def test_only_rows_that_ask_for_logprobs_pay_for_them():
    params = [SamplingParams(temperature=0, logprobs=count) for count in (None, 0, None)]
    sizes = operations_of(random_rows(3), params)
    assert (sizes["exp"], sizes["topk"]) == ([VOCAB], [])


def test_temporaries_do_not_grow_with_the_batch():
    params = SamplingParams(top_k=5, repetition_penalty=2, logprobs=1, seed=0)

    def largest(rows):
        sizes = operations_of(random_rows().expand(rows, VOCAB), [params] * rows)
        del sizes["index_put"]  # It writes in place, and gives back the whole state.
        return max(max(calls) for calls in sizes.values())

    assert largest(256) == largest(512)


def test_a_slot_takes_at_most_seven_tenths_of_a_mebibyte():
    slots, vocab_size = 8, 131_072
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as run:
        sampler = Sampler("torch_ref", vocab_size=vocab_size, max_requests=slots)
        params = SamplingParams(repetition_penalty=2)
        sampler.prepare_step([Request(row, params, prompt=range(vocab_size)) for row in range(slots)])
    held = sum(event.self_cpu_memory_usage for event in run.events())
    assert vocab_size <= held / slots <= 0.7 * 2**20

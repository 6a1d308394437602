"""A mesh's kernels and launches on one simulated chip, whose only shard gathers from itself.

The simulator has neither traces on a mesh nor two Wormholes. This is how the protocol meets both.
"""

import pytest
from shard_cases import bits_of, strained_results
from tt_setting import (
    KINDS,
    as_a_lone_shard,
    compiling_and_allocating_nothing,
    opened,
    random_logits,
    recording,
    requests,
    ttnn,
)

from sampling_core import Sampler

VOCAB = 1504


@pytest.fixture(scope="module")
def mesh():
    with opened(1, 1) as mesh:
        yield mesh


@pytest.mark.parametrize(("mode", "seed"), [("raw", 0), ("processed", 1)])
def test_the_protocol_gives_the_results_of_one_chip_bit_for_bit(mesh, mode, seed):
    def results():
        with Sampler("tt", vocab_size=VOCAB, max_requests=32, logprobs_mode=mode, device=mesh) as sampler:
            return list(strained_results(sampler, VOCAB, seed))

    expected = results()
    with as_a_lone_shard():
        assert results() == expected


@pytest.mark.parametrize("recorded", ["by capture", "by the caller"])
def test_a_trace_of_the_protocol_serves_any_requests(mesh, recorded):
    values, batches = random_logits(2, VOCAB), [requests(None, kind) for kind in KINDS]
    sizes = {"vocab_size": VOCAB, "max_requests": 8, "logprobs_mode": "processed", "device": mesh}

    def results_of(sampler, step):
        for batch in batches:
            sampler.prepare_step(batch)
            yield bits_of(step())

    with Sampler("tt", **sizes) as sampler:
        logits = sampler.from_torch(values)
        expected = list(results_of(sampler, lambda: sampler.step(logits)))
    with as_a_lone_shard(), Sampler("tt", **sizes) as sampler:
        sampler.warm_up(lambda: sampler.step(logits))
        if recorded == "by capture":
            replay = sampler.capture(logits)
        else:
            sampler.prepare_step(batches[0])
            with recording(mesh) as trace:
                result = sampler.step(logits)

            def replay():
                ttnn.execute_trace(mesh, trace)
                return result

        with compiling_and_allocating_nothing(mesh):
            assert list(results_of(sampler, replay)) == expected
            # An eager call finds the messages' tensors free, though traces use them too.
            assert not sampler.propose(logits).cpu().status[1]
        if recorded == "by the caller":
            ttnn.release_trace(mesh, trace)

"""One simulated chip whose command queues and sub-devices the sampler shares with a model."""

import pytest
from tt_setting import KINDS, cores, opened, random_logits, requests, ttnn

from sampling_core import InvalidParams, Sampler

VOCAB = 256


@pytest.fixture
def mesh():
    with opened(1, 1, num_command_queues=2) as mesh:
        yield mesh


def assert_steps_and_replays_are_right(mesh, **options):
    values, batch = random_logits(len(KINDS), VOCAB), requests(*KINDS)
    with (
        Sampler("tt", vocab_size=VOCAB, max_requests=8, device=mesh, backend_options=options) as sampler,
        Sampler("torch_ref", vocab_size=VOCAB, device="cpu") as reference,
    ):
        logits = sampler.from_torch(values)
        sampler.warm_up(lambda: sampler.step(logits))
        replay = sampler.capture(logits)
        for each in (sampler, reference):
            each.prepare_step(batch)
        for step in (replay, lambda: sampler.step(logits)):
            assert step().cpu().tokens.tolist() == reference.step(values).tokens.tolist()


def test_all_work_takes_the_chosen_queue(mesh, monkeypatch):
    queues = {}

    def watch(name, argument):
        call = getattr(ttnn, name)

        def spy(*arguments, **options):
            queues.setdefault(name, set()).add(options.get(argument))
            return call(*arguments, **options)

        monkeypatch.setattr(ttnn, name, spy)

    calls = dict.fromkeys(["generic_op", "execute_trace", "copy_host_to_device_tensor"], "cq_id")
    calls |= {"synchronize_device": "cq_id", "to_device": "queue_id", "from_device": "queue_id"}
    for name, argument in calls.items():
        watch(name, argument)
    assert_steps_and_replays_are_right(mesh, command_queue=1)
    assert queues == {name: {1} for name in calls}


def test_the_sampler_keeps_to_its_sub_device_and_says_when_it_has_none(mesh):
    with pytest.raises(InvalidParams, match="sub_device_id"):
        Sampler("tt", vocab_size=VOCAB, device=mesh, backend_options={"sub_device_id": 1})
    # A model with a prefetcher has them in this order.
    senders, workers = cores((0, 0, 0, 3)), cores((1, 0, 4, 3))
    manager = mesh.create_sub_device_manager([ttnn.SubDevice([senders]), ttnn.SubDevice([workers])], 0)
    mesh.load_sub_device_manager(manager)
    with pytest.raises(InvalidParams, match="sub_core_grids"):
        Sampler("tt", vocab_size=VOCAB, device=mesh)
    assert_steps_and_replays_are_right(mesh, sub_core_grids=workers, sub_device_id=1)

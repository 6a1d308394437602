"""One rank of test_core_ranks: rank_program.py SCENARIO RANK RANKS FOLDER. It saves what it saw."""

import dataclasses
import functools
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from sampling_core import Request, Sampler, SamplingError, SamplingParams, SlotSampler
from sampling_core._ranks import Ranks
from sampling_torch_ref._backend import TorchRefBackend

VOCAB = 70
PARAMS = {
    "seeded": SamplingParams(seed=5, top_k=9, top_p=0.9, frequency_penalty=0.5, logprobs=3),
    "unseeded": SamplingParams(temperature=2, logprobs=0),
    "twin": SamplingParams(temperature=2),
    "greedy": SamplingParams(temperature=0, bad_words=[[69]]),
}


def drive(sampler, cut, params):
    """Every kind of call. `cut` makes whole logits into what this sampler takes."""
    generator, results = torch.Generator().manual_seed(0), []

    def logits(*shape):
        values = (3 * torch.randn(5, *shape, VOCAB, generator=generator)).bfloat16()
        values[0, ..., 68] = torch.nan  # In one rank's shard alone.
        return sampler.from_torch(cut(values))

    sampler.prepare_step(
        [None if name is None else Request(name, params[name], [1]) for name in [*params, None]]
    )
    bitmask = sampler.from_torch(torch.full((5, 3), -2, dtype=torch.int32))
    results.append(sampler.step(logits(), bitmask).cpu())
    raw = logits()
    drawn = sampler.sample(sampler.apply_penalties(raw), raw)
    sampler.accumulate_counts(drawn)
    results.append(drawn.cpu())
    run = logits(2)
    proposed = sampler.propose(run[:, 0])
    results.append(sampler.propose(run[:, 1], proposed.tokens).cpu())
    results.append(sampler.verify(run, proposed.tokens[:, None]).cpu())
    buffer = logits()
    replay = sampler.capture(buffer)
    buffer.copy_(logits())
    results.append(replay().cpu())
    return list(map(tensors_of, results))


def tensors_of(result):
    return {name: value for name, value in vars(result).items() if torch.is_tensor(value)}


def drive_slots(sampler, cut, params):
    """The calls that engines make, on a `SlotSampler`."""
    logits = cut(3 * torch.randn(6, VOCAB, generator=torch.Generator().manual_seed(0)))
    for slot, each in enumerate(params.values()):
        sampler.admit(slot, each, torch.tensor([1, -1, VOCAB]))
    sampler.prepare_step()
    rows, positions = torch.tensor([3, 1, 0, 2]), torch.arange(6)
    drafts = sampler.propose(logits, rows, positions=positions).tokens.roll(1)
    offsets, probs = torch.tensor([0, 2, 3, 5, 6]), torch.empty(6, VOCAB)
    sampler.propose(logits.flip(0), rows, probs_out=probs)
    results = [
        sampler.verify_packed(logits, rows, drafts, offsets, 2, positions=positions),
        sampler.verify_packed(logits, rows, drafts, offsets, 2, parents=positions * 0),
        sampler.verify_packed(logits, rows, drafts, offsets, 2, draft_probs=probs),
        sampler.draw(logits, positions, positions),
        sampler.step(logits, rows),
        sampler.score(logits, drafts, 0.5, top=3),
    ]
    return [*map(tensors_of, results), {"kept": sampler.kept(logits, rows, pending=drafts)}]


def own_columns(values, rank, ranks, width):
    if width is None:
        return values
    padded = torch.nn.functional.pad(values, (0, ranks * width - VOCAB), value=99)
    return padded[..., rank * width : (rank + 1) * width]


def sharing_a_gpu(rank, ranks):
    options = {"process_group": dist.group.WORLD, "shard_width": 27}
    with Sampler("triton", vocab_size=VOCAB, max_requests=4, **options) as sampler:
        results = drive(sampler, functools.partial(own_columns, rank=rank, ranks=ranks, width=27), PARAMS)
        return results, {name: sampler.seed_of(name) for name in PARAMS}


def agreement(rank, ranks):
    seen, collectives, gather = {}, [], Ranks._gather
    Ranks._gather = lambda *arguments: (collectives.append(1), gather(*arguments))[1]
    offered = TorchRefBackend.capabilities
    for backend, width in [("torch_ref", None), ("torch_ref", 35), ("torch_ref", 40), ("triton", 40)]:
        # At this width torch_ref stands in for a backend that needs gathered logits.
        features = tuple(each for each in offered.features if width != 35 or each != "shard_summaries")
        TorchRefBackend.capabilities = dataclasses.replace(offered, features=features)
        cut = functools.partial(own_columns, rank=rank, ranks=ranks, width=width)
        options = {"process_group": dist.group.WORLD, "shard_width": width}
        with Sampler(backend, vocab_size=VOCAB, max_requests=4, device="cpu", **options) as sampler:
            collectives.clear()
            results = drive(sampler, cut, PARAMS)
            seeds = {name: sampler.seed_of(name) for name in PARAMS}
        seen[backend, width] = {"results": results, "seeds": seeds, "collectives": len(collectives)}
        if backend == "torch_ref":
            with SlotSampler(backend, vocab_size=VOCAB, max_requests=4, **options) as slots:
                seen[backend, width]["slot_results"] = drive_slots(slots, cut, PARAMS)
                seen[backend, width]["slot_seeds"] = dict(
                    zip(PARAMS, map(slots.seed_of, range(4)), strict=True)
                )
    return seen | {"refusals": refusals(rank)}


def refusal(call):
    try:
        call()
    except SamplingError as error:
        return f"{type(error).__name__}: {error}"


def refusals(rank):
    def build(**options):
        return Sampler("torch_ref", **{"vocab_size": VOCAB, "process_group": dist.group.WORLD, **options})

    sampler = build(shard_width=40)
    sampler.prepare_step([])
    return [
        refusal(lambda: build(vocab_size=VOCAB + (rank == 1))),
        refusal(lambda: build(shard_width=20)),
        refusal(lambda: sampler.step(torch.zeros(1, VOCAB))),
    ]


def death(rank, ranks):
    sampler = Sampler("torch_ref", vocab_size=VOCAB, process_group=dist.group.WORLD, shard_width=40)
    sampler.prepare_step([Request("a", SamplingParams(temperature=0, presence_penalty=1))])
    if rank == 1:
        os._exit(1)
    return refusal(lambda: sampler.step(torch.zeros(1, 40)))


if __name__ == "__main__":
    scenario, rank, ranks, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
    meeting = {"init_method": (folder / "meeting").as_uri(), "rank": rank, "world_size": ranks}
    dist.init_process_group("gloo", timeout=timedelta(seconds=60), **meeting)
    torch.save(
        {"agreement": agreement, "death": death, "sharing_a_gpu": sharing_a_gpu}[scenario](rank, ranks),
        folder / f"{rank}.pt",
    )

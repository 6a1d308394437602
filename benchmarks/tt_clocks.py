"""Counts the work of a step of the tt backend on the simulator, on a real card's grid (docs/tt.md).

Work is the simulator's clocks plus the rounds that it leaves uncharged. It is not a time on silicon.
Every step's tokens are checked against the specification.
"""

import argparse
import functools
import os
import sys
from dataclasses import replace
from typing import Any

import torch
from call_costs import LEVELS, NODES, binary_trees

from sampling_conformance import ShadowedSampler
from sampling_tools.bench.workloads import MODES, PENALTIES, Batch, make_batch

STEPS = 2
CARD_GRIDS = {"BLACKHOLE": (11, 10), "WORMHOLE_B0": (8, 7)}
_WEAK_DRY = {"temperature": 0, "dry_multiplier": 0.01, "dry_base": 1, "dry_breaker_ids": [40]}
ALL_MODES = MODES | {
    "greedy+penalties": MODES["greedy"].changed(**PENALTIES),
    "full+logprob": MODES["full"].changed(logprobs=0),
    "top-p+penalties": MODES["top-p"].changed(**PENALTIES),
    "top-p+dry": MODES["min-p+dry"].changed(min_p=0, top_p=0.9),
    # The search for repeats follows the draw, so it is at its longest where DRY is too weak to end the loop.
    "greedy+dry-loop": replace(MODES["dry-one-token"], params=_WEAK_DRY),
}
DEFAULT_MODES = ["greedy", "greedy+penalties", "full", "full+bitmask", "min-p", "temperature", "top-p"]
DEFAULT_MODES += ["full+logprob", "top-p+penalties", "full+dry", "full+ngram", "full+budget"]
DEFAULT_MODES += ["greedy+dry-loop", "top-p+dry", "dry-32768"]


def measure(call_name: str, batch: Batch, mesh: Any, cores: Any) -> tuple[int, int]:
    """A call's clocks and its uncharged rounds. The probes take a run of their own, of the same calls."""
    from tt_probes import Probes

    (rows, vocab_size), probes = batch.logits.shape, Probes(mesh, cores)
    requests = batch.requests[:: NODES if call_name == "trees" else 1]
    options = {"sub_core_grids": cores}
    with ShadowedSampler(
        "tt",
        vocab_size=vocab_size,
        max_requests=rows,
        device=mesh,
        backend_options=options,
        **batch.mode.sizes,
    ) as shadow:
        sampler = shadow.sampler
        method, check, more = {
            "step": (sampler.step, shadow.check_step, {}),
            "draw": (sampler.draw, shadow.check_drawn, batch.params_to_draw()),
            "trees": (
                sampler.verify_packed,
                shadow.check_packed,
                binary_trees(batch.logits) | {"max_length": LEVELS},
            ),
        }[call_name]
        arguments = {"logits": batch.logits, "bitmask": batch.bitmask, **more}
        on_chip = {
            name: sampler.from_torch(each) if torch.is_tensor(each) else each
            for name, each in arguments.items()
        }
        call = functools.partial(method, **on_chip)
        sampler.warm_up(call)
        shadow.prepare_step(requests)
        before, start = probes.clock(), probes.clock()
        results = [call() for _ in range(STEPS)]
        # Reading the clock takes clocks too.
        clocks = probes.clock() - start - (start - before)
        for result in results:
            check(result, **arguments)

        sampler.release_all()
        sampler.prepare_step(requests)
        with probes.counting_uncharged() as uncharged:
            for _ in range(STEPS):
                call()
    return clocks // STEPS, sum(uncharged) // STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    plain = [name for name, mode in ALL_MODES.items() if mode.logits != "real" and not mode.drafts]
    parser.add_argument("--modes", nargs="+", choices=plain, default=DEFAULT_MODES)
    parser.add_argument("--vocab-size", type=int, nargs="+", default=[131_072])
    parser.add_argument("--rows", type=int, default=32, help=f"of logits; a tree has {NODES}")
    parser.add_argument("--call", choices=["step", "draw", "trees"], default="step")
    arguments = parser.parse_args()
    if not os.environ.get("TT_METAL_SIMULATOR"):
        sys.exit("this benchmark needs the simulator: set TT_METAL_SIMULATOR, as docs/tt.md describes")
    os.environ |= {"TT_METAL_SLOW_DISPATCH_MODE": "1", "TT_METAL_DISABLE_SFPLOADMACRO": "1"}
    os.environ |= {"TT_LOGGER_LEVEL": "error", "LOGURU_LEVEL": "WARNING", "TT_METAL_INSPECTOR": "0"}
    import ttnn

    mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 1))
    width, height = CARD_GRIDS[mesh.arch().name]
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(width - 1, height - 1))])
    print(f"{arguments.rows} rows in bfloat16, on {width * height} cores of a simulated {mesh.arch().name}")
    print(f"{'vocabulary':>10}  {'mode':<18}{'clocks':>10}{'uncharged':>10}{'work':>10}")
    for vocab_size in arguments.vocab_size:
        for name in arguments.modes:
            batch = make_batch(ALL_MODES[name], arguments.rows, vocab_size, torch.device("cpu"))
            clocks, rounds = measure(arguments.call, batch, mesh, cores)
            print(
                f"{vocab_size:>10,}  {name:<18}{clocks:>10,}{rounds:>10,}{clocks + rounds:>10,}", flush=True
            )
    ttnn.close_mesh_device(mesh)


if __name__ == "__main__":
    main()

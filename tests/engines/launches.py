"""Records which binaries the triton backend would need, also where its kernels are only interpreted."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

from sampling_core import SlotSampler

# The backend compiles these in any warm-up without a launch, since only a request could make it launch them.
COMPILED_AHEAD = {"write_plan", "start_moving_bans", "cut"}


@dataclass
class Launches:
    """Pairs of a kernel's name and a variant. The sets are equal if a warm-up is complete and wastes none."""

    warmed: set = field(default_factory=set)
    served: set = field(default_factory=set)
    warm_ups: int = 0

    def assert_warmed_exactly(self):
        assert self.warm_ups == 1 and self.served
        assert self.served - self.warmed == set(), "these would compile in mid-service"
        assert self.warmed - self.served == set(), "these were compiled for nothing"


@contextlib.contextmanager
def recorded_launches():
    from sampling_triton._compile import Kernel

    launches, launch, warm_up = Launches(), Kernel.launch, SlotSampler.warm_up
    into = [launches.served]

    def record(kernel, variant, *arguments):
        if (name := kernel.function.__name__) not in COMPILED_AHEAD:
            into[-1].add((name, variant))
        launch(kernel, variant, *arguments)

    def record_apart(sampler, calls):
        assert not launches.served, "the warm-up must come first"
        launches.warm_ups += 1
        into.append(launches.warmed)
        warm_up(sampler, calls)
        into.pop()

    with mock.patch.object(Kernel, "launch", record), mock.patch.object(SlotSampler, "warm_up", record_apart):
        yield launches

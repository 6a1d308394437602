"""A model whose logits depend on the request alone, so that one miscounted token changes its text."""

import dataclasses
import os
import types

import torch

import sampling_core
from sampling_engines.tt_metal import (
    SamplingGenerator,
    SamplingParams,
    SamplingState1D,
    format_sampling_params,
)

VOCAB, WIDTH, LANES = 250, 256, 32
IDLE = {"temperature": 0.0, "top_k": 1, "top_p": 1.0, "seed": None}
IDLE |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}


class Job:
    """One request, with the tokens that it has been given so far."""

    def __init__(self, prompt, spread=2.0, **fields):
        self.prompt, self.output = prompt, []
        self.fields = IDLE | {"temperature": 1.0, "top_k": 0} | fields
        noise = torch.randn(WIDTH, generator=torch.Generator().manual_seed(sum(prompt)))
        self.logits = (spread * noise).bfloat16()
        self.logits[VOCAB:] = 99  # Padding must never be drawn.

    def raw_logprobs(self):
        return self.logits[:VOCAB].double().log_softmax(0)

    def last_logprob(self):
        return float(self.raw_logprobs()[self.output[-1]])

    def expected(self):
        """As many tokens as it has, from a sampler that serves this request alone."""
        request = sampling_core.Request(0, sampling_core.SamplingParams(**self.fields), self.prompt)
        with sampling_core.Sampler(
            "torch_ref", vocab_size=VOCAB, device="cpu", conventions="tt-metal"
        ) as alone:
            alone.prepare_step([request])
            return [int(alone.step(self.logits[None]).tokens) for _ in self.output]


def three_jobs():
    """Token 0 is what padding would be counted as, so the first request likes it."""
    greedy = Job([4, 5, 6], temperature=0.0, frequency_penalty=0.5, repetition_penalty=1.5)
    greedy.logits[0] = 9
    return (
        greedy,
        Job([7] * 37, temperature=0.7, top_k=100, top_p=0.9, seed=5, presence_penalty=1, frequency_penalty=1),
        Job([8, 9], temperature=1.5, seed=2**40),
    )


def params_of(jobs, **more):
    rows = [job.fields if job else IDLE for job in jobs]
    return SamplingParams(**{name: [row[name] for row in rows] for name in IDLE}, **more)


def table(rows, padding=-1):
    width = max(map(len, rows))
    return torch.tensor([row + [padding] * (width - len(row)) for row in rows], dtype=torch.int64)


def histories_of(jobs):
    return {
        "prompt_tokens": table([job.prompt if job else [] for job in jobs]),
        "output_tokens": table([job.output if job else [] for job in jobs]),
    }


def positions_of(jobs):
    return torch.tensor([len(job.prompt) + len(job.output) - 1 if job else -1 for job in jobs])


def lanes_of(jobs):
    return [lane for lane, job in enumerate(jobs) if job]


@dataclasses.dataclass
class Chips:
    ttnn: types.ModuleType
    mesh: object
    groups: int = 1

    @property
    def is_simulated(self):
        return self.ttnn.__name__ == "ttnn"

    @property
    def can_trace(self):
        """The simulator has no fabric, without which shards cannot be traced."""
        return self.mesh.shape[1] == 1 and "TT_METAL_SLOW_DISPATCH_MODE" not in os.environ

    def args(self, **more):
        sizes = {"vocab_size": VOCAB, "padded_vocab_size": WIDTH, "sampling_dp": self.groups}
        return types.SimpleNamespace(**sizes | {"sampling_all_gather_axis": 1} | more)

    def logits(self, jobs, into=None):
        """A row for each job, and rows of zeros for the other lanes."""
        values = torch.zeros(LANES * self.groups, WIDTH, dtype=torch.bfloat16)
        for lane in lanes_of(jobs):
            values[lane] = jobs[lane].logits
        ttnn = self.ttnn
        if self.is_simulated:
            mapper = ttnn.ShardTensor2dMesh(
                self.mesh, tuple(self.mesh.shape), [2 if self.groups > 1 else None, 3]
            )
            on_host = ttnn.from_torch(values[None, None], layout=ttnn.TILE_LAYOUT, mesh_mapper=mapper)
        else:
            on_host = ttnn.from_torch(values)
        if into is None:
            return ttnn.to_device(on_host, self.mesh, ttnn.DRAM_MEMORY_CONFIG, queue_id=0)
        ttnn.copy_host_to_device_tensor(on_host, into)
        return into

    def tokens(self):
        ttnn = self.ttnn
        form = ttnn.Shape([1, 1, 1, LANES]), ttnn.uint32, ttnn.ROW_MAJOR_LAYOUT
        return ttnn.allocate_tensor_on_device(*form, self.mesh, ttnn.DRAM_MEMORY_CONFIG)

    def read(self, tensor):
        """A value for each lane. All chips of a group must agree."""
        parts = [
            self.ttnn.to_torch(part).flatten().tolist() for part in self.ttnn.get_device_tensors(tensor.cpu())
        ]
        size = len(parts) // self.groups
        assert all(part == parts[chip - chip % size] for chip, part in enumerate(parts))
        return [value for part in parts[::size] for value in part]

    def hand_out(self, tokens, jobs):
        drawn = self.read(tokens)
        for lane in lanes_of(jobs):
            jobs[lane].output.append(drawn[lane])


class Model:
    """Calls a generator in the order that tt-metal's models do."""

    def __init__(self, chips, **args):
        self.chips, self.lanes = chips, LANES * chips.groups
        self.sampling = SamplingGenerator(args=chips.args(**args), mesh_device=chips.mesh, tt_ccl=None)
        self.logits, self.tokens = chips.logits([]), chips.tokens()
        self.sampling.precompile(self.logits, all_configs=True)

    def prefill(self, job, slot):
        """The request's logits lie in the row of its last token, which the sampler is not told."""
        self.sampling.apply_prefill_state(
            sampling_params=format_sampling_params(params_of([job] * self.lanes), self.lanes),
            prompt_tokens=table([job.prompt] * self.lanes),
            empty_slots=[slot],
        )
        self.sample([None] * ((len(job.prompt) - 1) % LANES) + [job], enable_trace=False)

    def ready(self, jobs, reloads=False, aligns=False, with_histories=True, **more):
        live, seeds, params = lanes_of(jobs), self.sampling.seed_manager, params_of(jobs).seed
        chunks = [params_of(jobs[start : start + LANES], **more) for start in range(0, len(jobs), LANES)]
        histories = histories_of(jobs) if with_histories else {}
        self.sampling.apply_decode_state(
            chunks, reload_sampling_params=reloads, reset_sampling_state=reloads, **histories
        )
        if reloads:
            seeds.deactivate_slots_except(live)
            seeds.reset_seed_from_slots(params, live)
        if reloads or aligns:
            seeds.align_seed_counters_to_positions(params, live, positions_of(jobs))
        seeds.get_new_values(live)

    def sample(self, jobs, **options):
        options = {"enable_trace": self.chips.can_trace, "tt_out_tok": self.tokens} | options
        tokens, logprobs = self.sampling.sample(self.chips.logits(jobs, self.logits), **options)
        assert tokens is self.tokens
        self.chips.hand_out(tokens, jobs)
        return logprobs

    def decode(self, jobs, steps, **options):
        for step in range(steps):
            self.ready(jobs, reloads=step == 0, **options)
            logprobs = self.sample(jobs)
        return logprobs


def assert_as_if_alone(*jobs):
    assert all(job.output for job in jobs)
    assert [job.output for job in jobs] == [job.expected() for job in jobs]


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What the adapter reads of tt-metal's `PreparedSamplingParams`."""

    temperature: list
    top_k: list
    top_p: list
    presence_penalty: list
    frequency_penalty: list
    repetition_penalty: list
    seeds: list
    active_mask: tuple
    penalties_enabled: bool
    prompt_tokens: object
    output_tokens: object
    slot_remap: object = None
    batch_size: int = LANES
    sampling_path: str = "topk"
    log_probs_enabled: bool = False
    enable_log_probs: tuple = (False,) * LANES
    logprob_modes: tuple = ("none",) * LANES


def prepare(jobs, **changes):
    params = format_sampling_params(params_of(jobs), LANES)
    fields = {name: getattr(params, name) for name in IDLE if name != "seed"}
    return Prepared(
        **fields | histories_of(jobs) | changes,
        seeds=params.seed,
        active_mask=tuple(lane in lanes_of(jobs) for lane in range(LANES)),
        penalties_enabled=any(params.frequency_penalty),
    )


def controller_on(chips):
    sizes = {"vocab_size": WIDTH, "valid_vocab_size": VOCAB, "max_batch_size": LANES}
    config = types.SimpleNamespace(mesh_device=chips.mesh, sub_core_grids=None, **sizes)
    return SamplingState1D(types.SimpleNamespace(config=config))

"""The tt backend with its kernels built for the host, under sanitizers. It needs no ttnn.

All but what needs ttnn, `device.cpp` and `compute.cpp` is the real backend. Each shard has its own buffers.
"""

import hashlib
import itertools
import math
import os
import struct
import subprocess
import tempfile
import types
import weakref
from pathlib import Path

import torch

from sampling_core.backend import BackendEntry, DeviceInfo, InvalidParams
from sampling_tt._backend import TTBackend
from sampling_tt._chips import TensorSpec
from sampling_tt._declarations import KERNELS, source_of
from sampling_tt._geometry import round_up
from sampling_tt._layout import Buffer

SOURCE = Path(__file__).with_name("host_kernels.cpp")
FLAGS = ["-std=c++17", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined"]
ALLOCATE, FREE, STORE, FETCH, LAUNCH, COUNT = range(6)
KERNEL_NAMES = [
    "scan",
    "scan in 32 bits",
    "weigh",
    "penalties",
    "shortlist",
    "finish",
    "keep",
    "score",
    "update",
    "offer",
    "tally",
    "conclude",
    "join",
    "score_shards",
]


def build(folder):
    """The program, compiled into `folder` unless these very sources have been."""
    text = source_of(SOURCE).encode()
    sources = text + b"".join(
        path.read_bytes() for path in [SOURCE, SOURCE.with_name("host_jobs.hpp"), *sorted(KERNELS.iterdir())]
    )
    program = Path(folder, "host-kernels-" + hashlib.sha256(sources).hexdigest()[:16])
    if not program.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = [os.environ.get("CXX", "g++"), *FLAGS, "-fno-sanitize-recover=all", f"-I{KERNELS}"]
            subprocess.run([*command, "-xc++", "-", "-o", f"{scratch}/program"], input=text, check=True)
            os.replace(f"{scratch}/program", program)
    return program


class Chip:
    """One process, which holds one shard's buffers."""

    def __init__(self, program):
        # Leak checks need ptrace, which containers often forbid, and no kernel allocates.
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        self.process = subprocess.Popen(
            [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

    def command(self, kind, name, size=0, data=b""):
        if not self.process.stdin.closed:
            self.process.stdin.write(struct.pack("<3I", kind, name, size) + data)

    def transfers(self):
        """The numbers of reads and of writes since this was last asked."""
        return struct.unpack("<2I", self.fetch(0, 8, COUNT))

    def fetch(self, name, size, kind=FETCH):
        self.command(kind, name, size)
        self.process.stdin.flush()
        data = self.process.stdout.read(size)
        assert len(data) == size, "the kernels' process has ended; its stderr says why"
        return data


class HostMesh:
    """A device for the `tt_host` backend. `exchanged` lists the spec of all that its shards exchange."""

    def __init__(self, program, shards, cores=5):
        self.chips, self.cores = [Chip(program) for _ in range(shards)], cores
        self.addresses = itertools.count(1)
        self.exchanged = []
        self.tensors = weakref.WeakSet()

    def close(self):
        for chip in self.chips:
            chip.process.communicate()
            assert chip.process.returncode == 0


class HostTensor:
    def __init__(self, mesh, spec):
        self.mesh, self.spec, self.address = mesh, spec, next(mesh.addresses)
        self.shape, self.dtype = spec.shape, getattr(torch, spec.dtype)
        *leading, lines, width = (1, *spec.shape)
        self.padded = (*leading, round_up(lines, 32), round_up(width, 32)) if spec.tiled else spec.shape
        self.size = math.prod(self.padded) * self.dtype.itemsize
        self.page_size = (1024 if spec.tiled else width) * self.dtype.itemsize
        mesh.tensors.add(self)
        for chip in mesh.chips:
            chip.command(ALLOCATE, self.address, self.size)

    def __del__(self):
        for chip in self.mesh.chips:
            chip.command(FREE, self.address)

    def store(self, chip, values):
        if self.spec.tiled:
            # Tiles of 32 x 32, each four faces of 16 x 16. NaNs in the padding show if it is ever used.
            *_, lines, width = self.padded
            padding = (0, width - values.shape[-1], 0, lines - values.shape[-2])
            padded = torch.nn.functional.pad(values, padding, value=math.nan)
            values = padded.reshape(-1, 2, 16, width // 32, 2, 16).permute(0, 3, 1, 4, 2, 5)
        if self.size:
            data = values.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            chip.command(STORE, self.address, len(data), data.numpy().tobytes())

    def load(self, chip):
        if not self.size:
            return torch.empty(self.spec.shape, dtype=self.dtype)
        values = torch.frombuffer(bytearray(chip.fetch(self.address, self.size)), dtype=self.dtype)
        if self.spec.tiled:
            lines, width = self.spec.shape[-2:]
            faces = values.reshape(-1, self.padded[-1] // 32, 2, 2, 16, 16).permute(0, 2, 4, 1, 3, 5)
            values = faces.reshape(self.padded)[..., :lines, :width]
        return values.reshape(self.spec.shape)


class HostChips:
    can_capture = True

    def __init__(self, mesh):
        self.device, self.shards, self.cores = mesh, len(mesh.chips), mesh.cores

    def empty(self, spec):
        return HostTensor(self.device, spec)

    def send(self, parts, tiled=False):
        tensor = self.empty(
            TensorSpec(tuple(parts[0].shape), str(parts[0].dtype).removeprefix("torch."), tiled)
        )
        self.overwrite(tensor, parts)
        return tensor

    def overwrite(self, target, parts):
        for chip, part in zip(self.device.chips, itertools.cycle(parts)):
            target.store(chip, part)

    def fetch(self, tensor):
        parts = [tensor.load(chip) for chip in self.device.chips]
        if not tensor.spec.tiled:
            same = all(part.numpy().tobytes() == parts[0].numpy().tobytes() for part in parts)
            assert same, f"the chips hold different results: {parts}"
        return parts

    def spec_of(self, name, tensor):
        if not isinstance(tensor, HostTensor):
            raise InvalidParams(f"{name} must be the backend's tensor")
        return tensor.spec

    def readable(self, logits, empty):
        return logits

    def buffer(self, tensor):
        return Buffer(tensor.address, tensor.page_size) if tensor.size else Buffer()

    def is_allocated(self, tensor):
        return True

    def launch(self, kernel, arguments, state):
        data = struct.pack(f"<{len(arguments)}I", *arguments)
        name = "scan in 32 bits" if (kernel.name, kernel.logit_dtype) == ("scan", "float32") else kernel.name
        for chip in self.device.chips:
            chip.command(LAUNCH, KERNEL_NAMES.index(name), len(data), data)

    def gather(self, tensor, axis, into):
        self.device.exchanged.append(tensor.spec)
        self.overwrite(into, [torch.cat([tensor.load(chip) for chip in self.device.chips], axis)])

    def is_recording(self):
        return False

    def record(self, work, is_shared):
        return types.SimpleNamespace(replay=work, release=lambda: None)

    def close(self, owned):
        pass


class HostBackend(TTBackend):
    def _open_chips(self):
        return HostChips(self.config.device)


ENTRY = BackendEntry(
    name="tt_host",
    interface_version=1,
    probe=lambda device: DeviceInfo("the tt kernels, built for the host", "interpreter"),
    load=lambda: HostBackend,
)

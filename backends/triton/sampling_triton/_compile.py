"""Compiles the kernels, and launches their binaries directly.

Left alone, Triton compiles a kernel again whenever an integer argument is 1, is a multiple of 16 or needs 64
bits, whenever a pointer's alignment changes, and on AMD whenever a storage passes 2 GiB. Inside a tuple,
`do_not_specialize` cannot switch that off. A compilation takes many seconds and must not strike in the middle
of serving, so we write each signature ourselves: the compiler learns only what `Signature` holds.
"""

import functools
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from ._device import is_interpreted

Arguments = tuple[Any, ...]
"""A kernel's arguments, which are groups from `_kernels/arguments.py` and constants. A group may be None."""
Path = tuple[int, ...]
"""The number of an argument, and for a member of a group, its number in the group."""


class Address(int):
    """Stands for a tensor that every launch takes, since Triton would ask the driver about it each time."""

    tensor: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Any:
        """The interpreter needs the tensor itself."""
        if is_interpreted():
            return tensor
        address = cls(tensor.data_ptr())
        address.tensor = tensor
        return address


class Signature(NamedTuple):
    """All that the compiler is told about a launch's arguments."""

    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    multiples_of_16: tuple[Path, ...]


def signature_of(function: Any, arguments: Arguments) -> Signature:
    constants: list[tuple[Path, Any]] = []
    multiples_of_16: list[Path] = []

    def constant(path: Path, value: Any) -> str:
        constants.append((path, value))
        return "constexpr"

    def member_type(path: Path, value: Any, annotation: Any) -> str:
        if value is None:
            return constant(path, None)
        if isinstance(value, Address):
            value = value.tensor
        kind, *notes = annotation.__metadata__
        if "aligned" in notes and (value.data_ptr() if kind == "pointer" else value) % 16 == 0:
            multiples_of_16.append(path)
        return str(mangle_type(value) if kind == "pointer" else kind)

    types: list[Any] = []
    for number, (parameter, argument) in enumerate(zip(function.params, arguments, strict=True)):
        if parameter.is_constexpr or argument is None:
            types.append(constant((number,), argument))
        else:
            group = type(argument)
            members = enumerate(zip(argument, group.__annotations__.values(), strict=True))
            types.append(group._make(member_type((number, place), *member) for place, member in members))
    return Signature(tuple(types), tuple(constants), tuple(multiples_of_16))


class Kernel:
    """A kernel with its compiler options, for one sampler.

    Working out a signature costs more than a launch, so the caller names a *variant* instead: a cheap key
    that must differ wherever the signature does. tests/backends/triton/check_signatures.py checks that.
    """

    def __init__(self, function: Any, **options: Any) -> None:
        self.function = function
        self._is_interpreted = not isinstance(function, triton.JITFunction)
        # Fusing a multiplication with an addition would let two kernels round one logit differently.
        self._options = (*options.items(), ("enable_fp_fusion", False), ("debug", triton.knobs.runtime.debug))
        self._binaries: dict[Hashable, Any] = {}
        # Its key in Triton's disk cache depends on which kernels were keyed before it, so fix that order.
        getattr(function, "cache_key", None)

    def launch(
        self, variant: Hashable, grid: tuple[int, int, int], stream: int, arguments: Arguments
    ) -> None:
        if self._is_interpreted:
            self.function[grid](*arguments)
            return
        if variant not in self._binaries:
            compile_together(variant, [(self, arguments)])
        # This is `binary[grid](*arguments)` without the profiler's hooks, which take a third of its time.
        binary = self._binaries[variant]
        binary.run(*grid, stream, binary.function, binary.packed_metadata, None, None, None, *arguments)

    def needs_compiling(self, variant: Hashable) -> bool:
        return not self._is_interpreted and variant not in self._binaries


class _TakingTurns(ASTSource):  # type: ignore[misc]
    """Only the compiler's first stage is Python. Taking turns lets one kernel get past it early."""

    _turn = threading.Lock()

    def make_ir(self, *arguments: Any, **options: Any) -> Any:
        with self._turn:
            return super().make_ir(*arguments, **options)


def compile_together(variant: Hashable, launches: Sequence[tuple[Kernel, Arguments]]) -> None:
    """Compile a variant of several kernels side by side, for the current GPU. Put the slowest first."""
    # The current GPU is a property of this thread, so it is looked up here.
    driver = triton.runtime.driver.active
    gpu, target = driver.get_current_device(), driver.get_current_target()

    def binary_for(launch: tuple[Kernel, Arguments]) -> Any:
        kernel, arguments = launch
        return _binary(
            kernel.function, signature_of(kernel.function, arguments), kernel._options, target, gpu
        )

    with ThreadPoolExecutor() as threads:
        binaries = list(threads.map(binary_for, launches))
    for (kernel, _), binary in zip(launches, binaries, strict=True):
        kernel._binaries[variant] = binary


@functools.cache
def _binary(
    function: Any, signature: Signature, options: tuple[tuple[str, Any], ...], target: Any, gpu: int
) -> Any:
    """Samplers share binaries. One is loaded onto the GPU that first runs it, so each GPU has its own."""
    source = _TakingTurns(
        function,
        signature=dict(zip(function.arg_names, signature.types, strict=True)),
        constexprs=dict(signature.constants),
        attrs={path: [["tt.divisibility", 16]] for path in signature.multiples_of_16},
    )
    return triton.compile(source, target=target, options=dict(options))

"""Compiles the kernels, and launches their binaries directly.

Left alone, Triton compiles a kernel again whenever an integer argument is 1, is a multiple of 16 or needs 64
bits, whenever a pointer's alignment changes, and on AMD whenever a storage passes 2 GiB. Inside a tuple,
`do_not_specialize` cannot switch that off. A compilation takes many seconds and must not strike in the middle
of serving, so we write each signature ourselves: the compiler learns only what `Signature` holds.
"""

import functools
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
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

_COMPILERS = ThreadPoolExecutor(thread_name_prefix="sampling-core-compiler")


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
        # Fusing a multiplication with an addition would let two kernels round one logit differently. No loop
        # gains from stages, and the compiler would take seconds to find that out.
        fixed = {"enable_fp_fusion": False, "num_stages": 1, "debug": triton.knobs.runtime.debug}
        self._options = tuple((options | fixed).items())
        self._started: dict[Hashable, Future[Any]] = {}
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
            self.start_compiling(variant, arguments)
            self.wait_for_compiler()
        # This is `binary[grid](*arguments)` without the profiler's hooks, which take a third of its time.
        binary = self._binaries[variant]
        binary.run(*grid, stream, binary.function, binary.packed_metadata, None, None, None, *arguments)

    def needs_compiling(self, variant: Hashable) -> bool:
        return not (self._is_interpreted or variant in self._binaries or variant in self._started)

    def start_compiling(self, variant: Hashable, arguments: Arguments) -> None:
        """Compile for the current GPU in another thread."""
        if self.needs_compiling(variant):
            driver, signature = triton.runtime.driver.active, signature_of(self.function, arguments)
            gpu, target = driver.get_current_device(), driver.get_current_target()
            self._started[variant] = _compile(self.function, signature, self._options, target, gpu)

    def wait_for_compiler(self) -> None:
        for variant, compilation in list(self._started.items()):
            if compilation.exception() is not None:
                # The cause may pass, as a full disk does, so the next launch tries again.
                del self._started[variant]
                _compile.cache_clear()
            self._binaries[variant] = compilation.result()
            del self._started[variant]


class _TakingTurns(ASTSource):  # type: ignore[misc]
    """Only the compiler's first stage is Python. Taking turns lets one kernel get past it early."""

    _turn = threading.Lock()

    def make_ir(self, *arguments: Any, **options: Any) -> Any:
        with self._turn:
            return super().make_ir(*arguments, **options)


@functools.cache
def _compile(
    function: Any, signature: Signature, options: tuple[tuple[str, Any], ...], target: Any, gpu: int
) -> "Future[Any]":
    """Samplers share binaries. One is loaded onto the GPU that first runs it, so each GPU has its own."""
    source = _TakingTurns(
        function,
        signature=dict(zip(function.arg_names, signature.types, strict=True)),
        constexprs=dict(signature.constants),
        attrs={path: [["tt.divisibility", 16]] for path in signature.multiples_of_16},
    )
    return _COMPILERS.submit(triton.compile, source, target=target, options=dict(options))

"""Sampling inside SGLang: set `SAMPLING_CORE_BACKEND=auto` for its server (docs/sglang.md)."""

import functools

from .._switch import chosen_backend, ending_the_process_on_failure, require_version

__all__ = ["register"]

_VERSION = "1.0.1"


def register() -> None:
    """SGLang calls this in each of its processes. Without the variable it imports and changes nothing."""
    if not (backend := chosen_backend()):
        return
    with ending_the_process_on_failure():
        from sglang.version import __version__

        require_version("SGLang", __version__, _VERSION)
        from sglang.srt.arg_groups.choices import BUILT_IN_SAMPLING_BACKENDS
        from sglang.srt.layers.sampler import register_sampler_backend

        from ._sampler import CoreSampler

        # Some options overwrite --sampling-backend with a built-in name, so a name of our own would not hold.
        for name in BUILT_IN_SAMPLING_BACKENDS:
            register_sampler_backend(name, functools.partial(CoreSampler, backend))

"""Sampling inside vLLM: `SAMPLING_CORE_BACKEND=auto vllm serve MODEL` (docs/vllm.md)."""

import os

__all__ = ["register"]

_VERSION = "0.35.0"


def register() -> None:
    """vLLM calls this in each of its processes. Without the variable it imports and changes nothing."""
    backend = os.environ.get("SAMPLING_CORE_BACKEND", "").strip()
    if not backend:
        return
    import vllm

    from sampling_core import Unsupported

    # The plugin stands on vLLM's internals, which change with every release. A suffix names only the build.
    if vllm.__version__.partition("+")[0] != _VERSION:
        raise Unsupported(
            f"sampling-core's plugin is made for vLLM {_VERSION}, and this is vLLM {vllm.__version__}: "
            f"install vllm=={_VERSION}, or unset SAMPLING_CORE_BACKEND"
        )
    from ._hooks import install_hooks

    install_hooks(backend)

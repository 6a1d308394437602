"""Sampling inside vLLM: `SAMPLING_CORE_BACKEND=auto vllm serve MODEL` (docs/vllm.md)."""

from .._switch import chosen_backend, require_version

__all__ = ["register"]

_VERSION = "0.35.0"


def register() -> None:
    """vLLM calls this in each of its processes. Without the variable it imports and changes nothing."""
    if not (backend := chosen_backend()):
        return
    import vllm

    require_version("vLLM", vllm.__version__, _VERSION)
    from ._hooks import install_hooks

    install_hooks(backend)

"""Sampling inside TokenSpeed: set `SAMPLING_CORE_BACKEND=auto` for its server (docs/tokenspeed.md)."""

from .._switch import chosen_backend, ending_the_process_on_failure, require_version

__all__ = ["register"]

_VERSION = "0.1.1"


def register() -> None:
    """TokenSpeed calls this in each of its processes. Without the variable it imports and changes nothing."""
    if not chosen_backend():
        return
    with ending_the_process_on_failure():
        from tokenspeed.version import __version__

        require_version("TokenSpeed", __version__, _VERSION)
        from ._hooks import install_hooks

        install_hooks()

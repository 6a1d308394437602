"""Imports ttnn, once the settings that it reads as it loads are in place."""

from ._setup import set_defaults

set_defaults()

import ttnn  # noqa: E402

__all__ = ["cause_of", "ttnn"]


def cause_of(error: RuntimeError) -> str:
    """ttnn's message, without its source location and its backtrace."""
    return str(error).partition("backtrace:")[0].rpartition("info:")[2].strip()

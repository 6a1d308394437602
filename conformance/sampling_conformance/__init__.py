"""The executable specification, and the suite that `sampling-core conformance` runs against it."""

from ._mismatch import Mismatch
from ._shadow import ShadowedSampler

__all__ = ["Mismatch", "ShadowedSampler"]

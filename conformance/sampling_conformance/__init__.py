"""The executable specification, and the suite that `sampling-core conformance` runs against it."""

from .spec.mismatch import Mismatch
from .spec.shadow import ShadowedSampler

__all__ = ["Mismatch", "ShadowedSampler"]

"""Sampling inside tt-metal's models: call `install()` before a model is built (docs/tt-metal.md)."""

from ._generator import SamplingGenerator, TTSampling
from ._install import install
from ._params import SamplingParams, format_sampling_params
from ._state_1d import SamplingState1D

__all__ = [
    "SamplingGenerator",
    "SamplingParams",
    "SamplingState1D",
    "TTSampling",
    "format_sampling_params",
    "install",
]

"""Sampling inside Hugging Face transformers: `model.generate(custom_generate=custom_generate)`."""

from ._generate import custom_generate

__all__ = ["custom_generate"]

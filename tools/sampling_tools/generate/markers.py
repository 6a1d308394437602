"""The sampler's thinking markers, from the flags that give them as text."""

import argparse

from sampling_core import ThinkingMarkers

from ..terminal import CommandError
from ..values import shorten
from .model import LanguageModel
from .sampling_flags import USUAL_MARKERS

_FLAGS = ("--thinking-start", "--thinking-end")


def check_marker_flags(arguments: argparse.Namespace, has_budget: bool) -> None:
    """`has_budget` says whether any request has one."""
    texts = (arguments.thinking_start, arguments.thinking_end, arguments.thinking_forced_end)
    if not has_budget and any(texts):
        raise CommandError("the thinking markers do nothing without --thinking-token-budget")
    if has_budget and arguments.json_schema is not None:
        raise CommandError(
            "a thinking budget forces tokens that --json-schema forbids; give only one of them"
        )
    end, forced_end = arguments.thinking_end or USUAL_MARKERS[1], arguments.thinking_forced_end
    if forced_end and not forced_end.endswith(end):
        raise CommandError(f"--thinking-forced-end must end with {shorten(end)}, got {shorten(forced_end)}")


def read_markers(arguments: argparse.Namespace, model: LanguageModel) -> ThinkingMarkers:
    given = (arguments.thinking_start, arguments.thinking_end)
    texts = [text or usual for text, usual in zip(given, USUAL_MARKERS, strict=True)]
    start, end = (model.encode(flag, text) for flag, text in zip(_FLAGS, texts, strict=True))
    # A model that has no token of its own for a usual marker most likely never writes it.
    if any(text is None and len(tokens) > 1 for text, tokens in zip(given, (start, end), strict=True)):
        raise CommandError(
            f"a thinking budget needs {' and '.join(_FLAGS)}, since {model.name} has no tokens "
            f"{' and '.join(USUAL_MARKERS)}"
        )
    # Tokenized as one text, the phrase could merge with the first token of the end.
    phrase = (arguments.thinking_forced_end or "").removesuffix(texts[1])
    forced_end = model.encode("--thinking-forced-end", phrase) + end
    for flag, tokens in zip((*_FLAGS, "--thinking-forced-end"), (start, end, forced_end), strict=True):
        if not 1 <= len(tokens) <= ThinkingMarkers.max_length:
            raise CommandError(
                f"{flag} comes to {len(tokens)} tokens, and may have 1 to {ThinkingMarkers.max_length}"
            )
    return ThinkingMarkers(start, end, forced_end)

"""Opens the objects in which engines nest their sampling options."""

from collections.abc import Container, Mapping
from typing import Any

from .._errors import InvalidParams, invalid

# A later group wins over an earlier one, and both over the object that holds them. OpenAI's client merges
# extra_body into that object. The others are vLLM's and SGLang's, a batch line's, Ollama's and TGI's.
_GROUPS = (("extra_body",), ("sampling_params", "body", "options", "parameters"))
ENVELOPES = tuple(key for group in _GROUPS for key in group)

# These are also plain words, so a value that is no object is about something else.
_PLAIN_WORDS = ("body", "options", "parameters")

MAX_ENVELOPES = 8

Layer = tuple[str, dict[Any, Any]]
"""The path to an object, such as "body.extra_body.", and its keys that are neither null nor overridden."""


def open_envelopes(body: object, fields: Container[str]) -> list[Layer]:
    """The body and every envelope in it. A key in `fields` is no envelope.

    Two layers share a key only if they lie side by side, so that neither wins.
    """
    opened = 0

    def layers_of(path: str, content: object) -> list[Layer]:
        nonlocal opened
        name = path.removesuffix(".") or "a request body"
        if not isinstance(content, Mapping):
            raise invalid(name, content, "a mapping (a JSON object)")
        if opened > MAX_ENVELOPES:  # This also ends a body that contains itself.
            raise InvalidParams(f"a request body may hold {MAX_ENVELOPES} envelopes, and {name} is one more")
        opened += 1
        own = {key: value for key, value in content.items() if value is not None}
        layers = [(path, own)]
        for group in _GROUPS:
            keys = [key for key in group if key in own and key not in fields and _is_envelope(key, own[key])]
            inner = [layer for key in keys for layer in layers_of(f"{path}{key}.", own[key])]
            overridden = {key for _, winners in inner for key in winners if key not in ENVELOPES}
            for _, losers in layers:
                for key in overridden & losers.keys():
                    del losers[key]
            layers += inner
        return layers

    return layers_of("", body)


def _is_envelope(key: str, value: object) -> bool:
    # JSON that was left as text counts, so that it is refused and its options are not lost.
    is_json_text = isinstance(value, str) and value.lstrip().startswith('{"')
    return key not in _PLAIN_WORDS or isinstance(value, Mapping) or is_json_text

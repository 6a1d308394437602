"""One request as the user wrote it, checked as far as it can be before the model is loaded."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sampling_core import (
    REQUEST_BODY_KEYS,
    BackendConfig,
    InvalidParams,
    SamplingError,
    SamplingParams,
    Unsupported,
)

from ..values import integer, invalid
from .request_file import Place
from .request_keys import EXTENDED_FIELDS, engine_hints, honoured_keys, replaced_flags
from .sampling_flags import flag_of

MAX_CHOICES = 1024

# Finds the names of options in an error message: its first word, and any word with an underscore. Elsewhere
# a name such as "stop" could be a plain word.
_OPTION_NAME = re.compile(r"^\w+|(?<= )\w+_\w+")
_ROLES = ("system", "developer", "user", "assistant")

Chat = list[dict[str, str]]
Prompt = str | tuple[int, ...] | Chat


@dataclass(frozen=True, kw_only=True)
class Order:
    place: Place | None
    """None for a prompt on the command line."""
    id: str | int | None
    prompt: Prompt
    choices: int
    max_tokens: int
    stop_texts: tuple[str, ...]
    stop_ids: tuple[int, ...]
    """The request's own, without the model's end tokens."""
    ignore_eos: bool
    sampling: Mapping[str, Any]
    """The body for `SamplingParams.from_dict`. Its bad words and breakers may still be text."""
    given_as: Mapping[str, str]
    """The key or the flag from which each option came."""

    def provisional_params(self) -> SamplingParams:
        """Token 0 stands in for the model's tokens, so that mistakes show before a long download."""
        return self.params([0], lambda word: [[0]])

    def params(
        self,
        end_tokens: Sequence[int],
        spellings: Callable[[str], Sequence[Sequence[int]]],
        context_length: int = BackendConfig.max_history_window,
        token_texts: Callable[[], Sequence[str]] | None = None,
    ) -> SamplingParams:
        """The sampling parameters, given a model's end tokens and its ways to spell a bad word.

        Without `token_texts`, which takes a while, breakers that are text are left out.
        """
        body = {**self.sampling, "stop_token_ids": [*self.stop_ids, *end_tokens]}
        for key in ("bad_words", "bad_words_ids"):
            if isinstance(body.get(key), list):
                body[key] = [
                    tokens
                    for word in body[key]
                    if word != ""
                    for tokens in (spellings(_nonblank_text(key, word)) if isinstance(word, str) else [word])
                ]
        breakers = [key for key in body if key.endswith("dry_sequence_breakers")]
        texts = token_texts() if breakers and token_texts else None
        if texts is None:
            body |= dict.fromkeys(breakers)
        return SamplingParams.from_dict(body, context_length=context_length, token_texts=texts)


def read_order(request: object, flags: Mapping[str, Any], model: str, place: Place | None) -> Order:
    """Check one request. Any option that it leaves out is taken from `flags`."""
    own, key_used = honoured_keys(request)
    replaced = replaced_flags(own)
    extended = {EXTENDED_FIELDS[key]: key for key in own if key in EXTENDED_FIELDS}
    defaults = {name: value for name, value in flags.items() if name not in replaced}
    given_as = extended | {name: flag_of(name) for name in defaults} | replaced | key_used
    with named_as_given(given_as):
        return _order(defaults | own, engine_hints(request), given_as, model, place)


@contextlib.contextmanager
def named_as_given(given_as: Mapping[str, str]) -> Iterator[None]:
    """Make an error call each option by the key or the flag that the user wrote."""
    try:
        yield
    except SamplingError as error:
        rule, got, value = str(error).partition(", got ")
        rule = _OPTION_NAME.sub(lambda name: given_as.get(name[0], name[0]), rule)
        raise type(error)(rule + got + value) from None


def _order(
    keys: Mapping[str, Any],
    hints: Mapping[str, Any],
    given_as: Mapping[str, str],
    model: str,
    place: Place | None,
) -> Order:
    if keys.get("model", model) != model:
        raise Unsupported(f"model is {keys['model']!r}, but {model!r} would run: remove it, or pass --model")
    if type(keys.get("id", "")) not in (str, int):
        raise invalid("id", keys["id"], "a string or an integer")
    if not isinstance(keys.get("ignore_eos", False), bool):
        raise invalid("ignore_eos", keys["ignore_eos"], "true or false")
    stops = SamplingParams.from_dict(
        {key: keys.get(key) for key in ("stop_token_ids", "eos_token_id", "end_id")}
    )
    order = Order(
        place=place,
        id=keys.get("id"),
        prompt=_prompt(keys.get("prompt"), keys.get("messages")),
        choices=integer("n", keys.get("n", 1), 1, MAX_CHOICES),
        max_tokens=integer("max_tokens", keys["max_tokens"], 1),
        stop_texts=_stop_texts(keys.get("stop", [])),
        stop_ids=tuple(stops.stop_token_ids or ()),
        ignore_eos=keys.get("ignore_eos", False),
        # from_dict compares best_of with n.
        sampling={key: value for key, value in keys.items() if key in REQUEST_BODY_KEYS or key == "n"}
        | dict(hints),
        given_as=given_as,
    )
    min_tokens = order.provisional_params().min_tokens
    if min_tokens > order.max_tokens:
        raise InvalidParams(f"min_tokens is {min_tokens}, which is more than max_tokens, {order.max_tokens}")
    return order


def checked_text(field: str, value: object) -> str:
    """Refuse anything but a string that a tokenizer can take, which rules out lone surrogates."""
    if not isinstance(value, str):
        raise invalid(field, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidParams(f"{field} is not valid Unicode at character {error.start + 1}") from None
    return value


def _nonblank_text(field: str, value: object) -> str:
    text = checked_text(field, value)
    if not text.strip():
        raise invalid(field, value, "text that is not blank")
    return text


def _prompt(prompt: object, messages: object) -> Prompt:
    if (prompt is None) == (messages is None):
        raise InvalidParams("a request needs prompt or messages" + ("" if prompt is None else ", not both"))
    if messages is not None:
        if not isinstance(messages, list) or not messages:
            raise invalid("messages", messages, 'a list such as [{"role": "user", "content": "Hello"}]')
        return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
    if isinstance(prompt, str):
        return _nonblank_text("prompt", prompt)
    if not isinstance(prompt, list) or not prompt or isinstance(prompt[0], str | list | dict):
        raise invalid("prompt", prompt, "one string, or a list of token ids")
    return tuple(integer(f"prompt[{index}]", token, 0, 2**31 - 1) for index, token in enumerate(prompt))


def _message(field: str, message: object) -> dict[str, str]:
    if not isinstance(message, dict):
        raise invalid(field, message, "an object with role and content")
    for key, value in message.items():
        if key not in ("role", "content") and value not in (None, []):
            raise Unsupported(f"{field} has {key!r}, and a message can have only 'role' and 'content'")
    role = message.get("role")
    if role not in _ROLES:
        raise invalid(f"{field}.role", role, "one of " + ", ".join(map(repr, _ROLES)))
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_text_part(f"{field}.content[{i}]", part) for i, part in enumerate(content))
    # Chat templates know OpenAI's developer role by its older name.
    role = "system" if role == "developer" else role
    return {"role": role, "content": checked_text(f"{field}.content", content)}


def _text_part(field: str, part: object) -> str:
    if not isinstance(part, dict) or part.get("type") != "text":
        raise invalid(field, part, 'a part of type "text"')
    return checked_text(f"{field}.text", part.get("text"))


def _stop_texts(stop: object) -> tuple[str, ...]:
    texts = [stop] if isinstance(stop, str) else stop
    if not isinstance(texts, list) or not all(isinstance(text, str) and text for text in texts):
        raise invalid("stop", stop, "a non-empty string, or a list of them")
    return tuple(texts)

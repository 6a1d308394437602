"""Turns tokens into text as they come, releasing only what later tokens cannot change."""

from collections.abc import Callable, Mapping, Sequence

_UNFINISHED = "\ufffd"
_MOST_TOKENS = 8
"""A character has at most four bytes, so this many tokens are ample to decide one."""


class TextStream:
    """Holds back the first bytes of a character, and text that may be the start of a stop text."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        stop_texts: Sequence[str],
        textless: Mapping[int, str] | None = None,
    ) -> None:
        """`textless` has the name of each token that `decode` leaves out, since a stop text may name one."""
        self._decode = decode
        self._stop_texts = stop_texts
        self._textless = textless or {}
        # Some tokenizers drop the space that a text starts with, so tokens are decoded after earlier ones.
        tails = (list(prompt[-length:]) for length in range(1, _MOST_TOKENS + 1))
        self._context = next((tail for tail in tails if _is_whole(decode(tail))), [])
        self._context_length = len(decode(self._context))
        self._undecoded: list[int] = []
        self._held = ""
        self._held_output: list[str] = []
        """What each held character adds to the text: itself, or nothing if it spells a special token."""
        self.stopped = False
        """Whether a stop text came. It is left out of the text, with all that follows it."""

    def push(self, token: int, may_stop: bool) -> str:
        """The text that is certain once `token` has come."""
        if token in self._textless:
            spelling = self._textless[token]
            is_awaited = any(spelling in stop for stop in self._stop_texts)
            return self._release(spelling, may_stop, is_shown=False) if is_awaited else ""
        self._undecoded.append(token)
        text = self._new_text()
        is_unfinished = text.endswith(_UNFINISHED)
        if (is_unfinished or not text) and len(self._undecoded) < _MOST_TOKENS:
            return ""
        # In a long run of broken characters, only the last can still be completed.
        self._context, self._undecoded = self._undecoded, []
        self._context_length = len(self._decode(self._context)) - is_unfinished
        return self._release(text.removesuffix(_UNFINISHED), may_stop)

    def finish(self, may_stop: bool) -> str:
        """The rest of the text, when no token follows."""
        return "" if self.stopped else self._release(self._new_text(), may_stop) + "".join(self._held_output)

    def _new_text(self) -> str:
        return self._decode(self._context + self._undecoded)[self._context_length :]

    def _release(self, new_text: str, may_stop: bool, is_shown: bool = True) -> str:
        """Add `new_text` to the held text, and return the part that cannot belong to a stop text."""
        text = self._held + new_text
        output = self._held_output + [character if is_shown else "" for character in new_text]
        found = [text.index(stop) for stop in self._stop_texts if may_stop and stop in text]
        if found:
            self.stopped, self._held, self._held_output = True, "", []
            return "".join(output[: min(found)])
        certain = min((_start_of_partial_stop(stop, text) for stop in self._stop_texts), default=len(text))
        self._held, self._held_output = text[certain:], output[certain:]
        return "".join(output[:certain])


def _start_of_partial_stop(stop: str, text: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` starts, or else `len(text)`."""
    places = range(max(0, len(text) - len(stop) + 1), len(text) + 1)
    return next(place for place in places if stop.startswith(text[place:]))


def _is_whole(text: str) -> bool:
    return bool(text) and _UNFINISHED not in text

"""Turns tokens into text as they come, releasing only what later tokens cannot change."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"
_MOST_CONTEXT = 8


class TextStream:
    """Holds back the first bytes of a character, and text that may be the start of a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop_texts: Sequence[str]
    ) -> None:
        self._decode = decode
        self._stop_texts = stop_texts
        # Some tokenizers drop the space that a text starts with, so tokens are decoded after earlier ones.
        tails = (list(prompt[-length:]) for length in range(1, _MOST_CONTEXT + 1))
        self._context = next((tail for tail in tails if _is_whole(decode(tail))), [])
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False
        """Whether a stop string came. It is left out of the text, with all that follows it."""

    def push(self, token: int, may_stop: bool) -> str:
        """The text that is certain once `token` has come."""
        self._undecoded.append(token)
        text = self._new_text()
        if text.endswith(_UNFINISHED):
            return ""
        if text:
            self._context, self._undecoded = self._undecoded, []
        return self._release(text, may_stop)

    def finish(self, may_stop: bool) -> str:
        """The rest of the text, when no token follows."""
        return "" if self.stopped else self._release(self._new_text(), may_stop) + self._held

    def _new_text(self) -> str:
        return self._decode(self._context + self._undecoded)[len(self._decode(self._context)) :]

    def _release(self, new_text: str, may_stop: bool) -> str:
        text = self._held + new_text
        found = [text.index(stop) for stop in self._stop_texts if may_stop and stop in text]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        begun = [
            length
            for stop in self._stop_texts
            for length in range(1, min(len(stop), len(text) + 1))
            if text.endswith(stop[:length])
        ]
        certain = len(text) - max(begun, default=0)
        self._held = text[certain:]
        return text[:certain]


def _is_whole(text: str) -> bool:
    return bool(text) and _UNFINISHED not in text

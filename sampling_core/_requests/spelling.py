"""Tells a misspelt sampling option from a key that has nothing to do with sampling."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from .._errors import InvalidParams, closest, shorten

MAX_LOOK_ALIKES = 10_000
"""How many unknown keys of one body may begin or end like an option. Only those cost a comparison."""

_SHORT_FORMS = {
    "temp": "temperature",
    "reppenalty": "repetition_penalty",
    "freqpenalty": "frequency_penalty",
    "prespenalty": "presence_penalty",
    "stopids": "stop_token_ids",
    "stoptokenid": "stop_token_ids",
    "allowedtokenid": "allowed_token_ids",
    "badtokenid": "bad_token_ids",
}

# Close to an option, but meant as they stand: limits, special tokens, other factors and plain words.
_UNRELATED = re.compile(
    r"max.*|(?!eos).*tokenid|(bos|pad|eo[^s])tokenids|(eos|stop)tokens?|speed|see[kn]|send|min|[^d].*multiplier"
)


class Speller:
    """Finds the option that a key is a slip of the keyboard for."""

    def __init__(self, options: Sequence[str], rare: Iterable[str]) -> None:
        """A key is taken for one of `rare` only if it differs in no more than case and punctuation."""
        # Of two options with the same letters, the earlier one is suggested.
        self._options = {_letters(option): option for option in reversed([*options, *rare])}
        # A slip leaves one end of a word alone and hardly changes its length. Looking candidates up by
        # these spares most keys any comparison. A short name is soon another word, so only the commonest
        # ones are candidates.
        self._candidates: dict[tuple[int, str], list[str]] = defaultdict(list)
        for word in map(_letters, options):
            slack = 2 if len(word) >= 8 else 1
            if slack == 2 or word in ("topk", "topp", "minp", "seed"):
                for end, most in zip(_ends(word), (slack, slack, 1), strict=True):
                    for length in range(len(word) - most, len(word) + most + 1):
                        self._candidates[length, end].append(word)

    def checker(self) -> Callable[[str, str], None]:
        """A function that takes the path and name of each unknown key of one body, and refuses a slip."""
        look_alikes = 0

        def check(path: str, key: str) -> None:
            nonlocal look_alikes
            word = _letters(key)
            meant = _SHORT_FORMS.get(word) or self._options.get(word)
            near = [each for end in _ends(word) for each in self._candidates.get((len(word), end), ())]
            if near and not meant and not _UNRELATED.fullmatch(word):
                look_alikes += 1
                if look_alikes > MAX_LOOK_ALIKES:
                    raise InvalidParams(
                        f"a request body may hold {MAX_LOOK_ALIKES:,} unknown keys that resemble sampling "
                        f"options, and {shorten(path + key)} is one more: move them under 'metadata'"
                    )
                # This allows one wrong letter in a short name, and two in a long one.
                cutoff = 0.75 if len(word) < 6 else max(0.81, 1 - 2.1 / len(word))
                match = closest(word, set(near), cutoff)
                meant = match and self._options[match]
            # Engines mark their internal copies of options with an underscore.
            if meant and not key.startswith("_"):
                raise InvalidParams(f"unknown parameter {shorten(path + key)}; did you mean {meant!r}?")

        return check


def _letters(name: str) -> str:
    """The same for top_p, top-p and topP."""
    return name.lower().replace("_", "").replace("-", "").replace(" ", "").strip()


def _ends(word: str) -> tuple[str, str, str]:
    return f"{word[:2]}*", f"{word[:1]}*{word[-1:]}", f"*{word[-5:]}"

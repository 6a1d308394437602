"""Tells a misspelt sampling option from a key that has nothing to do with sampling."""

import re
from collections.abc import Sequence

_SHORT_FORMS = {
    "temp": "temperature",
    "reppenalty": "repetition_penalty",
    "freqpenalty": "frequency_penalty",
    "prespenalty": "presence_penalty",
    "stopids": "stop_token_ids",
    "stoptokenid": "stop_token_ids",
    "allowedtokenid": "allowed_token_ids",
    "randomseed": "seed",
    "samplingseed": "seed",
}

# Within a slip or two of an option, but meant as they stand: limits, special tokens and plain words.
_UNRELATED = re.compile(
    r"max.*|(?!eos).*tokenid|(bos|eo[^s])tokenids|(eos|stop)tokens?|speed|see[kn]|send|min"
)


def intended_option(key: str, options: Sequence[str]) -> str | None:
    """The option that `key` is a slip of the keyboard for, if any."""
    word = _letters(key)
    if word in _SHORT_FORMS:
        return _SHORT_FORMS[word]
    if key.startswith("_") or _UNRELATED.fullmatch(word):
        return None
    matches = []
    for option in options:
        target = _letters(option)
        # A slip seldom hits the first letter, and a short name is soon another word.
        allowed = (word[:1] == target[0]) + (len(target) >= 8)
        if abs(len(word) - len(target)) <= allowed and (slips := _slips(word, target)) <= allowed:
            matches.append((slips, option))
    return min(matches)[1] if matches else None


def _letters(name: str) -> str:
    """The same for top_p, top-p and topP."""
    return re.sub(r"[-_\s]", "", name.lower())


def _slips(word: str, target: str) -> int:
    """How many letters must be added, dropped, changed or swapped with a neighbour."""
    table = [[i + j for j in range(len(target) + 1)] for i in range(len(word) + 1)]
    for i, typed in enumerate(word, 1):
        for j, meant in enumerate(target, 1):
            fewest = min(table[i - 1][j] + 1, table[i][j - 1] + 1, table[i - 1][j - 1] + (typed != meant))
            if i > 1 and j > 1 and (typed, meant) == (target[j - 2], word[i - 2]):
                fewest = min(fewest, table[i - 2][j - 2] + 1)
            table[i][j] = fewest
    return table[-1][-1]

"""Seeds that give a token a chosen hash (4.3), so that one draw shows what would take millions."""

from ..spec.mismatch import require_equal
from ..spec.noise import token_hash

_WORD = 2**32
EMPTY_HISTORY_POSITION = _WORD - 1


def seed_favouring(token: int, position: int = EMPTY_HISTORY_POSITION) -> int:
    """Gives `token` the highest noise, 22.9: it wins if it is kept and is not far below the best."""
    return seed_with_hash(0, token, position)


def seed_with_hash(wanted: int, token: int, position: int = EMPTY_HISTORY_POSITION) -> int:
    """Runs MurmurHash3 backwards to the seed's low word. The high word is 0."""
    state = _divide(wanted ^ wanted >> 16, 0xC2B2AE35)
    state = _divide(state ^ state >> 13 ^ state >> 26, 0x85EBCA6B)
    state ^= state >> 16 ^ 16
    for word in (token, position % _WORD, 0):
        state = _before_round(state) ^ (_rotate_left(word * 0xCC9E2D51 % _WORD, 15) * 0x1B873593 % _WORD)
    seed = _divide(_rotate_left(_divide(_before_round(state), 0x1B873593), 32 - 15), 0xCC9E2D51)
    require_equal("4.3", "hash of a solved seed", int(token_hash(seed, position % _WORD, token)[0]), wanted)
    return seed


def _before_round(state: int) -> int:
    return _rotate_left(_divide(state - 0xE6546B64, 5), 32 - 13)


def _divide(word: int, odd_factor: int) -> int:
    return word * pow(odd_factor, -1, _WORD) % _WORD


def _rotate_left(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) % _WORD

"""Clause 4.3: Gumbel noise from MurmurHash3_x86_32.

Words are int32, since torch has little uint32 arithmetic. Sums and products wrap to the same bits.
A Python integer can stand for a word too: it does not wrap, but its higher bits never reach the low 32.
"""

import functools
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

Word = TypeVar("Word", int, Tensor)


def gumbel_noise(seeds: Sequence[int], positions: Sequence[int], ids: Tensor) -> Tensor:
    """float32 `[rows, width]`, from each row's seed and position and int32 ids (`[rows or 1, width]`)."""
    return gumbel(hashes_of(seeds, positions, ids))


def uniform(seeds: Sequence[int], positions: Sequence[int], ids: Tensor) -> Tensor:
    """The u from which that noise is made."""
    unsigned = hashes_of(seeds, positions, ids).long() & 0xFFFFFFFF
    return unsigned.float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)


def hashes_of(seeds: Sequence[int], positions: Sequence[int], ids: Tensor) -> Tensor:
    """The hash, with seed 0, of four words: the seed's halves, the position and the id."""
    # The first three are the same for all of a row's tokens, so the host takes them in, once for each row.
    starts = [
        [_signed(functools.reduce(_take_in, (seed, seed >> 32, position), 0))]
        for seed, position in zip(seeds, positions, strict=True)
    ]
    state = _take_in(ids.new_tensor(starts), ids)
    state ^= 16  # The length in bytes.
    state ^= _shift_right(state, 16)
    state *= _signed(0x85EBCA6B)
    state ^= _shift_right(state, 13)
    state *= _signed(0xC2B2AE35)
    state ^= _shift_right(state, 16)
    return state


def gumbel(hashes: Tensor) -> Tensor:
    """`-log(-log(1 - u))`, with full relative precision both where u is small and where 1 - u is."""
    # The hashes are signed, so this is u below one half, and u - 1 from there on.
    signed = hashes.float().add_(0.5).mul_(2.0**-32)
    whole = signed.ceil()
    one_minus_u = whole - signed
    # That difference is rounded where u is small. The excess is exact, and the logarithm's first derivative
    # takes it out again. log1p would do the same, but takes ten times as long as log on a CPU.
    excess = (one_minus_u - whole).add_(signed)
    one_minus_u.clamp_(min=2.0**-24)
    return excess.div_(one_minus_u).sub_(one_minus_u.log_()).log_().neg_()


def _take_in(state: Word, word: Word) -> Word:
    scrambled = _rotate_left(word * _signed(0xCC9E2D51), 15) * 0x1B873593
    return _rotate_left(state ^ scrambled, 13) * 5 + _signed(0xE6546B64)


def _signed(number: int) -> int:
    """The int32 that has the low 32 bits of `number`."""
    return (number + 2**31) % 2**32 - 2**31


def _shift_right(word: Word, bits: int) -> Word:
    """A logical shift: the mask clears the copies of the sign bit."""
    return (word >> bits) & ((1 << 32 - bits) - 1)


def _rotate_left(word: Word, bits: int) -> Word:
    return _shift_right(word, 32 - bits) | (word << bits)

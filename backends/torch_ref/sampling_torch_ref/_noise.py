"""Clause 4.3: Gumbel noise from MurmurHash3_x86_32.

Words are int32, since torch has little uint32 arithmetic. Sums and products wrap to the same bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def gumbel_noise(seeds: Sequence[int], positions: Tensor, ids: Tensor) -> Tensor:
    """float32 `[rows, width]`, from each row's seed and position and int32 ids (`[rows or 1, width]`)."""
    return gumbel(_hashes(seeds, positions, ids))


def uniform(seeds: Sequence[int], positions: Tensor, ids: Tensor) -> Tensor:
    """The u from which that noise is made."""
    unsigned = _hashes(seeds, positions, ids).long() & 0xFFFFFFFF
    return unsigned.float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)


def _hashes(seeds: Sequence[int], positions: Tensor, ids: Tensor) -> Tensor:
    halves = [[_signed(seed), _signed(seed >> 32)] for seed in seeds]
    low, high = torch.tensor(halves, dtype=torch.int32, device=ids.device).chunk(2, dim=1)
    return murmur3([low, high, positions.int()[:, None], ids])


def murmur3(words: Sequence[Tensor]) -> Tensor:
    """The hash, with seed 0, of little-endian words that broadcast against each other."""
    state = torch.zeros_like(words[0])
    for word in words:
        scrambled = _rotate_left(word * _signed(0xCC9E2D51), 15).mul_(0x1B873593)
        state = _rotate_left(state ^ scrambled, 13).mul_(5).add_(_signed(0xE6546B64))
    state ^= 4 * len(words)
    state ^= _shift_right(state, 16)
    state *= _signed(0x85EBCA6B)
    state ^= _shift_right(state, 13)
    state *= _signed(0xC2B2AE35)
    state ^= _shift_right(state, 16)
    return state


def gumbel(hashes: Tensor) -> Tensor:
    """`-log(-log(1 - u))`, with full relative precision both where u is small and where 1 - u is."""
    # The hashes are signed, so (hash + 0.5) / 2^32 is u below one half, and u - 1 from there on. Negated,
    # it is -u, which suits log1p, or 1 - u, which suits log. So no subtraction loses precision.
    negated = hashes.float().add_(0.5).mul_(-(2.0**-32))
    log_one_minus_u = torch.where(hashes >= 0, negated.log1p(), negated.clamp(min=2.0**-24).log_())
    return log_one_minus_u.neg_().log_().neg_()


def _signed(number: int) -> int:
    """The int32 that has the low 32 bits of `number`."""
    return (number + 2**31) % 2**32 - 2**31


def _shift_right(words: Tensor, bits: int) -> Tensor:
    """A logical shift: the mask clears the copies of the sign bit."""
    return (words >> bits).bitwise_and_(2 ** (32 - bits) - 1)


def _rotate_left(words: Tensor, bits: int) -> Tensor:
    return _shift_right(words, 32 - bits).bitwise_or_(words << bits)

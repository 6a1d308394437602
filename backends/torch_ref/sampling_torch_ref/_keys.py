"""A token's key is an int64 with its logit above its reversed id. The greater key ranks first (section 3)."""

import torch
from torch import Tensor

_LAST_ID = 2**31 - 1


def keys_of(logits: Tensor, ids: Tensor) -> Tensor:
    """`ids` are int64."""
    order = _reverse_negatives((logits + 0.0).view(torch.int32))  # Adding 0 turns -0.0 into 0.0.
    return torch.add(_LAST_ID - ids, order, alpha=2**32)


def logits_of(keys: Tensor) -> Tensor:
    return _reverse_negatives((keys >> 32).int()).view(torch.float32)


def ids_of(keys: Tensor) -> Tensor:
    return _LAST_ID - (keys & _LAST_ID)


def _reverse_negatives(bits: Tensor) -> Tensor:
    """This makes a float's bits compare as the float does, and it undoes itself."""
    return bits ^ ((bits >> 31) & _LAST_ID)

"""TokenSpeed's `enable_nan_detection`, without the wait for the device that keeps its own out of graphs."""

import torch
from tokenspeed.runtime.utils import crash_on_warnings, get_colorful_logger
from torch import Tensor

from sampling_core import Status

logger = get_colorful_logger(__name__)


class NanWatch:
    """Counts on the device, and reports a step or two later, when the count has reached the host."""

    def __init__(self, device: torch.device) -> None:
        self._count = torch.zeros((), dtype=torch.int64, device=device)
        self._on_host = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._reported = 0

    def count(self, status: Tensor) -> None:
        # A row of nothing but NaN is EMPTY.
        self._count += ((status == Status.NAN) | (status == Status.EMPTY)).sum()

    def report(self) -> None:
        """Call this outside any graph."""
        self._on_host.copy_(self._count, non_blocking=True)
        if (count := int(self._on_host)) == self._reported:
            return
        message = f"NaN in the logits, or no token left to sample, in {count - self._reported} rows."
        self._reported = count
        logger.warning(message)
        if crash_on_warnings():
            raise ValueError(message)

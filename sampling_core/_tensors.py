"""Checks the shapes and types of a caller's tensors, without reading them."""

from collections.abc import Callable

from ._errors import CapacityError, InvalidParams
from ._offer import Offer
from ._plan import BackendConfig

_LOGIT_DTYPES = ("bfloat16", "float16", "float32")
_TOKEN_DTYPES = ("int32", "int64", "uint32")


class TensorChecks:
    def __init__(
        self,
        offer: Offer,
        config: BackendConfig,
        describe: Callable[[str, object], tuple[tuple[int, ...], str]],
    ) -> None:
        self._offer, self._offered = offer, offer.capabilities
        self._config, self._describe = config, describe

    def logits(self, name: str, tensor: object, declared_rows: int, axes: int = 2) -> tuple[int, ...]:
        """Check `[rows, width]` or `[rows, n + 1, width]`, and return the shape less its width."""
        shape, dtype = self._describe(name, tensor)
        # Section 2's result is float32 on every backend, whatever logits it takes.
        if dtype not in self._offered.logit_dtypes and (name, dtype) != ("adjusted", "float32"):
            taken = ", ".join(self._offered.logit_dtypes)
            if dtype in _LOGIT_DTYPES:
                self._offer.refuse(f"{dtype} {name}, only {taken}")
            raise InvalidParams(f"{name} must be one of {taken}, got {dtype}")
        if len(shape) != axes or 0 in shape[1:-1]:
            layout = "[rows, width]" if axes == 2 else "[rows, drafts + 1, width]"
            raise InvalidParams(f"{name} must be {layout}, got shape {list(shape)}")
        if shape[-1] < self._config.vocab_size:
            raise InvalidParams(
                f"{name} has {shape[-1]} columns, but vocab_size is {self._config.vocab_size}"
            )
        if shape[0] < declared_rows:
            raise InvalidParams(f"{name} has {shape[0]} rows, but prepare_step declared {declared_rows}")
        self._offer.check_rows(shape[0])
        return shape[:-1]

    def bitmask(self, tensor: object, leading: tuple[int, ...]) -> None:
        if tensor is None:
            return
        if not self._offered.bitmask:
            self._offer.refuse("a bitmask")
        shape, dtype = self._describe("bitmask", tensor)
        if dtype != "int32":
            raise InvalidParams(f"bitmask must be int32, with 32 tokens to a word, got {dtype}")
        if shape[:-1] != leading:
            expected = ", ".join(map(str, leading))
            raise InvalidParams(f"bitmask must be [{expected}, words] for these logits, got {list(shape)}")

    def exact_tokens(self, name: str, tensor: object, expected: tuple[int, ...]) -> None:
        shape = self._token_shape(name, tensor)
        if shape != expected:
            raise InvalidParams(f"{name} must be {list(expected)} for these logits, got {list(shape)}")

    def appended_tokens(self, name: str, tensor: object, declared_rows: int) -> tuple[int, ...]:
        shape = self._token_shape(name, tensor)
        if len(shape) not in (1, 2):
            raise InvalidParams(f"{name} must be [rows] or [rows, m], got shape {list(shape)}")
        if shape[0] < declared_rows:
            raise InvalidParams(f"{name} has {shape[0]} rows, but prepare_step declared {declared_rows}")
        return shape

    def pending(self, tensor: object, declared_rows: int) -> None:
        shape = self.appended_tokens("pending", tensor, declared_rows)
        if len(shape) == 2 and shape[1] > self._config.max_pending:
            raise CapacityError(
                f"pending has {shape[1]} tokens a row, and the fixed limit is {self._config.max_pending}"
            )

    def _token_shape(self, name: str, tensor: object) -> tuple[int, ...]:
        shape, dtype = self._describe(name, tensor)
        if dtype not in _TOKEN_DTYPES:
            raise InvalidParams(f"{name} must hold token ids as int32 or int64, got {dtype}")
        return shape

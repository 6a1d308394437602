"""Checks the shapes and types of a caller's tensors, without reading them."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from ._drafts import DraftProbs
from ._errors import CapacityError, InvalidParams
from ._offer import Offer
from ._plan import BackendConfig
from ._requests import checks
from ._row_params import RowParams

_LOGIT_DTYPES = ("bfloat16", "float16", "float32")
_TOKEN_DTYPES = ("int32", "int64", "uint32")


class Batch(NamedTuple):
    """A call's `rows`, checked. With neither a list nor a tensor, they are a `Sampler`'s declared ones."""

    needed: int
    """How many rows the call's tensors must have."""
    listed: list[int] | None = None
    on_device: Any = None

    @property
    def origin(self) -> str:
        return "prepare_step declared" if self.listed is None and self.on_device is None else "rows has"


class TensorChecks:
    def __init__(
        self,
        offer: Offer,
        config: BackendConfig,
        describe: Callable[[str, object], tuple[tuple[int, ...], str]],
    ) -> None:
        self._offer, self._offered = offer, offer.capabilities
        self._config, self._describe = config, describe

    def logits(self, name: str, tensor: object, batch: Batch | None = None, axes: int = 2) -> tuple[int, ...]:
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
        if batch is not None:
            _require_rows(name, shape[0], batch)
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

    def appended_tokens(self, name: str, tensor: object, batch: Batch) -> tuple[int, ...]:
        shape = self._token_shape(name, tensor)
        if len(shape) not in (1, 2):
            raise InvalidParams(f"{name} must be [rows] or [rows, m], got shape {list(shape)}")
        _require_rows(name, shape[0], batch)
        return shape

    def pending(self, tensor: object, batch: Batch) -> None:
        shape = () if tensor is None else self.appended_tokens("pending", tensor, batch)
        if len(shape) == 2 and shape[1] > self._config.max_pending:
            raise CapacityError(
                f"pending has {shape[1]} tokens a row, and the fixed limit is {self._config.max_pending}"
            )

    def row_count(self, rows: int) -> None:
        """Check the length of a batch that is given on the host."""
        self._offer.check_rows(rows)
        if rows > self._config.max_rows:
            raise CapacityError(
                f"the batch has {rows} rows, and there is room for {self._config.max_rows}: "
                "raise the sampler's max_requests"
            )

    def device_rows(self, tensor: object) -> int:
        """Check each row's slot, and return how many there are."""
        shape = self._token_shape("rows", tensor)
        if len(shape) != 1:
            raise InvalidParams(f"rows must have one slot for each row, got shape {list(shape)}")
        self.row_count(shape[0])
        return shape[0]

    def offsets(self, tensor: object, batch: Batch) -> None:
        shape = self._token_shape("offsets", tensor)
        if len(shape) != 1 or shape[0] <= batch.needed:
            raise InvalidParams(
                f"offsets must have an entry for each request and one more, got shape {list(shape)}, "
                f"and {batch.origin} {batch.needed}"
            )
        self._offer.check_rows(shape[0] - 1)

    def scored_tokens(self, tensor: object, rows: int) -> None:
        shape = self._token_shape("tokens", tensor)
        if len(shape) not in (1, 2) or shape[0] != rows:
            raise InvalidParams(f"tokens must be [{rows}] or [{rows}, m] for these logits, got {list(shape)}")

    def temperature(self, name: str, value: object, count: int) -> Any:
        """Check a number, or a tensor of `count`. Returns it as a backend takes it."""
        if not getattr(value, "shape", ()):
            return checks.to_float32(cast(float, checks.FIELDS["temperature"](name, value)))
        shape, dtype = self._describe(name, value)
        if (shape, dtype) != ((count,), "float32"):
            raise InvalidParams(f"{name} must be a number or float32 [{count}], got {dtype} {list(shape)}")
        return value

    def draft_probs(self, given: object, leading: tuple[int, ...], requests: int) -> DraftProbs | None:
        """Check those of logits with these leading axes. Returns them as a backend takes them."""
        if given is None:
            return None
        self._offer.require_feature("draft_probs", "draft_probs")
        probs = given if isinstance(given, DraftProbs) else DraftProbs(given)
        by_slot, size = checks.switch("by_slot", probs.by_slot), self._config.vocab_size
        shape, dtype = self._describe("draft_probs", probs.values)
        if probs.temperature is None and dtype != "float32":
            raise InvalidParams(
                f"draft_probs must be float32, got {dtype}; give logits as DraftProbs(logits, temperature)"
            )
        if dtype not in _LOGIT_DTYPES:
            raise InvalidParams(f"draft_probs must be one of {', '.join(_LOGIT_DTYPES)}, got {dtype}")
        is_packed, layout = len(leading) == 1, "slots" if by_slot else f"at least {requests}"
        fits_rows = is_packed and not by_slot and shape[:-1] == leading
        fits_requests = len(shape) == 3 and (by_slot or shape[0] >= requests)
        if not (fits_rows or (fits_requests and (is_packed or shape[1] >= leading[1] - 1))):
            drafts = "n" if is_packed else f"at least {leading[1] - 1}"
            or_packed = f" or [{leading[0]}, width]" if is_packed and not by_slot else ""
            raise InvalidParams(
                f"draft_probs must be [{layout}, {drafts}, width]{or_packed} here, got shape {list(shape)}"
            )
        if shape[-1] < size:
            raise InvalidParams(f"draft_probs has {shape[-1]} columns, but vocab_size is {size}")
        if probs.temperature is None:
            return DraftProbs(probs.values, None, by_slot)
        temperature = self.temperature("the temperature of draft_probs", probs.temperature, shape[0])
        return DraftProbs(probs.values, temperature, by_slot)

    def probs_out(self, tensor: object, rows: int) -> None:
        self._offer.require_feature("draft_probs", "probs_out")
        (shape, dtype), size = self._describe("probs_out", tensor), self._config.vocab_size
        if dtype != "float32" or shape[:-1] != (rows,) or shape[-1] < size:
            raise InvalidParams(
                f"probs_out must be float32 [{rows}, at least {size}] for these logits, "
                f"got {dtype} {list(shape)}"
            )

    def row_params(self, params: RowParams, rows: int) -> None:
        """Check those of `draw`."""
        shape, dtype = self._describe("seeds", params.seeds)
        if shape != {"int64": (rows,), "uint64": (rows,), "int32": (rows, 2), "uint32": (rows, 2)}.get(dtype):
            raise InvalidParams(
                f"seeds must be int64 [{rows}] for these logits, or their words as int32 [{rows}, 2], which "
                f"seeds[:, None].view(torch.int32) gives; got {dtype} {list(shape)}"
            )
        self.exact_tokens("positions", params.positions, (rows,))
        if params.top_k is not None:
            self.exact_tokens("top_k", params.top_k, (rows,))
            # Kernels read these with a sign, so a large unsigned one would seem to be out of range.
            if self._describe("top_k", params.top_k)[1] == "uint32":
                raise InvalidParams("top_k must hold integers as int32 or int64, got uint32")
        for name in ("temperature", "top_p", "min_p"):
            if (tensor := getattr(params, name)) is not None:
                shape, dtype = self._describe(name, tensor)
                if (shape, dtype) != ((rows,), "float32"):
                    raise InvalidParams(
                        f"{name} must be float32 [{rows}] for these logits, got {dtype} {list(shape)}"
                    )

    def _token_shape(self, name: str, tensor: object) -> tuple[int, ...]:
        shape, dtype = self._describe(name, tensor)
        if dtype not in _TOKEN_DTYPES:
            held = "integers" if name in ("rows", "positions", "offsets", "parents", "top_k") else "token ids"
            raise InvalidParams(f"{name} must hold {held} as int32 or int64, got {dtype}")
        return shape


def _require_rows(name: str, rows: int, batch: Batch) -> None:
    if rows < batch.needed:
        raise InvalidParams(f"{name} has {rows} rows, but {batch.origin} {batch.needed}")

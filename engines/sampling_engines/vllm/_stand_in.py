from typing import Any


class StandIn:
    """Takes the place of an object of vLLM's, and is that object in all that it does not define itself."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    # The runner and the drafters ask `isinstance` whether the sampler watermarks.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.stock)

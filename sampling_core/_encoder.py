"""Turns parameters into a backend's settings, and remembers them, since admission waits for this."""

from collections.abc import Hashable

from ._offer import Offer
from ._params import SamplingParams, require_params
from ._plan import BackendConfig, Settings
from ._requests.encode import encode_settings

_MOST_REMEMBERED = 256
_SCALARS = frozenset({int, float, type(None)})


class Encoder:
    """Most requests differ from an earlier one in their seed alone, which is no part of the settings."""

    def __init__(self, offer: Offer, config: BackendConfig) -> None:
        self._offer, self._config = offer, config
        self._by_values: dict[Hashable, Settings] = {}
        # An entry holds its parameters, so that no other object can come to have their identity.
        self._by_identity: dict[int, tuple[SamplingParams, Settings]] = {}
        self._holds_lists = False

    def encode(self, params: SamplingParams) -> Settings:
        if known := self._by_identity.get(id(params)):
            return known[1]
        values = vars(require_params(params)) | {"seed": None}
        # Lists can be too long to hash or to keep, so parameters with any are known by their identity alone.
        key = (*values, *values.values()) if _SCALARS.issuperset(map(type, values.values())) else None
        if (settings := self._by_values.get(key)) is None:
            self._offer.check_params(params)
            settings = encode_settings(params, self._config)
        if key is None:
            self._holds_lists = True
        else:
            self._by_values[key] = settings
        self._by_identity[id(params)] = params, settings
        return settings

    def end_plan(self) -> None:
        """Forget what would take too much memory. Within one plan, nothing is encoded twice."""
        if self._holds_lists or len(self._by_identity) > _MOST_REMEMBERED:
            self._by_identity, self._holds_lists = {}, False
        if len(self._by_values) > _MOST_REMEMBERED:
            self._by_values = {}

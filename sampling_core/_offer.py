"""Refuses by name whatever a backend does not offer, before the backend sees it."""

import dataclasses
import functools
from typing import Any, NoReturn

from ._backend import Capabilities
from ._errors import CapacityError, InvalidParams, Unsupported
from ._params import SamplingParams
from ._plan import CONVENTIONS, BackendConfig

# Every backend takes these. The list is closed: any field that is added later needs a feature.
_VERSION_1_FIELDS = (
    *(
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
    ),
    *("logit_bias", "allowed_token_ids", "bad_words", "min_tokens", "stop_token_ids", "logprobs", "seed"),
)


@functools.cache
def _later_fields(params_type: type[SamplingParams]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(params_type) if field.name not in _VERSION_1_FIELDS]


@dataclasses.dataclass(frozen=True)
class Offer:
    """One backend's capabilities, with the name that its refusals give."""

    name: str
    capabilities: Capabilities

    def refuse(self, what: str) -> NoReturn:
        raise Unsupported(f"backend {self.name!r} does not support {what}")

    def require_feature(self, feature: str, use: str) -> None:
        """`use` is the parameter or the call that needs the feature."""
        if feature not in self.capabilities.features:
            self.refuse(f"{use}: it lacks the feature {feature!r}")

    def check_params(self, params: SamplingParams) -> None:
        if params.bad_words and not self.capabilities.bad_words:
            self.refuse("bad_words")
        if params.logprobs is not None and not self.capabilities.logprobs:
            self.refuse("logprobs")
        for field in _later_fields(SamplingParams):
            # Fields that belong together can name one feature in their metadata.
            if getattr(params, field.name) != field.default and (
                feature := field.metadata.get("feature", field.name)
            ):
                self.require_feature(feature, field.name)
        if params.bad_words and "ordered_history" not in self.capabilities.features:
            longest, limit = max(map(len, params.bad_words)), BackendConfig.max_bad_word_length
            if longest > limit:
                raise CapacityError(
                    f"a word of bad_words has {longest} tokens, and there is room for {limit}: "
                    f"backend {self.name!r} lacks the feature 'ordered_history', which takes longer ones"
                )

    def check_rows(self, rows: int) -> None:
        limit = self.capabilities.max_rows
        if limit is not None and rows > limit:
            raise Unsupported(f"backend {self.name!r} supports at most {limit} rows, got {rows}")

    def check_config(self, config: BackendConfig) -> None:
        offered = self.capabilities
        if offered.max_vocab_size is not None and config.vocab_size > offered.max_vocab_size:
            raise Unsupported(
                f"backend {self.name!r} supports a vocab_size of at most {offered.max_vocab_size}, "
                f"got {config.vocab_size}"
            )
        preset = next(name for name, switches in CONVENTIONS.items() if switches == config.conventions)
        if preset not in offered.conventions:
            self.refuse(f"conventions={preset!r}, only {', '.join(offered.conventions)}")
        if config.min_tokens_yields:
            self.require_feature("min_tokens_yields", "min_tokens_yields")
        if config.thinking is not None:
            self.require_feature("thinking", "thinking")
        if config.shard_width is not None and not offered.shards:
            self.refuse("shard_width without a process_group")
        for option in config.options:
            if option not in offered.options:
                known = ", ".join(offered.options) or "none"
                raise InvalidParams(
                    f"backend_options has {option!r}, which backend {self.name!r} lacks; it takes: {known}"
                )

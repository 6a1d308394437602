"""Works out the options of a request body whose meaning depends on the model: windows and breakers."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._errors import InvalidParams, shorten
from .values import WHOLE_HISTORY


@dataclass(frozen=True)
class ModelFacts:
    """What the caller of `from_dict` knows of the model."""

    context_length: int | None
    token_texts: Sequence[str] | None

    def window(self, key: str, tokens: int, field: str) -> int:
        """A window that is longer than the context sees no more, and would only need a larger sampler."""
        if self.context_length is not None:
            return self.context_length if tokens == WHOLE_HISTORY else min(tokens, self.context_length)
        if tokens == WHOLE_HISTORY:
            raise InvalidParams(
                f"{key} asks for the whole history, and a sampler keeps only its history_window: give "
                f"from_dict the context_length, or give a number of tokens as {field}"
            )
        return tokens

    def tokens_holding(self, key: str, texts: Sequence[str]) -> list[int]:
        """As in llama.cpp, a breaker stands for every token of which it is a part."""
        if self.token_texts is None:
            raise InvalidParams(
                f"{key} is text, which takes a tokenizer: give from_dict the token_texts, or give the ids "
                "of the tokens that hold each text as dry_breaker_ids"
            )
        tokens: set[int] = set()
        for text in texts:
            holders = [token for token, held in enumerate(self.token_texts) if text in held]
            if not holders:
                raise InvalidParams(
                    f"{key} has {shorten(text)}, which no single token holds, and a breaker is one token: "
                    "give a shorter text"
                )
            tokens.update(holders)
        return sorted(tokens)

"""Holds a completion to a JSON schema, with xgrammar's bitmasks."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..terminal import CommandError
from .model import LanguageModel, summary_of
from .schema import Schema

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f]")
_SOURCE_LINE = re.compile(r"^\[[\d:]+\] \S+: ")
"""The time and the place in its own code with which xgrammar starts a message."""


class Grammar:
    """A schema compiled for one model's vocabulary. All completions share it."""

    def __init__(self, schema: Schema, model: LanguageModel) -> None:
        import xgrammar

        if not model.end_tokens:
            raise CommandError(f"--json-schema needs a model with an end token, and {model.name} has none")
        try:
            vocabulary = xgrammar.TokenizerInfo.from_huggingface(
                model.tokenizer, vocab_size=model.vocab_size, stop_token_ids=model.end_tokens
            )
            # Free whitespace would let a model pad its output for ever.
            compiler = xgrammar.GrammarCompiler(vocabulary)
            self.compiled: Any = compiler.compile_json_schema(
                json.dumps(schema.contents), any_whitespace=False
            )
        except (RuntimeError, ValueError) as error:
            reason = _SOURCE_LINE.sub("", summary_of(error))
            raise CommandError(f"{schema.label} cannot be compiled: {reason}") from None
        self.schema = schema
        self.end_token = model.end_tokens[0]
        # xgrammar allows two kinds of token that would spoil the JSON. It lets raw control characters into
        # some strings. And it reads a special token as the text of its name, which our output leaves out.
        unusable = {
            token for token, text in enumerate(vocabulary.decoded_vocab) if _CONTROL_CHARACTER.search(text)
        }
        self.usable = _all_but({*unusable, *model.textless} - {*model.end_tokens}, model.vocab_size)


class GrammarState:
    """How far one completion has got through a grammar."""

    def __init__(self, grammar: Grammar, stop_ids: Collection[int]) -> None:
        import xgrammar

        vocab_size = grammar.compiled.tokenizer_info.vocab_size
        self.schema = grammar.schema
        self._grammar = grammar
        self._matcher = xgrammar.GrammarMatcher(grammar.compiled)
        self._not_stopping = _all_but(stop_ids, vocab_size)

    @property
    def has_ended(self) -> bool:
        return bool(self._matcher.is_terminated())

    def accept(self, token: int) -> None:
        self._matcher.accept_token(token)

    def bitmask(self, pending: Sequence[int] = ()) -> torch.Tensor:
        """The tokens allowed next if `pending` were accepted first. There are none after the end token."""
        for token in pending:
            self.accept(token)
        words = np.zeros_like(self._grammar.usable)
        if not self.has_ended:
            self._matcher.fill_next_token_bitmask(torch.from_numpy(words)[None])
        if pending:
            self._matcher.rollback(len(pending))
        word, bit = divmod(self._grammar.end_token, 32)
        if not words[word] >> bit & 1:  # The JSON is not complete, so a stop token would cut it short.
            words &= self._not_stopping
        return torch.from_numpy(words & self._grammar.usable)


def _all_but(tokens: Collection[int], vocab_size: int) -> NDArray[np.int32]:
    """A bitmask that bans `tokens` and allows the rest."""
    allowed = np.ones(-(-vocab_size // 32) * 32, dtype=np.bool_)
    allowed[list(tokens)] = False
    return np.packbits(allowed, bitorder="little").view("<i4")

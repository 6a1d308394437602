"""Holds a completion to a JSON schema, with xgrammar's bitmasks."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from ._model import LanguageModel, summary_of
from ._request_file import read_text
from ._terminal import FAILURE, CommandError


class Schema:
    """A schema from a file, checked as far as it can be before the model is loaded."""

    def __init__(self, path: str) -> None:
        try:
            import jsonschema
            import xgrammar  # noqa: F401
        except ImportError as error:
            advice = "run `pip install '.[grammar]'` in sampling-core's folder"
            raise CommandError(f"--json-schema needs {error.name}: {advice}", status=FAILURE) from None
        self._label = f"--json-schema: {path}"
        try:
            self._schema = json.loads(read_text(path))
            if not isinstance(self._schema, dict):
                raise CommandError(f"{self._label} must hold a JSON object")
            validator = jsonschema.validators.validator_for(self._schema)
            validator.check_schema(self._schema)
        except json.JSONDecodeError as error:
            raise CommandError(f"{self._label}, line {error.lineno}: not JSON: {error.msg}") from None
        except jsonschema.SchemaError as error:
            raise CommandError(f"{self._label} is no schema at {error.json_path}: {error.message}") from None
        if outside := _outside_reference(self._schema):
            raise CommandError(f"{self._label} refers to {outside}; only a $ref within the file is followed")
        self._validator = validator(self._schema)
        self._compiled: Any = None

    def compile_for(self, model: LanguageModel) -> None:
        import xgrammar

        if not model.end_tokens:
            raise CommandError(f"--json-schema needs a model with an end token, and {model.name} has none")
        try:
            vocabulary = xgrammar.TokenizerInfo.from_huggingface(
                model.tokenizer, vocab_size=model.vocab_size, stop_token_ids=model.end_tokens
            )
            # Free whitespace would let a model pad its output for ever.
            compiler = xgrammar.GrammarCompiler(vocabulary)
            self._compiled = compiler.compile_json_schema(json.dumps(self._schema), any_whitespace=False)
        except (RuntimeError, ValueError) as error:
            raise CommandError(f"{self._label} cannot be compiled: {summary_of(error)}") from None

    def follower(self) -> "Follower":
        return Follower(self._compiled)

    def fault_in(self, text: str) -> str | None:
        """A grammar cannot express every keyword, and a text may have been cut short."""
        try:
            error = next(self._validator.iter_errors(json.loads(text)), None)
        except json.JSONDecodeError:
            return "the text stops before its JSON is complete"
        return None if error is None else f"the JSON breaks the schema at {error.json_path}: {error.message}"


class Follower:
    """One completion's place in the grammar."""

    def __init__(self, compiled: Any) -> None:
        import xgrammar

        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._bitmask = xgrammar.allocate_token_bitmask(1, compiled.tokenizer_info.vocab_size)

    @property
    def has_ended(self) -> bool:
        return bool(self._matcher.is_terminated())

    def accept(self, token: int) -> None:
        self._matcher.accept_token(token)

    def bitmask(self, pending: Sequence[int] = ()) -> torch.Tensor:
        """What may follow these further tokens, which the grammar allows. After its end, nothing."""
        for token in pending:
            self.accept(token)
        if self.has_ended:
            self._bitmask.zero_()
        else:
            self._matcher.fill_next_token_bitmask(self._bitmask)
        if pending:
            self._matcher.rollback(len(pending))
        bitmask: torch.Tensor = self._bitmask[0].clone()
        return bitmask


def _outside_reference(schema: object) -> str | None:
    if isinstance(schema, dict):
        reference = schema.get("$ref")
        if isinstance(reference, str) and not reference.startswith("#"):
            return reference
        schema = list(schema.values())
    return next(filter(None, map(_outside_reference, schema)), None) if isinstance(schema, list) else None

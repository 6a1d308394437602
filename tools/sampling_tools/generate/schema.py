"""Reads a JSON schema from a file, and checks it as far as can be done before the model is loaded."""

import json
from collections.abc import Iterator
from typing import Any

from ..terminal import FAILURE, CommandError
from .request_file import read_text

# The time that xgrammar takes to compile a schema grows with the square of each count, or faster.
MAX_DEPTH = 64
MAX_OBJECTS = 10_000
MAX_ENUM_VALUES = 10_000
MAX_OPTIONAL = 5000
MAX_OPTIONAL_TOGETHER = 1000

# Where the APIs of OpenAI and Anthropic keep a schema, as an answer's format or as a tool's arguments.
_WRAPPERS = ("response_format", "json_schema", "schema", "function", "parameters", "input_schema")
_WRAPPER_TYPES = ("json_schema", "function")
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}


class Schema:
    """The schema in a file, checked to be valid and small enough to compile."""

    def __init__(self, path: str) -> None:
        try:
            import jsonschema
            import referencing
            import xgrammar  # noqa: F401
        except ImportError as error:
            advice = "run `pip install '.[grammar]'` in sampling-core's folder"
            raise CommandError(f"--json-schema needs {error.name}: {advice}", status=FAILURE) from None
        self.label = f"--json-schema: {path}"
        keywords = {*jsonschema.Draft202012Validator.VALIDATORS, *jsonschema.Draft7Validator.VALIDATORS}
        self.contents = self._unwrapped(self._read(path), keywords)
        if not isinstance(self.contents.get("$schema", ""), str):
            raise CommandError(f"{self.label} is no schema: its $schema must be a string")
        validator = jsonschema.validators.validator_for(self.contents)
        try:
            self._check_size(list(self._parts(validator)))
        except jsonschema.SchemaError as error:
            raise CommandError(f"{self.label} is no schema at {error.json_path}: {error.message}") from None
        # With a registry of its own, a validator never fetches a schema.
        self._validator = validator(self.contents, registry=referencing.Registry())

    def fault_in(self, text: str, is_whole: bool) -> str | None:
        """Why `text` does not fit the schema, or None if it does.

        The grammar does not ensure a fit: it cannot express every keyword, and a text may be cut short.
        """
        try:
            fault = next(self._validator.iter_errors(json.loads(text)), None)
        except json.JSONDecodeError as error:
            return (
                f"the text is not JSON: {error}" if is_whole else "the text stops before its JSON is complete"
            )
        except (ValueError, OverflowError, RecursionError) as error:
            return f"the JSON cannot be checked against the schema: {error}"
        return None if fault is None else f"the JSON breaks the schema at {fault.json_path}: {fault.message}"

    def _read(self, path: str) -> dict[str, Any]:
        too_deep = CommandError(f"{self.label} nests objects and arrays more than {MAX_DEPTH} deep")
        try:
            contents = json.loads(read_text(path), parse_constant=_refuse_constant)
        except json.JSONDecodeError as error:
            raise CommandError(f"{self.label}, line {error.lineno}: not JSON: {error.msg}") from None
        except ValueError as error:
            raise CommandError(f"{self.label} cannot be read: {error}") from None
        except RecursionError:
            raise too_deep from None
        if not isinstance(contents, dict):
            raise CommandError(f"{self.label} must hold a JSON object")
        level: list[Any] = [contents]
        objects = 0
        for _ in range(MAX_DEPTH):
            objects += sum(isinstance(each, dict) for each in level)
            members = (each.values() if isinstance(each, dict) else each for each in level)
            level = [inner for each in members for inner in each if isinstance(inner, dict | list)]
        if level:
            raise too_deep
        self._check_count(objects, "JSON objects", MAX_OBJECTS)
        return contents

    def _unwrapped(self, contents: dict[str, Any], keywords: set[str]) -> dict[str, Any]:
        """The schema inside an API's wrapper, if there is one.

        A validator ignores keys that it does not know, so the wrapper itself would allow any JSON.
        """
        if keywords.isdisjoint(contents) or contents.get("type") in _WRAPPER_TYPES:
            for key in _WRAPPERS:
                if isinstance(contents.get(key), dict):
                    return self._unwrapped(contents[key], keywords)
        if keywords.isdisjoint(contents) and (others := contents.keys() - _ANNOTATIONS):
            raise CommandError(
                f"{self.label} constrains nothing: it has {min(others)!r}, but no keyword such as 'type'. "
                "For any JSON, give {}"
            )
        return contents

    def _parts(self, validator: Any) -> Iterator[dict[str, Any]]:
        """Check and yield each subschema once, including those that a $ref leads to.

        An object under a keyword such as const is data and not a schema, so it is left out.
        """
        from referencing import Registry
        from referencing.jsonschema import specification_with

        dialect = specification_with(validator.ID_OF(validator.META_SCHEMA))
        targets = [(self.contents, Registry().resolver_with_root(dialect.create_resource(self.contents)))]
        seen: set[int] = set()
        for target, resolver in targets:  # The list grows as references are found.
            if id(target) in seen:
                continue
            validator.check_schema(target)
            parts = [(dialect.create_resource(target), resolver)]
            for resource, scope in parts:
                if isinstance(part := resource.contents, dict) and id(part) not in seen:
                    seen.add(id(part))
                    yield part
                    parts += [(each, scope.in_subresource(each)) for each in resource.subresources()]
                    targets += [self._follow(part["$ref"], scope)] if "$ref" in part else []

    def _check_size(self, parts: list[dict[str, Any]]) -> None:
        self._check_count(sum(len(part.get("enum", ())) for part in parts), "enum values", MAX_ENUM_VALUES)
        total = work = 0
        for part in parts:
            required = part.get("required")
            optional = len(
                part.get("properties", {}).keys() - (required if isinstance(required, list) else ())
            )
            total += optional
            # Each optional property may follow any earlier one, so the grammar grows with their square.
            # If it must count the properties too, it repeats all that for each count.
            work += optional ** (3 if part.get("minProperties") or "maxProperties" in part else 2)
        self._check_count(total, "optional properties", MAX_OPTIONAL)
        if work > MAX_OPTIONAL_TOGETHER**2:
            raise CommandError(
                f"{self.label} has too many optional properties side by side. There is room for one object "
                f"with {MAX_OPTIONAL_TOGETHER:,}, for four with half as many, and for far fewer under "
                "minProperties or maxProperties"
            )

    def _check_count(self, count: int, things: str, limit: int) -> None:
        if count > limit:
            raise CommandError(f"{self.label} has {count:,} {things}, and the limit is {limit:,}")

    def _follow(self, reference: object, resolver: Any) -> tuple[Any, Any]:
        from referencing.exceptions import Unresolvable

        if not str(reference).startswith("#"):
            raise CommandError(f"{self.label} refers to {reference}; only a $ref within the file is followed")
        try:
            found = resolver.lookup(reference)
        except (Unresolvable, TypeError, ValueError):  # The last two come of a path into a number or a list.
            raise CommandError(f"{self.label} refers to {reference}, which it does not have") from None
        return found.contents, found.resolver


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")

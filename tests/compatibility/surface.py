"""Describes what programs can rely on. Run on a release, it prints that release's `surface.json`."""

import argparse
import dataclasses
import importlib
import inspect
import json
from unittest import mock

PUBLIC_MODULES = ["sampling_core", "sampling_conformance"]


def parameters(function):
    """Each one's name, kind and default, in order."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(name, value):
    """The dotted name of `value` and of its public members, each with its parameters if it is a function."""
    is_ours = inspect.isclass(value) and inspect.isfunction(value.__init__) and not issubclass(value, int)
    yield name, parameters(value) if inspect.isfunction(value) or is_ours else None
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from ((f"{name}.{field.name}", None) for field in fields)
        # A method may have moved to a base class of ours.
        bases = [base for base in value.__mro__ if base.__module__.startswith("sampling_")]
        for member in {member for base in bases for member in vars(base)}:
            if not member.startswith("_"):
                found = getattr(value, member)
                yield f"{name}.{member}", parameters(found) if callable(found) else None


def names(modules):
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            found.update(members(f"{module.__name__}.{name}", getattr(module, name)))
    return found


def flags():
    """The default and the choices of each flag, by "subcommand --flag"."""
    parsers = []

    def note(parser, arguments):
        parsers.append(parser)
        raise SystemExit

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", note):
        importlib.import_module("sampling_core.__main__").main([])
    subcommands = next(action.choices for action in parsers[0]._actions if action.choices)
    return {
        f"{name} {flag}": [repr(action.default), action.nargs, list(action.choices or ())]
        for name, parser in subcommands.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


if __name__ == "__main__":
    sections = {"names": names(PUBLIC_MODULES), "flags": flags()}
    lines = {
        title: ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        for title, section in sections.items()
    }
    print("{" + ",\n".join(f'"{title}": {{\n{text}\n}}' for title, text in lines.items()) + "}")

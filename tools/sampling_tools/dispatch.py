"""Parses the command line and runs a subcommand: a module with `add_arguments` and `run`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import torch

from sampling_core import BackendUnavailable, SamplingError, __version__

from . import backends, conformance
from .bench import command as bench
from .checkup import command as checkup
from .generate import command as generate
from .terminal import FAILURE, MISTAKE, CommandError, note
from .values import closest

_SUBCOMMANDS = {
    "generate": generate,
    "backends": backends,
    "conformance": conformance,
    "bench": bench,
    "checkup": checkup,
}

# What a shell reports for a program that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def run_command(argv: Sequence[str] | None) -> int:
    try:
        arguments = _parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write any character, whatever the locale can.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status: int = _SUBCOMMANDS[arguments.subcommand].run(arguments)
        sys.stdout.flush()
    except CommandError as error:
        return _report(error.problems, error.status)
    except (BackendUnavailable, torch.OutOfMemoryError) as error:
        return _report([str(error)], FAILURE)
    except SamplingError as error:
        return _report([str(error)], MISTAKE)
    except KeyboardInterrupt:
        note("\ninterrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_unwritten_output()
        return _PIPE_CLOSED
    except OSError as error:
        _discard_unwritten_output()
        return _report([str(error)], FAILURE)
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    # Without abbreviations, a new flag cannot break a command line that works today.
    parser = argparse.ArgumentParser(
        prog="sampling-core", description="Turn a language model's logits into tokens.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, module in _SUBCOMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        subparser = subparsers.choices[arguments.subcommand]
        subparser.exit(MISTAKE, f"{subparser.prog}: error: {_explain(unknown, subparser)}\n")
    return arguments


def _explain(unknown: list[str], parser: argparse.ArgumentParser) -> str:
    flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
    if flag is None:
        return f"unexpected argument {unknown[0]!r}; text with spaces needs quotes"
    meant = closest(flag, [name for action in parser._actions for name in action.option_strings])
    return f"unknown flag {flag}; " + (f"did you mean {meant}?" if meant else "see --help")


def _report(problems: Sequence[str], status: int) -> int:
    for problem in problems:
        note(f"error: {problem}", "red")
    return status


def _discard_unwritten_output() -> None:
    """Drop what cannot be written to stdout, or Python would try again as it exits, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())

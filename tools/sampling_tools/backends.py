"""List the backends, and say why any cannot run here."""

import argparse

from rich.console import Console
from rich.table import Column, Table

from sampling_core import BackendUnavailable, DeviceInfo, probe_backend, registered_backends

from .terminal import FAILURE, CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="ask about this device, such as cpu or cuda:1")


def run(arguments: argparse.Namespace) -> int:
    states = {name: _state(name, arguments.device) for name in registered_backends()}
    if not states:
        raise CommandError("no backend is registered: install sampling-core with pip", status=FAILURE)
    usable = {name: state for name, state in states.items() if isinstance(state, DeviceInfo)}
    default = next((name for name, device in usable.items() if device.kind == "hardware"), None)
    details = Column("device, or what is missing", overflow="fold")
    table = Table(Column("backend", no_wrap=True), Column("usable", no_wrap=True), details, box=None)
    for name, state in states.items():
        if not isinstance(state, DeviceInfo):
            table.add_row(name, "no", str(state).removeprefix(f"backend {name!r} cannot run: "))
        elif state.kind != "hardware":
            table.add_row(name, "by name", f"{state.name} ({state.kind})", style="yellow")
        else:
            table.add_row(name, "yes, default" if name == default else "yes", state.name, style="green")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # One line for each backend, for grep.
    console.print(table)
    return 0


def _state(name: str, device: str | None) -> DeviceInfo | BackendUnavailable:
    try:
        return probe_backend(name, device)
    except BackendUnavailable as reason:
        return reason

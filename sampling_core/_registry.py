"""Finds backends through the `sampling_core` entry points. The built-in ones come the same way."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

import pluggy

from ._backend import INTERFACE_VERSION, Backend
from ._errors import BackendUnavailable, closest, invalid

_PROJECT = "sampling_core"

hookimpl = pluggy.HookimplMarker(_PROJECT)
_hookspec = pluggy.HookspecMarker(_PROJECT)


@dataclass(frozen=True)
class DeviceInfo:
    """What a backend would run on. `"auto"` takes only hardware."""

    name: str
    kind: Literal["hardware", "simulator", "interpreter", "mock"] = "hardware"


@dataclass(frozen=True, kw_only=True)
class BackendEntry:
    """How a plugin offers its backend. Building one should import nothing heavy."""

    name: str
    interface_version: int
    """The value of `INTERFACE_VERSION` that the backend was written for."""
    probe: Callable[[Any], DeviceInfo]
    """Given the caller's `device` or None: describe it, or raise `BackendUnavailable` with the remedy."""
    load: Callable[[], type[Backend[Any]]]
    priority: int = -1
    """`"auto"` tries the highest first: tt has 20, triton 10, torch_ref 0."""


class _Hooks:
    @_hookspec
    def sampling_core_backend(self) -> BackendEntry:
        """Return the backend that this plugin offers."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Offer:
    origin: str
    entry: BackendEntry | None
    fault: str = ""


def available_backends() -> list[str]:
    """The names of the backends that can run here, best first."""
    return [name for name, state in survey().items() if isinstance(state, DeviceInfo)]


def survey(device: object = None) -> dict[str, DeviceInfo | BackendUnavailable]:
    """Every registered name, best first, with its device or the reason why it cannot run."""
    states: dict[str, DeviceInfo | BackendUnavailable] = {}
    for name in _offers():
        try:
            states[name] = _probe(_entry(name), device)
        except BackendUnavailable as error:
            states[name] = error
    return states


def resolve(name: str, device: object) -> tuple[str, DeviceInfo, type[Backend[Any]]]:
    """The backend that `name`, which may be "auto", stands for on `device`."""
    if not isinstance(name, str):
        raise invalid("backend", name, "a name, such as 'auto'")
    entry = _best_entry(device) if name == "auto" else _entry(name)
    info = _probe(entry, device)
    return entry.name, info, _guarded(entry, "load", entry.load)


def _best_entry(device: object) -> BackendEntry:
    reasons = []
    for name, offers in _offers().items():
        for entry in (offer.entry for offer in offers if offer.entry):
            try:
                info = _probe(entry, device)
            except BackendUnavailable as error:
                reasons.append(str(error))
                continue
            if info.kind == "hardware":
                return _entry(name)
            reasons.append(f"backend {name!r} has only its {info.kind}, which must be asked for by name")
    where = "here" if device is None else f"on device {device!r}"
    raise BackendUnavailable("\n  ".join([f"no backend can run {where}", *(reasons or [_NONE_REGISTERED])]))


_NONE_REGISTERED = "none is registered: install sampling-core with pip, rather than adding it to the path"


def _entry(name: str) -> BackendEntry:
    known = _offers()
    if name not in known:
        meant = closest(name, known)
        hint = f" (did you mean {meant!r}?)" if meant else ""
        raise BackendUnavailable(
            f"unknown backend {name!r}{hint}; known backends: {', '.join(known) or _NONE_REGISTERED}"
        )
    # A plugin that failed to load has claimed no name, so it cannot spoil a working one's.
    offers = [offer for offer in known[name] if offer.entry] or known[name][:1]
    if len(offers) > 1:
        origins = " and ".join(offer.origin for offer in offers)
        raise BackendUnavailable(f"backend {name!r} is registered by {origins}: uninstall all but one")
    if offers[0].entry is None:
        raise BackendUnavailable(f"backend {name!r} is broken: {offers[0].origin} {offers[0].fault}")
    return offers[0].entry


def _probe(entry: BackendEntry, device: object) -> DeviceInfo:
    info = _guarded(entry, "probe its device", lambda: entry.probe(device))
    if not isinstance(info, DeviceInfo):
        raise BackendUnavailable(f"backend {entry.name!r} is broken: its probe gave {info!r}, not DeviceInfo")
    return info


def _guarded(entry: BackendEntry, action: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except BackendUnavailable as error:
        raise BackendUnavailable(f"backend {entry.name!r} cannot run: {error}") from error
    except (Exception, SystemExit) as error:
        raise BackendUnavailable(f"backend {entry.name!r} failed to {action}: {error!r}") from error


@functools.cache
def _offers() -> dict[str, list[_Offer]]:
    offers: dict[str, list[_Offer]] = {}
    loaded = [(point.name, _load(point)) for point in metadata.entry_points(group=_PROJECT)]
    loaded.sort(key=lambda pair: (0, -pair[1].entry.priority, pair[0]) if pair[1].entry else (1, 0, pair[0]))
    for point_name, offer in loaded:
        offers.setdefault(offer.entry.name if offer.entry else point_name, []).append(offer)
    return offers


def _load(point: metadata.EntryPoint) -> _Offer:
    """Ask one plugin alone: pluggy's own loader, and a shared hook call, stop at the first broken one."""
    origin = f"{point.value} (from {point.dist.name})" if point.dist else point.value
    manager = pluggy.PluginManager(_PROJECT)
    manager.add_hookspecs(_Hooks)
    try:
        manager.register(point.load())
        manager.check_pending()
        entries = manager.hook.sampling_core_backend()
    except (Exception, SystemExit) as error:
        return _Offer(origin, None, f"failed to load: {error!r}")
    entry = entries[0] if len(entries) == 1 else None
    if not (isinstance(entry, BackendEntry) and isinstance(entry.name, str) and type(entry.priority) is int):
        return _Offer(origin, None, "gives no valid BackendEntry from a sampling_core_backend hook")
    if entry.interface_version != INTERFACE_VERSION:
        versions = f"version {entry.interface_version}, and this sampling-core has {INTERFACE_VERSION}"
        return _Offer(origin, None, f"is written for interface {versions}: upgrade the older one")
    return _Offer(origin, entry)

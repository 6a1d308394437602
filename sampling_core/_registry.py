"""Finds backends through the `sampling_core` entry points. The built-in ones come the same way."""

import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

import pluggy

from ._backend import INTERFACE_VERSION, Backend, Capabilities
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
    name: str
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
            states[name] = _resolve_named(name, device)[1]
        except BackendUnavailable as error:
            states[name] = error
    return states


def resolve(name: str, device: object) -> tuple[str, DeviceInfo, type[Backend[Any]]]:
    """The backend that `name`, which may be "auto", stands for on `device`."""
    if not isinstance(name, str):
        raise invalid("backend", name, "a name, such as 'auto'")
    return _resolve_best(device) if name == "auto" else _resolve_named(name, device)


def _resolve_named(name: str, device: object) -> tuple[str, DeviceInfo, type[Backend[Any]]]:
    entry = _entry(name)
    return name, _probe(entry, device), _backend_type(entry)


def _resolve_best(device: object) -> tuple[str, DeviceInfo, type[Backend[Any]]]:
    reasons = []
    for name, offers in _offers().items():
        for offer in offers:
            if offer.entry is None:
                reasons.append(_broken(name, offer))
                continue
            try:
                info = _probe(offer.entry, device)
            except BackendUnavailable as error:
                reasons.append(str(error))
                continue
            if info.kind != "hardware":
                reasons.append(f"backend {name!r} has only its {info.kind}, which must be asked for by name")
                continue
            entry = _entry(name)  # Refuses a name that two plugins claim.
            try:
                return name, info, _backend_type(entry)
            except BackendUnavailable as error:
                # Its device is there, so a slower backend should not take over unannounced.
                warnings.warn(f"{error}; trying the next backend", RuntimeWarning, stacklevel=4)
                reasons.append(str(error))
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
        raise BackendUnavailable(_broken(name, offers[0]))
    return offers[0].entry


def _broken(name: str, offer: _Offer) -> str:
    return f"backend {name!r} is broken: {offer.origin} {offer.fault}"


def _backend_type(entry: BackendEntry) -> type[Backend[Any]]:
    loaded = _guarded(entry, "load", entry.load)
    if not (isinstance(loaded, type) and issubclass(loaded, Backend)):
        fault = f"its load gave {loaded!r}, not a subclass of Backend"
    elif inspect.isabstract(loaded):
        fault = f"{loaded.__name__} lacks {', '.join(sorted(loaded.__abstractmethods__))}"
    elif not isinstance(loaded.capabilities, Capabilities):
        fault = f"{loaded.__name__}.capabilities is not a Capabilities"
    else:
        return loaded
    raise BackendUnavailable(f"backend {entry.name!r} is broken: {fault}")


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
    for offer in sorted(_load_all(), key=_best_first):
        offers.setdefault(offer.name, []).append(offer)
    return offers


def _best_first(offer: _Offer) -> tuple[float, str, str]:
    return -offer.entry.priority if offer.entry else math.inf, offer.name, offer.origin


def _load_all() -> Iterator[_Offer]:
    """Read one distribution at a time: `metadata.entry_points` fails whole if any has a damaged file."""
    seen = set()
    for distribution in metadata.distributions():
        try:
            points = distribution.entry_points.select(group=_PROJECT)
            if not points:
                continue
            project = re.sub(r"[-_.]+", "-", distribution.name).lower()
        except Exception:
            continue
        # One installation can be on the path twice; as with imports, the first counts.
        if project not in seen:
            seen.add(project)
            yield from (_load(point, f"{point.value} (from {project})") for point in points)


def _load(point: metadata.EntryPoint, origin: str) -> _Offer:
    """Ask one plugin alone: pluggy's own loader, and a shared hook call, stop at the first broken one."""
    manager = pluggy.PluginManager(_PROJECT)
    manager.add_hookspecs(_Hooks)
    try:
        manager.register(point.load())
        manager.check_pending()
        entries = manager.hook.sampling_core_backend()
    except (Exception, SystemExit) as error:
        return _Offer(point.name, origin, None, f"failed to load: {error!r}")
    entry = entries[0] if len(entries) == 1 else None
    if not (isinstance(entry, BackendEntry) and isinstance(entry.name, str) and type(entry.priority) is int):
        return _Offer(
            point.name, origin, None, "gives no valid BackendEntry from a sampling_core_backend hook"
        )
    if entry.name in ("", "auto"):
        return _Offer(point.name, origin, None, f"may not call its backend {entry.name!r}")
    if entry.interface_version != INTERFACE_VERSION:
        versions = f"version {entry.interface_version}, and this sampling-core has {INTERFACE_VERSION}"
        return _Offer(entry.name, origin, None, f"is written for interface {versions}: upgrade the older one")
    return _Offer(entry.name, origin, entry)

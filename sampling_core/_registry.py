"""Finds backends through the `sampling_core` entry points. The built-in ones come the same way."""

import contextlib
import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import pluggy

from ._backend import Backend, Capabilities
from ._errors import BackendUnavailable, closest, invalid
from ._plugin import ENTRY_POINT_GROUP, INTERFACE_VERSION, BackendEntry, DeviceInfo

_hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)


class _Hooks:
    @_hookspec
    def sampling_core_backend(self) -> BackendEntry:
        """Return the backend that this plugin offers."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Registration:
    name: str
    origin: str
    entry: BackendEntry | None
    fault: str = ""


def available_backends() -> list[str]:
    """The names of the backends that can run here, best first."""
    usable = []
    for name in registered_backends():
        with contextlib.suppress(BackendUnavailable):
            probe_backend(name)
            usable.append(name)
    return usable


def registered_backends() -> list[str]:
    """Every registered name, best first. No device is probed, since a probe may open it."""
    return list(_registrations())


def probe_backend(name: str, device: object = None) -> DeviceInfo:
    """What a sampler with this backend would run on. `BackendUnavailable` says why it cannot run."""
    return resolve(name, device)[1]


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
    for name, registrations in _registrations().items():
        for registration in registrations:
            if registration.entry is None:
                reasons.append(_broken(name, registration))
                continue
            try:
                info = _probe(registration.entry, device)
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
    known = _registrations()
    if name not in known:
        meant = closest(name, known)
        hint = f" (did you mean {meant!r}?)" if meant else ""
        raise BackendUnavailable(
            f"unknown backend {name!r}{hint}; known backends: {', '.join(known) or _NONE_REGISTERED}"
        )
    # A plugin that failed to load has claimed no name, so it cannot spoil a working one's.
    registrations = [registration for registration in known[name] if registration.entry] or known[name][:1]
    if len(registrations) > 1:
        origins = " and ".join(registration.origin for registration in registrations)
        raise BackendUnavailable(f"backend {name!r} is registered by {origins}: uninstall all but one")
    if registrations[0].entry is None:
        raise BackendUnavailable(_broken(name, registrations[0]))
    return registrations[0].entry


def _broken(name: str, registration: _Registration) -> str:
    return f"backend {name!r} is broken: {registration.origin} {registration.fault}"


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
def _registrations() -> dict[str, list[_Registration]]:
    registrations: dict[str, list[_Registration]] = {}
    for registration in sorted(_load_all(), key=_best_first):
        registrations.setdefault(registration.name, []).append(registration)
    return registrations


def _best_first(registration: _Registration) -> tuple[float, str, str]:
    return (
        -registration.entry.priority if registration.entry else math.inf,
        registration.name,
        registration.origin,
    )


def _load_all() -> Iterator[_Registration]:
    """Read one distribution at a time: `metadata.entry_points` fails whole if any has a damaged file."""
    seen = set()
    for distribution in metadata.distributions():
        try:
            points = distribution.entry_points.select(group=ENTRY_POINT_GROUP)
            if not points:
                continue
            project = re.sub(r"[-_.]+", "-", distribution.name).lower()
        except Exception:
            continue
        # One installation can be on the path twice; as with imports, the first counts.
        if project not in seen:
            seen.add(project)
            yield from (_load(point, f"{point.value} (from {project})") for point in points)


def _load(point: metadata.EntryPoint, origin: str) -> _Registration:
    """Ask one plugin alone: pluggy's own loader, and a shared hook call, stop at the first broken one."""
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(_Hooks)
    try:
        manager.register(point.load())
        manager.check_pending()
        entries = manager.hook.sampling_core_backend()
    except (Exception, SystemExit) as error:
        return _Registration(point.name, origin, None, f"failed to load: {error!r}")
    entry = entries[0] if len(entries) == 1 else None
    if not (isinstance(entry, BackendEntry) and isinstance(entry.name, str) and type(entry.priority) is int):
        return _Registration(
            point.name, origin, None, "gives no valid BackendEntry from a sampling_core_backend hook"
        )
    if entry.name in ("", "auto"):
        return _Registration(point.name, origin, None, f"may not call its backend {entry.name!r}")
    if entry.interface_version not in range(1, INTERFACE_VERSION + 1):
        versions = (
            f"version {entry.interface_version!r}, and this sampling-core takes 1 to {INTERFACE_VERSION}"
        )
        return _Registration(
            entry.name, origin, None, f"is written for interface {versions}: upgrade sampling-core"
        )
    return _Registration(entry.name, origin, entry)

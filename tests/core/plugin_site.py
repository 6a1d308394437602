"""Installs plugins as pip would: a module and a dist-info folder, on a temporary path."""

import contextlib
import importlib
import sys

from sampling_core import _registry


class PluginSite:
    def __init__(self, folder):
        self.folder = folder
        self.modules = []

    def install(self, name, source):
        """The distribution `name`-dist, whose entry point `name` is the module `name`_plugin."""
        module = f"{name}_plugin"
        (self.folder / f"{module}.py").write_text(source)
        info = self.folder / f"{name}_dist-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-dist\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[sampling_core]\n{name} = {module}\n")
        self.modules.append(module)
        importlib.invalidate_caches()
        _registry._registrations.cache_clear()
        return info


def plugin_source(name, **overrides):
    """A plugin that offers the recording backend. `overrides` are BackendEntry's arguments, as source."""
    arguments = {
        "name": repr(name),
        "interface_version": "INTERFACE_VERSION",
        "probe": "lambda device: DeviceInfo('bench')",
        "load": "lambda: RecordingBackend",
    } | overrides
    listed = ", ".join(f"{key}={value}" for key, value in arguments.items())
    return f"""
import sys
from recording_backend import RecordingBackend
from sampling_core import *

def fail(error):
    raise error

@hookimpl
def sampling_core_backend():
    return BackendEntry({listed})
"""


@contextlib.contextmanager
def plugin_site(folder):
    site = PluginSite(folder)
    sys.path.insert(0, str(folder))
    try:
        yield site
    finally:
        sys.path.remove(str(folder))
        for module in site.modules:
            sys.modules.pop(module, None)
        _registry._registrations.cache_clear()

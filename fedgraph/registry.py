"""Components by name. A name selects only what is installed and registered on this machine."""

import importlib
import importlib.metadata
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

from fedgraph.errors import InputError
from fedgraph.settings import Settings, parse, suggest

ENTRY_POINT = "fedgraph.plugins"


class Component(Settings):
    """One option of a group: its settings, with the behaviour that they configure as methods."""

    name: str

    def check_with(self, run: Any) -> None:
        """Raise `InputError` if this option does not combine with the run's other settings.

        `run` is a `Plan`, or a `RunSettings` wherever the strategy is known.
        """


C = TypeVar("C", bound=Settings)
K = TypeVar("K", bound=type)

REGISTRIES: dict[str, "Registry[Any]"] = {}


class Registry(Generic[C]):
    """The options of one group. Built-in ones register themselves from the modules of `packages`.

    `key` is the setting that names the option.
    """

    def __init__(self, group: str, *packages: str, key: str = "name") -> None:
        self.group, self.key = group, key
        self.options: dict[str, type[C]] = {}
        self._packages = packages
        REGISTRIES[group] = self

    def register(self, *names: str) -> Callable[[K], K]:
        def add(kind: K) -> K:
            self.options.update(dict.fromkeys(names, kind))
            return kind

        return add

    def load(self) -> dict[str, type[C]]:
        for package in self._packages:
            for module in pkgutil.iter_modules(getattr(importlib.import_module(package), "__path__", [])):
                importlib.import_module(f"{package}.{module.name}")
        return self.options

    def option(self, name: str) -> type[C]:
        """The class that is registered under `name`."""
        if name not in self.options and name not in self.load():
            known = sorted(self.options)
            raise InputError(
                f"{self.group}={name} is not registered on this machine.{suggest(name, known)} "
                f"Choose one of {', '.join(known)}, or load the file that registers it with plugins=[FILE]."
            )
        return self.options[name]

    def parse(self, data: Any) -> C:
        """The option that the plain settings `data` name, with those settings."""
        name = str(data.get(self.key) if isinstance(data, dict) else data)
        return parse(self.option(name), data, self.group)


def load_plugins(sources: Iterable[str] = ()) -> None:
    """Import the installed plug-ins, then the Python files or modules that the local user named."""
    loaders: dict[str, Callable[[], object]] = {
        point.value: point.load for point in importlib.metadata.entry_points(group=ENTRY_POINT)
    }
    for source in sources:
        loaders[source] = lambda source=source: _import(source)  # type: ignore[misc]
    for source, load in loaders.items():
        try:
            load()
        except Exception as error:
            raise InputError(f"Cannot load the plug-in {source}: {type(error).__name__}: {error}") from error


def _import(source: str) -> None:
    if not source.endswith(".py"):
        importlib.import_module(source)
        return
    path = Path(source).resolve()
    name = f"fedgraph_plugin_{path.stem}"
    if name in sys.modules and sys.modules[name].__file__ == str(path):
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise

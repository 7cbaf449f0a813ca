"""Users' own node and edge tables. Only the modules that read files import polars."""

from collections.abc import Mapping

Names = str | tuple[str, ...]
ByType = str | dict[str, str] | None


def listed(setting: Names | Mapping[str, Names] | None) -> tuple[str, ...]:
    """A setting that takes one value, a list, or either for each type, as a list."""
    if isinstance(setting, Mapping):
        return tuple(name for value in setting.values() for name in listed(value))
    return (setting,) if isinstance(setting, str) else setting or ()

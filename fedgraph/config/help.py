"""The location of conf/, and the groups, options and settings that it defines.

The files are read as text, so that `--help` shows their comments and does not wait for Hydra.
"""

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent

# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def options(group: str) -> list[str]:
    """The names of the built-in options of the config group `group`, sorted."""
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def _outline(name: str) -> tuple[dict[str, str], str]:
    """A config's groups with their default options, and its other lines. Those that it includes come first.

    A group whose default is null is there only so that a preset may name it. The command does not use it.
    """
    text = (CONF / f"{name}.yaml").read_text()
    groups: dict[str, str] = {}
    body = ""
    for entry, option in re.findall(r"^  - ([\w/]+)(?:: (\w+))?$", text, re.MULTILINE):
        if option and (option != "null" or entry == "experiment"):
            groups[entry] = option
        elif not option and entry != "_self_":
            included, lines = _outline(entry)
            groups |= included
            body += lines
    return groups, body + re.sub(r"^(defaults:|  - .*|# @package.*|)\n", "", text, flags=re.MULTILINE)


def default_options(command: str) -> dict[str, str]:
    """The option that `command` takes by default, for each group that has one."""
    return {group: option for group, option in _outline(command)[0].items() if option != "null"}


def keys(command: str) -> set[str]:
    """The groups and top-level settings that `command` uses."""
    groups, body = _outline(command)
    return {*groups, *re.findall(r"^(\w+):", body, re.MULTILINE)}


def describe(command: str) -> str:
    """The part of `--help` for `command` that lists its groups, and its settings with their defaults and comments."""
    groups, body = _outline(command)
    listed = "".join(
        f"  {group}: {', '.join([default, *(name for name in options(group) if name != default)])}\n"
        for group, default in groups.items()
    )
    heading = f"groups (the default first; --cfg job shows an option's own settings):\n{listed}\n" if groups else ""
    return heading + "settings:\n" + "".join(f"  {line}\n" for line in body.splitlines())

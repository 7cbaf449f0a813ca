"""From a command line to plain settings, through Hydra."""

import dataclasses
import itertools
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedgraph.config.help import CONF, default_options, keys, options
from fedgraph.config.presets import Recipes
from fedgraph.errors import InputError
from fedgraph.registry import REGISTRIES, load_plugins
from fedgraph.settings import suggest
from fedgraph.task_traits import traits_of

log = logging.getLogger(__name__)

_MISSING = "???"
_PASSES_ON = {"table": "simulate"}  # a command, and the one whose settings it takes beside its own
_READERS = ("partition", "import", "schema")  # task= tells them how to read the data, and they train nothing
_hydra = threading.Lock()  # Hydra's state is global


@dataclass(frozen=True)
class Job:
    """`given` holds the keys that the user set, such as `model` and `model.hidden`.

    `passed` are the overrides that the command hands on to the runs that it makes.
    """

    config: dict[str, Any]
    given: frozenset[str]
    passed: tuple[str, ...] = ()
    config_dir: str | None = None

    def mentions(self, group: str) -> bool:
        return any(key.partition(".")[0] == group for key in self.given)

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)

    def require_complete(self) -> None:
        settings = flatten(self.config)
        if traits_of(settings.get("task.name")).on_small_graphs and settings.get("data.reader") == "tables":
            raise InputError("A table of molecules is read by data=smiles data.file=FILE.")
        if missing := [key for key, value in settings.items() if value == _MISSING]:
            raise InputError(f"Set {' and '.join(f'{key}=...' for key in missing)}: there is no default.")


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def new_run_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def _parse(overrides: Sequence[str]) -> list[Override]:
    parser, parsed = OverridesParser.create(), []
    for text in overrides:
        try:
            parsed += parser.parse_overrides([text])
        except OverrideParseException:
            # A path or a URL is taken as it stands, whatever Hydra's grammar makes of its characters.
            if not (match := re.fullmatch(r"([\w.+]+)=([^\[{'\"].*)", text)):
                raise InputError(f"Cannot read {text!r}. Write key=value, with lists as [a,b].") from None
            parsed += parser.parse_overrides([f"{match[1]}={quoted(match[2])}"])
    return parsed


def quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda match: 2 * match[1] + ("\\'" if match[2] else ""), text) + "'"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, str) and value.isidentifier() and value.lower() not in ("true", "false", "null", "inf", "nan"):
        return value
    if isinstance(value, str | os.PathLike):
        return quoted(os.fspath(value))
    return "null" if value is None else str(value)


def as_overrides(settings: dict[str, Any]) -> list[str]:
    """`model={"name": "gat", "heads": 2}` is `model=gat model.heads=2`."""
    return [
        f"{key if key == 'data.name' else key.removesuffix('.name')}={_text(value)}"
        for key, value in flatten(settings).items()
    ]


def alternatives(overrides: Sequence[str]) -> dict[str, list[str]]:
    """The values that each key is given, as text: several for key=a,b,c. A later override replaces an earlier one."""
    return {
        one.get_key_element(): list(one.sweep_string_iterator())
        if one.is_discrete_sweep()
        else [(one.input_line or "").partition("=")[2]]
        for one in _parse(overrides)
    }


def expand(
    command: str, overrides: Sequence[str], config_dir: str | None = None, sweeping: bool = False
) -> Iterator[Job]:
    """One job, or under `sweeping` one for each combination, with `out/<number>` as its folder."""
    parsed, known, passed = _parse(overrides), keys(command), []
    if command in _PASSES_ON:
        theirs = keys(_PASSES_ON[command]) - known
        passed = [one.input_line or "" for one in parsed if one.key_or_group.partition(".")[0] in theirs]
        parsed = [one for one in parsed if one.input_line not in passed]
    given, choices = frozenset(override.key_or_group for override in parsed), []
    resuming = any(one.key_or_group == "resume" and one.value() is True for one in parsed)
    for override in parsed:
        if not override.is_sweep_override():
            line, group = override.input_line or "", override.key_or_group.partition(".")[0]
            # These take a group's option from an earlier run, so Hydra does not know the keys that it has.
            inherited = (resuming or (command, group) == ("predict", "data")) and group not in given
            choices.append([f"++{line}" if inherited and line.startswith(f"{group}.") else line])
        elif sweeping and override.is_discrete_sweep():
            choices.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        else:
            raise InputError(f"{override.input_line} gives several values. Write a list as [a,b], or add --multirun.")
        if (key := override.key_or_group.partition(".")[0]) not in known:
            hint = suggest(key, sorted(known))
            raise InputError(
                f"Unknown setting {override.key_or_group} for `fedgraph {command}`.{hint} --help lists them."
            )
        if command in _READERS and override.key_or_group.startswith("task."):
            raise InputError(f"{override.key_or_group} is for a run. Give it to `fedgraph simulate` or the server.")
    sources = next((one.value() for one in reversed(parsed) if one.key_or_group == "plugins"), None) or []
    if "plugins" in known:
        load_plugins(map(str, sources if isinstance(sources, list) else [sources]))
    combinations = list(itertools.product(*choices))
    jobs = [Job(_settings(command, list(one), config_dir), given, tuple(passed), config_dir) for one in combinations]
    shared = new_run_folder()
    for number, (job, combination) in enumerate(zip(jobs, combinations, strict=True)):
        if sweeping:
            job.config["out"] = str(Path(str(job.config["out"] or shared), str(number)))
            log.info("Job %d: %s", number, " ".join(combination))
        yield job


def _offer_registered() -> None:
    """A component that a plug-in registered without a YAML file gets one from its dataclass's defaults."""
    for group, registry in REGISTRIES.items():
        for name, kind in registry.options.items():
            if not kind.__module__.startswith("fedgraph.") or name not in options(group):
                fields = dataclasses.fields(kind)
                node = {one.name: _MISSING if one.default is dataclasses.MISSING else one.default for one in fields}
                ConfigStore.instance().store(name, node | {registry.key: name}, group=group)


def _settings(command: str, overrides: list[str], config_dir: str | None) -> dict[str, Any]:
    _offer_registered()
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise InputError(f"--config-dir {config_dir} is not a folder.")
        overrides = [*overrides, f"hydra.searchpath=[{quoted(f'file://{Path(config_dir).resolve()}')}]"]
    with _hydra:
        outer = GlobalHydra.instance().hydra  # the caller may be a Hydra application itself
        GlobalHydra.instance().clear()
        try:
            with initialize_config_dir(str(CONF), version_base="1.3"):
                return _compose(command, overrides, [CONF, *([Path(config_dir)] if config_dir else [])])
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise InputError(_explain(error)) from None
        finally:
            GlobalHydra.instance().hydra = outer


def _compose(command: str, overrides: list[str], folders: list[Path]) -> dict[str, Any]:
    config: Any = compose(command, overrides, return_hydra_config=True)
    chosen = {group: name for group, name in config.hydra.runtime.choices.items() if "/" not in group}
    OmegaConf.set_struct(config, False)
    for group, node in Recipes(folders, default_options(command)).rebuilt(chosen):
        _repeat_overrides(overrides, config, OmegaConf.create({group: node}))
    for unused in set(config) - keys(command):  # Hydra's own section, and a recipe's values for other commands
        del config[unused]
    settings: Any = OmegaConf.to_container(config, resolve=True)
    groups = {group: settings.pop(group) for group in sorted(chosen) if group in settings}
    return settings | groups


def _repeat_overrides(overrides: list[str], config: Any, fresh: Any) -> None:
    """Put the one group of `fresh` into `config`, with what the user set in it."""
    (group,) = fresh
    known = flatten(cast("dict[str, Any]", OmegaConf.to_container(fresh)))
    for override in overrides:
        key = override.partition("=")[0].lstrip("+~")
        if key.startswith(f"{group}.") and not override.startswith("~"):
            if not override.startswith("+") and not any(f"{one}.".startswith(f"{key}.") for one in known):
                raise InputError(_unknown(key))
            OmegaConf.update(fresh, key, OmegaConf.select(config, key), force_add=True)
    config[group] = fresh[group]


def _unknown(key: str) -> str:
    return f"Unknown setting {key} for this command and these options. --cfg job lists those there are."


def _explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException) and (match := re.search(r"Could not find '(\w+)/([^']*)'", text)):
        known = sorted(error.options or options(match[1]))
        return f"{match[1]}={match[2]} is unknown.{suggest(match[2], known)} Choose from {', '.join(known)}."
    if match := re.search(r"Could not override '([^']*)'", text):
        return _unknown(match[1])
    return text.split("\nConfig search path")[0].split("\n    full_key")[0].strip()

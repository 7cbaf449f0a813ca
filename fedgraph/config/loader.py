"""Hydra's config loader, with our rules for overrides, presets, plug-ins and a user's own config files.

Every composition goes through `CommandLoader`, also in the processes of a launcher, which get it by pickle.
"""

import copy
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import Overrides
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import GroupDefault, ResultDefault
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from fedgraph.config.help import CONF, SWEEPING, default_options, keys, keys_of_all_commands, options
from fedgraph.config.overrides import as_overrides, flatten, line_of, parse_overrides, quoted, root_of
from fedgraph.config.presets import ALSO_FOR, GROUPS, Presets
from fedgraph.config.repository import CommandRepository, SearchPath, is_built_in, is_of_a_run, is_users
from fedgraph.config.targets import TARGET, TARGETED, merged_targets, opening_targets
from fedgraph.data.tables.io.location import hide_passwords
from fedgraph.errors import InputError
from fedgraph.registry import REGISTRIES, load_plugins
from fedgraph.settings import suggest

log = logging.getLogger(__name__)

REQUIRED = "???"  # Hydra's mark for a setting without a default
# A command, and those whose settings it takes beside its own.
_PASSES_ON = {"table": ("simulate",), "submit": ("server", "predict", "compare")}
_READERS = ("partition", "import", "schema")  # task= tells them how to read the data, and they train nothing
_SCORERS = ("predict", "explain")  # they take their data option from the model's run
_RECORDED = ("format", "id", "versions")  # what a run's config.yaml holds beside its settings
_PARAMS = "hydra.sweeper.params"
_composing = threading.RLock()  # Hydra's config store is global

# Earlier compositions of built-in files alone, by the command and the overrides that choose options.
_composed: dict[tuple[str, ...], DictConfig] = {}


def passed_on(command: str) -> set[str]:
    """The top-level keys that `command` does not use itself, but hands on to the runs that it makes."""
    return {key for other in _PASSES_ON.get(command, ()) for key in keys(other)} - keys(command)


def is_hydras(key: str) -> bool:
    """Whether `key` is one of Hydra's own settings or groups."""
    return key.startswith(("hydra.", "hydra/"))


def plain(config: Any, resolve: bool = False) -> Any:
    """An OmegaConf container `config` as dictionaries and lists, with its interpolations resolved if `resolve`."""
    return OmegaConf.to_container(config, resolve=resolve, enum_to_str=True) if OmegaConf.is_config(config) else config


@contextmanager
def explaining_mistakes() -> Iterator[None]:
    """Turn what Hydra raises in the block about a config or an override into an `InputError`."""
    try:
        yield
    except RecursionError:
        raise InputError("A config includes itself through its defaults list. Give it another name.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise InputError(_explain(error)) from None


def require_single(overrides: Sequence[str], could_sweep: bool) -> None:
    """Refuse key=a,b among the `overrides` of one job, and advise --multirun if the caller `could_sweep`."""
    if swept := next(filter(Override.is_sweep_override, parse_overrides(overrides)), None):
        remedy = "add --multirun" if could_sweep else "give one value at a time"
        raise InputError(f"{line_of(swept)} gives several values. Write a list as [a,b], or {remedy}.")


@cache
def warn_once(message: str) -> None:
    """Log `message` as a warning, unless this process has. A command may compose its settings many times."""
    log.warning("%s", message)


class CommandLoader(ConfigLoaderImpl):
    """Composes the settings of one command.

    It notes two lists of keys under `hydra.runtime`: `overridden` by the overrides, and `configured` by the user's own
    files. The values of an option, such as an experiment, are in neither, apart from those under `hydra`. A third list,
    `passed`, has as overrides what those files set for the runs that the command makes.

    Args:
        command: The command's name. Its defaults are in conf/<command>.yaml.
        search_path: The user's config folders.
        config_name: The primary config, in place of the command's.

    Attributes:
        primary: The name of the config that composition starts from.
    """

    def __init__(self, command: str, search_path: SearchPath, config_name: str | None = None) -> None:
        version.setbase("1.3")
        self.command = command
        self.primary = (config_name or command).removesuffix(".yaml")
        self._has_users_folders = search_path != SearchPath()
        self.config_search_path = search_path.for_hydra()
        self.repository = CommandRepository(self.config_search_path, command, self.primary)
        setup_globals()

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """The primary config under `overrides`, with Hydra's section. Only a `mode` of MULTIRUN allows sweeps."""
        return self.load_configuration(self.primary, list(overrides), mode)

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *_: Any, **__: Any
    ) -> DictConfig:
        parsed = parse_overrides(overrides)
        if run_mode == RunMode.RUN:
            require_single(overrides, could_sweep=self.command in SWEEPING)
        with explaining_mistakes():
            plugins = self._early_plugins(parsed)
        if "plugins" in keys(self.command):
            load_plugins(plugins)
        with _composing, explaining_mistakes():
            _offer_registered()
            try:
                lines = self.for_hydra(overrides)
                config = self._load(config_name, lines, run_mode)
                if emptying := merged_targets(config, lines):
                    config = self._load(config_name, [*emptying, *lines], run_mode)
            except HydraException:
                self._check_keys(parsed, set())
                raise
            except KeyError as error:
                raise InputError(f"hydra.job.env_copy lists {error.args[0]}, which is not set.") from None
            self._finish(config, parsed)
            listed = _as_list(plain(config.get("plugins"), resolve=True))
        if listed != plugins:
            load_plugins(listed)
        return config

    def for_hydra(self, overrides: Sequence[str]) -> list[str]:
        """The user's `overrides` as Hydra must get them. Applied twice, this changes nothing more."""
        parsed = parse_overrides(overrides)
        given = {override.key_or_group for override in parsed}
        resuming = any(override.key_or_group == "resume" and override.value() is True for override in parsed)
        lines = []
        for override in parsed:
            line = line_of(override)
            group = root_of(override.key_or_group)
            # Such a group takes its option from an earlier run, so Hydra does not know the keys that it has.
            inherited = (resuming or (self.command in _SCORERS and group == "data")) and group not in given
            if (inherited and group != "hydra" and line.startswith(f"{group}.")) or line.startswith("data.args."):
                line = f"++{line}"
            elif line.startswith("+experiment="):
                line = line[1:]  # the group is in the defaults list already, so that `experiment=` works too
            elif override.key_or_group.startswith(f"{_PARAMS}.") and not override.is_delete():
                line = _as_parameter(override)
            lines.append(line)
        return opening_targets(lines)

    def _load(self, config_name: str | None, lines: list[str], mode: RunMode) -> DictConfig:
        """What Hydra composes from the overrides `lines`."""
        parsed = parse_overrides(lines)
        own = [override for override in parsed if not override.is_hydra_override()]
        if mode == RunMode.MULTIRUN:
            config = super().load_configuration(config_name, _lenient(parsed), mode)
        elif self._has_users_folders or config_name != self.command or len(own) < len(parsed):
            config = super().load_configuration(config_name, lines, mode)
        else:
            values = Overrides(self.repository, parsed).config_overrides
            config = self._with_options([line_of(override) for override in parsed if override not in values])
            self._apply_overrides_to_config(values, config)
            config.hydra.runtime.cwd = str(Path.cwd())
        return config

    def _with_options(self, choices: list[str]) -> DictConfig:
        """The command's config under the overrides `choices`. It is kept, as it is most of Hydra's work."""
        key = (self.command, *choices)
        if key not in _composed:
            config = super().load_configuration(self.command, choices, RunMode.RUN)
            chosen = [f"{group}/{name}" for group, name in config.hydra.runtime.choices.items() if name]
            if not all(is_hydras(path) or (CONF / f"{path}.yaml").is_file() for path in chosen):
                return config  # a plug-in may register its option anew
            _composed[key] = config
        return copy.deepcopy(_composed[key])

    def _early_plugins(self, parsed: list[Override]) -> list[str]:
        """The plug-ins that are known before composing, which may need the options that they register."""
        last = {override.key_or_group: override for override in parsed if not override.is_sweep_override()}
        if "plugins" in last:
            return _as_list(last["plugins"].value())
        experiment = [f"experiment/{last['experiment'].value()}"] if "experiment" in last else []
        configs = filter(None, map(self.repository.load_config, [self.primary, *experiment]))
        lists = (plain(config.config).get("plugins") for config in configs if OmegaConf.is_dict(config.config))
        return [source for source in _as_list(next(filter(None, lists), None)) if "${" not in source]

    def _check_keys(self, parsed: list[Override], own: set[str]) -> None:
        """Refuse an override that is neither the command's, nor Hydra's, nor one of the user's `own` keys or groups."""
        known = keys(self.command) | passed_on(self.command)
        for override in parsed:
            key = override.key_or_group
            root = root_of(key)
            users_group = self.repository.group_exists(root) and not (CONF / root).is_dir() and root != "hydra"
            if not (root in known or root in own or is_hydras(key) or users_group):
                hint = _hint_on_cores(known) if root in ("workers", "processes") else suggest(root, sorted(known))
                raise InputError(f"Unknown setting {key} for `fedgraph {self.command}`.{hint} --help lists them.")
            if override.is_delete() and key in keys(self.command) - {"experiment"}:
                raise InputError(f"`fedgraph {self.command}` needs {key}, so it cannot be deleted. Set it instead.")
            if self.command in _READERS and key.startswith("task."):
                raise InputError(f"{key} is for a run. Give it to `fedgraph simulate` or the server.")

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        merger = _Merger(self.command, Presets(defaults, repo, default_options(self.command)))
        config = merger._compose_config_from_defaults_list(defaults, repo)
        sweeper = config.hydra.sweeper
        if "params" in sweeper and sweeper.params is None and not sweeper.get("search_space"):
            sweeper.params = {}  # an override cannot add to null
        configured = merger.configured
        if not merger.includes_command:  # a complete config, in which most values are our defaults
            usual = plain(CommandLoader(self.command, SearchPath()).compose([]))
            if is_of_a_run(config):
                # It may lack newer settings, and leave to replace a folder was given for that run alone.
                lacking = usual.keys() - set(config) | usual.keys() & {"resume", "overwrite"}
                config.update({key: usual[key] for key in lacking})
            usual = flatten(usual) | default_options(self.command)
            configured = {key: value for key, value in configured.items() if usual.get(key, REQUIRED) != value}
        if self.primary != self.command:
            self._check_complete(config)
        with open_dict(config.hydra.runtime):
            config.hydra.runtime.configured = [key for key in configured if root_of(key) not in _RECORDED]
        return config

    def _check_complete(self, config: DictConfig) -> None:
        """Refuse a primary config that lacks settings of the command."""
        if self.primary in options(""):
            raise InputError(f"--config-name {self.primary} is the config of `fedgraph {self.primary}`. Run that.")
        if missing := sorted(keys(self.command) - {"experiment", *config}):
            raise InputError(
                f"The config {self.primary} lacks {missing[0]}, a setting of `fedgraph {self.command}`. Start its "
                f"defaults list with `- {self.command}`, and choose options there as in `- override model: gat`."
            )

    def _finish(self, config: DictConfig, parsed: list[Override]) -> None:
        """Check the keys of a composed `config`, note the overridden ones, and take out what must not be kept."""
        configured = list(config.hydra.runtime.configured)
        own = {root_of(key) for key in configured if not is_hydras(key)}
        own_groups = {group for group in config.hydra.runtime.choices if not (CONF / group).is_dir()}
        variables = _variables(config)
        self._check_keys(parsed, own | own_groups | variables)
        if isinstance(config.get("experiment"), DictConfig) and "experiment" not in variables:
            raise InputError(
                f"experiment={config.hydra.runtime.choices.get('experiment')} sets nothing, since its keys land under "
                "`experiment`. Make `# @package _global_` the first line of its file."
            )
        # A sweeper and the records get the overrides as the user wrote them, and not as `for_hydra` did.
        task = [override for override in parsed if not override.is_hydra_override()]
        config.hydra.overrides.task = list(map(line_of, task))
        naming = plain(config.hydra.job.config.override_dirname)
        config.hydra.job.override_dirname = get_overrides_dirname(task, **naming)
        overridden = [override.key_or_group for override in parsed]
        with open_dict(config.hydra.runtime):
            config.hydra.runtime.overridden = overridden
            config.hydra.runtime.passed = self._take_passed(config, configured)
        if config.hydra.job.name == "UNKNOWN_NAME":
            config.hydra.job.name = self.command
        given = {*configured, *overridden}
        on_rows = config.hydra.runtime.choices.get("trainer") == "rows"
        if on_rows and "trainer.epochs" in given and "trainer.steps" not in given:
            config.trainer.steps = None  # its default would replace the user's epochs
        values = flatten(plain(config))
        for key, value in values.items():
            if not is_hydras(key) and (hidden := hide_passwords(value)) != value:
                OmegaConf.update(config, key, hidden, merge=False)
        self._remove_strays(config, own, variables)

    def _take_passed(self, config: DictConfig, configured: list[str]) -> list[str]:
        """Move the `configured` settings that are for the command's runs out of `config`, into overrides."""
        theirs = passed_on(self.command) & set(map(root_of, configured))
        sections = {key: plain(config[key], resolve=True) for key in map(str, config) if root_of(key) in theirs}
        values = flatten(sections) | dict(config.hydra.runtime.choices)
        passed = {key: values[key] for key in configured if root_of(key) in theirs}
        for key in [key for key in passed if key.startswith("data.") and key.count(".") > 1]:
            setting = key.split(".")[1]  # its value is a dictionary, as that of data.args is
            passed[f"data.{setting}"] = sections["data"][setting]
            del passed[key]
        with open_dict(config):
            for key in sections:
                del config[key]
        return as_overrides(hide_passwords(passed))

    def _remove_strays(self, config: DictConfig, own: set[str], variables: set[str]) -> None:
        """Remove the top-level keys that are neither the command's nor `variables`."""
        for key in sorted(map(str, set(config) - keys(self.command) - variables - {"hydra"})):
            for_other_command = key in keys_of_all_commands()
            problem = f"{key}, which is no setting of `fedgraph {self.command}`."
            hint = suggest(key, sorted(keys(self.command)))
            if key in own:
                raise InputError(f"Your config sets {problem}{hint} --help lists them.")
            if not for_other_command and key not in _RECORDED:
                warn_once(f"An option sets {problem}{hint}")
            with open_dict(config):
                del config[key]


class _Merger(ConfigLoaderImpl):
    """Hydra's merge of one defaults list, without the values of presets that are meant for other options.

    Attributes:
        configured: The values and options that the user's own files set, by dotted key.
        includes_command: Whether the command's built-in config is among the files.
    """

    def __init__(self, command: str, presets: Presets) -> None:
        self._command = command
        self._presets = presets
        self.configured: dict[str, Any] = {}
        self.includes_command = False

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        path = str(default.config_path)
        file = copy.copy(super()._load_single_config(default, repo))
        if not isinstance(file.config, DictConfig):
            raise InputError(f"The config {path} must hold settings as `key: value`, not a list.")
        if not default.package:  # Hydra has copied any other into its package
            file.config = copy.deepcopy(file.config)
            for key in {ALSO_FOR, *self._presets.misfits(path)} & set(file.config):
                if key != ALSO_FOR and is_users(file):
                    warn_once(self._presets.explain_misfit(path, key))
                del file.config[key]
        self.includes_command |= path == self._command and is_built_in(file)
        if is_users(file):
            chosen = [entry for entry in file.defaults_list or () if isinstance(entry, GroupDefault) and entry.value]
            values = flatten(plain(file.config)) | {str(entry.group).lstrip("/"): entry.value for entry in chosen}
            is_option = self._presets.option_of(path) is not None
            self.configured |= {key: value for key, value in values.items() if is_hydras(key) or not is_option}
        return file


def _hint_on_cores(known: set[str]) -> str:
    """How a command with the `known` settings uses several cores, for a user who named another command's way."""
    if "workers" in known:
        return " A client's processes are its workers=."
    if "processes" in known:
        return " Only `fedgraph client` has workers. A simulation spreads its clients with processes=."
    threads = " This command takes threads=." if "threads" in known else ""
    return f" `fedgraph client` has workers, and a simulation has processes.{threads}"


def _variables(config: DictConfig) -> set[str]:
    """The top-level keys of `config` that an interpolation reads, apart from our groups of settings."""
    texts = " ".join(str(value) for value in flatten(plain(config)).values() if "${" in str(value))
    read = set(re.findall(r"(?:\$\{|[:,])\s*\.*([\w-]+)", texts))
    return read & set(map(str, config)) - (set(GROUPS) - {"experiment"})


def _lenient(parsed: list[Override]) -> list[str]:
    """The overrides for the config of a whole sweep, which lacks the keys of the options that only its jobs choose."""
    lenient = []
    for override in parsed:
        if override.is_hydra_override() or "." not in override.key_or_group:
            lenient.append(line_of(override))
        elif not override.is_delete():
            lenient.append(f"++{line_of(override).lstrip('+')}")
    return lenient


def _as_parameter(override: Override) -> str:
    """An override of one entry of `hydra.sweeper.params`, whose key may have dots and whose values are one text."""
    is_text = override.value_type == ValueType.ELEMENT and isinstance(override.value(), str)
    values = str(override.value()) if is_text else line_of(override).partition("=")[2]
    return f"++{_PARAMS}={{{override.key_or_group.removeprefix(f'{_PARAMS}.')}:{quoted(values)}}}"


def _as_list(sources: Any) -> list[str]:
    return [str(source) for source in (sources if isinstance(sources, list) else [sources]) if source]


def _offer_registered() -> None:
    """A component that a plug-in registered without a YAML file gets one from its dataclass's defaults."""
    for group, registry in REGISTRIES.items():
        with_file = options(group)
        for name, cls in registry.options.items():
            if not cls.__module__.startswith("fedgraph.") or name not in with_file:
                node = {field.name: REQUIRED if field.default is MISSING else field.default for field in fields(cls)}
                ConfigStore.instance().store(name, node | {registry.key: name}, group=group)


def _explain(error: BaseException) -> str:
    """Hydra's error as a short message, without its search path and stack of keys."""
    text = str(error)
    if isinstance(error, MissingConfigException):
        if text.startswith("Cannot find primary config"):
            return f"There is no config {error.missing_cfg_file}. Give the folder that holds it with --config-dir."
        if match := re.search(r"Could not find '((?:hydra/)*(?:sweeper/)?\w+)/([^']*)'", text):
            known = sorted(error.options or options(match[1]))
            install = ", or install its plug-in" if match[1] in ("hydra/launcher", "hydra/sweeper") else ""
            return (
                f"{match[1]}={match[2]} is unknown.{suggest(match[2], known)} Choose from {', '.join(known)}{install}."
            )
    if (match := re.match(r"In '[^']*': Could not override '([^']*)'", text)) and match[1] in GROUPS:
        return f"The defaults list has no {match[1]} to override. For table and submit, write `{match[1]}: OPTION`."
    if match := re.match(r"Could not override '([^']*)'", text):
        if match[1] in GROUPS:
            return f"This config is complete, so {match[1]}= cannot choose another option. Edit a copy of the file."
        listing = "--cfg hydra" if is_hydras(match[1]) else "--cfg job"
        adding = f" Write +{match[1]}= to add an argument of a {TARGET}." if root_of(match[1]) in TARGETED else ""
        return (
            f"Unknown setting {match[1]} for this command and these options. {listing} lists those there are.{adding}"
        )
    text = text.split("\nConfig search path")[0].split("\n    full_key")[0].split("\nfull_key")[0].strip()
    if isinstance(error.__cause__, OmegaConfBaseException):
        return f"{text}: {_explain(error.__cause__)}".removeprefix(": ")
    return text

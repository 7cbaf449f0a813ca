"""An option of some groups may be a recipe: it chooses other groups' options, and sets their values.

Those values are meant for the options that the recipe would get on its own. Hydra merges them into any option, so
the groups in which another was chosen are put together again here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

_RECIPES = ("exchange", "task", "data", "experiment")  # a later one wins


@dataclass
class _Option:
    """`values` are from the top of the settings down."""

    picks: dict[str, Any] = field(default_factory=dict)
    values: Any = field(default_factory=OmegaConf.create)


@dataclass(frozen=True)
class Recipes:
    """`folders` are searched in order. `defaults` are the command's options."""

    folders: Sequence[Path]
    defaults: dict[str, Any]

    def rebuilt(self, chosen: dict[str, Any]) -> Iterator[tuple[str, DictConfig]]:
        """Each group into which Hydra merged values for another option, without those."""
        recipes = {name: self._read(name, chosen[name]).values for name in _RECIPES if chosen.get(name)}
        meant = {name: self._picks({name: chosen[name]}) for name in recipes}
        for group, option in chosen.items():
            setting = [name for name, values in recipes.items() if name != group and group in values]
            fitting = [name for name in setting if meant[name].get(group) == option]
            if option and fitting != setting:
                layers = [self._read(group, option).values, *(recipes[name] for name in fitting)]
                merged: Any = OmegaConf.merge(*(OmegaConf.masked_copy(layer, group) for layer in layers))
                yield group, merged[group]

    def _picks(self, picks: dict[str, Any]) -> dict[str, Any]:
        for name in reversed(_RECIPES):
            if option := (self.defaults | picks).get(name):
                picks = self._read(name, option).picks | picks
        return self.defaults | picks

    def _read(self, group: str, option: str) -> _Option:
        name = option.lstrip("/") if option.startswith("/") else f"{group}/{option}"
        path = next((path for folder in self.folders if (path := folder / f"{name}.yaml").is_file()), None)
        if path is None:  # a plug-in's
            return _Option(values=OmegaConf.create({group: ConfigStore.instance().load(f"{name}.yaml").node}))
        text, found = path.read_text(), _Option()
        own: Any = OmegaConf.create(text)
        entries = list(own.pop("defaults", []))
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                found.values = OmegaConf.merge(found.values, own if "@package _global_" in text else {group: own})
            elif isinstance(entry, str):
                included = self._read(group, entry.partition("@")[0])
                found = _Option(found.picks | included.picks, OmegaConf.merge(found.values, included.values))
            else:
                found.picks |= {key.removeprefix("override").strip(" /"): value for key, value in entry.items()}
        return found

"""A model file: the module's `state_dict`, with the settings and the schema that it was trained for."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.state_files import own_model
from fedgraph.files import folder_name
from fedgraph.graph.array_files import load_arrays, save_arrays
from fedgraph.graph.schema import Schema
from fedgraph.registry import load_plugins
from fedgraph.settings import Natural, Settings, parse
from fedgraph.training.weights import Arrays, Weights, to_arrays, to_tensors

FORMAT = 1
BEST, LAST = "model.safetensors", "last.safetensors"
CONFIG, CLIENTS = "config.yaml", "clients"


class _Header(Settings):
    plan: dict[str, Any]
    clients: tuple[str, ...]
    schema: Schema
    label_sums: tuple[float, ...]
    round: Natural
    val: dict[str, Any]
    own: dict[str, Natural] | None = None


@dataclass(frozen=True)
class ModelFile:
    """`plan` holds the run's settings, and `val` the scores of this round, if it is the best.

    If each client kept a model of its own, `own` gives the round of each, and `arrays` are only the server's.
    `run`, the run's id, and `states`, where simulated clients kept theirs, come from the folder around the file.
    So the same seed gives the same file.
    """

    plan: dict[str, Any]
    clients: tuple[str, ...]
    schema: Schema
    label_sums: tuple[float, ...]
    round: int
    val: dict[str, Any]
    arrays: Arrays
    run: str = ""
    own: dict[str, int] | None = None
    states: Path | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        """`path` is a model file, or a run's folder for its best model."""
        path = path / BEST if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"There is no model at {path}. Give the folder of a run that has ended.")
        header, arrays = load_arrays(path, FORMAT)
        return cls(
            **vars(parse(_Header, header)), arrays=arrays, run=_run_in(path.parent), states=path.parent / CLIENTS
        )

    def save(self, path: Path) -> None:
        header = _Header(
            **{name: value for name, value in vars(self).items() if name not in ("arrays", "run", "states")}
        )
        save_arrays(path, FORMAT, header.plain(), self.arrays)

    def round_of(self, client: str) -> int:
        if self.own is not None and client not in self.own:
            raise InputError(
                f"Each client of this run has a model of its own, and {client} is not one of them. "
                f"They are {', '.join(list(self.own)[:20])}."
            )
        return self.round if self.own is None else self.own[client]

    def weights_for(self, module: nn.Module, model: str, schema: Schema) -> Weights:
        """The weights, if they fit this module and were trained on this schema."""
        if difference := self.schema.difference(schema):
            raise InputError(f"The earlier model was trained on data of another schema: here {difference}.")
        like, aliases = Weights.of(module), module.state_dict().keys()
        unknown = {name: array for name, array in self.arrays.items() if name not in aliases}
        weights = Weights(
            {name: self.arrays[name] for name in like.parameters if name in self.arrays} | unknown,
            {name: self.arrays[name] for name in like.buffers if name in self.arrays},
        )
        if why := like.mismatch(weights) if self.plan["model"]["name"] == model else f"it is not model={model}":
            used = " ".join(
                f"model{'' if key == 'name' else '.' + key}={value}" for key, value in self.plan["model"].items()
            )
            raise InputError(f"The earlier model does not fit: {why}. It was trained with {used}.")
        return weights


def _run_in(folder: Path) -> str:
    try:
        return str(yaml.safe_load((folder / CONFIG).read_bytes())["id"])
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return ""


def state_of(module: nn.Module, weights: Weights) -> Arrays:
    """The `state_dict` of the module with these weights."""
    weights.load_into(module)
    return to_arrays({name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)})


def load_model(path: str | os.PathLike[str], client: str | None = None) -> nn.Module:
    """The best model of a run's folder, or a model file, as a plain PyG module in evaluation mode.

    It is called as `model(x, edge_index)`. `model.output_names` names the columns that it returns.
    `client` says whose model to take from a simulation in which each has its own.
    """
    stored = ModelFile.load(Path(path).expanduser())
    if stored.own is not None and stored.states is not None:
        if client is None:
            raise InputError(
                f"Each client of this run has a model of its own. Give client={stored.clients[0]!r} or another, "
                "or in a deployment the client's state folder."
            )
        state, number = stored.states / folder_name(client), stored.round_of(client)
        stored = replace(stored, arrays=own_model(state, client, stored.run, number))
    load_plugins()
    plan = parse(ClientRunConfig, stored.plan)
    module = plan.standalone(stored.schema)
    module.load_state_dict(to_tensors(stored.arrays, torch.device("cpu")))
    module.output_names = list(plan.task.target(stored.schema).names)  # type: ignore[assignment]
    return module.eval()

"""A model file: the module's `state_dict`, with the settings and the schema that it was trained for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.federation.stored import load_arrays, save_arrays
from fedgraph.graph.schema import Schema
from fedgraph.settings import parse
from fedgraph.training.weights import Arrays, Weights, to_arrays

FORMAT = 1
BEST, LAST = "model.safetensors", "last.safetensors"


@dataclass(frozen=True)
class ModelFile:
    model: dict[str, Any]
    schema: Schema
    round: int
    arrays: Arrays

    @classmethod
    def of(cls, module: nn.Module, model: dict[str, Any], schema: Schema, round_number: int) -> Self:
        state = {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
        return cls(model, schema, round_number, to_arrays(state))

    @classmethod
    def load(cls, path: Path) -> Self:
        """`path` is a model file, or a run's folder for its best model."""
        path = path / BEST if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"There is no model at {path}. Give the folder of a run that has ended.")
        header, arrays = load_arrays(path, FORMAT)
        return cls(header["model"], parse(Schema, header["schema"]), header["round"], arrays)

    def save(self, path: Path) -> None:
        save_arrays(
            path,
            FORMAT,
            {"model": self.model, "schema": self.schema.plain(), "round": self.round},
            self.arrays,
        )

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
        if why := like.mismatch(weights) if self.model["name"] == model else f"it is not model={model}":
            used = " ".join(f"model{'' if key == 'name' else '.' + key}={value}" for key, value in self.model.items())
            raise InputError(f"The earlier model does not fit: {why}. It was trained with {used}.")
        return weights

"""The models that the server sends, as each client is to hold them."""

from collections.abc import Sequence
from typing import Any

from fedgraph.federation import messages
from fedgraph.federation.aggregation import Aggregator
from fedgraph.federation.compression import Downlink
from fedgraph.federation.flower import to_record
from fedgraph.training.weights import Arrays, Weights, flatten, unflatten

EVERYONE = ""  # no client has the empty name


class Sender:
    """`kind` is the compression, and `held` a checkpoint's. Each model is encoded once for all who get it."""

    def __init__(self, aggregator: Aggregator, clients: Sequence[str], kind: str, held: Arrays) -> None:
        self._aggregator, self._names = aggregator, clients if aggregator.by_client else [EVERYONE]
        self._link = None if kind == "none" else Downlink(kind, held)
        self.advance(compress=not held)

    @property
    def held(self) -> Arrays:
        return self._link.held if self._link else {}

    def advance(self, compress: bool = True) -> None:
        """Take up the aggregator's new models."""
        self._models = {name: self._aggregator.model_for(name) for name in self._names}
        self._records: dict[tuple[str, bool], dict[str, Any]] = {}
        if self._link and compress:
            self._link.advance({name: flatten(model.parameters) for name, model in self._models.items()})

    def model_for(self, client: str) -> Weights:
        """Before any rounding."""
        return self._models[self._name_for(client)]

    def records(self, client: str, whole: bool = False) -> dict[str, Any]:
        name = self._name_for(client)
        change = self._link.change_for(client, name) if self._link and not whole else None
        if (key := (name, change is None)) not in self._records:
            model = self._as_held(name)
            self._records[key] = (
                messages.weight_records(model)
                if change is None
                else messages.weight_records(Weights({}, model.buffers)) | {messages.CHANGE: to_record(change)}
            )
        return self._records[key]

    def confirm(self, client: str) -> None:
        """The client has answered, so it holds this round's model."""
        if self._link:
            self._link.confirm(client)

    def _name_for(self, client: str) -> str:
        return client if self._aggregator.by_client else EVERYONE

    def _as_held(self, name: str) -> Weights:
        model = self._models[name]
        return model.updated(unflatten(self._link.held[name], model.parameters)) if self._link else model

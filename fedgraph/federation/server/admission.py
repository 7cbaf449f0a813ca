"""Who may join a run: the holders of one split's partitions, or of tables imported with one schema."""

from collections.abc import Collection
from dataclasses import replace

from fedgraph.data.tables.schema.model import schema_of
from fedgraph.errors import InputError
from fedgraph.federation.messages import Introduction
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.graph.partition import in_name_order
from fedgraph.graph.schema import Schema
from fedgraph.graph.small import holds_small_graphs
from fedgraph.settings import parse
from fedgraph.transport.channel import Party


def _without_scaling(schema: Schema) -> Schema:
    if holds_small_graphs(schema):
        return schema
    return replace(schema, encoding=schema_of(schema.encoding).unscaled().encoding())


class Admission:
    """The first client to join sets the standard, which lapses if all leave before the run begins.

    `start` is what the run starts from. `names` are its clients, where they are known beforehand.
    """

    def __init__(self, clients: int | None, start: Checkpoint | ModelFile | None, names: tuple[str, ...] = ()) -> None:
        self._standard = start.progress.introduction if isinstance(start, Checkpoint) else None
        self._trained = start.schema if isinstance(start, ModelFile) else None
        self._names = self._standard.clients if self._standard else names
        self._count = len(self._names) or clients
        self.settled = self._standard is not None

    def admit(self, party: Party, introduction: object, connected: Collection[str], trial: bool = False) -> None:
        name = party.name
        if party.role != "client":
            raise InputError(f"{name} has the role {party.role}, and this server admits only clients with a partition.")
        if party.rank:
            raise InputError(f"{name} connects as its worker {party.rank}, and this server admits only worker 0.")
        offered = parse(Introduction, introduction)
        if name not in offered.clients or offered.clients != in_name_order(set(offered.clients)):
            raise InputError(f"The partition of {name} lists its clients wrongly.")
        if self._trained is not None:
            self._check_schema(name, offered, self._trained, "the model")
        standard = self._standard if self.settled or connected else None
        if standard is not None:
            self._check_fit(name, offered, standard, "this run" if self.settled else in_name_order(connected)[0])
        if offered.imported:
            self._check_room(name, connected)
        elif self._count not in (None, len(offered.clients)):
            raise InputError(
                f"Partitioning mismatch: {name} has one of {len(offered.clients)} partitions, "
                f"and the server expects clients={self._count}."
            )
        if standard is None and not trial:
            self._standard = offered

    def missing(self, connected: Collection[str]) -> tuple[int, str]:
        """How many clients are still to join, and who, in words."""
        if names := self._expected():
            away = [name for name in names if name not in connected]
            return len(away), ", ".join(away)
        count = (self._count or 1) - len(connected)
        return count, f"{count} of {self._count} clients" if self._count else "The clients"

    def settle(self, connected: Collection[str]) -> Introduction:
        """From now on only this run's clients are admitted."""
        assert self._standard is not None
        self._names = self._expected() or in_name_order(connected)
        self._standard, self.settled = replace(self._standard, clients=self._names), True
        return self._standard

    def _expected(self) -> tuple[str, ...]:
        return self._standard.clients if self._standard and not self._standard.imported else self._names

    def _check_schema(self, name: str, offered: Introduction, schema: Schema, whose: str) -> None:
        # Imported tables are scaled when they join, so theirs does not matter once the run's scaling is fixed.
        loose = offered.imported and (self.settled or self._trained is not None)
        ours, theirs = (_without_scaling(one) if loose else one for one in (schema, offered.schema))
        if difference := ours.difference(theirs):
            raise InputError(f"Feature schema mismatch between {name} and {whose}: {difference}.")

    def _check_fit(self, name: str, offered: Introduction, standard: Introduction, whose: str) -> None:
        self._check_schema(name, offered, standard.schema, whose)
        if offered.partitioning != standard.partitioning or not (
            offered.imported or offered.clients == standard.clients
        ):
            raise InputError(
                f"Partitioning mismatch: the partition of {name} is marked {offered.partitioning}, and that of "
                f"{whose} {standard.partitioning}. All must be parts of one split of the same data, or all imported."
            )

    def _check_room(self, name: str, connected: Collection[str]) -> None:
        if self._count is None:
            raise InputError("Imported tables do not say how many owners there are. Start the server with clients=N.")
        if self._names and name not in self._names:
            raise InputError(f"{name} is not one of this run's clients.")
        if len(set(connected) - {name}) >= self._count:
            raise InputError(f"The server has all of its clients={self._count}, so there is no room for {name}.")

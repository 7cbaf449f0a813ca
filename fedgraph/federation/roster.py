"""Who may join a run: the holders of the partitions of one split of one graph."""

from fedgraph.errors import InputError
from fedgraph.federation.messages import Introduction
from fedgraph.graph.partition import in_name_order
from fedgraph.settings import parse
from fedgraph.transport.frames import Hello


def check_fit(name: str, offered: Introduction, reference: Introduction, whose: str) -> None:
    if difference := reference.schema.difference(offered.schema):
        raise InputError(f"Feature schema mismatch between {name} and {whose}: {difference}.")
    if (offered.partitioning, offered.clients) != (reference.partitioning, reference.clients):
        raise InputError(
            f"Partitioning mismatch: {name} has a part of the split {offered.partitioning}, and {whose} of "
            f"{reference.partitioning}. Give all clients folders from one `fedgraph partition`."
        )


class Roster:
    """The first client to join sets the standard, which lapses if all leave before the run begins."""

    def __init__(self, clients: int | None, resumed: Introduction | None) -> None:
        self.introduction, self.settled = resumed, resumed is not None
        self._clients = clients

    def admit(self, hello: Hello, connected: set[str]) -> None:
        offered = parse(Introduction, hello.introduction)
        if hello.name not in offered.clients or offered.clients != in_name_order(set(offered.clients)):
            raise InputError(f"The partition of {hello.name} lists its clients wrongly.")
        if self.introduction is not None and (self.settled or connected):
            whose = "this run" if self.settled else in_name_order(connected)[0]
            check_fit(hello.name, offered, self.introduction, whose)
        elif self._clients not in (None, len(offered.clients)):
            raise InputError(
                f"Partitioning mismatch: {hello.name} has one of {len(offered.clients)} partitions, "
                f"and the server was started with clients={self._clients}."
            )
        elif not hello.trial:
            self.introduction = offered

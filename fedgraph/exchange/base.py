"""Both ends of the peer protocol: the owner's gate and service, and the asker's stubs and cache."""

from typing import ClassVar, Literal

from fedgraph.graph.partition import Partition
from fedgraph.registry import Component, Registry
from fedgraph.settings import Seconds


class Exchange(Component):
    """What travels between clients in a run. Its name is the consent that each client must give."""

    # Whether clients compute together, so that all of them must be sent every message of the server.
    in_step: ClassVar[bool] = False

    @property
    def skips(self) -> bool:
        """Whether a client goes on when a peer is away."""
        return True

    def visible(self, partition: Partition) -> Partition:
        """The part of a partition that training reads."""
        return partition


exchanges: Registry[Exchange] = Registry("exchange", "fedgraph.exchange.services", "fedgraph.exchange.kvstore")

NONE = "none"
FEATURES = "features"
ACTIVATIONS = "activations"
AGGREGATES = "aggregates"


@exchanges.register(NONE)
class NoExchange(Exchange):
    def visible(self, partition: Partition) -> Partition:
        return partition.without_cut_edges()


class CallingExchange(Exchange):
    """An exchange in which peers call each other. A call is retried for up to `timeout` seconds."""

    timeout: Seconds
    on_failure: Literal["fail", "skip"]

    @property
    def skips(self) -> bool:
        return self.on_failure == "skip"


@exchanges.register(FEATURES)
class FeatureExchange(CallingExchange):
    """Peers are asked for neighbours and feature rows."""

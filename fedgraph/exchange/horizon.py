"""The time of the latest event that carries messages, over all owners."""

import numpy as np

from fedgraph.exchange import FEATURES
from fedgraph.exchange.calls import Caller
from fedgraph.exchange.services import Visit, service
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import TIME
from fedgraph.transport.wire import Packet, WireError

HORIZON = "horizon"


def _latest(partition: Partition) -> float:
    columns = [part.columns for part in partition.nodes.values()] + [part.columns for part in partition.edges.values()]
    return max(
        (float(np.fmax.reduce(np.asarray(of[TIME]), initial=-np.inf)) for of in columns if TIME in of), default=0
    )


@service(HORIZON, FEATURES)
def _serve(visit: Visit, request: Packet) -> Packet:
    visit.gate.permit(None, [TIME])
    return Packet({}, {TIME: np.array(_latest(visit.partition), np.float64)})


def _unpack(reply: Packet) -> float:
    time = reply.arrays.get(TIME)
    if time is None or time.shape != () or not time < np.inf:
        raise WireError("the time is missing, or is not one number")
    return float(time)


def horizon(caller: Caller) -> float:
    partition, peers, times = caller.partition, caller.peers, [_latest(caller.partition)]
    if peers is not None:
        calls = [peers.start(name, Packet({"kind": HORIZON})) for name in partition.clients if name != partition.name]
        times += [time for call in calls if (time := peers.finish(call, _unpack)) is not None]
    return max(times)

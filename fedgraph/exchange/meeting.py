"""The peer call in which two owners who imported apart resolve their cut edges.

The request is the asker's offer. The reply is the answer to it and the owner's own offer, so one call tells
the asker all that it needs, and the owner keeps nothing.
"""

from collections.abc import Iterable

import numpy as np

from fedgraph.data.tables.offers import answer_offer, make_offer, read_answer, read_offer
from fedgraph.errors import FedgraphError
from fedgraph.exchange import ACTIVATIONS, AGGREGATES, FEATURES
from fedgraph.exchange.peers import Peers
from fedgraph.exchange.services import Visit, service
from fedgraph.graph.partition import Partition
from fedgraph.transport.wire import Packet, WireError

Arrays = dict[str, np.ndarray]

MEET = "meet"

_ANSWER = "unknown"


@service(MEET, FEATURES, ACTIVATIONS, AGGREGATES)
def _serve(visit: Visit, request: Packet) -> Packet:
    imported, peer = visit.stored, visit.peer
    try:
        return Packet({}, answer_offer(imported, peer, request.arrays) | make_offer(imported, peer))
    except FedgraphError as error:
        raise WireError(str(error)) from None


def offer_and_answer(reply: Arrays) -> tuple[Arrays, Arrays]:
    offer = {name: array for name, array in reply.items() if name != _ANSWER}
    return offer, {name: array for name, array in reply.items() if name == _ANSWER}


def meet(imported: Partition, others: Iterable[str], peers: Peers) -> dict[str, Arrays]:
    """The reply of each peer that is not skipped."""
    offers = {peer: make_offer(imported, peer) for peer in others}
    calls = {peer: peers.start(peer, Packet({"kind": MEET}, offer)) for peer, offer in offers.items()}
    replies = {}
    for peer, call in calls.items():
        if (reply := peers.finish(call, lambda packet: packet.arrays)) is not None:
            offer, answer = offer_and_answer(reply)
            read_offer(imported, peer, offer)
            read_answer(peer, answer, len(offers[peer]["keys"]))
            replies[peer] = reply
    return replies

"""Handing clients a finished model, with which each scores its own nodes. The server sees only counts."""

import logging
import secrets
from dataclasses import replace
from typing import Any

from flwr.app import Message, RecordDict

from fedgraph.errors import InputError
from fedgraph.federation import messages
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.messages import Delivery, Introduction, JoinSpec, ModelSource, RoundRequest, RoundStats
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.setup import describe
from fedgraph.training.weights import Weights
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


def source_of(model: ModelFile) -> ModelSource:
    return ModelSource(run=model.run, round=model.round, own=model.own)


def deliver(
    client_manager: ClientManager, order: RoundRequest, model: ModelFile, weights: Weights, needed: int
) -> dict[str, Any]:
    """Returns the bytes that it took, the clients that it missed, and how many rows each flagged."""
    records, requests = {} if model.own else messages.weight_records(weights), {}
    for name, node in client_manager.node_ids.items():
        delivery = Delivery(round=model.round_of(name), val=model.val, run=model.run, own=bool(model.own))
        note = messages.note(replace(order, label_sums=model.label_sums, delivery=delivery))
        requests[name] = Message(RecordDict(records | note), node, messages.PREDICT)
    replies = client_manager.ask(requests, list(order.absent), "Predicting", needed)
    exchanged, incomplete = 0, {}
    for name, reply in replies.answers.items():
        try:
            counts = messages.read_note(reply.content, RoundStats).counts
        except WireError as error:
            replies.missed[name] = str(error)
            continue
        exchanged += int(counts.get("exchange_bytes", 0))
        if flagged := int(counts.get("incomplete", 0)):
            incomplete[name] = flagged
            log.warning("%s scored %d of its nodes without all their neighbours, and flagged them.", name, flagged)
    return {
        "bytes": {"model": replies.bytes, "exchange": exchanged},
        "missed": replies.missed,
        "incomplete": incomplete,
    }


def predict_only(
    client_manager: ClientManager, introduction: Introduction, plan: ClientRunConfig, model: ModelFile, absent: set[str]
) -> dict[str, Any]:
    """A run with no training. Imported tables are encoded with the model's frozen scaling."""
    if absent and not plan.exchange.skips:
        raise InputError(f"{', '.join(sorted(absent))} is away. To score without it, set exchange.on_failure=skip.")
    needed = 1 if plan.exchange.skips else len(client_manager.node_ids)
    weights = model.weights_for(plan.network(model.schema).module, plan.model.name, model.schema)
    order = RoundRequest(run=secrets.token_hex(8), plan=plan.plain(), absent=tuple(sorted(absent)))
    joint = JoinSpec(clients=introduction.clients, encoding=model.schema.encoding) if introduction.imported else None
    described = describe(client_manager, replace(order, joint=joint, source=source_of(model)), needed)
    order = replace(order, absent=tuple(name for name in client_manager.node_ids if name not in described))
    return deliver(client_manager, order, model, weights, needed)

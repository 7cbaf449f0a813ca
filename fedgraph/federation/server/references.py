"""Asking the clients for the scores of a comparison's references, and pooling them as a run's scores are pooled."""

import secrets
import time
from dataclasses import replace
from typing import Any

from flwr.app import Message, RecordDict

from fedgraph.errors import RunError
from fedgraph.federation import messages
from fedgraph.federation.comparison import Arm
from fedgraph.federation.config import RunConfig
from fedgraph.federation.messages import Introduction, JoinSpec, RoundRequest
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.selection import score_round
from fedgraph.federation.server.setup import describe
from fedgraph.training.interfaces import HELD_OUT
from fedgraph.training.objectives.base import why_invalid
from fedgraph.transport.wire import WireError


def score_reference(
    client_manager: ClientManager, introduction: Introduction, config: RunConfig, model: ModelFile, arm: Arm
) -> dict[str, Any]:
    """Have every client score a reference on its own examples. A client sends what it sends of a model's scores.

    Args:
        client_manager: Reaches the clients.
        introduction: The clients and their schema.
        config: The config of the run in which each client trained alone.
        model: That run's model, for its scaling and its label sums.
        arm: The reference's place in the comparison.

    Returns:
        The `seconds` that it took, the pooled `val` and `test` scores, and those of each of the `clients`.
    """
    began = time.perf_counter()
    everyone = len(client_manager.node_ids)
    request = RoundRequest(run=secrets.token_hex(8), plan=config.plan(), method=config.strategy._client_settings())
    joint = JoinSpec(clients=introduction.clients, encoding=model.schema.encoding) if introduction.imported else None
    describe(client_manager, replace(request, joint=joint), everyone)
    content = RecordDict(messages.note(replace(request, label_sums=model.label_sums, arm=arm)))
    outgoing = {name: Message(content, node, messages.REFERENCE) for name, node in client_manager.node_ids.items()}
    objective = config.task.objective(model.schema, model.label_sums)
    sums = {}
    for name, reply in client_manager.ask(outgoing, (), "The reference", everyone).answers.items():
        try:
            sums[name] = {split: messages.read_arrays(reply.content, split) for split in HELD_OUT}
        except WireError as error:
            raise RunError(f"The scores of {name} are malformed: {error}") from None
        for found in sums[name].values():
            if why := why_invalid(found, objective.empty_sums()):
                raise RunError(f"The scores of {name} {why}.")
    scored = score_round(objective, sums)
    return {"seconds": time.perf_counter() - began, "val": scored.val, "test": scored.test, "clients": scored.clients()}

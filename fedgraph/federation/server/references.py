"""The scores of the arms in which each client stands alone: a comparison's references, and its `local` arm."""

import secrets
import time
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict

from fedgraph.errors import RunError
from fedgraph.federation import messages
from fedgraph.federation.comparison import Arm
from fedgraph.federation.config import RunConfig
from fedgraph.federation.messages import Introduction, JoinSpec, RoundRequest
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.selection import score_round, sums_by_client
from fedgraph.federation.server.setup import describe
from fedgraph.graph.schema import HELD_OUT
from fedgraph.training.objectives import decisions
from fedgraph.training.objectives.base import Objective, Sums, add_sums, why_invalid
from fedgraph.training.objectives.ranking import INTERNAL, threshold_of
from fedgraph.training.references.scoring import CHANCE, own_scores, reference_scores
from fedgraph.transport.wire import WireError


def _standing_alone(objective: Objective, sums: dict[str, dict[str, Sums]]) -> dict[str, Any]:
    """The `val`, `test` and `clients` of separate models, each of which decides at its own client's threshold.

    The overall figures at a threshold count all those decisions, and have no one threshold.
    """
    pooled = score_round(objective, sums)
    overall = {"val": pooled.val, "test": pooled.test}
    clients = {name: own_scores(objective, found) for name, found in sums.items()}
    thresholds = {name: threshold_of(scores["val"]) for name, scores in clients.items()}
    if set(thresholds.values()) != {threshold_of(pooled.val)}:
        for split in [split for split in HELD_OUT if overall[split]]:
            counts = [decisions.estimate(sums[name][split], thresholds[name]) for name in sums if clients[name][split]]
            overall[split] |= decisions.decision_scores(np.sum(counts, axis=0), objective.positive is not None)
            overall[split] |= {name: None for name in ("threshold", *INTERNAL) if name in overall[split]}
    return overall | {"clients": clients}


def _by_chance(objective: Objective, kind: str, sums: dict[str, dict[str, Sums]]) -> dict[str, Any]:
    """The `val`, `test` and `clients` of guessing."""
    pooled = {split: add_sums([found[split] for found in sums.values()]) for split in HELD_OUT}
    clients = {name: reference_scores(CHANCE, objective, kind, found) for name, found in sums.items()}
    return reference_scores(CHANCE, objective, kind, pooled) | {"clients": clients}


def at_own_thresholds(summary: dict[str, Any], checkpoint: Checkpoint, config: RunConfig) -> dict[str, Any]:
    """Return the summary of the `local` arm's run, as it would be if no threshold were shared.

    A run chooses one threshold for all clients. It fits none of their separate models, and a client that joins nobody
    would choose its own.

    Args:
        summary: The run's summary.
        checkpoint: Its last checkpoint, which has each client's sums.
        config: Its config.
    """
    progress = checkpoint.progress
    objective = config.objective(progress.introduction.schema, progress.label_sums)
    scores = _standing_alone(objective, sums_by_client(checkpoint.best_sums))
    clients = {name: found | scores["clients"].get(name, {}) for name, found in summary["clients"].items()}
    return summary | scores | {"clients": clients}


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
    objective = config.task.objective(model.schema, model.label_sums)  # references give logits, whatever the model
    sums = {}
    for name, reply in client_manager.ask(outgoing, (), "The reference", everyone).answers.items():
        try:
            sums[name] = {split: messages.read_arrays(reply.content, split) for split in HELD_OUT}
        except WireError as error:
            raise RunError(f"The scores of {name} are malformed: {error}") from None
        for found in sums[name].values():
            if why := why_invalid(found, objective.empty_sums()):
                raise RunError(f"The scores of {name} {why}.")
    if arm.name == CHANCE:
        scores = _by_chance(objective, config.task.target(model.schema).kind, sums)
    else:
        scores = _standing_alone(objective, sums)
    return {"seconds": time.perf_counter() - began, **scores}

"""Counting the best model's decisions exactly, so that the summary's precision and recall are the predictions'.

The threshold is chosen after the clients have reported their histograms. If it falls among bins of several examples,
the counts at it are estimates, and the clients are sent the best model and its threshold to evaluate once more.
"""

import logging
from dataclasses import replace

import numpy as np

from fedgraph.federation import messages
from fedgraph.federation.messages import RoundRequest
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.delivery import model_messages
from fedgraph.graph.array_files import group
from fedgraph.graph.schema import HELD_OUT
from fedgraph.training.objectives import decisions, histograms, ranking
from fedgraph.training.objectives.base import Objective, Scores
from fedgraph.training.weights import Arrays
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


def _exact_counts(answers: list[Arrays], estimated: Arrays) -> Arrays | None:
    """The clients' counts added up, or None unless they are of just the examples that the histograms hold."""
    totals = {}
    for split, estimate in estimated.items():
        parts = [counts[split] for counts in answers if split in counts]
        if any(part.shape != estimate.shape or part.dtype != estimate.dtype or part.min() < 0 for part in parts):
            return None
        totals[split] = total = np.sum([np.zeros_like(estimate), *parts], axis=0)
        if not np.array_equal(total[::2] + total[1::2], estimate[::2] + estimate[1::2]):
            return None
    return totals


def recount(
    client_manager: ClientManager, request: RoundRequest, model: ModelFile, checkpoint: Checkpoint, objective: Objective
) -> Checkpoint:
    """Return the checkpoint with exact scores at the threshold. If it has those already, it is returned itself.

    Args:
        client_manager: Reaches the clients.
        request: What the messages have in common.
        model: The best model.
        checkpoint: That of a run that has taken its last round.
        objective: The run's.
    """
    best = checkpoint.progress.best
    if best is None or best.without or not checkpoint.pooled_sums or ranking.ALERTS not in best.val | best.test:
        return checkpoint
    threshold = ranking.threshold_of(best.val)
    pooled = {split: group(checkpoint.pooled_sums, split) for split in HELD_OUT}
    if all(histograms.resolves(sums, threshold) for sums in pooled.values()):
        return checkpoint
    answers = {}
    if not request.absent and all(stats.recounts for stats in checkpoint.progress.descriptions.values()):
        outgoing = model_messages(client_manager, request, model, checkpoint.best_weights, messages.recount_wish())
        for name, reply in client_manager.ask(outgoing, (), "Counting the alerts", 0).answers.items():
            try:
                answers[name] = messages.read_arrays(reply.content, messages.RECOUNT)
            except WireError:
                log.debug("%s did not count its alerts.", name)
    estimated = {split: decisions.estimate(sums, threshold) for split, sums in pooled.items()}
    if (totals := _exact_counts(list(answers.values()), estimated)) is None:
        log.info("Not every client counted its alerts, so the counts at the threshold come from histograms.")
        return checkpoint

    def corrected(scores: Scores, counts: np.ndarray | None) -> Scores:
        if counts is None or not counts.any():
            return scores
        return scores | decisions.decision_scores(counts, two_classes=objective.positive is not None)

    clients = {
        name: {split: corrected(scores, answers.get(name, {}).get(split)) for split, scores in splits.items()}
        for name, splits in best.clients.items()
    }
    val = corrected(best.val, totals["val"])
    test = corrected(best.test, totals["test"])
    return checkpoint.with_progress(best=replace(best, val=val, test=test, clients=clients))

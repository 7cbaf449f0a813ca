"""What a run would send from one partition, worked out from that partition alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedgraph.exchange.privacy.ledger_file import distinct
from fedgraph.exchange.privacy.preview import CutSurvey, Disclosure, Marks, count_marks, mark_ends
from fedgraph.federation.client.blanking import blanked, withheld_columns
from fedgraph.federation.client.policy import Consent, check_names
from fedgraph.federation.config import ClientRunConfig
from fedgraph.graph.partition import Partition
from fedgraph.graph.small import holds_small_graphs
from fedgraph.training.weights import Weights
from fedgraph.transport.channel import SERVER


@dataclass(frozen=True)
class Preview:
    """`refusals` stop the run at its start. `obstacles` may stop it later, unless it skips what is withheld."""

    items: list[Disclosure]
    refusals: list[str]
    obstacles: list[str]
    notes: list[str]


def _for_peer(survey: CutSurvey, plan: ClientRunConfig, peer: str) -> tuple[list[Disclosure], Marks]:
    items, marks = plan.exchange.preview(plan, survey, peer)
    if survey.partition.pending:
        ends = mark_ends(survey.partition, survey.cuts[peer])
        listed = Disclosure(peer, "the cut edges that you list with it, with your ends' ids", "once", count_marks(ends))
        return [listed, *items], {name: marked | ends[name] for name, marked in marks.items()}
    return items, marks


def _for_server(partition: Partition, terms: Consent, plan: ClientRunConfig) -> Iterator[Disclosure]:
    policy, weights = terms.policy, Weights.of(plan.network(partition.schema).module)
    yield Disclosure(SERVER, "the schema, and counts of nodes, edges and examples", "once")
    if partition.pending and not holds_small_graphs(partition.schema):
        yield Disclosure(SERVER, "sums of the numeric columns that the schema does not scale", "once")
    if policy.show_labels:
        yield Disclosure(SERVER, "counts or sums of the training labels", "once")
    privacy = plan.privacy
    how = "masked" if privacy.secure_aggregation else "in the clear"
    how += ", for a sum that the server adds noise to" if privacy.dp.on else ""
    values = sum(array.size for part in (weights.parameters, weights.buffers) for array in part.values())
    yield Disclosure(SERVER, f"an update of {values:,} numbers, {how}", "each round")
    if policy.shows_metrics:
        yield Disclosure(SERVER, "the loss, and sums and histograms of scores", "each round")


def preview(partition: Partition, terms: Consent, plan: ClientRunConfig, told: dict[str, np.ndarray]) -> Preview:
    """`told` holds the keys that already count towards `policy.max_rows`."""
    check_names(terms, partition)
    policy = terms.policy
    exchange = plan.exchange
    partition = blanked(partition, columns := policy.listed("columns"))
    refusals = [f"it needs allow={exchange.name}"] if exchange.services and exchange.name not in terms.allowed else []
    found = Preview(list(_for_server(partition, terms, plan)), [*refusals, *terms.objections(plan)], [], [])
    if not exchange.services:
        return found
    survey, total = CutSurvey(partition), mark_ends(partition, [])
    for peer, cuts in survey.cuts.items():
        items, marks = _for_peer(survey, plan, peer)
        if policy.admits("peers", peer):
            found.items.extend(items if count_marks(marks) else [])
            total = {name: marked | marks[name] for name, marked in total.items()}
        elif cuts or count_marks(marks) or partition.pending or plan.exchange.in_step:  # the last two call every peer
            found.obstacles.append(f"the run calls for {peer}, which policy.peers does not list")
    for name, marked in total.items():
        if marked.any() and not policy.admits("node_types", name):
            found.obstacles.append(
                f"peers may ask about {marked.sum():,} {name} nodes, a type not in policy.node_types"
            )
    keys = {name: partition.nodes[name].book.keys[np.flatnonzero(marked)] for name, marked in total.items()}
    after = sum(map(len, distinct([keys, told]).values()))
    if policy.max_rows is not None and after > policy.max_rows:
        found.obstacles.append(f"peers may come to {after:,} nodes, and policy.max_rows is {policy.max_rows:,}")
    for name in sorted(withheld_columns(partition.schema, columns)) if exchange.sends_rows else ():
        found.obstacles.append(f"peers may ask for the column {name}, which policy.columns does not list")
    found.notes.append(f"In all, peers are told about at most {count_marks(total):,} of its nodes.")
    if survey.blind:
        found.notes.append(
            "Some edges run one way, and only their target's owner knows them, so any node may be asked for."
        )
    if partition.pending:
        found.notes.append("The figures cover the cut edges that you list. A peer may list more.")
    return found

"""From nodes and links to a graph whose columns a model can read."""

import logging
from typing import NamedTuple

import numpy as np

from fedgraph.data.relations import has_timed_examples, in_degrees, structural_inputs
from fedgraph.data.splits import labelled, random_split
from fedgraph.data.tables.features import describe_features, no_features, read_features
from fedgraph.data.tables.inputs import Inputs
from fedgraph.data.tables.labels import blank_labels, describe_labels, describe_split, given_split, read_labels
from fedgraph.data.tables.links import NUMBERS, Links, stored_edges
from fedgraph.data.tables.scaling import node_inputs, sums_of, with_scaling
from fedgraph.data.tables.schema import TableSchema
from fedgraph.data.tables.sheets import Sheet, spelled
from fedgraph.data.tables.table import some
from fedgraph.graph.graph import Graph, Nodes
from fedgraph.graph.schema import FEATURES, LABEL, SPLIT, TIME, EdgeType

log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    """A graph, its nodes' unscaled numbers, and whether the nodes' split was drawn from the seed."""

    graph: Graph
    numbers: dict[str, np.ndarray]
    drawn: bool


def encode(
    inputs: Inputs,
    schema: TableSchema,
    nodes: dict[str, Nodes],
    links: dict[EdgeType, Links],
    seed: int,
    *,
    scoring: bool,
) -> Encoded:
    """Give the nodes and edges their columns. Scaling that the schema lacks comes from these."""
    _describe(schema, nodes, links)
    unscaled = {
        name: read_features(inputs.nodes[name].table, part, schema.nulls) if name in inputs.nodes else no_features(part)
        for name, part in schema.nodes.items()
        if part.features
    }
    if not schema.scaled:
        numbers = [
            links[kind][NUMBERS] if isinstance(kind, EdgeType) else unscaled[kind].numbers
            for kind, part in schema.parts.items()
            if part.numeric
        ]
        schema = with_scaling(schema, np.hstack([sums_of(one) for one in numbers]))
    structural = tuple(name for name in nodes if name not in unscaled)
    graph, drawn = Graph(nodes, {}, schema.target, schema.encoding(), structural), False
    for name, part in schema.nodes.items():
        columns, sheet = nodes[name].columns, inputs.nodes.get(name)
        if part.features:
            columns[FEATURES] = node_inputs(unscaled[name], part)
        if part.columns.time:
            columns[TIME] = np.full(len(nodes[name]), np.nan) if sheet is None else sheet.times
        if part.columns.label:
            drawn = _label_nodes(graph, name, sheet, schema, seed, scoring)
    for relation, listed in links.items():
        graph.edges |= stored_edges(listed, relation, schema, graph.keys, seed)
        if SPLIT in graph.edges[relation].columns and not scoring:
            flags, roles = (
                np.asarray(graph.edges[relation].columns[SPLIT])[: len(listed)],
                schema.edges[relation].columns,
            )
            column = roles.split or (schema.edge_time_cuts and roles.time)
            how = f"of the edges by the column {column}" if column else "of the edges at random"
            if roles.label:
                describe_labels(schema, listed[LABEL], flags, how)
            elif schema.label is None:
                describe_split(flags, how)
    timed = has_timed_examples(graph.schema)
    for name in structural:
        nodes[name].columns[FEATURES] = structural_inputs(in_degrees(graph, name), timed=timed)
    return Encoded(graph, {name: one.numbers for name, one in unscaled.items()}, drawn)


def _label_nodes(graph: Graph, name: str, sheet: Sheet | None, schema: TableSchema, seed: int, scoring: bool) -> bool:
    """Returns whether the split was drawn."""
    if sheet is None:
        graph.nodes[name].columns |= {LABEL: blank_labels(schema, 0), SPLIT: np.zeros(0, np.uint8)}
        return False
    labels = read_labels(sheet, schema, scoring=scoring)
    given = given_split(sheet, schema, labels, scoring=scoring)
    flags = random_split(graph.keys[name], schema.shares, seed) * labelled(labels) if given is None else given
    graph.nodes[name].columns |= {LABEL: labels, SPLIT: flags}
    if not scoring:
        how = "at random" if given is None else f"by the column {sheet.columns.split or sheet.columns.time}"
        describe_labels(schema, labels, flags, how)
    return given is None


def _describe(schema: TableSchema, nodes: dict[str, Nodes], links: dict[EdgeType, Links]) -> None:
    way = "undirected" if all(map(schema.symmetric, links)) else "directed"
    log.info("Graph: %d nodes, %d %s edges.", sum(map(len, nodes.values())), sum(map(len, links.values())), way)
    if schema.types:
        counts = [*nodes.items(), *links.items()]
        log.info("Types: %s.", some((f"{len(one)} {spelled(kind)}" for kind, one in counts), 20))  # type: ignore[arg-type]
    for part in schema.parts.values():
        describe_features(part)
    if schema.label is None:
        log.info("There is no label column; data.label names one.")

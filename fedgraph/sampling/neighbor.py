"""Neighbour sampling across owners."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedgraph.exchange.asker import Asker
from fedgraph.exchange.calls import NodeRefs, Places
from fedgraph.exchange.drawing import PLAIN, Context, Draw, Neighbours
from fedgraph.graph.columns import take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.hashing import stream
from fedgraph.kernels.relabel import KeyTable
from fedgraph.kernels.segments import segment_positions
from fedgraph.sampling.batch import MiniBatch
from fedgraph.sampling.growing import Growing, Structure
from fedgraph.sampling.mirror import mirrored
from fedgraph.sampling.options import Fanout, Sampling, Seeds, TypedFanout, per_hop

__all__ = [
    "Fanout",
    "Remembered",
    "Sampling",
    "Seeds",
    "Structure",
    "TypedFanout",
    "fetch_columns",
    "per_hop",
    "sample",
    "sample_from",
]


def sample_from(
    structure: Structure, seeds: Mapping[str, Seeds], options: Sampling, *, seed: int = 0, step: object = 0
) -> MiniBatch:
    """The structure around `seeds`. It does not depend on who owns which node.

    Seeds with times get disjoint subgraphs, which hold no edge, and no other node, that is later than their seed.
    """
    schema = structure.partition.schema
    timed = any(given.times is not None for given in seeds.values())
    options.check(schema, timed)
    fanouts, growing = options.fanouts(schema), Growing(structure, seeds, options.disjoint or timed)
    induced = options.subgraph == "induced"
    finding = replace(options, edge_columns=(), edge_ids=False) if induced else options
    for hop in range(options.hops):
        draws = {
            name: finding.draw(schema, name, fanout[hop], stream("sample", seed, step, hop, name, 0))
            for name, fanout in fanouts.items()
        }
        growing.extend(growing.ask(draws))
    if induced:
        whole = replace(options, strategy="uniform", weight=None)
        growing.induce({name: whole.draw(schema, name, -1, np.uint64(0)) for name in fanouts})
    most = tuple(-1 if -1 in counts else int(max(counts)) for counts in zip(*fanouts.values(), strict=True))
    batch = growing.finish(most, layered=options.subgraph == "directional")
    return mirrored(batch) if options.subgraph == "bidirectional" else batch


def sample(
    structure: Structure,
    seed_type: str,
    seeds: np.ndarray,
    fanout: Sequence[int] | Mapping[EdgeType | str, Sequence[int]],
    *,
    with_replacement: bool = False,
    seed: int = 0,
    step: object = 0,
) -> MiniBatch:
    """The same for distinct local ids."""
    book = structure.partition.nodes[seed_type].book
    given = {seed_type: Seeds(book.keys[seeds], book.owners[seeds])}
    return sample_from(structure, given, Sampling(fanout, with_replacement), seed=seed, step=step)


def fetch_columns(asker: Asker, batch: MiniBatch) -> MiniBatch:
    """A node that is in several disjoint subgraphs is asked for once."""
    wanted, copies = {}, {}
    for node_type, nodes in batch.nodes.items():
        wanted[node_type] = nodes.refs()
        if nodes.batch is not None:
            copies[node_type], firsts = KeyTable().add(nodes.keys)
            wanted[node_type] = nodes.refs(firsts)
    rows, lost = asker.rows(wanted)
    filled = {}
    for node_type, nodes in batch.nodes.items():
        columns, marks = rows[node_type], np.zeros(len(wanted[node_type].keys), bool)
        marks[lost.get(node_type, [])] = True
        if (at := copies.get(node_type)) is not None:
            columns, marks = {name: take(column, at) for name, column in columns.items()}, marks[at]
        filled[node_type] = replace(nodes, columns=columns, lost=nodes.lost | marks)
    return replace(batch, nodes=filled)


class Remembered:
    """The structure of a batch, from which the batches of some of its seeds are cut without any call.

    It gives every edge that the batch has, whatever the draw. The batch is directional and not disjoint.
    """

    def __init__(self, partition: Partition, batch: MiniBatch) -> None:
        self.partition, self._batch = partition, batch
        self._tables = {node_type: KeyTable(nodes.keys) for node_type, nodes in batch.nodes.items()}

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, Draw], context: Context = PLAIN
    ) -> tuple[dict[EdgeType, Neighbours], Places]:
        rows = {node_type: self._tables[node_type].find(refs.keys) for node_type, refs in nodes.items()}
        found = {}
        for edge_type, edges in self._batch.edges.items():
            indptr, positions = segment_positions(edges.indptr, rows[edge_type.target])
            part = edges.taking(indptr, positions)
            keys, owners = self._batch.nodes[edge_type.source].refs(part.sources)
            degrees = None if edges.degrees is None else edges.degrees[rows[edge_type.target]]
            found[edge_type] = Neighbours(np.diff(indptr), keys, owners, degrees, part.ids, part.columns)
        return found, {name: np.flatnonzero(self._batch.nodes[name].lost[at]) for name, at in rows.items()}

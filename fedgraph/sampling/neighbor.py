"""Neighbour sampling across owners."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Protocol

import numpy as np
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.exchange.asker import Asker
from fedgraph.exchange.calls import NodeRefs, Places
from fedgraph.exchange.neighbours import Draw, Neighbours
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.hashing import stream
from fedgraph.kernels.relabel import KeyTable
from fedgraph.kernels.segments import offsets, segment_positions
from fedgraph.sampling.batch import MiniBatch, SampledEdges, SampledNodes
from fedgraph.transport import limits

_OneHop = Annotated[int, Field(ge=-1, le=limits.FANOUT)]
Fanout = _OneHop | tuple[_OneHop, ...]


def per_hop(fanout: Fanout, hops: int, setting: str) -> tuple[int, ...]:
    """One number stands for every hop."""
    if isinstance(fanout, int):
        return (fanout,) * hops
    if len(fanout) != hops:
        raise InputError(
            f"{setting}={list(fanout)} has {len(fanout)} entries, but model.layers={hops}. "
            "Give one entry for each layer, or one number for all."
        )
    return fanout


class Structure(Protocol):
    """Whatever can name the neighbours of nodes."""

    partition: Partition

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, Draw]
    ) -> tuple[dict[EdgeType, Neighbours], Places]: ...


class _Reached:
    """The nodes of one type that a batch has reached so far."""

    def __init__(self) -> None:
        self._table = KeyTable()
        self._owners = np.empty(0, np.int32)
        self._within = [0]
        self._lost: list[np.ndarray] = []

    def add(self, keys: np.ndarray, owners: np.ndarray) -> np.ndarray:
        numbers, firsts = self._table.add(keys)
        self._owners = np.concatenate([self._owners, owners[firsts]], dtype=np.int32)
        return numbers

    def end_hop(self) -> NodeRefs:
        """The nodes that are new since the last call: the next frontier."""
        start = self._within[-1]
        self._within.append(len(self._table))
        return NodeRefs(self._table.keys[start:], self._owners[start:])

    def lose(self, places: np.ndarray) -> None:
        self._lost.append(self._within[-2] + places)

    def finish(self) -> SampledNodes:
        lost = np.zeros(len(self._table), bool)
        for numbers in self._lost:
            lost[numbers] = True
        return SampledNodes(self._table.keys.copy(), self._owners, tuple(self._within[1:]), lost)


def sample(
    structure: Structure,
    seed_type: str,
    seeds: np.ndarray,
    fanout: Sequence[int],
    *,
    with_replacement: bool = False,
    seed: int = 0,
    step: object = 0,
) -> MiniBatch:
    """The structure around `seeds` (distinct local ids). It does not depend on who owns which node."""
    partition = structure.partition
    reached = {node_type: _Reached() for node_type in partition.nodes}
    book = partition.nodes[seed_type].book
    reached[seed_type].add(book.keys[seeds], book.owners[seeds])
    counts: dict[EdgeType, list[np.ndarray]] = {edge_type: [] for edge_type in partition.edges}
    sources: dict[EdgeType, list[np.ndarray]] = {edge_type: [] for edge_type in partition.edges}

    frontier = {node_type: nodes.end_hop() for node_type, nodes in reached.items()}
    for hop, count in enumerate(fanout):
        draws = {
            edge_type: Draw(count, with_replacement, int(stream("sample", seed, step, hop, edge_type, 0)))
            for edge_type in partition.edges
        }
        found, lost = structure.neighbours(frontier, draws)
        for node_type, places in lost.items():
            reached[node_type].lose(places)
        for edge_type, neighbours in found.items():
            counts[edge_type].append(neighbours.counts)
            sources[edge_type].append(reached[edge_type.source].add(neighbours.keys, neighbours.owners))
        frontier = {node_type: nodes.end_hop() for node_type, nodes in reached.items()}

    edges = {
        name: SampledEdges(offsets(np.concatenate(counts[name])), np.concatenate(sources[name])) for name in counts
    }
    return MiniBatch(seed_type, seeds, tuple(fanout), {name: nodes.finish() for name, nodes in reached.items()}, edges)


def fetch_columns(asker: Asker, batch: MiniBatch) -> MiniBatch:
    rows, lost = asker.rows({node_type: nodes.refs() for node_type, nodes in batch.nodes.items()})
    filled = {}
    for node_type, nodes in batch.nodes.items():
        marks = nodes.lost.copy()
        marks[lost.get(node_type, [])] = True
        filled[node_type] = replace(nodes, columns=rows[node_type], lost=marks)
    return replace(batch, nodes=filled)


class Remembered:
    """The structure of a batch, from which the batches of some of its seeds are cut without any call.

    It gives every edge that the batch has, whatever the draw.
    """

    def __init__(self, partition: Partition, batch: MiniBatch) -> None:
        self.partition, self._batch = partition, batch
        self._tables = {node_type: KeyTable(nodes.keys) for node_type, nodes in batch.nodes.items()}

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, Draw]
    ) -> tuple[dict[EdgeType, Neighbours], Places]:
        rows = {node_type: self._tables[node_type].find(refs.keys) for node_type, refs in nodes.items()}
        found = {}
        for edge_type, edges in self._batch.edges.items():
            indptr, positions = segment_positions(edges.indptr, rows[edge_type.target])
            found[edge_type] = Neighbours(
                np.diff(indptr), *self._batch.nodes[edge_type.source].refs(edges.sources[positions])
            )
        return found, {name: np.flatnonzero(self._batch.nodes[name].lost[at]) for name, at in rows.items()}

"""One owner's partition, from that owner's tables alone."""

import logging
from dataclasses import replace

import numpy as np
import polars as pl

from fedgraph.data.tables import Tables, values
from fedgraph.data.tables.building import encode, given_schema
from fedgraph.data.tables.drafting import draft
from fedgraph.data.tables.ends import End, distinct_ends, distinct_links, known_links, locate, read_ends
from fedgraph.data.tables.inputs import Inputs, read_inputs
from fedgraph.data.tables.pending import Pending
from fedgraph.data.tables.schema import TableSchema
from fedgraph.data.tables.table import mask, some, to_text
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, take
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import NODE
from fedgraph.graph.splitting import Assignment, split
from fedgraph.kernels.relabel import KeyTable

log = logging.getLogger(__name__)

UNJOINED = "imported"
_HINT = " An end that belongs to another owner needs that owner in data.source_owner or data.target_owner."


def import_tables(
    name: str, options: Tables, schema: TableSchema | None = None, *, seed: int = 0, scoring: bool = False
) -> Partition:
    """The partition of the owner `name`, for `save_partition`. It must `join` the others before use.

    It holds the owner's nodes and local edges, and in `pending` the cut edges that the owner listed. An end
    whose owner cell is empty is the owner's own. Without `schema` or `data.schema`, one is drafted from
    these tables, which other owners are unlikely to share. For a prediction-only run, pass
    `schema_of(encoding)` and `scoring`, which is as lenient as `encode_tables`.
    """
    if not name or name != name.strip():
        raise InputError(f"name={name!r} is empty or has spaces around it. Give the name that other owners use.")
    schema = given_schema(options, schema)
    inputs = read_inputs(options, schema)
    schema = schema or draft([inputs])
    _require_own(name, inputs)
    ends = read_ends(inputs)
    foreign = [np.zeros(len(end.ids), bool) if end.owners is None else mask(end.owners != name) for end in ends]
    ids = inputs.ids
    if ids is None:
        ids, _ = distinct_ends([End(end.ids.filter(~far), None) for end, far in zip(ends, foreign, strict=True)])
    if not len(ids):
        raise InputError(f"No edge in {inputs.edges.path} has an end that belongs to {name}. Check name=.")
    if (neither := foreign[0] & foreign[1]).any() and options.unknown_nodes == "error":
        remedy = "Check name=, or set data.unknown_nodes=drop to drop such edges."
        problem = f"is not {name}, and neither is the owner of the other end"
        raise inputs.edges.error(str(inputs.roles.source_owner), neither, problem, remedy)

    named = [end.owners for end in ends if end.owners is not None]
    if len(inputs.edges) and named and not any(owners.has_nulls() or (owners == name).any() for owners in named):
        found = some(pl.concat([owners.alias("") for owners in named]).unique(maintain_order=True))
        log.warning("%s names the owners %s, and never %s. Check name=.", inputs.edges.path, found, name)

    places = [np.where(far, -1, locate(inputs, end, ids, None)) for end, far in zip(ends, foreign, strict=True)]
    far_ids, far_owners = _place_far_ends(ends, [far & ~neither for far in foreign], places, len(ids))
    links = known_links(inputs, schema, ends, places, _HINT)
    links = distinct_links(inputs, schema, links, len(ids) + len(far_ids))
    is_cut = np.maximum(links.sources, links.targets) >= len(ids)
    cut, edges = links.take(is_cut), links.take(~is_cut).edges(schema.directed)

    owners = take(Text.of([name]), np.zeros(len(ids), np.int64))
    graph, numbers, drawn = encode(inputs, schema, ids, owners, edges, seed, scoring=scoring)
    graph.encoding = schema.encoding()
    partition = next(split(graph, Assignment((name,), {NODE: np.zeros(len(ids), np.int32)})))
    rows = partition.nodes[NODE].rows
    far_peers, firsts = KeyTable().add(node_keys("", far_owners))
    pending = Pending(
        peers=take(far_owners, firsts),
        far_ids=far_ids,
        far_peers=far_peers,
        near=np.argsort(rows)[np.minimum(cut.sources, cut.targets)],
        far=np.maximum(cut.sources, cut.targets).astype(np.int64) - len(ids),
        outgoing=cut.sources < len(ids),
        tags=np.zeros(len(cut.sources), np.int64) if cut.tags is None else cut.tags,
        times=np.zeros(len(cut.sources)) if cut.times is None else cut.times,
        numbers=numbers[rows],
        has_edge_ids=np.array([inputs.roles.edge_id is not None]),
        drawn_split=np.array([drawn]),
    )
    counts = np.bincount(far_peers[pending.far], minlength=len(firsts))
    listed = (f"{count} with {peer}" for peer, count in zip(pending.peers.tolist(), counts, strict=True))
    log.info("Cut edges listed: %s.", some(listed, 20) or "none")
    return replace(partition, partitioning=UNJOINED, pending=pending.arrays())


def _require_own(name: str, inputs: Inputs) -> None:
    table, column = inputs.nodes, inputs.roles.owner
    if table is not None and column is not None and (other := values.names(table, column) != name).any():
        remedy = "Import one owner's rows, with that owner as name=."
        raise table.error(column, other, f"is another owner than {name}", remedy)


def _place_far_ends(
    ends: tuple[End, End], foreign: list[np.ndarray], places: list[np.ndarray], start: int
) -> tuple[Text, Text]:
    """Number other owners' nodes from `start` in `places`, and return their ids and owners."""
    rows = [far & mask(end.ids.is_not_null()) for end, far in zip(ends, foreign, strict=True)]
    chosen = list(zip(ends, rows, strict=True))
    ids = to_text(pl.concat([end.ids.filter(at).alias("") for end, at in chosen]))
    owners = to_text(
        pl.concat([(end.ids if end.owners is None else end.owners).filter(at).alias("") for end, at in chosen])
    )
    numbers, firsts = KeyTable().add(node_keys("", ids, owners))
    places[0][rows[0]], places[1][rows[1]] = np.split(start + numbers, [rows[0].sum()])
    return take(ids, firsts), take(owners, firsts)

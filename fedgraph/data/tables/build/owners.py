"""Owners for the nodes of pooled tables whose own rows name none."""

import logging

import numpy as np

from fedgraph.data.tables.build.edges import EdgeEnd, ends_of, require_one_owner_an_id
from fedgraph.data.tables.build.links import Links
from fedgraph.data.tables.io.table import to_text
from fedgraph.data.tables.roles.inputs import Inputs
from fedgraph.data.tables.schema.model import TableSchema
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, take
from fedgraph.graph.graph import Nodes
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import in_name_order
from fedgraph.graph.schema import OWNER, EdgeType
from fedgraph.kernels.hashing import KeyTable

log = logging.getLogger(__name__)

Ends = dict[EdgeType, tuple[EdgeEnd, EdgeEnd]]

_REMEDY = (
    "Name the node table's owner column with data.owner, use `fedgraph import` for one owner's tables, "
    "or set data.ids=global if an id means the same node at every owner."
)
_ASKED = "Name the owners of both ends with data.source_owner and data.target_owner, or give the nodes an owner column."


def owners_wanted(inputs: Inputs) -> bool:
    options = inputs.options
    return bool(options.owner or (not inputs.nodes and (options.source_owner or options.target_owner)))


def check_unowned(inputs: Inputs, schema: TableSchema, ends: list[EdgeEnd]) -> None:
    """Where no owners are wanted, the `ends` of a type whose nodes have none must do without theirs."""
    if not any(end.owners is not None for end in ends):
        return
    if inputs.options.source_owner or inputs.options.target_owner:
        raise InputError("The edges name owners, but the nodes do not. Set data.owner or partition.column.")
    if schema.ids != "global" and len(require_one_owner_an_id(ends, _REMEDY)):
        log.warning(
            "%s names owners and the nodes do not, so ends are found by id alone. %s", ends[0].table.path, _REMEDY
        )


def give_owners(nodes: dict[str, Nodes], ends: Ends, links: dict[EdgeType, Links]) -> None:
    """A node with no owner gets the one that its edges name for it, else the commonest among its neighbours'."""
    if not (lacking := [name for name, of_type in nodes.items() if OWNER not in of_type.columns]):
        return
    given = {name: (np.arange(len(one)), one.columns[OWNER]) for name, one in nodes.items() if name not in lacking}
    for name in lacking:
        pairs = require_one_owner_an_id(ends_of(name, ends), _ASKED)
        places = KeyTable(node_keys("", nodes[name].ids)).find(node_keys("", to_text(pairs["id"])))
        given[name] = places[places >= 0], to_text(pairs["owner"].filter(places >= 0))
    listed = {name: column.tolist() for name, (_, column) in given.items()}  # type: ignore[union-attr]
    if not (admission := in_name_order({owner for owners in listed.values() for owner in owners})):
        raise InputError("No row names an owner. Choose another partition.column or data.owner.")
    index = {owner: i for i, owner in enumerate(admission)}
    codes = {name: np.full(len(of_type), -1) for name, of_type in nodes.items()}
    for name, (places, _) in given.items():
        codes[name][places] = [index[owner] for owner in listed[name]]
    for name in lacking:
        if unnamed := np.count_nonzero(codes[name] < 0):
            log.info(
                "%d nodes of the type %s have no owner, and go to that of most of their neighbours.", unnamed, name
            )
        nodes[name].columns[OWNER] = take(Text.of(admission), _commonest(name, codes, links, len(admission)))


def _commonest(name: str, codes: dict[str, np.ndarray], links: dict[EdgeType, Links], owners: int) -> np.ndarray:
    """Ties go to the first name, and so does a node none of whose neighbours has an owner."""
    votes = [np.empty(0, np.int64)]
    for edge_type, one in links.items():
        sides = (edge_type.source, one.sources), (edge_type.target, one.targets)
        for (near_type, near), (far_type, far) in (sides, sides[::-1]):
            if near_type == name:
                counted = (codes[name][near] < 0) & (codes[far_type][far] >= 0)
                votes.append(near[counted].astype(np.int64) * owners + codes[far_type][far[counted]])
    found, counts = np.unique(np.concatenate(votes), return_counts=True)
    ranked = found[np.argsort(-counts, kind="stable")]
    voted, firsts = np.unique(ranked // owners, return_index=True)
    chosen = np.maximum(codes[name], 0)
    chosen[voted] = ranked[firsts] % owners
    return chosen

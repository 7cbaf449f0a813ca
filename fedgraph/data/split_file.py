"""A published split of a data set's nodes or graphs."""

import logging
import re

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.graph import Graph
from fedgraph.graph.node_lists import read_groups
from fedgraph.graph.schema import SPLIT, SPLITS

log = logging.getLogger(__name__)

_SPELLINGS = {
    "train": {"train", "training", "tr"},
    "val": {"val", "valid", "validation", "va", "dev"},
    "test": {"test", "testing", "te"},
}
_UNUSED = ("", "none", "unused", "-1")


def apply_split_file(graph: Graph, file: str) -> None:
    """Replace the graph's split. Nodes that the file leaves out are in no part."""
    if graph.target is None or graph.target.level == "edge":
        raise InputError("split_file lists labelled nodes or graphs, and this data has none. Leave it out.")
    nodes = graph.nodes[graph.target.node_type]
    flags = np.zeros(len(nodes), np.uint8)
    for name, places in read_groups(file, "split_file", nodes.ids).items():
        if name.lower() in _UNUSED:
            continue
        words = set(re.findall(r"[a-z]+", name.lower()))
        parts = [part for part, spellings in _SPELLINGS.items() if words & spellings]
        if len(parts) != 1:
            raise InputError(f"split_file={file} has a part called {name!r:.80}. Call them train, val and test.")
        flags[places] = SPLITS[parts[0]]
    counts = [np.count_nonzero(flags == flag) for flag in SPLITS.values()]
    if not counts[0]:
        raise InputError(f"split_file={file} gives nothing to train on. Call its parts train, val and test.")
    log.info("%s gives %d examples to train on, %d to validate and %d to test.", file, *counts)
    nodes.columns[SPLIT] = flags

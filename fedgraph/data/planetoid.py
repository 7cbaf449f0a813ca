"""Planetoid's raw files, read as PyG reads them but without the seconds that importing it takes."""

import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import compact
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, SPLIT, SPLITS, Target
from fedgraph.kernels.segments import segment_ids

_NAMES = ("cora", "citeseer", "pubmed")
_PICKLED = ("allx", "tx", "y", "ally", "ty", "graph")
_VALIDATION = 500


class _Matrix:
    """Takes the state of a SciPy CSR matrix."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    _shape: tuple[int, int]

    def dense(self) -> np.ndarray:
        matrix = np.zeros(self._shape, np.float32)
        matrix[segment_ids(self.indptr.astype(np.int64)), self.indices] = self.data
        return matrix


class _Unpickler(pickle.Unpickler):
    """Builds arrays, lists and dictionaries, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        known: dict[str, Any] = {kind.__name__: kind for kind in (np.ndarray, np.dtype, defaultdict, list)}
        known |= {"csr_matrix": _Matrix, "_reconstruct": np.empty(0).__reduce__()[0]}
        if name not in known:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return known[name]


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return _Unpickler(file, encoding="latin1").load()


def read_planetoid(root: Path, name: str) -> Graph | None:
    """Read Cora, CiteSeer or PubMed, with the public split.

    Args:
        root: The folder that PyG's `Planetoid` takes as its root.
        name: The data set's name.

    Returns:
        None where PyG is needed: for another data set, or to download a file.
    """
    paths = [root / name / "raw" / f"ind.{name.lower()}.{part}" for part in (*_PICKLED, "test.index")]
    if name.lower() not in _NAMES or not all(path.is_file() for path in paths):
        return None
    try:
        return _graph(*map(_load, paths[:-1]), np.array(paths[-1].read_text().split(), np.int64))
    except Exception as error:
        raise InputError(
            f"The files in {paths[0].parent} are not as their publisher wrote them: {type(error).__name__}: {error}. "
            "Get them again, or correct data.root."
        ) from error


def _graph(*contents: Any) -> Graph:
    """Test nodes are stored apart, in the order of `tested`. A node that no file has gets zeros and the class 0."""
    features, test_features, train_labels, labels, test_labels, neighbours, tested = contents
    count = int(tested.max()) + 1
    trained = len(train_labels)
    x = np.zeros((count, features._shape[1]), np.float32)
    y = np.zeros(count, np.int64)
    x[: len(labels)] = features.dense()
    x[tested] = test_features.dense()
    y[: len(labels)] = labels.argmax(axis=1)
    y[tested] = test_labels.argmax(axis=1)
    flags = np.zeros(count, np.uint8)
    flags[:trained] = SPLITS["train"]
    flags[trained : trained + _VALIDATION] = SPLITS["val"]
    flags[tested] |= SPLITS["test"]
    pairs = [target * count + source for source, ends in neighbours.items() for target in ends if target != source]
    targets, sources = np.divmod(np.unique(pairs), count)
    nodes = Nodes(np.arange(count), {FEATURES: compact(x), SPLIT: flags, LABEL: y})
    target = Target(node_type=NODE, kind="class", names=tuple(map(str, range(y.max() + 1))))
    return Graph({NODE: nodes}, {EDGE: Edges(sources, targets)}, target)

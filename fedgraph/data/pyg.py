"""PyG's `Data` objects and data sets."""

import inspect
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fedgraph.data import sources
from fedgraph.data.preparation import DataSet
from fedgraph.errors import InputError
from fedgraph.graph.columns import Column, SparseRows, compact
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, SPLIT, SPLITS, Target
from fedgraph.settings import suggest

log = logging.getLogger(__name__)


def _features(x: Any) -> Column:
    import torch

    if not isinstance(x, torch.Tensor) or x.dim() not in (1, 2) or 0 in x.shape:
        raise InputError("The graph needs node features: set data.x to a tensor of shape [nodes, features].")
    x = x.detach().cpu().float()
    features: np.ndarray | SparseRows
    if x.layout == torch.strided:
        features = compact(x.reshape(len(x), -1).numpy())
    else:
        csr = x.to_sparse_coo().coalesce().to_sparse_csr()
        indptr, indices = csr.crow_indices().long().numpy(), csr.col_indices().int().numpy()
        features = SparseRows(indptr, indices, csr.values().numpy(), x.shape[1])
    values = features.values if isinstance(features, SparseRows) else features
    if bad := np.count_nonzero(~np.isfinite(values)):
        raise InputError(f"data.x holds {bad} values that are NaN or infinite. Replace them with numbers.")
    return features


def _array(data: Any, name: str) -> np.ndarray:
    import torch

    try:
        tensor = torch.as_tensor(data[name]).detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"data.{name} must be a dense tensor of numbers.") from None


def _labels(labels: np.ndarray, count: int) -> tuple[np.ndarray, Target]:
    """Integers are classes, with negative ones for no label. A matrix of 0 and 1 is several labels."""
    if labels.shape[:1] != (count,) or not labels.size or np.isinf(labels).any():
        raise InputError(f"data.y must hold a finite label, or a row of them, for each of the {count} nodes.")
    labels = labels.reshape(count, -1)
    if labels.shape[1] > 1 and labels.dtype.kind == "i" and np.isin(labels, (-1, 0, 1)).all():
        labels = np.where(labels < 0, np.nan, labels)
    known = labels[~np.isnan(labels)]
    binary = np.isin(known, (0, 1)).all()
    if labels.shape[1] == 1 and (binary or labels.dtype.kind in "iu"):
        classes = np.maximum(np.nan_to_num(labels[:, 0], nan=-1).astype(np.int64), -1)
        names = tuple(map(str, range(max(2, classes.max(initial=0) + 1))))
        return classes, Target(node_type=NODE, kind="class", names=names)
    if not binary and labels.shape[1] == 1 and (known == known.round()).all():
        log.warning("data.y holds floats, so they are regressed. For classes, give data.y.long().")
    names = tuple(map(str, range(labels.shape[1])))
    return labels.astype(np.float32), Target(node_type=NODE, kind="multilabel" if binary else "regression", names=names)


def _split(data: Any) -> np.ndarray | None:
    masks = {name: f"{name}_mask" for name in SPLITS} | ({} if "val_mask" in data else {"val": "valid_mask"})
    if not (masks := {name: key for name, key in masks.items() if key in data}):
        return None
    if "train" not in masks:
        raise InputError(f"The graph has {' and '.join(masks.values())}, but no train_mask. Give that too, or no mask.")
    flags = np.zeros(data.num_nodes, np.uint8)
    for name, key in masks.items():
        mask, flag = _array(data, key), SPLITS[name]
        if mask.ndim == 2:
            log.info("data.%s_mask holds %d splits; using the first.", name, mask.shape[1])
            mask = mask[:, 0]
        if mask.shape != flags.shape or not np.isin(mask, (0, 1)).all():
            raise InputError(f"data.{name}_mask must hold one boolean for each of the {len(flags)} nodes.")
        flags[mask.astype(bool)] |= flag
    return flags


def from_pyg(data: Any) -> Graph:
    """A node's id is its position. Other node and edge tensors are kept as columns of the same name."""
    import torch
    from torch_geometric.data import Data

    if not isinstance(data, Data):
        raise InputError(f"Expected one torch_geometric.data.Data, not a {type(data).__name__}.")
    columns: dict[str, Column] = {FEATURES: _features(data.x)}
    target = None
    if data.y is not None:
        columns[LABEL], target = _labels(_array(data, "y"), data.num_nodes)
    if (flags := _split(data)) is not None:
        columns[SPLIT] = flags
    if data.edge_index is None and {"adj", "adj_t"} & set(data.keys()):
        raise InputError("The graph's edges must be in data.edge_index. Leave out ToSparseTensor.")
    if unused := [name for name in ("edge_weight", "edge_attr") if name in data]:
        log.warning("The models do not use data.%s: every edge counts alike.", unused[0])
    index = np.empty((2, 0), np.int64) if data.edge_index is None else _array(data, "edge_index")
    if not index.size:
        log.warning("The graph has no edges.")
    if index.ndim != 2 or len(index) != 2:
        raise InputError(f"data.edge_index must have the shape [2, edges], not {list(index.shape)}.")
    edges = Edges(index[0], index[1])
    taken = {FEATURES, LABEL, SPLIT, "edge_index", *(f"{name}_mask" for name in SPLITS)}
    for name, value in data.to_dict().items():
        if name not in taken and isinstance(value, torch.Tensor) and value.layout == torch.strided:
            if data.is_node_attr(name) and len(value) == data.num_nodes:
                columns[name] = _array(data, name)
            elif data.is_edge_attr(name) and len(value) == len(edges):
                edges.columns[name] = _array(data, name)
    return Graph({NODE: Nodes(np.arange(data.num_nodes), columns)}, {EDGE: edges}, target)


@sources.register("pyg")
class PygDataSet(DataSet):
    """A class in `torch_geometric.datasets` that holds one graph."""

    kind: str
    name: str | None
    root: str

    def read(self) -> Graph:
        import torch_geometric.datasets as datasets

        kind = getattr(datasets, self.kind, None)
        if not isinstance(kind, type):
            hint = suggest(self.kind, dir(datasets))
            raise InputError(f"data.kind={self.kind} is not a class in torch_geometric.datasets.{hint}")
        parameters = inspect.signature(kind).parameters
        if self.name is not None and "name" not in parameters:
            raise InputError(f"data.kind={self.kind} takes no data.name. Leave it out.")
        arguments = {"root": str(Path(self.root).expanduser())} if "root" in parameters else {}
        arguments |= {} if self.name is None else {"name": self.name}
        with tempfile.TemporaryDirectory() as scratch:
            # PyG would write pickles beside the raw files, in a folder that may be read-only.
            unwritten = type(
                kind.__name__,
                (kind,),
                {"processed_dir": scratch, "log": property(lambda _: False, lambda *_: None)},
            )
            try:
                dataset = unwritten(**arguments)
            except Exception as error:
                raise InputError(
                    f"Cannot load {self.kind} {self.name or ''} from {self.root}: {type(error).__name__}: {error}. "
                    "Set data.root to the folder that PyG's class takes as its root, or allow the download."
                ) from error
            if len(dataset) != 1:
                raise InputError(f"data.kind={self.kind} holds {len(dataset)} graphs, and task=node needs one.")
            return from_pyg(dataset[0])


@sources.register("object")
class GivenGraph(DataSet):
    """The `Data` that a Python caller passes."""

    def read(self) -> Graph:
        raise InputError("data=object stands for the graph given to fedgraph.simulate(). Choose another data= here.")

from collections.abc import Sequence

import numpy as np

from fedgraph.errors import RunError
from fedgraph.graph.schema import Target

_SUMS_A_NAME = {"class": 1, "multilabel": 2, "regression": 3}


def label_rows(target: Target, label_sums: Sequence[float]) -> np.ndarray:
    """`label_sums` as [rows, names].

    class: the counts. multilabel: the positive entries, and the known ones. regression: `moments`.
    """
    shape = (_SUMS_A_NAME[target.kind], len(target.names))
    if len(label_sums) != shape[0] * shape[1]:
        raise RunError(f"Got {len(label_sums)} label sums for {shape[1]} labels of the kind {target.kind}.")
    rows = np.array(label_sums, float).reshape(shape)
    counts = rows[::2] if target.kind == "regression" else rows
    if (counts < 0).any() or (target.kind == "multilabel" and (rows[0] > rows[1]).any()):
        raise RunError("The clients' label sums are impossible: a count is negative or exceeds its total.")
    return rows

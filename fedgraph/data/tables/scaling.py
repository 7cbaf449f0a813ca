"""From a table's values to a node's inputs: scaling from sums, and features from the structure alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fedgraph.data.tables.schema import TableSchema
from fedgraph.errors import InputError
from fedgraph.graph.columns import SparseRows

_DEGREE_BANDS = 14


class Unscaled(NamedTuple):
    """float64 [nodes, schema.numeric] `numbers`, NaN where missing, and the other inputs, all 0 or 1."""

    numbers: np.ndarray
    flags: sparse.csr_array


def sums_of(numbers: np.ndarray) -> np.ndarray:
    """float64 [3, columns]: each column's count, sum and sum of squares. Those of several tables add up."""
    known = np.nan_to_num(numbers.T.copy())
    return np.stack([(~np.isnan(numbers)).sum(axis=0), known.sum(axis=1), np.square(known).sum(axis=1)])


def with_scaling(schema: TableSchema, sums: np.ndarray) -> TableSchema:
    """Give a mean and a scale to the features that have none."""
    if sums.shape != (3, len(schema.numeric)) or not np.isfinite(sums).all() or (sums[::2] < 0).any():
        raise InputError(
            f"The sums for scaling must be finite, for {len(schema.numeric)} columns. Check that every owner "
            "imported with the same schema, and that no number exceeds 1e150."
        )
    means, squares = sums[1:] / np.maximum(sums[0], 1)
    variances = squares - means**2
    # Below this, a variance is the rounding error of a constant column.
    scales = np.sqrt(np.where(variances > 1e-14 * squares, variances, 1))
    scaled = {
        feature.column: replace(feature, mean=float(mean), scale=float(scale))
        for feature, mean, scale in zip(schema.numeric, means, scales, strict=True)
        if feature.mean is None
    }
    return replace(schema, features=tuple(scaled.get(feature.column, feature) for feature in schema.features))


def node_inputs(unscaled: Unscaled, schema: TableSchema) -> np.ndarray | SparseRows:
    """The feature column under a scaled schema. A missing number takes the mean."""
    means, scales = (np.array([getattr(f, name) for f in schema.numeric]) for name in ("mean", "scale"))
    numbers = np.nan_to_num(((unscaled.numbers - means) / scales).astype(np.float32), copy=False)
    if not schema.sparse:
        return np.hstack([numbers, unscaled.flags.toarray()])
    matrix = sparse.hstack([sparse.csr_array(numbers), unscaled.flags], format="csr", dtype=np.float32)
    matrix.sort_indices()
    return SparseRows(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, matrix.shape[1])


def flags_of(inputs: np.ndarray | SparseRows, schema: TableSchema) -> sparse.csr_array:
    """The part of a feature column that scaling leaves alone."""
    if isinstance(inputs, np.ndarray):
        return sparse.csr_array(inputs[:, len(schema.numeric) :])
    matrix = sparse.csr_array((inputs.values, inputs.indices, inputs.indptr), (len(inputs), inputs.width))
    return matrix[:, len(schema.numeric) :]


def structural_inputs(degrees: np.ndarray) -> np.ndarray:
    """A constant, the log of the in-degree and its band. An owner knows these for its own nodes."""
    inputs = np.zeros((len(degrees), 2 + _DEGREE_BANDS), np.float32)
    inputs[:, 0], inputs[:, 1] = 1, np.log1p(degrees)
    inputs[np.arange(len(degrees)), 2 + np.minimum(np.frexp(degrees)[1], _DEGREE_BANDS - 1)] = 1
    return inputs

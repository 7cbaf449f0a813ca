"""From a table's values to a model's inputs, with scaling from sums."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedgraph.data.tables.schema.model import Part, TableSchema
from fedgraph.errors import InputError
from fedgraph.graph.columns import SparseRows

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Unscaled(NamedTuple):
    """float64 [rows, part.numeric] `numbers`, NaN where missing, and the other inputs, all 0 or 1."""

    numbers: np.ndarray
    flags: "csr_array"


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
    means, squares = sums[1:] / np.where(sums[0] > 0, sums[0], 1)
    variances = squares - means**2
    # Below this, a variance is the rounding error of a constant column.
    scales = np.sqrt(np.where(variances > 1e-14 * squares, variances, 1))
    return schema.with_numeric(
        replace(feature, mean=float(mean), scale=float(scale)) if feature.mean is None else feature
        for feature, mean, scale in zip(schema.numeric, means, scales, strict=True)
    )


def scaled_numbers(numbers: np.ndarray, part: Part) -> np.ndarray:
    """A missing number takes the mean."""
    means, scales = (np.array([getattr(f, name) for f in part.numeric]) for name in ("mean", "scale"))
    return np.nan_to_num(((numbers - means) / scales).astype(np.float32), copy=False)


def node_inputs(unscaled: Unscaled, part: Part) -> np.ndarray | SparseRows:
    """The feature column under a scaled schema."""
    from scipy import sparse

    numbers = scaled_numbers(unscaled.numbers, part)
    if not part.sparse:
        return np.hstack([numbers, unscaled.flags.toarray()])
    matrix = sparse.hstack([sparse.csr_array(numbers), unscaled.flags], format="csr", dtype=np.float32)
    matrix.sort_indices()
    return SparseRows(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, matrix.shape[1])


def flags_of(inputs: np.ndarray | SparseRows, part: Part) -> "csr_array":
    """The part of a feature column that scaling leaves alone."""
    from scipy import sparse

    if isinstance(inputs, np.ndarray):
        return sparse.csr_array(inputs[:, len(part.numeric) :])
    matrix = sparse.csr_array((inputs.values, inputs.indices, inputs.indptr), (len(inputs), inputs.width))
    return matrix[:, len(part.numeric) :]

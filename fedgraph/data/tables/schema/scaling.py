"""Standardising numeric features, with means and scales from sums that owners can add up."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedgraph.data.tables.schema.model import Part, TableSchema
from fedgraph.data.tables.schema.tails import compress_tails
from fedgraph.data.tables.schema.times import wrap_times
from fedgraph.errors import InputError
from fedgraph.graph.columns import SparseRows

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Unscaled(NamedTuple):
    """The features of one type, before scaling.

    Attributes:
        numbers: float64 [rows, numeric features], with NaN where missing.
        flags: float32 [rows, part.flag_count], the other inputs, which are all 0 or 1.
    """

    numbers: np.ndarray
    flags: "csr_array"


def sums_of(numbers: np.ndarray, part: Part) -> np.ndarray:
    """Return each column's count, sum and sum of squares as float64 [3, columns]. Those of several tables add up.

    A column with a `log_unit` gives the sums of its logarithms.

    Args:
        numbers: float64 [rows, numeric features], unscaled, with NaN where missing.
        part: The schema of this type of node or edge.
    """
    known = np.nan_to_num(compress_tails(numbers, part.numeric).T.copy())
    return np.stack([(~np.isnan(numbers)).sum(axis=0), known.sum(axis=1), np.square(known).sum(axis=1)])


def with_scaling(schema: TableSchema, sums: np.ndarray) -> TableSchema:
    """Return the schema with a mean and a scale for the features that have none.

    Args:
        schema: The table schema.
        sums: [3, len(schema.numeric)], as `sums_of` gives them.

    Raises:
        InputError: The sums have another shape, or values that no table can give.
    """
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
    """Return the standardised numbers as float32. A missing number takes the mean.

    Args:
        numbers: float64 [rows, numeric features], unscaled, with NaN where missing.
        part: The scaled schema of this type of node or edge.
    """
    means, scales = (np.array([getattr(f, name) for f in part.numeric]) for name in ("mean", "scale"))
    scaled = (compress_tails(numbers, part.numeric) - means) / scales
    wrap_times(scaled, part.numeric)
    return np.nan_to_num(scaled.astype(np.float32), copy=False)


def node_inputs(unscaled: Unscaled, part: Part) -> np.ndarray | SparseRows:
    """Return the nodes' feature column: the scaled numbers, then the flags. It is sparse if the schema says so.

    Args:
        unscaled: The features before scaling.
        part: The scaled schema of this type of node or edge.
    """
    from scipy import sparse

    numbers = scaled_numbers(unscaled.numbers, part)
    if not part.sparse:
        return np.hstack([numbers, unscaled.flags.toarray()])
    matrix = sparse.hstack([sparse.csr_array(numbers), unscaled.flags], format="csr", dtype=np.float32)
    matrix.sort_indices()
    return SparseRows(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, matrix.shape[1])


def flags_of(inputs: np.ndarray | SparseRows, part: Part) -> "csr_array":
    """Return the part of a feature column that scaling leaves alone.

    Args:
        inputs: The column, as `node_inputs` gives it.
        part: The schema of its type of node.
    """
    from scipy import sparse

    if isinstance(inputs, np.ndarray):
        return sparse.csr_array(inputs[:, len(part.numeric) :])
    matrix = sparse.csr_array((inputs.values, inputs.indices, inputs.indptr), (len(inputs), inputs.width))
    return matrix[:, len(part.numeric) :]

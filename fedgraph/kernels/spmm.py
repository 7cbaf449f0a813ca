"""Products of a CSR matrix with dense rows, and their two gradients. No row is held per edge."""

import numpy as np

from fedgraph.kernels import kernel


@kernel
def gather_rows(indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out += A @ x"""
    for row in range(len(indptr) - 1):
        total = out[row]
        for edge in range(indptr[row], indptr[row + 1]):
            weight, source = weights[edge], x[indices[edge]]
            for column in range(len(total)):
                total[column] += weight * source[column]


@kernel
def scatter_rows(indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out += A.T @ x"""
    for row in range(len(indptr) - 1):
        source = x[row]
        for edge in range(indptr[row], indptr[row + 1]):
            weight, total = weights[edge], out[indices[edge]]
            for column in range(len(total)):
                total[column] += weight * source[column]


@kernel
def edge_dots(indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out[edge] += rows[the edge's row] . x[the edge's column]"""
    for row in range(len(indptr) - 1):
        left = rows[row]
        for edge in range(indptr[row], indptr[row + 1]):
            right, total = x[indices[edge]], out[edge]
            for column in range(len(left)):
                total += left[column] * right[column]
            out[edge] = total

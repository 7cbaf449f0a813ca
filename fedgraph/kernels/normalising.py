"""Batch normalisation and ReLU in one, over the rows that a mask marks. The other rows come out as zeros."""

import numpy as np

from fedgraph.kernels import kernel


@kernel
def moments(x: np.ndarray, mask: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> None:
    """Both start as zeros. They are summed in float64, since a batch may have a million rows."""
    count = max(mask.sum(), 1)
    totals, squares = np.zeros(len(mean)), np.zeros(len(mean))
    for row in range(len(x)):
        if mask[row]:
            values = x[row]
            for column in range(len(totals)):
                value = np.float64(values[column])
                totals[column] += value
                squares[column] += value * value
    for column in range(len(totals)):
        centre = totals[column] / count
        mean[column], variance[column] = centre, max(squares[column] / count - centre * centre, 0.0)


@kernel
def rectified(x: np.ndarray, mask: np.ndarray, scale: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    """out = relu(x * scale + shift)"""
    zero = out.dtype.type(0)
    for row in range(len(x)):
        values, results = x[row], out[row]
        if not mask[row]:
            results[:] = zero
            continue
        for column in range(len(scale)):
            value = values[column] * scale[column] + shift[column]
            results[column] = zero if value < zero else value


@kernel
def gradients(
    x: np.ndarray,
    mask: np.ndarray,
    out: np.ndarray,
    grad: np.ndarray,
    mean: np.ndarray,
    precision: np.ndarray,
    weight: np.ndarray,
    for_x: np.ndarray,
    for_weight: np.ndarray,
    for_bias: np.ndarray,
) -> None:
    """Of relu((x - mean) * precision * weight + bias), with the moments those of x. The last two start as zeros."""
    zero, count = x.dtype.type(0), x.dtype.type(max(mask.sum(), 1))
    for row in range(len(x)):
        values, results, given, passed = x[row], out[row], grad[row], for_x[row]
        if not mask[row]:
            passed[:] = zero
            continue
        for column in range(len(mean)):
            value = given[column]
            passed[column] = value if results[column] > zero else zero
        for column in range(len(mean)):
            for_bias[column] += passed[column]
            for_weight[column] += passed[column] * (values[column] - mean[column])
    scale, level, slope = np.empty_like(mean), np.empty_like(mean), np.empty_like(mean)
    for column in range(len(mean)):
        for_weight[column] *= precision[column]
        scale[column] = precision[column] * weight[column]
        level[column], slope[column] = for_bias[column] / count, for_weight[column] * precision[column] / count
    for row in range(len(x)):
        if mask[row]:
            values, passed = x[row], for_x[row]
            for column in range(len(mean)):
                centred = values[column] - mean[column]
                passed[column] = scale[column] * (passed[column] - level[column] - centred * slope[column])

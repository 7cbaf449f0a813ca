"""The signed logarithm that heavy-tailed numbers, such as amounts of money, take before they are standardised.

Standardised as they are, nearly all such numbers lie close to the mean, and a model cannot tell 5 from 500.
"""

from collections.abc import Sequence

import numpy as np

from fedgraph.data.tables.schema.model import Feature

_FEWEST = 20  # Fewer values say nothing about a tail.
_DEVIATION = 2.0  # The deviation, in medians. A normal or exponential column has at most 1.5.
_LARGEST = 10.0  # The largest value, in medians.


def choose_log_unit(numbers: np.ndarray) -> float | None:
    """Return the `Feature.log_unit` of a heavy-tailed column, and None for any other.

    The unit is the power of ten below nine tenths of the values. So euros and cents give the same inputs, and a draft
    shows no more of its owner's numbers than their order of magnitude.

    Args:
        numbers: float64 [rows], the known values. Zeros are ignored, as a column of mostly zeros has no tail by that.
    """
    numbers = numbers[numbers != 0]
    if len(numbers) < _FEWEST:
        return None
    sizes = np.abs(numbers)
    low, median = np.quantile(sizes, [0.1, 0.5], method="lower")
    with np.errstate(over="ignore", invalid="ignore"):
        heavy = sizes.max() > _LARGEST * median and (numbers / median).std() > _DEVIATION
    return float(f"1e{np.floor(np.log10(low)):.0f}") if heavy else None


def compress_tails(numbers: np.ndarray, features: Sequence[Feature]) -> np.ndarray:
    """Return the numbers with the signed logarithm taken in each column that has a `log_unit`.

    Args:
        numbers: float64 [rows, features], as the table has them, with NaN where missing. It is not changed.
        features: The feature of each column.
    """
    if not any(feature.log_unit for feature in features):
        return numbers
    compressed = numbers.copy()
    for column, feature in zip(compressed.T, features, strict=True):
        if feature.log_unit:
            column[:] = np.sign(column) * np.log1p(np.abs(column) / feature.log_unit)
    return compressed


def table_values(inputs: np.ndarray, feature: Feature) -> np.ndarray:
    """Return the numbers in the table that gave some inputs of the model. This is the inverse of the scaling.

    Args:
        inputs: Scaled values of one numeric feature.
        feature: The feature, with its mean and scale.
    """
    assert feature.mean is not None and feature.scale is not None
    numbers = np.asarray(inputs, np.float64) * feature.scale + feature.mean
    return np.sign(numbers) * np.expm1(np.abs(numbers)) * feature.log_unit if feature.log_unit else numbers

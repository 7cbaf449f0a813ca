"""Transposing in tiles, against NumPy."""

import numpy as np
import pytest

from fedgraph.kernels.transposing import transposed


@pytest.mark.parametrize("shape", [(0, 9), (7, 30), (8, 8), (9, 23), (65, 8), (131, 70)])
def test_shapes_that_tiles_do_not_fill_are_transposed(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for given in (x, x.T):
        result = transposed(given)
        assert result.flags.c_contiguous and not np.shares_memory(result, x)
        np.testing.assert_array_equal(result, given.T)

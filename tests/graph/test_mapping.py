import gc

import numpy as np
import psutil
import pytest

from fedgraph.graph.mapping import map_array


@pytest.mark.parametrize("array", [np.arange(12.0).reshape(3, 4), np.zeros((0, 5), np.int32), np.array([True, False])])
def test_a_mapped_array_equals_the_saved_one_and_keeps_no_file_open(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    view = map_array(tmp_path / "a.npy")[::-1]
    gc.collect(0)
    np.testing.assert_array_equal(view, array[::-1], strict=True)
    assert not view.flags.writeable
    assert [file for file in psutil.Process().open_files() if file.path.endswith("a.npy")] == []

import numpy as np

from fedgraph.kernels.hashing import KeyTable


def test_keys_are_numbered_as_a_dictionary_would():
    rng = np.random.default_rng(0)
    table = KeyTable()
    numbers = {}
    for size in (0, 1, 50, 3000, 10):
        keys = rng.integers(-900, 900, size) << 40
        before = len(numbers)
        found, firsts = table.add(keys)
        assert found.tolist() == [numbers.setdefault(key, len(numbers)) for key in keys.tolist()]
        assert keys[firsts].tolist() == list(numbers)[before:]
    assert table.find(np.array([1, *numbers])).tolist() == [-1, *numbers.values()]

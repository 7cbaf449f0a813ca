"""Every use of a name that Flower keeps private, so that a new release of Flower is met in one place.

serde.py turns messages and arrays into bytes and back, and is where to start. grid.py is a `Grid` over our transports,
secagg.py drives SecAgg+, and superlink.py speaks to a SuperLink and a SuperNode. tests/federation/flower/ holds the
contract.
"""

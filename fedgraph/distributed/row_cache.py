"""The cache of peers' rows that the workers of one machine share, so that a row is fetched and kept once."""

import math
import mmap
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from fedgraph.distributed.group import WorkerGroup
from fedgraph.distributed.shared_file import SharedFile
from fedgraph.exchange.rpc.client import NodeRefs, Places, RpcClient
from fedgraph.exchange.services.features import RowCache, RowFetcher, Rows, StoredColumns, served_specs
from fedgraph.graph.columns import Column, from_arrays, take, to_arrays
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import Schema
from fedgraph.kernels.hashing import KeyTable
from fedgraph.machine import memory

_KEYS = ("", "keys")
# The header's fields. The number of rows of each node type follows them.
_BYTES, _FULL, _COUNTS = range(3)


class SharedRowCache(RowCache):
    """A `RowCache` in a `SharedFile`, in which each array has a region that could hold the whole limit.

    Rows are only ever appended, and are counted in the header once they are written. So reading needs no lock. Each
    worker indexes the keys for itself.

    Args:
        workers: The group, all of which make it together.
        schema: The graph's schema.
        columns: The names of the columns to keep.
        limit: The most bytes to use on one machine.

    Attributes:
        file: Hold its lock from `refresh` until after `add`.
        full: Whether it takes no more rows.
    """

    def __init__(self, workers: WorkerGroup, schema: Schema, columns: Sequence[str], limit: int) -> None:
        limit = int(workers.broadcast({"limit": np.array(min(limit, memory()))})["limit"])
        super().__init__(limit)
        self._specs = {name: served_specs(schema, name, columns) for name in schema.nodes}
        self._keys = {name: KeyTable() for name in schema.nodes}
        self.full = False

        layout: dict[tuple[str, str, str], tuple[str, tuple[int, ...]]] = {}
        for node_type, specs in self._specs.items():
            layout[node_type, *_KEYS] = ("int64", ())
            for name, spec in specs.items():
                is_sparse = spec.layout == "sparse"
                layout[node_type, name, "values"] = (spec.dtype, () if is_sparse else spec.shape)
                if is_sparse:
                    layout[node_type, name, "indptr"] = ("int64", ())
                    layout[node_type, name, "indices"] = ("int32", ())
        region = (limit + 8 * (_COUNTS + len(schema.nodes))) // mmap.PAGESIZE * mmap.PAGESIZE + mmap.PAGESIZE
        self.file = SharedFile(workers, region * (1 + len(layout)), limit)
        self._header = np.frombuffer(self.file.view, np.int64, _COUNTS + len(schema.nodes))
        self._offsets = {key: region * number for number, key in enumerate(layout, 1)}
        self._arrays = {}
        for key, (dtype, shape) in layout.items():
            count = region // max(1, np.dtype(dtype).itemsize * math.prod(shape))
            self._arrays[key] = np.ndarray((count, *shape), dtype, self.file.view, self._offsets[key])

    def refresh(self) -> None:
        """Take in the rows that any worker has added since the last call."""
        header = self._header.tolist()
        self.bytes = header[_BYTES]
        self.full = bool(header[_FULL])
        for (node_type, table), count in zip(self._keys.items(), header[_COUNTS:], strict=True):
            if count > len(table):
                table.add(self._arrays[node_type, *_KEYS][len(table) : count])

    def columns(self, node_type: str) -> dict[str, Column]:
        if not len(self._keys[node_type]):
            return {}
        return {name: from_arrays(spec, self._filled(node_type, name)) for name, spec in self._specs[node_type].items()}

    def add(self, node_type: str, keys: np.ndarray, columns: StoredColumns, rows: np.ndarray) -> None:
        if self.full or not len(rows):
            return
        kept, size = self.fitting(columns, rows)
        for name, column in columns.items():
            filled = self._filled(node_type, name)
            parts = to_arrays(take(column, kept))
            if "indptr" in parts:
                parts["indptr"] = parts["indptr"][1:] + len(filled["values"])
            for part, array in parts.items():
                self._write((node_type, name, part), len(filled[part]), array)
        count = len(self._keys[node_type])
        self._write((node_type, *_KEYS), count, keys[kept])
        self.file.write(8 * _BYTES, np.array([self.bytes + size, len(kept) < len(rows)]))
        self.file.write(8 * (_COUNTS + list(self._keys).index(node_type)), np.array([count + len(kept)]))
        self.refresh()

    def _filled(self, node_type: str, name: str) -> dict[str, np.ndarray]:
        """The arrays of a column, as far as this worker knows its rows."""
        count = len(self._keys[node_type])
        if (indptr := self._arrays.get((node_type, name, "indptr"))) is None:
            return {"values": self._arrays[node_type, name, "values"][:count]}
        entries = {part: self._arrays[node_type, name, part][: indptr[count]] for part in ("indices", "values")}
        return {"indptr": indptr[: count + 1], **entries}

    def _write(self, key: tuple[str, str, str], row: int, array: np.ndarray) -> None:
        region = self._arrays[key]
        self.file.write(self._offsets[key] + row * region.strides[0], array.astype(region.dtype, copy=False))


class SharedRowFetcher(RowFetcher):
    """A `RowFetcher` whose cache is shared. Workers take turns to fetch until it is full, so none repeats another.

    Args:
        workers: The group, all of which make it together.
        partition: As for `RowFetcher`.
        peers: As for `RowFetcher`.
        columns: As for `RowFetcher`.
        cache_bytes: The size of the cache on each machine.
    """

    _cache: SharedRowCache

    def __init__(
        self, workers: WorkerGroup, partition: Partition, peers: RpcClient, columns: Sequence[str], cache_bytes: int
    ) -> None:
        super().__init__(partition, peers, columns, 0)
        self._cache = SharedRowCache(workers, partition.schema, columns, cache_bytes)

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        cache = self._cache
        cache.refresh()
        adds = not cache.full and any(self._lacks(name, refs) for name, refs in nodes.items())
        with cache.file.locked() if adds else nullcontext():
            cache.refresh()
            return super().rows(nodes)

    def _lacks(self, node_type: str, refs: NodeRefs) -> bool:
        keys = refs.keys.compress(refs.owners != self._partition.index)
        return bool((self._cache.find(node_type, keys) < 0).any())

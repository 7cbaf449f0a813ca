"""Gives the followers the partition that the leader trains on, and any columns that the leader computes for it.

Each worker maps the stored folder. Only what differs from that is sent: the arrays that joining has made of imported
tables, and columns that the owner withholds. The followers of one machine keep one copy of those.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedgraph.distributed.group import WorkerGroup
from fedgraph.distributed.shared_file import SharedFile
from fedgraph.graph.array_files import Arrays, group, grouped
from fedgraph.graph.columns import Column, Text, from_arrays, spec_of, to_arrays
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import ColumnSpec, Schema
from fedgraph.graph.storage import assemble_partition, partition_arrays
from fedgraph.settings import parse
from fedgraph.transport.wire import Packet, decode, encode, load_json

_PLAIN = ("name", "clients", "partitioning", "halo_hops")


def as_json_array(data: object) -> np.ndarray:
    """Return the plain `data` as an array of JSON text, which may be longer than a packet's header."""
    return np.frombuffer(json.dumps(data).encode(), np.uint8)


def send_partition(workers: WorkerGroup, partition: Partition, mapped: Partition | None) -> None:
    """At the leader of `workers`, send what `partition` does not share with `mapped`, which the followers have too."""
    stored = dict(partition_arrays(mapped)) if mapped else {}
    arrays = dict(partition_arrays(partition))
    changed = {name: array for name, array in arrays.items() if stored.get(name) is not array}
    for i, nodes in enumerate(partition.nodes.values()):
        changed |= {f"outside{i}.{part}": array for part, array in to_arrays(nodes.outside).items()}
    plain = {name: getattr(partition, name) for name in _PLAIN}
    changed["about"] = as_json_array(plain | {"schema": partition.schema.plain(), "arrays": list(arrays)})
    _shared(workers, changed)


def receive_partition(workers: WorkerGroup, mapped: Partition | None) -> Partition:
    """At a follower among `workers`, return the partition that `send_partition` was given. `mapped` is as there."""
    arrays = (dict(partition_arrays(mapped)) if mapped else {}) | _shared(workers, {})
    about = load_json(arrays["about"].tobytes())
    metadata = {name: about[name] for name in _PLAIN} | {"clients": tuple(about["clients"])}
    listed = {name: arrays[name] for name in about["arrays"]}
    partition = assemble_partition(listed, parse(Schema, about["schema"]), **metadata)
    nodes = {
        name: replace(part, outside=Text(arrays[f"outside{i}.indptr"], arrays[f"outside{i}.values"]))
        for i, (name, part) in enumerate(partition.nodes.items())
    }
    return replace(partition, nodes=nodes)


def share_columns(workers: WorkerGroup, columns: Mapping[str, Column]) -> dict[str, Column]:
    """Return the leader's `columns` at each of the `workers`. Those of the followers are not read."""
    specs = as_json_array({name: spec_of(column).plain() for name, column in columns.items()})
    arrays = _shared(workers, grouped({name: to_arrays(column) for name, column in columns.items()}) | {"specs": specs})
    return {
        name: from_arrays(parse(ColumnSpec, spec), group(arrays, name))
        for name, spec in load_json(arrays["specs"].tobytes()).items()
    }


def _shared(workers: WorkerGroup, arrays: Arrays) -> Arrays:
    """The leader's arrays. A follower gets views of its machine's copy, which the first one there writes."""
    payload = workers.broadcast({"packet": np.frombuffer(encode(Packet({}, arrays)), np.uint8)})["packet"]
    file = SharedFile(workers, len(payload), len(payload))
    if workers.rank == 0:
        return arrays
    with file.locked():
        if not any(file.view[:8]):
            file.write(0, payload)
    return decode(file.view).arrays  # type: ignore[arg-type]

"""The RPC of `exchange=aggregates`, in which an owner sends, once, the sum of its rows around each outside neighbour.

Yao et al., FedGCN: Convergence-Communication Tradeoffs in Federated Training of Graph Convolutional Networks (2023).
"""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.noise import keyed_normal
from fedgraph.exchange.rpc.client import RpcClient
from fedgraph.exchange.rpc.server import RequestContext, check_size, service
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES
from fedgraph.kernels.hashing import combine, hash_text, stream
from fedgraph.kernels.segments import offsets, segment_ids
from fedgraph.settings import Count, NonNegative, Positive, Settings, parse
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault, Party
from fedgraph.transport.wire import Packet, WireError, narrow

if TYPE_CHECKING:
    from scipy.sparse import csr_array

log = logging.getLogger(__name__)

SUMS = "sums"

_VALUES_A_CALL = 1 << 24


class SumOptions(Settings):
    """How an owner is asked to form its sums.

    Attributes:
        min_group: The fewest rows in a sum. A smaller group gets none.
        clip: The bound on the norm of one row's part in all sums together, if any.
        noise: The deviation of the Gaussian noise on each sum, as a multiple of `clip`.
        normalised: Whether each row is first divided by the root of its degree plus one, as in GCN.
    """

    min_group: Count
    clip: Positive | None
    noise: NonNegative
    normalised: bool


def normalises(model: str) -> bool:
    """Whether the model named `model` needs `SumOptions.normalised`."""
    return model == "gcn"


def adjacency(partition: Partition) -> "csr_array":
    """Return the [own nodes, own + halo nodes] matrix of edge counts of a `partition` with one type of each."""
    from scipy.sparse import csr_array

    (nodes,) = partition.nodes.values()
    (edges,) = partition.edges.values()
    indptr = edges.indptr[: nodes.own + 1]
    ones = np.ones(indptr[-1], np.float32)
    matrix = csr_array((ones, edges.sources[: indptr[-1]].copy(), indptr.copy()), shape=(nodes.own, len(nodes.book)))
    matrix.sum_duplicates()
    return matrix


def own_features(partition: Partition) -> Any:
    """Return the [own nodes, width] features of a `partition` with one node type, as an array or a `csr_array`."""
    from scipy.sparse import csr_array

    (nodes,) = partition.nodes.values()
    x = nodes.columns[FEATURES]
    return csr_array((x.values, x.indices, x.indptr), shape=(len(x), x.width)) if isinstance(x, SparseRows) else x


def _factors(partition: Partition, options: SumOptions, edges: "csr_array") -> np.ndarray:
    """What each own row is multiplied by."""
    x = own_features(partition)
    (degrees,) = partition.degrees.values()
    factors = (degrees + 1.0) ** -0.5 if options.normalised else np.ones(len(degrees))
    if options.clip is not None:
        uses = np.maximum(edges[:, len(degrees) :].power(2).sum(axis=1), 1)
        factors = np.minimum(factors, options.clip / np.sqrt(np.maximum(uses * (x * x).sum(axis=1), 1e-30)))
    return factors


def _check_options(context: RequestContext, options: SumOptions) -> None:
    """The options of a request must satisfy the owner's policy, and be those of the run."""
    name = context.gate.name
    run = context.run
    if why := context.gate.policy.objection_to_sums(options.min_group, options.clip, options.noise):
        raise CallError(Fault.FORBIDDEN, f"{name} refuses: {why}.")
    for setting in ("min_group", "clip", "noise"):
        asked = getattr(options, setting)
        if getattr(run.exchange, setting, asked) != asked:
            raise CallError(Fault.BUSY, f"{name} is in a run with another exchange.{setting}")
    if run.model is not None and options.normalised != normalises(run.model):  # two weightings of a pair give both rows
        raise CallError(Fault.BUSY, f"{name} is in a run with model={run.model}, whose sums are other ones")


@service(SUMS)
def _serve(context: RequestContext, request: Packet) -> Packet:
    """Sum the own rows that the peer lists for each target. Any protection holds only for groups that the owner sees
    too.
    """
    from scipy.sparse import csr_array, issparse

    try:
        options = parse(SumOptions, request.fields.get("terms"))
    except InputError:
        raise WireError("the terms are malformed") from None
    _check_options(context, options)
    partition = context.partition
    typed = len(partition.nodes) != 1 or len(partition.edges) != 1
    if typed or (options.noise and options.clip is None) or "view" in request.fields:
        raise WireError("these sums are not defined")
    ((node_type, nodes),) = partition.nodes.items()
    x = own_features(partition)
    edges = adjacency(partition)
    targets = request.integers("targets")
    check_size(4 * len(targets) * x.shape[1])
    indptr = offsets(request.integers("counts", len(targets), below=2**31))
    members = context.find(node_type, request.integers("sources", int(indptr[-1])))
    groups = csr_array((np.ones(len(members)), (segment_ids(indptr), members)), shape=(len(targets), nodes.own))
    kept = np.diff(groups.indptr) >= options.min_group
    fields = {}
    if options.min_group > 1 or options.clip is not None:
        halo = nodes.book.find(targets)
        seen = (halo >= 0) & (nodes.book.owners[halo] == partition.clients.index(context.peer))
        seen &= abs(groups - edges.T.tocsr()[halo.clip(0)]).sum(axis=1) == 0
        if unconfirmed := int((kept & ~seen).sum()):
            fields["unconfirmed"] = unconfirmed
        kept &= seen
    # A row of zeros hides no other. With noise it counts, since the choice of groups must not depend on features.
    if options.min_group > 1 and not options.noise:
        kept &= groups.sign() @ ((x * x).sum(axis=1) > 0) >= options.min_group
    groups = groups[np.flatnonzero(kept)]
    context.disclose(node_type, np.unique(groups.indices), [FEATURES])
    sums = (groups * _factors(partition, options, edges)).tocsr().astype(np.float32) @ x
    if options.noise and options.clip is not None:
        secret = context.gate.secret(json.dumps([SUMS, options.plain()]))
        sums = np.ascontiguousarray(sums.toarray() if issparse(sums) else sums)
        # The same noise on two different sums would cancel, so it follows the sum as well as its target.
        contents = hash_text(sums.reshape(-1).view(np.uint8), np.arange(len(sums) + 1) * sums[:1].nbytes, stream(SUMS))
        sums = sums + options.noise * options.clip * keyed_normal(secret, combine(targets[kept], contents), x.shape[1])
    if not issparse(sums):
        return Packet(fields, {"kept": kept, "sums": np.asarray(sums, np.float32)})
    sums.sort_indices()  # the product lists the columns row by row, which would take the sum apart
    arrays = {"counts": narrow(np.diff(sums.indptr)), "columns": narrow(sums.indices), "sums": sums.data}
    return Packet(fields, {"kept": kept, **arrays})


def _unpack(count: int, width: int, reply: Packet) -> tuple[np.ndarray, Any, int]:
    """The targets that have a sum, those sums, and how many groups the owner could not confirm."""
    from scipy.sparse import csr_array

    kept = reply.arrays.get("kept")
    sums = reply.arrays.get("sums")
    unconfirmed = reply.fields.get("unconfirmed", 0)
    if type(unconfirmed) is not int or not 0 <= unconfirmed <= count:
        raise WireError("the count of unconfirmed groups is malformed")
    finite = sums is not None and sums.dtype == np.float32 and np.isfinite(sums).all()
    if kept is None or sums is None or kept.shape != (count,) or not finite:
        raise WireError("the sums are missing or not finite")
    rows = np.flatnonzero(kept)
    if "counts" not in reply.arrays and sums.shape == (len(rows), width):
        return rows, sums, unconfirmed
    indptr = offsets(reply.integers("counts", len(rows), below=width + 1))
    columns = reply.integers("columns", int(indptr[-1]), below=width)
    if sums.shape != columns.shape:
        raise WireError("the sums have the wrong shape")
    return rows, csr_array((sums, columns, indptr), shape=(len(rows), width)), unconfirmed


class PeerSums(NamedTuple):
    """The sums that one peer sent for some own nodes.

    Attributes:
        peer: The peer's name.
        rows: The local ids of those nodes.
        sums: [rows, width], as an array or a `csr_array`. None if the peer was skipped.
        edges: [rows] how many edges each sum stands for.
    """

    peer: str
    rows: np.ndarray
    sums: Any
    edges: np.ndarray


def ask_sums(partition: Partition, peers: RpcClient, options: SumOptions) -> Iterator[PeerSums]:
    """Ask each peer for the sums of its rows around own nodes, and yield them in the order of the peers' names.

    Args:
        partition: This client's partition, with one type of node and of edge.
        peers: The way to the peers.
        options: How the sums are to be formed.
    """
    (nodes,) = partition.nodes.values()
    ((edge_type, edges),) = partition.edges.items()
    width = own_features(partition).shape[1]
    targets = segment_ids(edges.indptr[: nodes.own + 1])
    sources = edges.sources[: len(targets)]
    size = max(1, min(limits.IDS_PER_REQUEST, _VALUES_A_CALL // width))
    unconfirmed = 0
    for owner in peers.others:
        name = peers.clients[owner]
        theirs = np.flatnonzero(nodes.book.owners[sources] == owner)
        all_rows, all_counts = np.unique(targets[theirs], return_counts=True)
        starts = offsets(all_counts)
        for start in range(0, len(all_rows), size):
            rows = all_rows[start : start + size]
            counts = all_counts[start : start + size]
            positions = theirs[starts[start] : starts[start + len(rows)]]
            members = sources[positions]
            with suppress(CallError):  # the call reports that the gate refuses it
                peers.gate.show_edges(SUMS, Party(name), partition, edge_type, positions)
            groups = {"targets": nodes.book.keys[rows], "counts": narrow(counts), "sources": nodes.book.keys[members]}
            call = peers.start(name, Packet({"kind": SUMS, "terms": options.plain()}, groups))
            if (reply := peers.finish(call, partial(_unpack, len(rows), width))) is None:
                yield PeerSums(name, rows, None, counts)
                continue
            kept, sums, refused = reply
            unconfirmed += refused
            peers.counters.add("withheld_edges", len(members) - int(counts[kept].sum()))
            yield PeerSums(name, rows[kept], sums, counts[kept])
    if unconfirmed:
        log.warning(
            "%s gets no sum for %d groups whose edges do not all run both ways, as their owners cannot check them. "
            "Make the graph undirected, set exchange.min_group=1 with no clip, or choose exchange=activations.",
            *(partition.name, unconfirmed),
        )

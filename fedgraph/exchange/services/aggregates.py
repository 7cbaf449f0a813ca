"""`exchange=aggregates`: an owner sends, once, the sum of its rows around each outside neighbour.

Yao et al., FedGCN: Convergence-Communication Tradeoffs in Federated Training of Graph Convolutional Networks (2023).
"""

import json
import logging
from collections.abc import Iterator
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
from fedgraph.transport.channel import CallError, Fault
from fedgraph.transport.wire import Packet, WireError, narrow

if TYPE_CHECKING:
    from scipy.sparse import csr_array

log = logging.getLogger(__name__)

SUMS = "sums"

_VALUES_A_CALL = 1 << 24


class SumOptions(Settings):
    """With `normalised`, each row is first divided by the root of its degree plus one, as GCN does."""

    min_group: Count
    clip: Positive | None
    noise: NonNegative
    normalised: bool


def normalises(model: str) -> bool:
    return model == "gcn"


def adjacency(partition: Partition) -> "csr_array":
    """[own nodes, known nodes] counts of edges."""
    from scipy.sparse import csr_array

    ((nodes,), (edges,)) = partition.nodes.values(), partition.edges.values()
    indptr = edges.indptr[: nodes.own + 1]
    ones, sources = np.ones(indptr[-1], np.float32), edges.sources[: indptr[-1]]
    matrix = csr_array((ones, sources.copy(), indptr.copy()), shape=(nodes.own, len(nodes.book)))
    matrix.sum_duplicates()
    return matrix


def own_features(partition: Partition) -> Any:
    from scipy.sparse import csr_array

    (nodes,) = partition.nodes.values()
    x = nodes.columns[FEATURES]
    return csr_array((x.values, x.indices, x.indptr), shape=(len(x), x.width)) if isinstance(x, SparseRows) else x


def _factors(partition: Partition, terms: SumOptions, edges: "csr_array") -> np.ndarray:
    """What each own row is multiplied by."""
    x, (degrees,) = own_features(partition), partition.degrees.values()
    factors = (degrees + 1.0) ** -0.5 if terms.normalised else np.ones(len(degrees))
    if terms.clip is not None:
        uses = np.maximum(edges[:, len(degrees) :].power(2).sum(axis=1), 1)
        factors = np.minimum(factors, terms.clip / np.sqrt(np.maximum(uses * (x * x).sum(axis=1), 1e-30)))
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
def _serve(visit: RequestContext, request: Packet) -> Packet:
    """The asker lists each target's sources. Any protection holds only for the groups that the owner sees too."""
    from scipy.sparse import csr_array, issparse

    try:
        terms = parse(SumOptions, request.fields.get("terms"))
    except InputError:
        raise WireError("the terms are malformed") from None
    _check_options(visit, terms)
    partition = visit.partition
    if (
        len(partition.nodes) != 1
        or len(partition.edges) != 1
        or (terms.noise and terms.clip is None)
        or "view" in request.fields
    ):
        raise WireError("these sums are not defined")
    ((node_type, nodes),), x, edges = partition.nodes.items(), own_features(partition), adjacency(partition)
    targets = request.integers("targets")
    check_size(4 * len(targets) * x.shape[1])
    indptr = offsets(request.integers("counts", len(targets), below=2**31))
    members = visit.find(node_type, request.integers("sources", int(indptr[-1])))
    groups = csr_array((np.ones(len(members)), (segment_ids(indptr), members)), shape=(len(targets), nodes.own))
    kept, unconfirmed = np.diff(groups.indptr) >= terms.min_group, np.zeros(len(targets), bool)
    if terms.min_group > 1 or terms.clip is not None:
        halo = nodes.book.find(targets)
        seen = (halo >= 0) & (nodes.book.owners[halo] == partition.clients.index(visit.peer))
        seen &= abs(groups - edges.T.tocsr()[halo.clip(0)]).sum(axis=1) == 0
        kept, unconfirmed = kept & seen, kept & ~seen
    # A row of zeros hides no other. With noise it counts, since the choice of groups must not depend on features.
    if terms.min_group > 1 and not terms.noise:
        kept &= groups.sign() @ ((x * x).sum(axis=1) > 0) >= terms.min_group
    fields = {"unconfirmed": int(unconfirmed.sum())} if unconfirmed.any() else {}
    groups = groups[np.flatnonzero(kept)]
    visit.disclose(node_type, np.unique(groups.indices), [FEATURES])
    sums = (groups * _factors(partition, terms, edges)).tocsr().astype(np.float32) @ x
    if terms.noise and terms.clip is not None:
        secret = visit.gate.secret(json.dumps([SUMS, terms.plain()]))
        sums = np.ascontiguousarray(sums.toarray() if issparse(sums) else sums)
        # The same noise on two different sums would cancel, so it follows the sum as well as its target.
        contents = hash_text(sums.reshape(-1).view(np.uint8), np.arange(len(sums) + 1) * sums[:1].nbytes, stream(SUMS))
        sums = sums + terms.noise * terms.clip * keyed_normal(secret, combine(targets[kept], contents), x.shape[1])
    if not issparse(sums):
        return Packet(fields, {"kept": kept, "sums": np.asarray(sums, np.float32)})
    sums.sort_indices()  # the product lists the columns row by row, which would take the sum apart
    arrays = {"counts": narrow(np.diff(sums.indptr)), "columns": narrow(sums.indices), "sums": sums.data}
    return Packet(fields, {"kept": kept, **arrays})


def _unpack(count: int, width: int, reply: Packet) -> tuple[np.ndarray, Any, int]:
    """The targets that have a sum, those sums, and how many groups the owner could not confirm."""
    from scipy.sparse import csr_array

    kept, sums, unconfirmed = reply.arrays.get("kept"), reply.arrays.get("sums"), reply.fields.get("unconfirmed", 0)
    if type(unconfirmed) is not int or not 0 <= unconfirmed <= count:
        raise WireError("the count of unconfirmed groups is malformed")
    if (
        kept is None
        or sums is None
        or kept.shape != (count,)
        or sums.dtype != np.float32
        or not np.isfinite(sums).all()
    ):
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
    """The sums for some own nodes, and how many edges each stands for. `sums` is None if `peer` was skipped."""

    peer: str
    rows: np.ndarray
    sums: Any
    edges: np.ndarray


def ask_sums(partition: Partition, peers: RpcClient, terms: SumOptions) -> Iterator[PeerSums]:
    """In the order of the owners' names."""
    ((nodes,), (edges,)) = partition.nodes.values(), partition.edges.values()
    width, indptr = own_features(partition).shape[1], edges.indptr[: nodes.own + 1]
    sources, targets = edges.sources[: indptr[-1]], segment_ids(indptr)
    size = max(1, min(limits.IDS_A_REQUEST, _VALUES_A_CALL // width))
    unconfirmed = 0
    for owner, name in enumerate(partition.clients):
        if name == partition.name:
            continue
        theirs = np.flatnonzero(nodes.book.owners[sources] == owner)
        rows, counts = np.unique(targets[theirs], return_counts=True)
        starts = offsets(counts)
        for start in range(0, len(rows), size):
            part, members = slice(start, start + size), theirs[starts[start] : starts[min(start + size, len(rows))]]
            listed = {"targets": nodes.book.keys[rows[part]], "counts": narrow(counts[part])}
            request = Packet(
                {"kind": SUMS, "terms": terms.plain()}, listed | {"sources": nodes.book.keys[sources[members]]}
            )
            reply = peers.finish(peers.start(name, request), partial(_unpack, len(rows[part]), width))
            if reply is None:
                yield PeerSums(name, rows[part], None, counts[part])
            else:
                kept, sums, refused = reply
                unconfirmed += refused
                peers.counters.add("withheld_edges", len(members) - int(counts[part][kept].sum()))
                yield PeerSums(name, rows[part][kept], sums, counts[part][kept])
    if unconfirmed:
        log.warning(
            "%s gets no sum for %d groups whose edges do not all run both ways, as their owners cannot check them. "
            "Make the graph undirected, set exchange.min_group=1 with no clip, or choose exchange=activations.",
            *(partition.name, unconfirmed),
        )

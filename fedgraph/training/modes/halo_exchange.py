"""Differentiable exchanges of hidden rows across cut edges, for `exchange=activations`.

While all owners compute one layer, each sends its peers the rows that their nodes need. The backward pass sends the
gradients of those rows the other way.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgraph.errors import RunError
from fedgraph.exchange.rpc.mailbox import Collectives, CollectiveTimeout, Tag
from fedgraph.exchange.services.activations import ACTIVATIONS, GRADIENTS, RESEND, CutBlock, CutBlocks
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES, EdgeType
from fedgraph.kernels.segments import filter_offsets, offsets, segment_ids
from fedgraph.models.ops.spmm import CSR, is_counting, product, tensor
from fedgraph.training.context import ClientContext
from fedgraph.transport.channel import Party


class _Transfer(NamedTuple):
    """One tensor's rows in one direction.

    Attributes:
        sizes: The number of rows for each peer, in the tensor's order.
        disclosed: The own nodes that the rows are computed from, as (peer, node type, local ids), for the gate.
    """

    sizes: dict[str, int]
    disclosed: list[tuple[str, str, np.ndarray]]


class _Route(NamedTuple):
    """The fixed pattern in which one tensor is exchanged.

    Attributes:
        out: The rows that are sent in the forward pass.
        back: The rows that are received then, whose gradients are sent in the backward pass.
        taken: What picks the rows to send: indices, or a `CSR` that sums them.
        places: Where the received rows belong.
    """

    out: _Transfer
    back: _Transfer
    taken: Any
    places: Tensor


class _AllToAll(torch.autograd.Function):
    """Sends activations in the forward pass, and their gradients in the backward pass.

    Each call reads the scalar `link` of the one before, so all of them run backwards, in one order at every client.
    """

    @staticmethod
    def forward(ctx: Any, exchange: "HaloExchange", routes: Sequence[_Route], link: Tensor, *rows: Tensor) -> Any:
        ctx.exchange = exchange
        ctx.out = [route.out for route in routes]
        ctx.back = [route.back for route in routes]
        return link.clone(), *exchange.all_to_all(ACTIVATIONS, ctx.out, ctx.back, rows)

    @staticmethod
    def backward(ctx: Any, link: Tensor, *gradients: Tensor) -> Any:
        return None, None, link, *ctx.exchange.all_to_all(GRADIENTS, ctx.back, ctx.out, gradients)


class HaloExchange:
    """One client's end of the exchanges between layers. All clients must make the same calls in the same order.

    Args:
        context: The client, which must have peers.
        partition: Its partition, in the run's view.
        timeout: The seconds to wait for a peer's rows.
    """

    def __init__(self, context: ClientContext, partition: Partition, timeout: float) -> None:
        assert context.peers is not None
        self._context = context
        self._partition = partition
        self._timeout = timeout
        self._device = context.hardware.torch_device()
        self._peers = context.peers
        self._collectives = Collectives(context.peers, context.owner.run, keep=context.fsync)
        self._cuts: CutBlocks | None = None
        self._routes: dict[object, _Route] = {}
        self._round = 0
        self.start("")

    def begin(self, round_number: int) -> None:
        """Begin the round `round_number`. The first call learns the cut edges, and fetches any missed messages."""
        self._round = round_number
        self._collectives.mailbox.tidy(self._context.folder.name, round_number)
        if self._cuts is None:
            cuts = CutBlocks.ask(self._partition, self._context.owner, self._peers)
            self._collectives.catch_up(RESEND, self._context.folder.name, round_number, cuts.peers)
            self._cuts = cuts

    def start(self, name: str) -> None:
        """Start a pass through the network, under a `name` that no other pass of this round has."""
        self._pass = name
        self._calls = 0
        self._link = torch.zeros((), device=self._device, requires_grad=True)

    def backward(self, loss: Tensor) -> None:
        """Backpropagate `loss` through every exchange of this pass, also those that the loss does not depend on."""
        # On this thread: a GPU's one autograd thread cannot wait for several simulated clients.
        with torch.autograd.set_multithreading_enabled(False):
            (loss + self._link).backward()

    def sums(self, rows: Mapping[EdgeType, Tensor], loops: bool = True) -> dict[EdgeType, Tensor]:
        """Sum over each own node's incoming edges. Peers add up their part before they send it.

        Args:
            rows: For each edge type, a row for each own node of its source type.
            loops: Whether self-loops count.

        Returns:
            For each edge type, a row for each own node of its target type.
        """
        routes = [self._route(self._sum_route, name, loops) for name in rows]
        totals = [product(route.taken, None, x) for route, x in zip(routes, rows.values(), strict=True)]
        own = [self._partition.nodes[name.target].own for name in rows]
        parts = [total.split([count, len(total) - count]) for total, count in zip(totals, own, strict=True)]
        received = self._send(routes, [sent for _, sent in parts])
        return {
            name: local.index_add(0, route.places, remote)
            for name, route, (local, _), remote in zip(rows, routes, parts, received, strict=True)
        }

    def halo(self, rows: Mapping[tuple[EdgeType, ...], Tensor]) -> dict[tuple[EdgeType, ...], Tensor]:
        """Append the halo's rows to those of the own nodes.

        Args:
            rows: For each group of edge types with one source type, a row for each own node of that type.

        Returns:
            For each group, a row for each local id. Halo nodes that send no edge of those types get zeros.
        """
        routes = [self._route(self._halo_route, types) for types in rows]
        sent = [x.index_select(0, route.taken) for route, x in zip(routes, rows.values(), strict=True)]
        found = {}
        for (types, x), route, remote in zip(rows.items(), routes, self._send(routes, sent), strict=True):
            blank = x.new_zeros(len(self._partition.nodes[types[0].source].book) - len(x), x.shape[1])
            found[types] = torch.cat([x, blank.index_copy(0, route.places, remote)])
        return found

    def all_to_all(
        self, kind: str, outgoing: Sequence[_Transfer], incoming: Sequence[_Transfer], rows: Sequence[Tensor]
    ) -> list[Tensor]:
        """Send parts of tensors to the peers, and return the rows that they sent for each. This has no gradient.

        Args:
            kind: The kind of RPC, `ACTIVATIONS` or `GRADIENTS`.
            outgoing: For each tensor, what to send.
            incoming: For each tensor, what to receive.
            rows: The tensors, with each peer's rows together.

        Raises:
            RunError: If a peer is late, or its rows are malformed.
        """
        if is_counting():  # only this client makes the pass that counts operations
            return [x.new_zeros(sum(back.sizes.values()), x.shape[1]) for back, x in zip(incoming, rows, strict=True)]
        messages: dict[str, dict[str, np.ndarray]] = {}
        columns = [FEATURES] if kind == ACTIVATIONS else []
        for i, (out, x) in enumerate(zip(outgoing, rows, strict=True)):
            for peer, node_type, ids in out.disclosed:
                self._context.owner.gate.disclose_rows(kind, Party(peer), node_type, ids, columns)
            for peer, part in zip(out.sizes, x.detach().float().cpu().split([*out.sizes.values(), 0]), strict=False):
                messages.setdefault(peer, {})[str(i)] = part.numpy().copy() if self._context.fsync else part.numpy()
        self._calls += 1
        tag = Tag(self._context.folder.name, self._round, f"{self._pass}/{self._calls}")
        senders = list(dict.fromkeys(peer for back in incoming for peer in back.sizes))
        try:
            received = self._collectives.all_to_all(kind, tag, messages, senders, self._timeout)
        except CollectiveTimeout as late:
            raise RunError(
                f"The peer {late} did not keep step within exchange.timeout={self._timeout:g} s, "
                "and exchange=activations needs every client for every layer."
            ) from None
        return [_concat_received(received, str(i), incoming[i].sizes, x) for i, x in enumerate(rows)]

    def _send(self, routes: Sequence[_Route], rows: Sequence[Tensor]) -> list[Tensor]:
        self._link, *received = _AllToAll.apply(self, routes, self._link, *rows)
        return received

    def _route(self, build: Any, *key: Any) -> _Route:
        """Return `build(cuts, *key)`, which is computed once for a run."""
        if key not in self._routes:
            assert self._cuts is not None
            self._routes[key] = build(self._cuts, *key)
        return self._routes[key]

    def _sum_route(self, cuts: CutBlocks, edge_type: EdgeType, loops: bool) -> _Route:
        """The route for `sums`. One sparse matrix gives the sums for own targets, and below them each peer's."""
        outgoing, incoming = cuts.outgoing[edge_type], cuts.incoming[edge_type]
        edges = self._partition.edges[edge_type]
        own = self._partition.nodes[edge_type.source].own
        indptr = edges.indptr[: self._partition.nodes[edge_type.target].own + 1]
        sources = edges.sources[: indptr[-1]]
        local = (sources < own) if loops else (sources < own) & (sources != segment_ids(indptr))
        counts = [np.diff(filter_offsets(indptr, local)), *(np.diff(cut.indptr) for cut in outgoing.values())]
        indices = [sources[local], *(cut.sources[cut.indices] for cut in outgoing.values())]
        disclosed = [(peer, edge_type.source, cut.sources) for peer, cut in outgoing.items()]
        return _Route(
            _Transfer({peer: len(cut) for peer, cut in outgoing.items()}, disclosed),
            _Transfer({peer: len(cut) for peer, cut in incoming.items()}, _targets(edge_type, incoming)),
            CSR(offsets(np.concatenate(counts)), np.concatenate(indices, dtype=np.int32), own, self._device),
            self._indices([rows for *_, rows in _targets(edge_type, incoming)]),
        )

    def _halo_route(self, cuts: CutBlocks, types: tuple[EdgeType, ...]) -> _Route:
        """The route for `halo`. Both sides list a peer's rows in key order, so no ids are sent."""
        nodes = self._partition.nodes[types[0].source]

        def sources_by_peer(side: Mapping[EdgeType, Mapping[str, CutBlock]]) -> dict[str, np.ndarray]:
            found = {}
            for peer in self._partition.clients:
                if parts := [side[name][peer].sources for name in types if peer in side[name]]:
                    rows = np.unique(np.concatenate(parts))
                    found[peer] = rows[np.argsort(nodes.book.keys[rows], kind="stable")]
            return found

        sent, received = sources_by_peer(cuts.outgoing), sources_by_peer(cuts.incoming)
        disclosed = [(peer, types[0].source, rows) for peer, rows in sent.items()]
        disclosed_back = [entry for name in types for entry in _targets(name, cuts.incoming[name])]
        return _Route(
            _Transfer({peer: len(rows) for peer, rows in sent.items()}, disclosed),
            _Transfer({peer: len(rows) for peer, rows in received.items()}, disclosed_back),
            self._indices(list(sent.values())),
            self._indices(list(received.values())) - nodes.own,
        )

    def _indices(self, parts: list[np.ndarray]) -> Tensor:
        return tensor(np.concatenate([np.empty(0, np.int64), *parts]), self._device)


def _concat_received(received: Mapping[str, Any], name: str, sizes: Mapping[str, int], like: Tensor) -> Tensor:
    """Join the arrays called `name` from each peer's message, after checking that they have `sizes` rows."""
    parts = [np.empty((0, like.shape[1]), np.float32)]
    for peer, size in sizes.items():
        part = received[peer].get(name)
        if part is None or part.shape != (size, like.shape[1]) or part.dtype != np.float32:
            raise RunError(f"The peer {peer} sent malformed rows: they are not {size} by {like.shape[1]} floats.")
        parts.append(part)
    return torch.from_numpy(np.concatenate(parts)).to(like)


def _targets(edge_type: EdgeType, cuts: Mapping[str, CutBlock]) -> list[tuple[str, str, np.ndarray]]:
    """List the own targets of each peer's cut edges, in the form of `_Transfer.disclosed`."""
    return [(peer, edge_type.target, cut.targets) for peer, cut in cuts.items() if cut.targets is not None]

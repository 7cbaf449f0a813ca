"""Rows that cross cut edges while all owners compute one layer, and their gradients on the way back."""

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
from fedgraph.training.interfaces import ClientContext
from fedgraph.transport.channel import Party


class _Leg(NamedTuple):
    """One tensor's way to the peers. `sizes` are its rows for each, and `told` the own nodes that they draw on."""

    sizes: dict[str, int]
    told: list[tuple[str, str, np.ndarray]]  # peer, node type, local ids


class _Route(NamedTuple):
    """`taken` picks the rows to send, and `places` says where the received ones belong."""

    out: _Leg
    back: _Leg
    taken: Any
    places: Tensor


class _Swap(torch.autograd.Function):
    """Each swap reads the `link` of the one before, so all run backwards, and in the same order at every client."""

    @staticmethod
    def forward(ctx: Any, crossing: "HaloExchange", routes: Sequence[_Route], link: Tensor, *rows: Tensor) -> Any:
        ctx.crossing, ctx.legs = crossing, [(route.back, route.out) for route in routes]
        return link.clone(), *crossing.swap(ACTIVATIONS, [(route.out, route.back) for route in routes], rows)

    @staticmethod
    def backward(ctx: Any, link: Tensor, *gradients: Tensor) -> Any:
        return None, None, link, *ctx.crossing.swap(GRADIENTS, ctx.legs, gradients)


class HaloExchange:
    """All clients make the same calls in the same order. `partition` is in the run's view."""

    def __init__(self, context: ClientContext, partition: Partition, timeout: float) -> None:
        assert context.peers is not None
        self._context, self._partition, self._timeout, self._device = (
            context,
            partition,
            timeout,
            context.hardware.torch_device(),
        )
        self._peers, self._collectives = (
            context.peers,
            Collectives(context.peers, context.owner.run, keep=context.fsync),
        )
        self._border: CutBlocks | None = None
        self._routes: dict[object, _Route] = {}
        self._round, self._pass, self._swaps, self._link = 0, "", 0, torch.zeros(())

    def begin(self, round_number: int) -> None:
        self._round, run = round_number, self._context.folder.name
        self._collectives.mailbox.tidy(run, round_number)
        if self._border is None:
            border = CutBlocks.ask(self._partition, self._context.owner, self._peers)
            self._collectives.catch_up(RESEND, run, round_number, border.peers)
            self._border = border

    def start(self, name: str) -> None:
        """A pass through the network, under a name that no other of this round has."""
        self._pass, self._swaps = name, 0
        self._link = torch.zeros((), device=self._device, requires_grad=True)

    def backward(self, loss: Tensor) -> None:
        # On this thread: a GPU's one autograd thread cannot wait for several simulated clients.
        with torch.autograd.set_multithreading_enabled(False):
            (loss + self._link).backward()

    def sums(self, rows: Mapping[EdgeType, Tensor], loops: bool = True) -> dict[EdgeType, Tensor]:
        """Given a row for each own source, the sum over each own target's edges. Peers add up their part."""
        routes = [self._route((name, loops), self._summing, name, loops) for name in rows]
        totals = [product(route.taken, None, x) for route, x in zip(routes, rows.values(), strict=True)]
        own = [self._partition.nodes[name.target].own for name in rows]
        parts = [total.split([count, len(total) - count]) for total, count in zip(totals, own, strict=True)]
        heard = self._crossed(routes, [sent for _, sent in parts])
        return {
            name: local.index_add(0, route.places, theirs)
            for name, route, (local, _), theirs in zip(rows, routes, parts, heard, strict=True)
        }

    def halo(self, rows: Mapping[tuple[EdgeType, ...], Tensor]) -> dict[tuple[EdgeType, ...], Tensor]:
        """Given a row for each own node, one for each local id. Those that send no edge of these types are zero."""
        routes = [self._route(types, self._copying, types) for types in rows]
        sent = [x.index_select(0, route.taken) for route, x in zip(routes, rows.values(), strict=True)]
        found = {}
        for (types, x), route, theirs in zip(rows.items(), routes, self._crossed(routes, sent), strict=True):
            blank = x.new_zeros(len(self._partition.nodes[types[0].source].book) - len(x), x.shape[1])
            found[types] = torch.cat([x, blank.index_copy(0, route.places, theirs)])
        return found

    def swap(self, kind: str, legs: Sequence[tuple[_Leg, _Leg]], rows: Sequence[Tensor]) -> list[Tensor]:
        """Send each tensor along its first leg, and return what arrives along the second."""
        if is_counting():  # only this client makes that pass
            return [x.new_zeros(sum(back.sizes.values()), x.shape[1]) for (_, back), x in zip(legs, rows, strict=True)]
        messages: dict[str, dict[str, np.ndarray]] = {}
        for i, ((out, _), x) in enumerate(zip(legs, rows, strict=True)):
            for peer, node_type, told in out.told:
                self._context.owner.gate.disclose_rows(
                    kind, Party(peer), node_type, told, [FEATURES] * (kind == ACTIVATIONS)
                )
            for peer, part in zip(out.sizes, x.detach().float().cpu().split([*out.sizes.values(), 0]), strict=False):
                messages.setdefault(peer, {})[str(i)] = part.numpy().copy() if self._context.fsync else part.numpy()
        self._swaps += 1
        tag = Tag(self._context.folder.name, self._round, f"{self._pass}/{self._swaps}")
        senders = list(dict.fromkeys(peer for _, back in legs for peer in back.sizes))
        try:
            heard = self._collectives.all_to_all(kind, tag, messages, senders, self._timeout)
        except CollectiveTimeout as late:
            raise RunError(
                f"The peer {late} did not keep step within exchange.timeout={self._timeout:g} s, "
                "and exchange=activations needs every client for every layer."
            ) from None
        return [self._joined(heard, str(i), back, x) for i, ((_, back), x) in enumerate(zip(legs, rows, strict=True))]

    @staticmethod
    def _joined(heard: Mapping[str, Mapping[str, np.ndarray]], name: str, leg: _Leg, like: Tensor) -> Tensor:
        parts = [np.empty((0, like.shape[1]), np.float32)]
        for peer, size in leg.sizes.items():
            part = heard[peer].get(name)
            if part is None or part.shape != (size, like.shape[1]) or part.dtype != np.float32:
                raise RunError(f"The peer {peer} sent malformed rows: they are not {size} by {like.shape[1]} floats.")
            parts.append(part)
        return torch.from_numpy(np.concatenate(parts)).to(like)

    def _crossed(self, routes: Sequence[_Route], rows: Sequence[Tensor]) -> list[Tensor]:
        self._link, *heard = _Swap.apply(self, routes, self._link, *rows)
        return heard

    def _route(self, key: object, make: Any, *arguments: Any) -> _Route:
        if key not in self._routes:
            assert self._border is not None
            self._routes[key] = make(self._border, *arguments)
        return self._routes[key]

    def _summing(self, border: CutBlocks, edge_type: EdgeType, loops: bool) -> _Route:
        """One sparse matrix gives the sums for own targets, and below them those for each peer's."""
        partition, outgoing, incoming = self._partition, border.outgoing[edge_type], border.incoming[edge_type]
        edges, own = partition.edges[edge_type], partition.nodes[edge_type.source].own
        indptr = edges.indptr[: partition.nodes[edge_type.target].own + 1]
        sources = edges.sources[: indptr[-1]]
        local = (sources < own) if loops else (sources < own) & (sources != segment_ids(indptr))
        counts = [np.diff(one) for one in (filter_offsets(indptr, local), *(cut.indptr for cut in outgoing.values()))]
        indices = [sources[local], *(cut.sources[cut.indices] for cut in outgoing.values())]
        return _Route(
            _Leg({peer: len(cut) for peer, cut in outgoing.items()}, _sources(edge_type, outgoing)),
            _Leg({peer: len(cut) for peer, cut in incoming.items()}, _targets(edge_type, incoming)),
            CSR(offsets(np.concatenate(counts)), np.concatenate(indices, dtype=np.int32), own, self._device),
            self._chained([rows for *_, rows in _targets(edge_type, incoming)]),
        )

    def _copying(self, border: CutBlocks, types: tuple[EdgeType, ...]) -> _Route:
        nodes = self._partition.nodes[types[0].source]

        def ends(side: Mapping[EdgeType, Mapping[str, CutBlock]]) -> dict[str, np.ndarray]:
            found = {}
            for peer in self._partition.clients:
                if parts := [side[name][peer].sources for name in types if peer in side[name]]:
                    rows = np.unique(np.concatenate(parts))
                    found[peer] = rows[np.argsort(nodes.book.keys[rows], kind="stable")]
            return found

        sent, heard = ends(border.outgoing), ends(border.incoming)
        told = [(peer, types[0].source, rows) for peer, rows in sent.items()]
        told_back = [one for name in types for one in _targets(name, border.incoming[name])]
        return _Route(
            _Leg({peer: len(rows) for peer, rows in sent.items()}, told),
            _Leg({peer: len(rows) for peer, rows in heard.items()}, told_back),
            self._chained(list(sent.values())),
            self._chained(list(heard.values())) - nodes.own,
        )

    def _chained(self, parts: list[np.ndarray]) -> Tensor:
        return tensor(np.concatenate([np.empty(0, np.int64), *parts]), self._device)


def _sources(edge_type: EdgeType, cuts: Mapping[str, CutBlock]) -> list[tuple[str, str, np.ndarray]]:
    return [(peer, edge_type.source, cut.sources) for peer, cut in cuts.items()]


def _targets(edge_type: EdgeType, cuts: Mapping[str, CutBlock]) -> list[tuple[str, str, np.ndarray]]:
    return [(peer, edge_type.target, cut.targets) for peer, cut in cuts.items() if cut.targets is not None]

"""How a partition that its owner imported alone becomes part of a run's graph, and stays so after a restart."""

import hashlib
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from fedgraph.data.graphs import importing
from fedgraph.data.tables.join.protocol import nodes_listed_with
from fedgraph.data.tables.join.resolve import join
from fedgraph.errors import InputError
from fedgraph.exchange.rpc.client import RpcClient
from fedgraph.exchange.services.join import Arrays, meet, offer_and_answer
from fedgraph.federation.messages import JoinSpec
from fedgraph.files import make_folder
from fedgraph.graph.array_files import group, grouped, load_arrays, save_arrays
from fedgraph.graph.columns import spec_of
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import UNRESOLVED
from fedgraph.graph.small import holds_small_graphs
from fedgraph.settings import Natural, Settings, parse

log = logging.getLogger(__name__)

FORMAT = 1
FILE = "cut-edges.safetensors"


class _Terms(Settings):
    """`tables` is a digest of the import. `met` are the peers that replied, and `missed` those that did not."""

    run: str
    tables: str
    joint: JoinSpec
    seed: Natural
    met: tuple[str, ...]
    missed: tuple[str, ...]
    confirm_ids: bool = True


@dataclass(frozen=True)
class Membership:
    run: str
    partition: Partition
    counts: dict[str, dict[str, int]]


def _digest(imported: Partition) -> str:
    digest = hashlib.sha256()
    for nodes in imported.nodes.values():
        digest.update(nodes.book.keys.tobytes())
    for name in sorted(imported.pending):
        digest.update(imported.pending[name].tobytes())
    return digest.hexdigest()


def _build(imported: Partition, terms: _Terms, replies: dict[str, Arrays]) -> Membership:
    if holds_small_graphs(imported.schema):
        return Membership(terms.run, importing.joined(imported, terms.joint.clients), {})
    parts = {peer: offer_and_answer(reply) for peer, reply in replies.items()}
    offers, answers = ({peer: pair[i] for peer, pair in parts.items()} for i in (0, 1))
    joined = join(imported, terms.joint.clients, offers, answers, terms.joint.encoding, terms.seed, terms.confirm_ids)
    partition, missed = joined.partition, [nodes_listed_with(imported, peer) for peer in terms.missed]
    nodes, specs = {}, {}
    for name, part in partition.nodes.items():
        unresolved = np.zeros(part.own, bool)
        for listed in missed:
            unresolved[listed[name]] = True
        nodes[name] = replace(part, columns=part.columns | {UNRESOLVED: unresolved})
        specs[name] = partition.schema.nodes[name] | {UNRESOLVED: spec_of(unresolved)}
    counts = {peer: asdict(found) for peer, found in joined.counts.items()}
    return Membership(terms.run, replace(partition, schema=replace(partition.schema, nodes=specs), nodes=nodes), counts)


def resolve(
    imported: Partition, run: str, joint: JoinSpec, seed: int, peers: RpcClient | None, folder: Path | None
) -> Membership:
    """Meet the peers, unless the run exchanges nothing, and store what they said in `folder`."""
    others = [name for name in joint.clients if name != imported.name] if peers else []
    replies = meet(imported, others, peers) if peers else {}
    missed = tuple(name for name in others if name not in replies)
    terms = _Terms(
        run=run,
        tables=_digest(imported),
        joint=joint,
        seed=seed,
        met=tuple(replies),
        missed=missed,
        confirm_ids=peers is None or peers.gate.policy.confirm_ids,
    )
    membership = _build(imported, terms, replies)
    if folder is not None:
        make_folder(folder)
        arrays = grouped({str(i): reply for i, reply in enumerate(replies.values())})
        save_arrays(folder / FILE, FORMAT, {"terms": terms.plain()}, arrays)
    return membership


def recall(imported: Partition, folder: Path) -> Membership | None:
    """The membership of the latest run, if it was for these very tables."""
    if not (folder / FILE).exists():
        return None
    try:
        header, arrays = load_arrays(folder / FILE, FORMAT)
        terms = parse(_Terms, header["terms"])
        if terms.tables != _digest(imported):
            return None
        return _build(imported, terms, {peer: group(arrays, str(i)) for i, peer in enumerate(terms.met)})
    except InputError as error:
        log.warning("%s will resolve its cut edges anew: %s", imported.name, error)
        return None

"""The gate, the one place where anything leaves a client, and the policy that it enforces (docs/privacy.md)."""

import hashlib
import hmac
from collections.abc import Collection, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Literal

import numpy as np

from fedgraph.data.tables.schema.model import matches_on_joining
from fedgraph.errors import InputError
from fedgraph.exchange.privacy.ledger import Ledger
from fedgraph.exchange.run_context import RunContext
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.settings import Count, Natural, NonNegative, Settings
from fedgraph.transport.channel import CallError, Fault, Party

Demand = Literal["secure_aggregation", "dp", "encoder"]

SMALLEST_GROUP = 2  # a sum of one row is that row

NO_CAP = 2**62  # `policy.match_ids` of a simulated client

ROUND = "round"  # the kind of a reply to the server. Joining a run is the consent to answer it.

SHARES = "shares"  # the kind of the messages of `exchange=secure`

# For each kind of RPC, the exchanges of which a client must allow one, whether it asks or answers.
CONSENT: dict[str, list[str]] = {}


class Policy(Settings):
    """What an owner demands beyond `allow`. For the lists of names, None means all.

    Attributes:
        peers: The peers that it answers and calls.
        columns: The feature columns that take part. The others are blanked.
        node_types: The node types that peers may hear about.
        max_rows: The most nodes that it ever tells peers about, over all runs. None is no limit.
        confirm_ids: Whether a peer may learn that an id exists, beyond the ends of their common cut edges.
        show_labels: Whether the server gets its label counts.
        show_metrics: Whether the server gets its loss and scores. None follows `show_labels`.
        min_group: The fewest rows in a sum that it sends. None is `SMALLEST_GROUP`.
        min_noise: The least `exchange.noise` on such a sum.
        require: The protections without which it refuses a run.
        parties: Whom it trusts to compute under `exchange=secure`, beside itself.
        release_model: Whether a model that was trained on shares may be opened. None is no.
        match_ids: The most ids that one peer may test by matching, in a run and in a day. None refuses matching.
        show_features: Whether a strategy may send the server means of feature rows. None is no.
    """

    peers: str | tuple[str, ...] | None
    columns: str | tuple[str, ...] | None
    node_types: str | tuple[str, ...] | None
    max_rows: Natural | None
    confirm_ids: bool
    show_labels: bool
    show_metrics: bool | None
    min_group: Count | None
    min_noise: NonNegative
    require: Demand | tuple[Demand, ...]
    parties: str | tuple[str, ...] | None = None
    release_model: bool | None = None
    match_ids: Natural | None = None
    show_features: bool | None = None

    def __post_init__(self) -> None:
        if self.show_metrics and not self.show_labels:
            raise InputError(
                "policy.show_metrics=true would undo policy.show_labels=false, since scores count the labels "
                "by class. Leave out policy.show_metrics."
            )

    def listed(self, setting: str) -> tuple[str, ...] | None:
        """Return the names in the field `setting` as a tuple, even if the user gave only one."""
        value = getattr(self, setting)
        return (value,) if isinstance(value, str) else value

    def admits(self, setting: str, name: str) -> bool:
        """Whether the list in the field `setting` lets `name` through."""
        names = getattr(self, setting)
        return names is None or (name == names if isinstance(names, str) else name in names)

    @property
    def demands(self) -> tuple[str, ...]:
        """`require`, as a tuple."""
        return self.listed("require") or ()

    @property
    def shows_metrics(self) -> bool:
        """`show_metrics`, with its default filled in."""
        return self.show_labels if self.show_metrics is None else self.show_metrics

    def objection_to_matching(self) -> str | None:
        """Return why the policy refuses to match ids with peers, or None if it does not."""
        if not self.match_ids:
            return (
                "the schema has owners match ids (find_owners or link_by), and it has not consented to that. Start "
                "the client with policy.match_ids=N, the most ids that a peer may test in a day"
            )
        if not self.confirm_ids:
            return "matching shows a peer which ids exist, and policy.confirm_ids=false forbids that. Leave it out"
        return None

    def objection_to_payload(self, strategy: str, discloses: Collection[str]) -> str | None:
        """Return why the policy refuses a `strategy` whose payload `discloses` labels or features, or None."""
        if "labels" in discloses and not self.show_labels:
            return (
                f"strategy={strategy} shows the server which classes it holds, and policy.show_labels=false forbids "
                "that. Choose another strategy"
            )
        if "features" in discloses and not self.show_features:
            return (
                f"strategy={strategy} sends means of its feature rows to the server and the other clients. Start the "
                "client with policy.show_features=true, or choose another strategy"
            )
        return None

    def objection_to_sums(self, min_group: int, clip: float | None, noise: float) -> str | None:
        """Return why the policy refuses sums with this `min_group`, `clip` and `noise`, or None if it does not."""
        if min_group < (least := self.min_group or SMALLEST_GROUP):
            return (
                f"it sends no sum of fewer than {least} rows, and exchange.min_group is {min_group}. "
                f"Raise that, or start the client with policy.min_group={min_group}"
            )
        if self.min_noise and (clip is None or noise < self.min_noise):
            return f"it demands exchange.noise={self.min_noise:g} or more, with exchange.clip (policy.min_noise)"
        return None


# No demand at all.
OPEN = Policy(
    peers=None,
    columns=None,
    node_types=None,
    max_rows=None,
    confirm_ids=True,
    show_labels=True,
    show_metrics=None,
    min_group=1,
    min_noise=0,
    require=(),
    release_model=True,
    match_ids=NO_CAP,
    show_features=True,
)


@dataclass(eq=False)
class Gate:
    """Checks each outgoing payload against the owner's consent and policy, and records it in the ledger.

    Its checks raise `CallError`, whose fault says whether the refusal may pass.

    Attributes:
        partition: The owner's partition. Own nodes have the same local ids in every view of it.
        allowed: The exchanges that the owner consents to.
        policy: The owner's further demands.
        ledger: The ledger to record in. By default there is one in memory.
        members: The parties that the owner may deal with, each at rank 0. None is any client, for a partition that does
            not name them.
        withheld_columns: The columns that no payload may draw on.
        run: The current run.
        matches: Whether the partition was imported with a schema under which owners match ids when they join.
    """

    partition: Partition
    allowed: Collection[str]
    policy: Policy = OPEN
    ledger: InitVar[Ledger | None] = None
    members: Collection[Party] | None = None
    withheld_columns: Collection[str] = ()
    run: RunContext = field(default_factory=RunContext)

    def __post_init__(self, ledger: Ledger | None) -> None:
        self.name = self.partition.name
        self.matches = bool(self.partition.pending) and matches_on_joining(self.partition.schema.encoding)
        self._ledger = ledger or Ledger(self.partition)

    def enter(self, run: RunContext) -> None:
        """From now on, hold payloads to `run`. Calls that are being answered finish in the earlier one."""
        self.run = run

    def serve(self, partition: Partition) -> None:
        """From now on, the edges that payloads show are those of `partition`."""
        self._ledger.serve(partition)

    def require(self, consent: str, *alternatives: str) -> None:
        """Check that the owner allows the exchange `consent`, or one of the `alternatives`."""
        if {consent, *alternatives}.isdisjoint(self.allowed):
            raise CallError(
                Fault.FORBIDDEN,
                f"{self.name} does not allow exchange={consent}. "
                f"Start that client with allow={consent}, or the server with exchange=none.",
            )

    def admit(self, kind: str, peer: Party) -> None:
        """Check that a payload of the kind `kind` may go to `peer` at all, in the current run."""
        if CONSENT[kind][0] not in self.allowed:
            self.require(*CONSENT[kind])
        run = self.run
        if run.refusal is not None:
            raise CallError(*run.refusal)
        if run.exchange is not None and run.exchange.name not in CONSENT[kind]:
            # Worth trying again: the caller may have heard of a new run first.
            why = f"{self.name} is in a run with exchange={run.exchange.name}, which has no calls of the kind {kind}"
            raise CallError(Fault.BUSY, why)
        if peer in run.parties and kind == SHARES:  # the owner has held them to `policy.parties`
            return
        first_worker = peer._replace(rank=0) if peer.rank else peer
        if not (peer.role == "client" if self.members is None else first_worker in self.members):
            raise CallError(Fault.FORBIDDEN, f"{peer} is not among the clients that {self.name}'s partition names.")
        if not self.policy.admits("peers", peer.name):
            raise self._withheld(f"does not deal with {peer} (policy.peers)")

    def secret(self, purpose: str) -> bytes:
        """Return 32 bytes that no other party knows, the same for `purpose` all through the run and restarts."""
        return hmac.digest(self.run.secret(), purpose.encode(), "sha256")

    def permit(self, node_type: str | None, columns: Sequence[str] = ()) -> None:
        """Check a payload that draws on own nodes of `node_type` and on `columns`, but tells about no single node."""
        if node_type is not None and not self.policy.admits("node_types", node_type):
            raise self._withheld(f"tells nothing about its nodes of the type {node_type} (policy.node_types)")
        if columns and (withheld := [name for name in columns if name in self.withheld_columns]):
            raise self._withheld(f"does not serve its column {min(withheld)} (policy.columns)")

    def disclose_rows(self, kind: str, peer: Party, node_type: str, rows: np.ndarray, columns: Sequence[str]) -> None:
        """Check and record that a payload will tell about some own nodes. Call it before the payload leaves.

        Args:
            kind: The kind of RPC.
            peer: The recipient. The ledger counts all of a client's workers under its name.
            node_type: The type of the nodes.
            rows: Their local ids, which may include outside nodes'.
            columns: The columns that the payload draws on.
        """
        if not len(rows):
            return
        self.admit(kind, peer)
        self.permit(node_type, columns)
        rows = rows[rows < self.partition.nodes[node_type].own]  # an outside node has only edges, which are counted
        if not self._ledger.tell((kind, peer.name), node_type, rows, columns):
            raise self._withheld(f"tells its peers about at most {self.policy.max_rows} nodes (policy.max_rows)")

    def show_edges(self, kind: str, peer: Party, view: Partition, edge_type: EdgeType, positions: np.ndarray) -> None:
        """Check and record that a payload will show some stored edges. Call it before the payload leaves.

        Args:
            kind: The kind of RPC.
            peer: The recipient.
            view: The served partition, or a view of it.
            edge_type: The type of the edges.
            positions: Where `view` stores them.
        """
        if len(positions):
            self.admit(kind, peer)
            self._ledger.show((kind, peer.name), view, edge_type, positions)

    def show_listed(self, kind: str, peer: Party, count: int) -> None:
        """Check and record that an offer, in a payload of the kind `kind`, will show `count` cut edges to `peer`."""
        if count:
            self.admit(kind, peer)
            self._ledger.show_listed((kind, peer.name), count)

    def expect_tests(self, peer: Party, count: int) -> None:
        """Check that `peer` may test `count` more ids, so that it uses up none on an attempt that cannot finish."""
        if count and (total := self._ledger.tests_by(peer.name) + count) > (self.policy.match_ids or 0):
            raise self._over_cap(peer, total)

    def count_tests(self, kind: str, peer: Party, tests: np.ndarray) -> None:
        """Check and record ids that a peer tests, before it learns anything of them. A repeated batch counts once.

        Args:
            kind: The kind of RPC.
            peer: Who tests them.
            tests: A row for each id, in the form in which it came.
        """
        self.admit(kind, peer)
        batch = hashlib.sha256(tests.tobytes()).hexdigest()[:32]
        if len(tests) and not self._ledger.test((kind, peer.name), batch, len(tests), self.policy.match_ids or 0):
            raise self._over_cap(peer, self._ledger.tests_by(peer.name) + len(tests))

    def release(self, kind: str, recipient: Party, payload: bytes, round_number: int | None = None) -> bytes:
        """Check and count a payload that is about to leave, and return it.

        Args:
            kind: The kind of RPC, or `ROUND` for a reply to the server.
            recipient: Who gets it.
            payload: The encoded request or reply.
            round_number: For a reply, the caller's round, since the owner may not have had that round's message yet.
        """
        if kind != ROUND:
            self.admit(kind, recipient)
        self._ledger.count(
            (kind, recipient.name), len(payload), self.run.round if round_number is None else round_number
        )
        return payload

    def sent(self) -> dict[tuple[str, str], int]:
        """Return the bytes sent so far in this run, by recipient and kind."""
        return {(recipient, kind): count for (kind, recipient), count in self._ledger.sent().items()}

    def _over_cap(self, peer: Party, total: int) -> CallError:
        """It is never skipped, as the two owners would then disagree on their cut edges."""
        return CallError(
            Fault.FORBIDDEN,
            f"{self.name} lets a peer test at most {self.policy.match_ids or 0:,} ids in a run or a day "
            f"(policy.match_ids), and {peer} would come to {total:,} or more. Raise that, or wait for the next day "
            "(UTC) if earlier runs used them up.",
        )

    def _withheld(self, what: str) -> CallError:
        return CallError(Fault.WITHHELD, f"{self.name} {what}")

"""What an owner demands beyond `allow` (docs/privacy.md).

The one place where anything leaves a client.
"""

import hmac
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.ledger import Ledger
from fedgraph.exchange.run_context import RunContext
from fedgraph.graph.partition import Partition
from fedgraph.settings import Count, Natural, NonNegative, Settings
from fedgraph.transport.channel import CallError, Fault, Party

Demand = Literal["secure_aggregation", "dp", "encoder"]

SMALLEST_GROUP = 2  # a sum of one row is that row


class Policy(Settings):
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

    def __post_init__(self) -> None:
        if self.show_metrics and not self.show_labels:
            raise InputError(
                "policy.show_metrics=true would undo policy.show_labels=false, since scores count the labels "
                "by class. Leave out policy.show_metrics."
            )

    def listed(self, setting: str) -> tuple[str, ...] | None:
        value = getattr(self, setting)
        return (value,) if isinstance(value, str) else value

    def admits(self, setting: str, name: str) -> bool:
        return (names := self.listed(setting)) is None or name in names

    @property
    def demands(self) -> tuple[str, ...]:
        return self.listed("require") or ()

    @property
    def shows_metrics(self) -> bool:
        return self.show_labels if self.show_metrics is None else self.show_metrics

    def objection_to_sums(self, min_group: int, clip: float | None, noise: float) -> str | None:
        """Why sums on these terms may not leave, if they may not."""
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
)


ROUND = "round"  # the kind of a reply to the server. Joining a run is the consent to answer it.

# For each kind of RPC, the exchanges of which a client must allow one, whether it asks or answers.
CONSENT: dict[str, list[str]] = {}


class Gate:
    """Checks the owner's consent and policy, and keeps the ledger.

    `run` is the current run. `members` are the federation's clients, if the partition names them.
    """

    def __init__(
        self,
        partition: Partition,
        allow: Iterable[str],
        policy: Policy = OPEN,
        ledger: Ledger | None = None,
        members: Collection[Party] | None = None,
        withheld_columns: Iterable[str] = (),
    ) -> None:
        self.name = partition.name
        self.allowed = set(allow)
        self.policy = policy
        self.run = RunContext()
        self._ledger = ledger or Ledger(partition)
        self._members = members
        self._withheld_columns = set(withheld_columns)

    def enter(self, run: RunContext) -> None:
        """From now on, hold payloads to `run`. Calls that are being answered finish in the earlier one."""
        self.run = run

    def require(self, consent: str, *alternatives: str) -> None:
        if self.allowed.isdisjoint([consent, *alternatives]):
            raise CallError(
                Fault.FORBIDDEN,
                f"{self.name} does not allow exchange={consent}. "
                f"Start that client with allow={consent}, or the server with exchange=none.",
            )

    def admit(self, kind: str, peer: Party) -> None:
        """Whether a payload of this kind may go to this peer at all."""
        self.require(*CONSENT[kind])
        run = self.run
        if run.refusal is not None:
            raise CallError(*run.refusal)
        if run.exchange is not None and run.exchange.name not in CONSENT[kind]:
            # Worth trying again: the caller may have heard of a new run first.
            why = f"{self.name} is in a run with exchange={run.exchange.name}, which has no calls of the kind {kind}"
            raise CallError(Fault.BUSY, why)
        known = peer.role == "client" if self._members is None else Party(peer.name, peer.role) in self._members
        if not known:
            raise CallError(Fault.FORBIDDEN, f"{peer} is not among the clients that {self.name}'s partition names.")
        if not self.policy.admits("peers", peer.name):
            raise self._withheld(f"does not deal with {peer} (policy.peers)")

    def secret(self, purpose: str) -> bytes:
        """32 bytes that no other party knows, the same for this purpose throughout the run, restarts included."""
        return hmac.digest(self.run.secret(), purpose.encode(), "sha256")

    def permit(self, node_type: str | None, columns: Sequence[str] = ()) -> None:
        """For a payload that draws on a type of own nodes, or on columns, without telling about single nodes."""
        if node_type is not None and not self.policy.admits("node_types", node_type):
            raise self._withheld(f"tells nothing about its nodes of the type {node_type} (policy.node_types)")
        if withheld := self._withheld_columns.intersection(columns):
            raise self._withheld(f"does not serve its column {min(withheld)} (policy.columns)")

    def disclose_rows(self, kind: str, peer: Party, node_type: str, rows: np.ndarray, columns: Sequence[str]) -> None:
        """Called before something about these own nodes leaves for `peer` in a payload of the kind `kind`."""
        if not len(rows):
            return
        self.admit(kind, peer)
        self.permit(node_type, columns)
        if not self._ledger.tell((kind, peer.name), node_type, rows, columns):
            raise self._withheld(f"tells its peers about at most {self.policy.max_rows} nodes (policy.max_rows)")

    def release(self, kind: str, recipient: Party, payload: bytes, round_number: int | None = None) -> bytes:
        """`round_number` is the asker's, for a reply: the owner may not have had that round's message yet."""
        if kind != ROUND:
            self.admit(kind, recipient)
        self._ledger.count(
            (kind, recipient.name), len(payload), self.run.round if round_number is None else round_number
        )
        return payload

    def sent(self) -> dict[tuple[str, str], int]:
        """Bytes so far in this run, by recipient and kind."""
        return {(recipient, kind): count for (kind, recipient), count in self._ledger.sent().items()}

    def _withheld(self, what: str) -> CallError:
        return CallError(Fault.WITHHELD, f"{self.name} {what}")

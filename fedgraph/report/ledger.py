"""Clients' ledgers as tables, for `fedgraph audit` and the report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2.filters import do_filesizeformat

from fedgraph.exchange.privacy import ledger_file
from fedgraph.exchange.privacy.ledger_file import LedgerEntry, RunLedger
from fedgraph.graph.partition import in_name_order
from fedgraph.report.sections import spans
from fedgraph.transport.channel import SERVER

MEANINGS = {
    "round": "counts, updates and scores for the server",
    "meet": "the ends of listed cut edges, on joining",
    "sample": "neighbours of nodes",
    "pull": "rows of nodes",
    "census": "node counts and keys, for negatives and top-k",
    "horizon": "the time of the latest event",
    "sums": "sums of feature rows",
    "cut": "the cut edges, to agree on their order",
    "activations": "hidden messages across cut edges",
    "gradients": "gradients of the recipient's hidden messages",
    "resend": "messages again, for a peer that restarted",
    "locate": "which edges it stores, for the tensor store",
    "list": "the names and shapes of tensors",
    "barrier": "word that it has come to a barrier",
    "push": "gradients of the recipient's embeddings, or other writes to its tensors",
}


@dataclass(frozen=True)
class Line:
    """`nodes` are the sender's own that the payloads told about, each counted once."""

    kind: str
    recipients: tuple[str, ...]
    nodes: int
    columns: tuple[str, ...]
    bytes: int
    payloads: int
    rounds: str

    @classmethod
    def of(cls, kind: str, entries: dict[str, LedgerEntry]) -> "Line":
        total = LedgerEntry()
        for entry in entries.values():
            total.add_counts(entry)
        counts = (total.bytes, total.payloads, spans(sorted(total.rounds)))
        return cls(kind, tuple(entries), told(entries.values()), tuple(sorted(total.columns)), *counts)

    @property
    def to(self) -> str:
        return f"{len(self.recipients)} peers" if len(self.recipients) > 1 else self.recipients[0] or "server"


def told(entries: Iterable[LedgerEntry]) -> int:
    return sum(map(len, ledger_file.distinct(entry.nodes for entry in entries).values()))


def _grouped(account: RunLedger) -> dict[str, dict[str, LedgerEntry]]:
    kinds: dict[str, dict[str, LedgerEntry]] = {}
    for (kind, recipient), entry in sorted(account.entries.items()):
        kinds.setdefault(kind, {})[recipient] = entry
    return {kind: {name: found[name] for name in in_name_order(found)} for kind, found in kinds.items()}


def by_kind(account: RunLedger) -> list[Line]:
    return [Line.of(kind, entries) for kind, entries in _grouped(account).items()]


def by_recipient(account: RunLedger) -> list[Line]:
    return [Line.of(kind, {to: entry}) for kind, found in _grouped(account).items() for to, entry in found.items()]


def bytes_to_peers(account: RunLedger) -> int:
    return sum(entry.bytes for (_, recipient), entry in account.entries.items() if recipient != SERVER)


def of_simulation(clients: Path) -> list[RunLedger]:
    """`clients` holds a state folder for each. In name order."""
    accounts = [one for folder in clients.glob(f"*/{ledger_file.FOLDER}") for one in ledger_file.load_all(folder)]
    places = {name: place for place, name in enumerate(in_name_order({one.client for one in accounts}))}
    return sorted(accounts, key=lambda one: places[one.client])


def size(count: float) -> str:
    return do_filesizeformat(count).replace("Bytes", "B").replace("Byte", "B")


def table(rows: Sequence[Sequence[str]], right: Iterable[int]) -> list[str]:
    """Lines of text. The columns in `right` are aligned that way."""
    widths, right = [max(map(len, column)) for column in zip(*rows, strict=True)], set(right)
    return [
        "  "
        + "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]

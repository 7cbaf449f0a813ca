"""The ledger of what has left a client, and for whom. It takes one bit a node or edge for each recipient and kind."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from fedgraph.errors import RunError
from fedgraph.exchange.privacy import edge_numbers, ledger_file
from fedgraph.exchange.privacy.column_names import table_columns
from fedgraph.exchange.privacy.ledger_file import Address, LedgerEntry, RunLedger, TestedBatch
from fedgraph.exchange.privacy.terms import SharingTerms
from fedgraph.files import make_folder, write_file, writing
from fedgraph.graph.partition import EdgePart, Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.segments import mark, pick

_RECORDS = 200_000  # appended before the file is written anew, with one for each address


class _NodeSet:
    """A set of a partition's own nodes, as a bit for each. It also keeps keys that only earlier data had."""

    def __init__(self, partition: Partition) -> None:
        self._nodes = partition.nodes
        self._bits: dict[str, np.ndarray] = {}
        self._gone: dict[str, np.ndarray] = {}

    def lacking(self, node_type: str, rows: np.ndarray) -> np.ndarray:
        """Those of the local ids `rows` that are not in the set."""
        if (bits := self._bits.get(node_type)) is None:
            return rows
        return rows[bits[rows >> 3] >> (rows & 7).astype(np.uint8) & 1 == 0]

    def add(self, node_type: str, rows: np.ndarray) -> None:
        if node_type not in self._bits:
            self._bits[node_type] = np.zeros(self._nodes[node_type].own // 8 + 1, np.uint8)
        mark(self._bits[node_type], rows)

    def add_keys(self, nodes: dict[str, np.ndarray]) -> None:
        for node_type, keys in nodes.items():
            if (part := self._nodes.get(node_type)) is not None:
                rows = part.book.find(keys)
                own = (rows >= 0) & (rows < part.own)
                self.add(node_type, rows[own])
                keys = keys[~own]
            if len(keys):
                self._gone = ledger_file.distinct([self._gone, {node_type: keys}])

    def keys(self) -> dict[str, np.ndarray]:
        here = {
            name: self._nodes[name].book.keys[np.flatnonzero(np.unpackbits(bits, bitorder="little"))]
            for name, bits in self._bits.items()
        }
        return ledger_file.distinct([here, self._gone]) if self._gone else here

    def __len__(self) -> int:
        here = sum(int(np.bitwise_count(bits).sum()) for bits in self._bits.values())
        return here + sum(map(len, self._gone.values()))


class _EdgeNumbers:
    """The numbers of a partition's edges, in any view of it. They are worked out on first use."""

    def __init__(self, whole: Partition) -> None:
        self._whole = whole
        self._numbers: dict[EdgeType, np.ndarray] = {}
        self._first = cache(partial(edge_numbers.first_number, whole))
        self._viewed: WeakKeyDictionary[EdgePart, np.ndarray] = WeakKeyDictionary()
        self.bound = sum(len(edges.sources) for edges in whole.edges.values())

    def at(self, view: Partition, edge_type: EdgeType, positions: np.ndarray) -> np.ndarray:
        if view.edges[edge_type] is self._whole.edges.get(edge_type) and (first := self._first(edge_type)) is not None:
            return positions + first  # which spares a large graph a number for each edge
        if (numbers := self._viewed.get(view.edges[edge_type])) is None:
            self._numbers = self._numbers or edge_numbers.number_edges(self._whole)
            numbers = edge_numbers.numbers_in_view(self._whole, self._numbers[edge_type], view, edge_type)
            self._viewed[view.edges[edge_type]] = numbers
        return pick(numbers, positions)


@dataclass(eq=False)
class Ledger:
    """Counts the bytes, and marks the nodes and edges, that a client sends to each recipient in a run.

    It is safe for many threads.

    Attributes:
        partition: The client's partition.
        folder: Where each run's file goes. With None, nothing is written.
        write_ahead: Whether each record is written before its payload leaves. Otherwise only `save` writes.
        cap: The most nodes that are ever told about. With `write_ahead`, that counts all the runs in `folder`.
        listed: The owner's `policy.columns`. Other features leave as zeros, so they are not recorded.
    """

    partition: Partition
    folder: Path | None = None
    write_ahead: bool = False
    cap: int | None = None
    listed: Collection[str] | None = None

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._file: int | None = None
        self._appended = 0  # records since the file was last written whole
        self._ever_told = _NodeSet(self.partition)
        if self.cap is not None and self.write_ahead and self.folder is not None:
            for stored in ledger_file.load_all(self.folder):
                for entry in stored.entries.values():
                    self._ever_told.add_keys(entry.nodes)
        self._entries: dict[Address, LedgerEntry] = defaultdict(LedgerEntry)
        self._nodes: dict[Address, _NodeSet] = defaultdict(partial(_NodeSet, self.partition))
        self._edges = _EdgeNumbers(self.partition)
        self._names: dict[tuple[str, ...], frozenset[str]] = {}
        self._terms: SharingTerms | None = None
        self._tested: tuple[int, dict[str, dict[str, int]]] | None = None  # a day, and `tests_on` that day
        self._open("")

    def serve(self, partition: Partition) -> None:
        """Number the edges of `partition` from now on. An imported one gains its cut edges on joining."""
        with self._lock:
            self._edges = _EdgeNumbers(partition)

    def begin(self, run: str) -> None:
        """Record under the id `run` from now on. What left while no run was named is counted with the next."""
        with self._lock:
            if run == self._run:
                return
            if earlier := self._run:
                self._write()
                self._entries.clear()
                self._nodes.clear()
            self._close()
            self._open(run)
            if self.write_ahead and self.folder is not None and not earlier:
                self._write()
                with writing(self.folder):
                    ledger_file.path_of(self.folder, "").unlink(missing_ok=True)

    def agree(self, terms: SharingTerms) -> None:
        """Record the `terms` of this run on shares, before any share leaves."""
        with self._lock:
            self._terms = terms
            if self.write_ahead:
                self._write(even_empty=True)

    def tell(self, address: Address, node_type: str, rows: np.ndarray, columns: Sequence[str]) -> bool:
        """Record the own nodes that a payload will tell about.

        Args:
            address: The payload's kind and recipient.
            node_type: The type of the nodes.
            rows: Their local ids.
            columns: The stored columns that the payload draws on. They are recorded under the user's names.

        Returns:
            False, with nothing recorded, if they would pass the cap.
        """
        with self._lock:
            entry = self._entries[address]
            if (key := (address[0], node_type, *columns)) not in self._names:
                self._names[key] = table_columns(self.partition.schema, address[0], node_type, columns, self.listed)
            names = self._names[key]
            is_checked = self.write_ahead or self.cap is not None
            if is_checked and not self._admit(address, node_type, rows, names):
                return False
            self._nodes[address].add(node_type, rows)
            entry.columns.update(names)
            return True

    def show(self, address: Address, view: Partition, edge_type: EdgeType, positions: np.ndarray) -> None:
        """Record the stored edges that a payload will show.

        Args:
            address: The payload's kind and recipient.
            view: The served partition, or a view of it.
            edge_type: The type of the edges.
            positions: Where `view` stores them.
        """
        with self._lock:
            self._mark(address, self._edges.at(view, edge_type, positions), self._edges.bound)

    def show_listed(self, address: Address, count: int) -> None:
        """Record that an offer of cut edges, of the kind and to the recipient in `address`, lists `count` edges."""
        with self._lock:
            self._mark(address, np.arange(count), count)

    def test(self, address: Address, batch: str, count: int, cap: int) -> bool:
        """Record that a peer tests some ids.

        Args:
            address: The kind of RPC, and the peer.
            batch: A digest of the ids as they came, in 32 hexadecimal digits.
            count: Their number.
            cap: The most that `tests_by` may come to.

        Returns:
            False, with nothing recorded, if they would pass the cap.
        """
        with self._lock:
            counted = self._tests(address[1])
            if batch not in counted and sum(counted.values()) + count > cap:
                return False
            if batch not in self._entries[address].tests:
                entry = LedgerEntry(tests={batch: TestedBatch(count, ledger_file.today())})
                if self.write_ahead:
                    self._append(address, entry, sync=True)
                self._entries[address].add_counts(entry)
            return True

    def tests_by(self, peer: str) -> int:
        """Return how many ids `peer` has tested in this run. With `write_ahead`, today's other runs count too."""
        with self._lock:
            return sum(self._tests(peer).values())

    def count(self, address: Address, size: int, round_number: int) -> None:
        """Record a payload of `size` bytes, of the kind and to the recipient in `address`, in round `round_number`."""
        with self._lock:
            if self.write_ahead:
                self._append(address, LedgerEntry(size, 1, {round_number}))
            entry = self._entries[address]
            entry.bytes += size
            entry.payloads += 1
            entry.rounds.add(round_number)

    def sent(self) -> dict[Address, int]:
        """Return the bytes of this run so far, by kind and recipient."""
        with self._lock:
            return {address: entry.bytes for address, entry in self._entries.items() if entry.payloads}

    def last_round(self) -> int:
        """Return the last round of this run in which anything was recorded, or 0."""
        with self._lock:
            return max((max(entry.rounds, default=0) for entry in self._entries.values()), default=0)

    def flush(self) -> None:
        """Sync the appended records, or write the file anew if that is due. Called after each message of the server."""
        with self._lock:
            if self._appended > _RECORDS:
                self._write()
            elif self._file is not None and self.folder is not None:
                with writing(self.folder):
                    os.fsync(self._file)

    def save(self) -> None:
        """Write this run's file anew."""
        with self._lock:
            self._write()

    def detach(self) -> None:
        """In a forked process, make this copy record only what is new, for `take`. It then writes no file."""
        with self._lock:
            self.folder = None
            self._entries.clear()
            self._nodes.clear()

    def take(self) -> bytes:
        """Return the records of a detached copy, for the original's `merge`, and forget them."""
        with self._lock:
            records = ledger_file.dump(self._snapshot()) if self._entries else b""
            self._entries.clear()
            self._nodes.clear()
            return records

    def merge(self, records: bytes) -> None:
        """Add the `records` that `take` returned."""
        if records:
            with self._lock:
                self._add(ledger_file.load(Path(self.partition.name), records))

    def _admit(self, address: Address, node_type: str, rows: np.ndarray, names: frozenset[str]) -> bool:
        """Count the new nodes among `rows` towards the cap, and write them ahead. False if they would pass the cap."""
        new = self._nodes[address].lacking(node_type, rows)
        if not len(new) and self._entries[address].columns.issuperset(names):
            return True
        unseen = new[:0] if self.cap is None else np.unique(self._ever_told.lacking(node_type, new))
        if self.cap is not None and len(unseen):
            if self._count + len(unseen) > self.cap:
                return False
            self._ever_told.add(node_type, unseen)
            self._count += len(unseen)
        if self.write_ahead:
            keys = self.partition.nodes[node_type].book.keys[new]
            self._append(address, LedgerEntry(columns=set(names), nodes={node_type: keys}), sync=len(unseen) > 0)
        return True

    def _tests(self, peer: str) -> dict[str, int]:
        """The size of each batch that counts towards the cap of `peer`, by its digest."""
        day = ledger_file.today()
        if self.write_ahead and self.folder is not None and (self._tested is None or self._tested[0] != day):
            self._tested = (day, ledger_file.tests_on(self.folder, day))
        counted = dict(self._tested[1].get(peer, {})) if self._tested else {}
        for (_, recipient), entry in self._entries.items():
            if recipient == peer:
                counted |= {digest: batch.ids for digest, batch in entry.tests.items()}
        return counted

    def _mark(self, address: Address, numbers: np.ndarray, bound: int) -> None:
        """Add the edges with these `numbers`, which are below `bound`, to an entry."""
        entry = self._entries[address]
        if 8 * len(entry.edges) < bound:
            entry.edges = edge_numbers.union([entry.edges, np.zeros(bound // 8 + 1, np.uint8)])
        if len(new := mark(entry.edges, numbers)) and self.write_ahead:
            self._append(address, LedgerEntry(), new_edges=new)

    def _open(self, run: str) -> None:
        """Record under `run` from now on, and add what an earlier process wrote of it."""
        self._run = run
        self._started = time.time()
        self._counts_edges = True
        self._terms = None
        self._tested = None
        if self.folder is not None and (path := ledger_file.path_of(self.folder, run)).exists():
            stored = ledger_file.with_table_columns(ledger_file.load(path), self.partition.schema)
            self._started = stored.started
            self._counts_edges = stored.counts_edges
            self._terms = stored.terms
            self._add(stored)
        self._count = len(self._ever_told)

    def _add(self, stored: RunLedger) -> None:
        for address, entry in stored.entries.items():
            self._entries[address].add_counts(entry)
            self._entries[address].edges = edge_numbers.union([self._entries[address].edges, entry.edges])
            self._nodes[address].add_keys(entry.nodes)
            if self.cap is not None:
                self._ever_told.add_keys(entry.nodes)

    def _snapshot(self) -> RunLedger:
        entries = {
            address: replace(entry, nodes=self._nodes[address].keys())
            for address, entry in self._entries.items()
            if entry.payloads or len(self._nodes[address]) or entry.edges.any() or entry.tests
        }
        own = sum(nodes.own for nodes in self.partition.nodes.values())
        return RunLedger(
            self.partition.name, self._run, own, self._started, entries, self._counts_edges, terms=self._terms
        )

    def _write(self, even_empty: bool = False) -> None:
        self._close()
        if self.folder is not None and (self._entries or even_empty):
            make_folder(self.folder)
            path = ledger_file.path_of(self.folder, self._run)
            write_file(path, ledger_file.dump(self._snapshot()), sync=self.write_ahead)
        self._appended = 0

    def _append(
        self, address: Address, entry: LedgerEntry, sync: bool = False, new_edges: np.ndarray | None = None
    ) -> None:
        if self.folder is None:
            return
        path = ledger_file.path_of(self.folder, self._run)
        content = ledger_file.record(address, entry, new_edges)
        try:
            with writing(path):
                if self._file is None:
                    self._write(even_empty=True)
                    self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
                while content:
                    content = content[os.write(self._file, content) :]
                if sync:
                    os.fsync(self._file)
        except RunError:
            self._close()  # nothing may follow half a record
            raise
        self._appended += 1

    def _close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

"""What has left a client, and for whom. It takes a bit a node for each recipient and kind."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedgraph.errors import RunError
from fedgraph.exchange.privacy import ledger_file
from fedgraph.exchange.privacy.ledger_file import Address, LedgerEntry, RunLedger
from fedgraph.files import make_folder, write_file, writing
from fedgraph.graph.partition import Partition

_RECORDS = 200_000  # appended before the file is written anew, in short
_SAVE_SECONDS = 10


class _Marks:
    """A set of a partition's own nodes. `gone` holds keys that earlier data had, and this partition has not."""

    def __init__(self, partition: Partition) -> None:
        self._nodes = partition.nodes
        self._bits: dict[str, np.ndarray] = {}
        self.gone: dict[str, np.ndarray] = {}

    def lacking(self, node_type: str, rows: np.ndarray) -> np.ndarray:
        if (bits := self._bits.get(node_type)) is None:
            return rows
        return rows[bits[rows >> 3] >> (rows & 7).astype(np.uint8) & 1 == 0]

    def add(self, node_type: str, rows: np.ndarray) -> None:
        if node_type not in self._bits:
            self._bits[node_type] = np.zeros(self._nodes[node_type].own // 8 + 1, np.uint8)
        np.bitwise_or.at(self._bits[node_type], rows >> 3, np.left_shift(1, rows & 7).astype(np.uint8))

    def add_keys(self, nodes: dict[str, np.ndarray]) -> None:
        for node_type, keys in nodes.items():
            if (part := self._nodes.get(node_type)) is not None:
                rows = part.book.find(keys)
                self.add(node_type, rows[own := (rows >= 0) & (rows < part.own)])
                keys = keys[~own]
            if len(keys):
                self.gone = ledger_file.distinct([self.gone, {node_type: keys}])

    def keys(self) -> dict[str, np.ndarray]:
        here = {
            name: self._nodes[name].book.keys[np.flatnonzero(np.unpackbits(bits, bitorder="little"))]
            for name, bits in self._bits.items()
        }
        return ledger_file.distinct([here, self.gone]) if self.gone else here

    def __len__(self) -> int:
        return sum(int(np.bitwise_count(bits).sum()) for bits in self._bits.values()) + sum(
            map(len, self.gone.values())
        )


class Ledger:
    """A `write_ahead` ledger writes each record before its payload leaves. Another is written by `save`.

    With a `cap`, no more than that many nodes are ever told about, over all the runs written ahead in `folder`.
    """

    def __init__(
        self, partition: Partition, folder: Path | None = None, write_ahead: bool = False, cap: int | None = None
    ) -> None:
        self._partition, self._folder, self._write_ahead, self._cap = partition, folder, write_ahead, cap
        self._lock = threading.Lock()
        self._file: int | None = None
        self._appended, self._saved = 0, time.monotonic()
        self._told, self._count = _Marks(partition), 0
        if cap is not None and write_ahead and folder is not None:
            for account in ledger_file.load_all(folder):
                for entry in account.entries.values():
                    self._told.add_keys(entry.nodes)
        self._entries: dict[Address, LedgerEntry] = {}
        self._marks: dict[Address, _Marks] = {}
        self._run, self._started = "", time.time()
        self._take_up()

    def begin(self, run: str) -> None:
        """What left before any run was named goes on the account of the first."""
        with self._lock:
            if run == self._run:
                return
            if earlier := self._run:
                self._write()
                self._entries, self._marks = {}, {}
            self._close()
            self._run, self._started = run, time.time()
            self._take_up()
            if self._write_ahead and self._folder is not None and not earlier:
                self._write()
                with writing(self._folder):
                    ledger_file.path_of(self._folder, "").unlink(missing_ok=True)

    def tell(self, address: Address, node_type: str, rows: np.ndarray, columns: Sequence[str]) -> bool:
        """Note the own nodes that a payload will tell about. False, and no note, if they would pass the cap."""
        with self._lock:
            entry, marks = self._entry(address)
            new = marks.lacking(node_type, rows)
            if not len(new) and entry.columns.issuperset(columns):
                return True
            first = 0
            if self._cap is not None and (first := len(unseen := np.unique(self._told.lacking(node_type, new)))):
                if self._count + first > self._cap:
                    return False
                self._told.add(node_type, unseen)
                self._count += first
            if self._write_ahead:
                keys = self._partition.nodes[node_type].book.keys[new]
                self._append(address, LedgerEntry(columns=set(columns), nodes={node_type: keys}), sync=first > 0)
            marks.add(node_type, new)
            entry.columns.update(columns)
            return True

    def count(self, address: Address, size: int, round_number: int) -> None:
        with self._lock:
            if self._write_ahead:
                self._append(address, LedgerEntry(size, 1, {round_number}))
            entry, _ = self._entry(address)
            entry.bytes, entry.payloads = entry.bytes + size, entry.payloads + 1
            entry.rounds.add(round_number)

    def sent(self) -> dict[Address, int]:
        with self._lock:
            return {address: entry.bytes for address, entry in self._entries.items() if entry.payloads}

    def account(self) -> RunLedger:
        with self._lock:
            return self._account()

    def flush(self) -> None:
        """Called after each message of the server."""
        with self._lock:
            if self._appended > _RECORDS or (not self._write_ahead and time.monotonic() > self._saved + _SAVE_SECONDS):
                self._write()
            elif self._file is not None and self._folder is not None:
                with writing(self._folder):
                    os.fsync(self._file)

    def save(self) -> None:
        with self._lock:
            self._write()

    def _entry(self, address: Address) -> tuple[LedgerEntry, _Marks]:
        if address not in self._entries:
            self._entries[address], self._marks[address] = LedgerEntry(), _Marks(self._partition)
        return self._entries[address], self._marks[address]

    def _take_up(self) -> None:
        """Add what an earlier process wrote of this run."""
        if self._folder is not None and (path := ledger_file.path_of(self._folder, self._run)).exists():
            account = ledger_file.load(path)
            self._started = account.started
            for address, stored in account.entries.items():
                entry, marks = self._entry(address)
                entry.add_counts(stored)
                marks.add_keys(stored.nodes)
                self._told.add_keys(stored.nodes)
        self._count = len(self._told)

    def _account(self) -> RunLedger:
        entries = {
            address: replace(entry, nodes=self._marks[address].keys())
            for address, entry in self._entries.items()
            if entry.payloads or len(self._marks[address])
        }
        own = sum(nodes.own for nodes in self._partition.nodes.values())
        return RunLedger(self._partition.name, self._run, own, self._started, entries)

    def _write(self, even_empty: bool = False) -> None:
        self._close()
        if self._folder is not None and (self._entries or even_empty):
            make_folder(self._folder)
            path = ledger_file.path_of(self._folder, self._run)
            write_file(path, ledger_file.dump(self._account()), sync=self._write_ahead)
        self._appended, self._saved = 0, time.monotonic()

    def _append(self, address: Address, entry: LedgerEntry, sync: bool = False) -> None:
        if self._folder is None:
            return
        path, content = ledger_file.path_of(self._folder, self._run), ledger_file.record(address, entry)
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

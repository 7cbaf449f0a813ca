"""Learnable rows for nodes that have no features. They stay with their owners, and never enter the model."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedgraph.exchange.kvstore.embeddings import EMBEDDING, EmbeddingSpec, EmbeddingTable, EmbeddingTables
from fedgraph.exchange.kvstore.shard import TensorSpec
from fedgraph.exchange.rpc.client import Counters, NodeRefs
from fedgraph.exchange.services.tensors import Pusher, pull_tensor, rows_per_call
from fedgraph.kernels.hashing import KeyTable
from fedgraph.machine import require_memory
from fedgraph.models.ops.spmm import is_counting
from fedgraph.training.context import ClientContext

log = logging.getLogger(__name__)

_BYTES_A_NUMBER = 16  # in float32: itself, its gradient and the two moments of Adam

Exported = dict[str, tuple[np.ndarray, np.ndarray]]  # node type -> keys, rows


class _RoundRows:
    """The rows of one type that a round has read so far, and the sums of their gradients. `table` numbers them."""

    def __init__(self, width: int) -> None:
        self.table = KeyTable()
        self.owners = np.zeros(0, np.int32)
        self.trained = np.zeros(0, bool)
        self.rows, self.gradients = np.zeros((2, 0, width), np.float32)

    def extend(self, owners: np.ndarray, rows: np.ndarray) -> None:
        """Store the `owners` and `rows` of the keys that were last added to `table`."""
        end = len(self.table)
        if end > len(self.owners):
            for name in ("owners", "trained", "rows", "gradients"):
                old = getattr(self, name)
                setattr(self, name, new := np.zeros((2 * end, *old.shape[1:]), old.dtype))
                new[: len(old)] = old
        self.owners[end - len(rows) : end] = owners
        self.rows[end - len(rows) : end] = rows

    def add_gradient(self, numbers: np.ndarray, gradient: Tensor) -> None:
        """Add each row of `gradient` to the sum that `numbers` names."""
        torch.from_numpy(self.gradients).index_add_(0, torch.from_numpy(numbers), gradient.detach().float().cpu())
        self.trained[numbers] = True

    def gradient_sums(self) -> dict[str, np.ndarray]:
        """The trained rows, as `add_sums` takes them."""
        found = {"keys": self.table.keys, "owners": self.owners, "rows": self.rows, "gradients": self.gradients}
        return {name: array[np.flatnonzero(self.trained)] for name, array in found.items()}

    def add_sums(self, keys: np.ndarray, owners: np.ndarray, rows: np.ndarray, gradients: np.ndarray) -> None:
        """Add what another worker has gathered for the distinct `keys`."""
        numbers, firsts = self.table.add(keys)
        self.extend(owners[firsts], rows[firsts])
        self.gradients[numbers] += gradients
        self.trained[numbers] = True


class Embeddings:
    """One client's access to the learnable rows of all owners, like DGL's `DistEmbedding`.

    Making one opens this client's tables to its peers. Rows stay the same throughout a round, so each is pulled once a
    round, and its summed gradient is pushed at the end. It is for one thread at a time. Of several workers, only the
    first has tables and pushes.

    Args:
        context: The client.
        run_seed: Seeds the first rows.
        node_types: The types that have rows.
        width: The numbers in a row.
        lr: The learning rate with which owners apply the gradients.
    """

    def __init__(self, context: ClientContext, run_seed: int, node_types: Sequence[str], width: int, lr: float) -> None:
        self._context = context
        self._partition = context.partition
        self._device = context.hardware.torch_device()
        self._pusher = Pusher(context.partition, context.peers)
        self._run = context.folder.name
        self._workers = context.workers
        self._specs = {
            name: TensorSpec(name=EMBEDDING, of=name, dtype="float32", shape=(width,)) for name in node_types
        }
        self._shared: dict[str, np.ndarray] = {}
        tables = EmbeddingTables.attach(context.owner.run, context.folder.parent, context.fsync, context.counters)
        self._tables: dict[str, EmbeddingTable] = {}
        for name in () if self._workers and self._workers.rank else node_types:
            config = EmbeddingSpec(node_type=name, width=width, seed=run_seed, lr=lr, clients=context.partition.clients)
            nodes = context.partition.nodes[name]
            what = f"Embeddings of {nodes.own:,} nodes with task.embedding.width={width}"
            require_memory(nodes.own * width * _BYTES_A_NUMBER, what, "task.embedding.width")
            self._tables[name] = tables.open(self._run, config, np.asarray(nodes.book.keys[: nodes.own]))
        self.begin(1, 0)

    def begin(self, round_number: int, best_round: int) -> None:
        """From now on, rows are those after `round_number - 1`. Owners keep those of `best_round`."""
        self._round = round_number
        self._best = best_round
        self._used = {name: _RoundRows(*spec.shape) for name, spec in self._specs.items()}

    def share_own_rows(self) -> None:
        """Give the client's other workers, if it has any, this round's rows of its own nodes."""
        if self._workers is not None:
            own = {name: table.after(self._round - 1, self._best) for name, table in self._tables.items()}
            self._shared = self._workers.broadcast(own)

    def rows(self, node_type: str, refs: NodeRefs) -> Tensor:
        """The [keys, width] rows of `refs`, nodes of `node_type` that may repeat. Their gradient is gathered."""
        used = self._used[node_type]
        numbers, firsts = used.table.add(refs.keys)
        if len(firsts):
            new = NodeRefs(refs.keys[firsts], refs.owners[firsts])
            stamp = {"run": self._run, "after": self._round - 1, "best": self._best}
            read_own = partial(self._own, node_type)
            spec = self._specs[node_type]
            used.extend(new.owners, pull_tensor(self._partition, self._context.peers, spec, new, read_own, **stamp))
        rows = torch.from_numpy(used.rows.take(numbers, axis=0)).to(self._device)
        if torch.is_grad_enabled():
            rows.requires_grad_()
            if not is_counting():
                rows.register_hook(partial(used.add_gradient, numbers))
        return rows

    def end_training(self, scale: float) -> None:
        """Push the round's summed gradients, times `scale`, to their owners."""
        client = self._partition.name
        for name, used in self._used.items():
            if self._workers is not None:
                parts = self._workers.gather(used.gradient_sums() if self._workers.rank else {})
                if self._workers.rank:
                    continue
                for sums in parts[1:]:
                    used.add_sums(**sums)
            numbers = np.flatnonzero(used.trained)
            gradients = used.gradients[numbers] * np.float32(scale)
            used.gradients[numbers] = 0
            used.trained[numbers] = False
            if not np.isfinite(gradients).all():
                log.warning("Round %d: %s drops gradients of embeddings that overflowed.", self._round, client)
                self._context.counters.add("dropped_pushes")
                continue
            table = self._tables[name]
            most = rows_per_call(table.spec)
            for part, start in enumerate(range(0, len(numbers), most)):
                at, values = numbers[start : start + most], gradients[start : start + most]
                refs = NodeRefs(used.table.keys[at], used.owners[at])
                stamp = {"round": self._round, "part": part}
                places = self._places(name, refs.keys)
                if (own := (refs.owners == self._partition.index) & (places >= 0)).any():
                    table.write(client, places[own], values[own], stamp)
                self._pusher.push(table.spec, refs, values, run=self._run, **stamp)

    @staticmethod
    def export(folders: Iterable[Path], round_number: int) -> Exported:
        """Read the rows after `round_number`, the best or the last, from one run's `folders`. Nothing is written."""
        found: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        for folder in folders:
            for path in sorted(folder.glob("embeddings/*/table.safetensors")):
                table = EmbeddingTable(path.parent, False, Counters())
                found.setdefault(table.config.node_type, []).append((table.keys, table.peek(round_number)))
        return {
            name: (np.concatenate([keys for keys, _ in parts]), np.concatenate([rows for _, rows in parts]))
            for name, parts in found.items()
        }

    def load(self, rows: Exported) -> int:
        """Start from exported `rows`. Returns how many own nodes are not among them, and keep their first rows."""
        missing = 0
        for name, table in self._tables.items():
            start = table.config.first_rows(table.keys)
            keys, known = rows.get(name, (table.keys[:0], start[:0]))
            places = KeyTable(keys).find(table.keys)
            start[places >= 0] = known[places[places >= 0]]
            table.replace_first(start)
            missing += int(np.count_nonzero(places < 0))
        self.begin(self._round, self._best)
        return missing

    def _places(self, node_type: str, keys: np.ndarray) -> np.ndarray:
        """The local id of each key, or -1 if it is not an own node's."""
        nodes = self._partition.nodes[node_type]
        places = nodes.book.find(keys)
        return np.where(places < nodes.own, places, -1)

    def _own(self, node_type: str, keys: np.ndarray) -> np.ndarray:
        """The rows of own nodes. A peer could name as ours a node that is not, and its row is zero."""
        table = self._tables.get(node_type)
        own = self._shared[node_type] if table is None else table.after(self._round - 1, self._best)
        places = self._places(node_type, keys)
        rows = np.zeros((len(keys), own.shape[1]), np.float32)
        rows[places >= 0] = own[places[places >= 0]]
        return rows

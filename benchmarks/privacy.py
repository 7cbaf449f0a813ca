"""Each exchange on Cora with 10 random clients: accuracy, bytes, and the feature rows that one peer can work out.

    FEDGRAPH_DATA=DIR python benchmarks/privacy.py [WORD ...]

Prints the table in docs/privacy.md, or its rows that hold every WORD. The peer is client-0.
It follows the protocol, and uses only the payloads that it gets and the models that the server sends it.

Each row is one run of a GCN with seed 0. `activations` uses `rounds=60`, and the other rows `experiment=fedgcn
rounds=30 eval.every=5`. The attacks are:

- Least squares solves the sums, or all rounds' first-layer activations, as linear equations. It guesses unsent rows
  as the mean of the attacker's own. Under `features`, those are the rows that no example needs.
- For sparse rows inverts the first layer's weights, keeps the active ReLU units, and solves for a non-negative row.
  It reads 8 rounds, and was tried on 50 rows.
- Labels counts the neighbouring training nodes whose label the attacker reads from the first gradient.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy import optimize, sparse

import fedgraph
from fedgraph.cli import main
from fedgraph.federation import messages
from fedgraph.federation.flower import serde
from fedgraph.graph.schema import EDGE, NODE, SPLITS
from fedgraph.graph.storage import open_partitions
from fedgraph.kernels.segments import offsets, segment_ids
from fedgraph.transport.channel import SERVER, LocalChannel
from fedgraph.transport.wire import Packet, decode

COMMON = "clients=10 partition=random model=gcn"
RECIPE, IN_STEP = (
    "experiment=fedgcn rounds=30 eval.every=5",
    "rounds=60",
)  # the second is added to the rows for activations
ROWS = [
    "exchange=none",
    "exchange=features",
    "exchange=aggregates exchange.min_group=1",
    "exchange=aggregates",
    "exchange=aggregates exchange.min_group=3",
    "exchange=aggregates exchange.min_group=1 exchange.clip=2 exchange.noise=0.1",
    "exchange=aggregates exchange.min_group=1 exchange.clip=2 exchange.noise=1",
    "exchange=activations exchange.encoder=linear",
    "exchange=activations",
]
SPY = "client-0"
RECOVERED = 0.99  # the cosine from which a row counts as recovered
SPARSE_ROUNDS, SPARSE_ROWS = 8, 50  # the attack for sparse rows reads the first rounds, and tries a sample of rows


@dataclass
class Heard:
    """`calls` are the peer's own, with their replies, and `letters` the calls that it got."""

    calls: list[tuple[Packet, Packet]] = field(default_factory=list)
    letters: list[tuple[str, Packet]] = field(default_factory=list)
    models: dict[int, dict[str, np.ndarray]] = field(default_factory=dict)


@contextmanager
def listening() -> Iterator[Heard]:
    heard, call = Heard(), LocalChannel.call

    def tapped(channel: LocalChannel, to: str, payload: bytes) -> Any:
        future = call(channel, to, payload)
        if channel.sender == SPY:
            if (request := decode(payload)).fields["kind"] in ("pull", "sums"):
                heard.calls.append((request, decode(future.result())))
        elif to == SPY and channel.sender != SERVER:
            heard.letters.append((channel.sender, decode(payload)))
        elif to == SPY and messages.PARAMETERS in (content := serde.deserialise(payload).content):
            number = messages.read_note(content, messages.RoundRequest).round
            heard.models[number] = messages.read_arrays(content, messages.PARAMETERS)
        return future

    with mock.patch.object(LocalChannel, "call", tapped):
        yield heard


def _likeness(guess: np.ndarray, truth: np.ndarray) -> str:
    """The share of rows recovered, and the mean cosine."""
    cosines = (guess * truth).sum(axis=1) / (np.linalg.norm(guess, axis=1) * np.linalg.norm(truth, axis=1) + 1e-30)
    return f"{np.mean(cosines >= RECOVERED):.0%} ({cosines.mean():.2f})"


class Attack:
    """On the rows of the peer's halo. Each guess is of groups' sums, which least squares then takes apart."""

    def __init__(self, parts: Path) -> None:
        self.partitions = partitions = open_partitions(parts)
        self.spy = spy = partitions[0]
        self.nodes = nodes = spy.nodes[NODE]
        rows: list[Any] = [part.nodes[NODE].columns["x"] for part in partitions]
        self.width, self.usual = rows[0].width, rows[0].dense().mean(axis=0)
        self.truth = np.zeros((len(nodes.book), self.width))
        for part, column in zip(partitions, rows, strict=True):
            found = nodes.book.find(part.nodes[NODE].book.keys[: part.nodes[NODE].own])
            self.truth[found[found >= 0]] = column.dense()[found >= 0]

    def score(self, groups: list[Any], sums: list[np.ndarray]) -> str:
        """A row that no group holds is guessed as the mean of the peer's own."""
        guess = np.tile(self.usual, (len(self.truth), 1))
        if groups and (members := sparse.vstack(groups).toarray()).any():
            covered = members.any(axis=0)
            guess[covered] = np.linalg.lstsq(members[:, covered], np.vstack(sums), rcond=None)[0]
        return _likeness(guess[self.nodes.own :], self.truth[self.nodes.own :])

    def _groups(self, counts: np.ndarray, keys: np.ndarray) -> Any:
        found = self.nodes.book.find(keys)
        cells = (segment_ids(offsets(counts))[found >= 0], found[found >= 0])
        return sparse.csr_array((np.ones(len(cells[0])), cells), shape=(len(counts), len(self.truth)))

    def _rows(self, reply: Packet, values: str, counts: str, columns: str) -> np.ndarray:
        if counts not in reply.arrays:
            return reply.arrays[values]
        indptr = offsets(reply.integers(counts))
        parts = (reply.arrays[values], reply.integers(columns), indptr)
        return sparse.csr_array(parts, shape=(len(indptr) - 1, self.width)).toarray()

    def on_replies(self, heard: Heard) -> str:
        groups, sums = [], []
        for request, reply in heard.calls:
            if request.fields["kind"] == "sums":
                members = self._groups(request.integers("counts"), request.integers("sources"))
                groups.append(members[np.flatnonzero(reply.arrays["kept"])])
                sums.append(self._rows(reply, "sums", "counts", "columns"))
            elif "0.x" in reply.arrays:
                groups.append(self._groups(np.ones(len(keys := request.integers("0")), np.int64), keys))
                sums.append(self._rows(reply, "0.x", "0.x.counts", "0.x.indices"))
        return self.score(groups, sums)

    def on_activations(self, heard: Heard, nonlinear: bool) -> tuple[str, str]:
        """From the first layer's messages in each evaluation, whose weights the peer knows."""
        letters: dict[int, dict[str, np.ndarray]] = {}
        for sender, letter in heard.letters:
            if letter.fields["kind"] == "activations" and letter.fields["tag"][2] == "evaluate/1":
                letters.setdefault(letter.fields["tag"][1], {})[sender] = letter.arrays["0"]
        edges, groups, encoders, layers, said = self.spy.edges[EDGE], [], [], [], []
        for owner in range(1, len(self.spy.clients)):
            theirs = self.nodes.book.owners[edges.sources] == owner
            counts = np.bincount(segment_ids(edges.indptr)[theirs])
            groups.append(self._groups(counts[counts > 0], self.nodes.book.keys[edges.sources[theirs]]))
        for number, by_sender in sorted(letters.items()):
            model = {name: array.astype(np.float64) for name, array in heard.models[number].items()}
            encoders.append(np.column_stack([model["encoders.0.weight"], model["encoders.0.bias"]]))
            layers.append(model["model.convs.0.lin.weight"])
            said.append(np.vstack([by_sender[name] for name in self.spy.clients if name in by_sender]).T)
        design = np.vstack([layer @ encoder for layer, encoder in zip(layers, encoders, strict=True)])
        plain = np.linalg.lstsq(design, np.vstack(said), rcond=1e-7)[0][:-1].T

        # Undo the layer's own weights. A unit that ReLU let through is then linear in a lone sender's row.
        units = np.vstack([np.linalg.solve(layers[i], said[i]) for i in range(SPARSE_ROUNDS)])
        design, members, shrewd = np.vstack(encoders[:SPARSE_ROUNDS]), sparse.vstack(groups).toarray(), []
        rows = np.random.default_rng(0).permutation(np.arange(self.nodes.own, len(self.truth)))[:SPARSE_ROWS]
        for row in rows:
            values = units[:, np.where(members[:, row] > 0, members.sum(axis=1), np.inf).argmin()]
            active = values > 1e-2 * values.max() if nonlinear else np.ones(len(values), bool)
            shrewd.append(optimize.nnls(design[active], values[active], maxiter=10**5)[0][:-1])
        return self.score(groups, [plain]), _likeness(np.array(shrewd), self.truth[rows])

    def on_gradients(self, heard: Heard) -> str:
        """The training labels next to the cut: the first gradient that returns is negative at the label alone."""
        right = []
        for owner, part in enumerate(self.partitions[1:], 1):
            letter = next(one for name, one in heard.letters if (name, one.fields["kind"]) == (part.name, "gradients"))
            keys, theirs = np.sort(self.nodes.book.keys[self.nodes.book.owners == owner]), part.nodes[NODE]
            rows = theirs.book.find(keys)
            training = np.asarray(theirs.columns["split"])[rows] & SPLITS["train"] > 0
            right += list((letter.arrays["0"].argmin(axis=1) == np.asarray(theirs.columns["y"])[rows])[training])
        return f"{sum(right)} of {len(right)}"


def measure(row: str, root: Path, attack: Attack, out: Path) -> str:
    in_step = "activations" in row
    overrides = [f"data.root={root}", *(IN_STEP if in_step else RECIPE).split(), *COMMON.split(), *row.split()]

    with listening() as heard:
        summary = fedgraph.simulate("cora", *overrides, out=out, overwrite=True, quiet=True)
    found = [attack.on_replies(heard), "", ""]
    if in_step:
        found = [*attack.on_activations(heard, "=linear" not in row), attack.on_gradients(heard)]
    costs = f"{summary['test']['accuracy']:.3f} | {summary['bytes']['exchange'] / 1e6:.1f}"
    return f"| `{row}` | {costs} | {' | '.join(found)} |"


if __name__ == "__main__":
    root = Path(os.environ["FEDGRAPH_DATA"], "planetoid")
    with tempfile.TemporaryDirectory() as scratch:
        split = ["partition", "data=cora", f"data.root={root}", *COMMON.split()[:2], f"out={scratch}/parts"]
        assert main.run(split) == 0
        attack = Attack(Path(scratch, "parts"))
        print("| settings | accuracy | MB between clients | least squares | for sparse rows | labels |")
        print("| --- " * 6 + "|")
        for row in ROWS:
            if all(word in row for word in sys.argv[1:]):
                print(measure(row, root, attack, Path(scratch, "run")), flush=True)

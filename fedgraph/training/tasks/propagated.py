"""What `task=node` and `task=edge` share under `model=sign`: rows are propagated once, and a batch only picks some."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fedgraph.models.conv.sign import SignInputs, SignNetwork
from fedgraph.models.conv.sign_layout import scaled
from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.base import SamplerOptions, Seeds
from fedgraph.sampling.links import join_seeds
from fedgraph.training.batches import TrainBatch
from fedgraph.training.context import ClientContext
from fedgraph.training.inference import NodeOutputs
from fedgraph.training.interfaces import TrainConfig
from fedgraph.training.propagation import PropagatedRows, propagate
from fedgraph.training.split_inference import split_among
from fedgraph.training.tasks.sampled import SampledData

End = tuple[str, np.ndarray]  # a node type, and a local id for each example


class _ExampleRows(NamedTuple):
    """The propagated rows of the rising `examples`. For each of their `ends`, the node type and each example's row."""

    examples: np.ndarray
    ends: list[End]
    found: PropagatedRows


class PropagatedData(SampledData):
    """A client's examples as rows that were propagated once. List it before the task's own `SampledData` as a base.

    The rows are kept for the whole run. They are computed again only if the model's scaling changes, or in the next
    round if a peer was skipped.

    Args:
        run: The run's config.
        context: The client.
        network: The `SignNetwork` to run.
    """

    def __init__(self, run: TrainConfig, context: ClientContext, network: Any) -> None:
        assert isinstance(network, SignNetwork)
        super().__init__(run, context, network)  # type: ignore[call-arg]  # that of the task's own class
        self._module = network.module
        layout = self._module.layout
        # The server's scaling replaces this one, unless the client trains alone.
        self._module.set_scaling(*layout.scaling(layout.input_sums(self.dist_graph.partition)))
        self._kept: _ExampleRows | None = None
        self._kept_scaling = np.zeros(0)

    def ends(self, examples: np.ndarray) -> list[End]:
        """The nodes whose rows stand side by side for each of `examples`."""
        raise NotImplementedError

    def own_features(self, examples: np.ndarray) -> np.ndarray | None:
        """The unscaled features that follow those rows, if `examples` have any."""
        return None

    def begin(self, round_number: int, best_round: int) -> None:
        super().begin(round_number, best_round)
        if self._kept is not None and not self._kept.found.complete:
            self._kept = None

    def draw(self, examples: np.ndarray, options: SamplerOptions, step: object, rows: slice | None = None) -> Any:
        return examples if rows is None else examples[rows]

    def prepare(self, drawn: Any) -> TrainBatch:
        inputs = SignInputs(self._inputs(self._labelled(), drawn), self.keys(drawn))
        return TrainBatch(None, inputs, tensor(self.labels[drawn], self.device))

    def evaluator(self, examples: np.ndarray) -> Callable[[], Any]:
        return split_among(self.workers, examples, lambda part: lambda: self._run(self._labelled(), part, embed=False))

    def infer(self, examples: np.ndarray, embed: bool, mark_incomplete: bool) -> NodeOutputs:
        """Run the network on any rising `examples`, with labels or without.

        Args:
            examples: The examples' numbers. There may be none.
            embed: Whether to give the hidden layer's rows too.
            mark_incomplete: Whether to mark the rows whose neighbourhood lacks a peer's part.
        """
        if not len(examples):
            return NodeOutputs(torch.empty(0, len(self.target.names)), None, None)
        return split_among(self.workers, examples, lambda part: partial(self._infer, part))(embed, mark_incomplete)

    def _infer(self, examples: np.ndarray, embed: bool, mark_incomplete: bool) -> NodeOutputs:
        self._kept = None  # so that two sets of rows are never in memory together
        rows = self._propagate(examples, mark_incomplete)
        result = self._run(rows, examples, embed)
        if (marks := rows.found.incomplete) is None:
            return result
        return result._replace(incomplete=np.logical_or.reduce([marks[name][places] for name, places in rows.ends]))

    def _labelled(self) -> _ExampleRows:
        """The rows of the examples of all splits."""
        scaling = np.concatenate(self._module.scaling())
        if self._kept is None or not np.array_equal(scaling, self._kept_scaling):
            self._kept = None
            self._kept = self._propagate(np.unique(np.concatenate(list(self.examples.values()))), False)
            self._kept_scaling = scaling
        return self._kept

    def _propagate(self, examples: np.ndarray, mark_incomplete: bool) -> _ExampleRows:
        parts: dict[str, list[Seeds]] = {}
        positions = []  # among the seeds of their type, or -1 for another owner's node in a run that calls no peer
        for name, nodes in self.ends(examples):
            book = self.partition.nodes[name].book
            reached = (book.owners[nodes] == self.partition.index) | (self.context.peers is not None)
            before = sum(len(part.keys) for part in parts.setdefault(name, []))
            parts[name].append(Seeds(book.keys[nodes[reached]], book.owners[nodes[reached]]))
            positions.append((name, np.where(reached, before + reached.cumsum() - 1, -1)))
        seeds = {name: join_seeds(of_type) for name, of_type in parts.items()}
        found = propagate(self, self._module, seeds, mark_incomplete)
        return _ExampleRows(examples, [(name, np.append(found.places[name], -1)[at]) for name, at in positions], found)

    def _inputs(self, rows: _ExampleRows, examples: np.ndarray) -> torch.Tensor:
        at = np.searchsorted(rows.examples, examples)
        parts = [rows.found.rows[name][places[at]] for name, places in rows.ends]
        if (features := self.own_features(examples)) is not None:
            mean, scale = (part[self._module.layout.width :] for part in self._module.scaling())
            parts.append(scaled(features, mean, scale).astype(np.float32))
        return tensor(np.hstack(parts), self.device)

    def _run(self, rows: _ExampleRows, examples: np.ndarray, embed: bool) -> NodeOutputs:
        module = self._module
        row_bytes = 8 * (module.layout.inputs + module.hidden.out_features)
        size = max(1, int(self.run.eval.chunk_mb * 2**20) // row_bytes)
        outputs, embeddings = [], []
        for inputs in map(partial(self._inputs, rows), np.split(examples, range(size, len(examples), size))):
            hidden = module.hidden(inputs).relu()
            outputs.append(module.output(hidden).cpu())
            if embed:
                embeddings.append(hidden.cpu())
        return NodeOutputs(torch.cat(outputs), torch.cat(embeddings) if embed else None, None)

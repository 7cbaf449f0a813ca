"""`exchange=activations`: clients compute each layer together, and send hidden rows and gradients over cut edges.

Every client takes part in every pass of training, evaluation and prediction. `ActivationExchange`, at the end, puts
an encoder before the model and replaces the task's data by classes that run a `DistributedForward`.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.gate import Policy
from fedgraph.exchange.privacy.preview import CutSurvey, Disclosure, Marks, count_marks, mark_ends
from fedgraph.exchange.services.activations import ACTIVATIONS, CUT, GRADIENTS, RESEND
from fedgraph.exchange.services.join import MEET
from fedgraph.exchange.services.matching import MATCHING
from fedgraph.graph.columns import ColumnSpec, dense, take
from fedgraph.graph.schema import FEATURES, HELD_OUT, Schema
from fedgraph.models.base import Network
from fedgraph.models.conv.stack import LayeredModel
from fedgraph.models.encoded import EncodedModule, EncodedNetwork
from fedgraph.models.heads import PairNetwork, Pairs
from fedgraph.models.ops.spmm import is_counting, tensor
from fedgraph.models.ops.torch_modes import seeded
from fedgraph.training.batches import BatchLoader, EvalOutput, Loss, TrainBatch
from fedgraph.training.context import ClientContext
from fedgraph.training.interfaces import TaskData, TrainConfig
from fedgraph.training.modes.base import CallingExchange, register_exchange
from fedgraph.training.modes.distributed_forward import DistributedForward, read_types
from fedgraph.training.modes.halo_exchange import HaloExchange
from fedgraph.training.objectives.base import Objective
from fedgraph.training.objectives.label_sums import label_rows
from fedgraph.training.prediction import Predictions, node_predictions
from fedgraph.training.tasks.edge import EdgeData
from fedgraph.training.tasks.node import NodeData
from fedgraph.training.tasks.pairs import PairScores


class _FullBatchLoader:
    """A `BatchLoader` whose every step is the same batch."""

    def __init__(self, batch: TrainBatch) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return 1

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        yield from [self._batch] * steps


class _InStepData(TaskData):
    """A mixin for `NodeData` or `EdgeData` that runs every pass on the whole graph, in step with the peers.

    A client's gradient is its nodes' part in the loss of all clients, so even a client without labels has one. Each
    is scaled so that their plain mean is the gradient of the pooled mean loss.
    """

    encoder: Network
    timing: str | None

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        assert isinstance(run.exchange, ActivationExchange) and isinstance(run.model, LayeredModel)
        self._inner: Any = _without_encoder(network)
        super().__init__(run, context, self._inner)
        if self.timing:
            raise InputError(
                "exchange=activations gives all examples one graph. Use task.window, not trainer.temporal."
            )
        self.network = network
        network.module.to(self.device)
        visible = self.dist_graph.partition
        encoder = network.module if isinstance(network, EncodedNetwork) else None
        self._halo = HaloExchange(context, visible, run.exchange.timeout)
        self._forward = DistributedForward(visible, self._halo, self.encoder, encoder, run.model.dropout, self.device)
        self._passes = 0

    def outputs(self, examples: np.ndarray, step_seed: int, embed: bool = False) -> tuple[Tensor, Tensor | None]:
        """Run one forward pass. Return a row for each example and, with `embed`, what the last layer read."""
        raise NotImplementedError

    def loader(self) -> BatchLoader:
        examples = self.examples["train"]
        return _FullBatchLoader(TrainBatch(None, examples, tensor(self.labels[examples], self.device)))

    def weight(self, objective: Objective) -> float:
        return 1.0

    def share(self, objective: Objective, batch: TrainBatch) -> float:
        """Return the weight of all clients' training labels, divided by the number of clients."""
        rows = label_rows(self.target, self.context.label_sums)
        classes = torch.arange(len(self.target.names))
        total = rows[0].sum()
        if self.target.kind == "class":
            total = rows[0] @ [objective.weight(label) for label in classes.unsqueeze(1)]
        elif self.target.kind == "multilabel":
            positives = torch.where(classes.unsqueeze(1) == classes, 1.0, torch.nan).unsqueeze(1)
            total = rows[0] @ [objective.weight(label) for label in positives] + (rows[1] - rows[0]).sum()
        # Labels that their owner does not show count 1 each.
        total += self.context.unshown * (1 if self.target.kind == "class" else len(classes))
        return float(total or 1) / len(self.partition.clients)

    def begin(self, round_number: int, best_round: int) -> None:
        self._passes = 0
        self._halo.begin(round_number)

    def backward(self, batch: TrainBatch, loss: Loss, step_seed: int) -> Tensor:
        self._passes += not is_counting()
        self._halo.start(f"train-{self._passes}")
        outputs, _ = self.outputs(batch.inputs, step_seed)
        value = loss(outputs, batch.labels) if len(outputs) else outputs.sum()
        self._halo.backward(value)
        return value.detach()

    def evaluate(self) -> dict[str, EvalOutput]:
        self._halo.start("evaluate")
        parts = [self.examples[split] for split in HELD_OUT]
        outputs = self.outputs(np.concatenate(parts), 0)[0].float().cpu().split([len(rows) for rows in parts])
        return {
            split: EvalOutput(found, torch.from_numpy(self.labels[rows]))
            for split, rows, found in zip(HELD_OUT, parts, outputs, strict=True)
            if len(rows)
        }

    def scored(self, examples: np.ndarray, embed: bool) -> PairScores:
        """Run the pass of a prediction, and return the outputs for `examples` on the CPU."""
        self._halo.start("predict")
        outputs, hidden = self.outputs(examples, 0, embed)
        return PairScores(outputs.float().cpu(), None if hidden is None else hidden.float().cpu().numpy(), None)


class _InStepNodeData(_InStepData, NodeData):
    def outputs(self, examples: np.ndarray, step_seed: int, embed: bool = False) -> tuple[Tensor, Tensor | None]:
        computed = self._forward.run(step_seed)
        places = tensor(examples, self.device)
        hidden = computed.hidden[self.node_type][places] if embed else None
        return computed.outputs[self.node_type].index_select(0, places), hidden

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        outputs, hidden, _ = self.scored(np.arange(self.partition.nodes[self.node_type].inside), embed)
        return node_predictions(self.partition, self.node_type, objective.predictions(outputs, val), hidden, None)


class _InStepEdgeData(_InStepData, EdgeData):
    """Edge examples. The last layer's rows cross all cut edges of the relation, with a label or without."""

    def outputs(self, examples: np.ndarray, step_seed: int, embed: bool = False) -> tuple[Tensor, Tensor | None]:
        own = self._forward.run(step_seed).outputs
        ends = (self.relation.source, self.relation.target)
        edge_types = {end: tuple(name for name in self.stored.types if name.source == end) for end in ends}
        with_halo = self._halo.halo({types: own[end] for end, types in edge_types.items() if types})
        parts = [with_halo[types] if types else own[end] for end, types in edge_types.items()]
        rows = torch.cat(parts)
        sources = tensor(self.sources[examples], self.device).long()
        targets = tensor(self.targets[examples] + sum(map(len, parts[:-1])), self.device).long()
        scorer = self._inner.scorer(rows)
        size = max(1, int(self.run.eval.chunk_mb * 2**20) // (32 * rows.shape[1]))
        outputs = []
        for first in range(0, max(len(examples), 1), size):
            at = slice(first, first + size)
            features = None if self.features is None else tensor(dense(take(self.features, examples[at])), self.device)
            outputs.append(scorer(Pairs(sources[at, None], targets[at, None], features)))
        return torch.cat(outputs), torch.cat([rows[sources], rows[targets]], 1) if embed else None

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        chosen = self.edges_to_predict()
        return self.prediction_table(chosen, self.scored(chosen, embed), objective, val)


def _without_encoder(network: Network) -> Network:
    return network.inner if isinstance(network, EncodedNetwork) else network


def _encoded_schema(run: TrainConfig, schema: Schema) -> Schema:
    """Return the schema as the network behind the encoder sees it, with features of the hidden width."""
    assert isinstance(run.model, LayeredModel)
    rows = {FEATURES: ColumnSpec(layout="dense", dtype="float32", shape=(run.model.hidden,))}
    return replace(schema, nodes={name: of | rows if FEATURES in of else of for name, of in schema.nodes.items()})


def _behind_encoder(run: TrainConfig, schema: Schema, inner: Network, model: nn.Module) -> EncodedModule:
    """Put an encoder before `model` for each node type whose features the network `inner` reads."""
    assert isinstance(run.exchange, ActivationExchange) and isinstance(run.model, LayeredModel)
    types = read_types(inner.encoder if isinstance(inner, PairNetwork) else inner, schema)
    inputs = {name: schema.nodes[name][FEATURES].shape[0] for name in types}
    nonlinear = run.exchange.encoder == "nonlinear"
    with seeded(torch.device("cpu"), "encoder", run.seed):
        return EncodedModule(model, inputs, run.model.hidden, nonlinear, run.model.dropout).float()


def _encodes(run: TrainConfig) -> bool:
    """Return whether the run has an encoder. Raise `InputError` if its model cannot be run layer by layer."""
    if not isinstance(run.model, LayeredModel):
        raise InputError(f"exchange=activations cannot take apart the model={run.model.name} that is registered here.")
    return isinstance(run.exchange, ActivationExchange) and run.exchange.encoder != "none"


_MODELS = ("sage", "gcn", "gat")


@register_exchange("activations")
class ActivationExchange(CallingExchange):
    """The exchange in which hidden rows and their gradients cross cut edges, and feature rows stay with their owners.

    Attributes:
        encoder: What each owner applies to its features before the first layer.
    """

    services: ClassVar[tuple[str, ...]] = (MEET, MATCHING, CUT, ACTIVATIONS, GRADIENTS, RESEND)
    serves_by_run: ClassVar[bool] = True
    in_step: ClassVar[bool] = True
    exact: ClassVar[bool] = True
    allows_batch_norm: ClassVar[bool] = False  # a client's statistics of its own nodes are not the pooled graph's

    encoder: Literal["nonlinear", "linear", "none"]

    def check_with(self, run: Any) -> None:
        def refuse(setting: str, why: str) -> None:
            raise InputError(f"{setting} does not combine with exchange=activations, which {why}.")

        if not (run.task.traits.on_nodes or run.task.traits.needs_edge_labels):
            refuse(f"task={run.task.name}", "serves task=node and task=edge")
        if run.trainer.name != "full_batch":
            refuse(f"trainer={run.trainer.name}", "computes each layer for all nodes at once. Set trainer=full_batch")
        strategy = getattr(run, "strategy", None)
        if strategy is not None and strategy.name != "fedsgd":
            refuse(f"strategy={strategy.name}", "needs all clients to hold the same weights. Set strategy=fedsgd")
        if run.model.name not in _MODELS:
            refuse(f"model={run.model.name}", f"can take apart only {', '.join(_MODELS)}")
        if run.eval.estimate:
            refuse("eval.fanout", "evaluates with all neighbours. Set eval.fanout=-1")
        if self.skips:
            refuse("exchange.on_failure=skip", "needs every peer for every layer. Leave that out")

    def objections(self, policy: Policy) -> Iterator[str]:
        if "encoder" in policy.demands and self.encoder != "nonlinear":
            yield "it sends activations only from a non-linear encoder (policy.require). Set exchange.encoder=nonlinear"

    def preview(self, run: TrainConfig, survey: CutSurvey, peer: str) -> tuple[list[Disclosure], Marks]:
        marks = mark_ends(survey.partition, survey.cuts[peer], everything=survey.blind)
        size = None
        if not survey.blind and run.task.traits.on_nodes and run.model.name in ("sage", "gcn"):
            # A sum for each far end in training and in evaluation, and a gradient for each own end.
            rows = sum(2 * len(np.unique(cut.far)) + len(np.unique(cut.near)) for cut in survey.cuts[peer])
            width = max(run.model.plain()["hidden"], len(run.task.target(survey.partition.schema).names))
            size = 4 * rows * width * run.model.layers
        what = "hidden messages, and gradients that betray training labels"
        return [Disclosure(peer, what, "each round", count_marks(marks), size)], marks

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        if not _encodes(run):
            return super().network(run, schema)
        inner = super().network(run, _encoded_schema(run, schema))
        return EncodedNetwork(_behind_encoder(run, schema, inner, inner.module), inner)

    def standalone(self, run: TrainConfig, schema: Schema) -> nn.Module:
        if not _encodes(run):
            return super().standalone(run, schema)
        encoded = _encoded_schema(run, schema)
        return _behind_encoder(run, schema, super().network(run, encoded), super().standalone(run, encoded))

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        on_pairs = isinstance(_without_encoder(network), PairNetwork)
        return (_InStepEdgeData if on_pairs else _InStepNodeData)(run, context, network)

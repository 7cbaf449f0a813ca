"""Training, evaluation and prediction under `exchange=activations`: every client takes part in every pass."""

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
from fedgraph.graph.columns import ColumnSpec, take
from fedgraph.graph.schema import FEATURES, Schema
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero_inputs import dense
from fedgraph.models.conv.stack import LayeredModel
from fedgraph.models.encoded import EncodedModule, EncodedNetwork
from fedgraph.models.heads import PairNetwork, Pairs
from fedgraph.models.ops.spmm import is_counting, tensor
from fedgraph.models.ops.torch_modes import seeded
from fedgraph.training.interfaces import (
    HELD_OUT,
    BatchLoader,
    CallingExchange,
    ClientContext,
    EvalOutput,
    Loss,
    TaskData,
    TrainBatch,
    TrainConfig,
    register_exchange,
)
from fedgraph.training.modes.distributed_forward import DistributedForward, read_types
from fedgraph.training.modes.halo_exchange import HaloExchange
from fedgraph.training.objectives.base import Objective
from fedgraph.training.objectives.label_sums import label_rows
from fedgraph.training.prediction import Predictions, owner_names
from fedgraph.training.tasks.edge import EdgeData
from fedgraph.training.tasks.node import NodeData
from fedgraph.training.tasks.pairs import PairScores
from fedgraph.training.tasks.sampled import SampledData


class _WholeGraph:
    def __init__(self, prepared: TrainBatch) -> None:
        self._prepared = prepared

    def __len__(self) -> int:
        return 1

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        yield from [self._prepared] * steps


class _InStep(SampledData):
    """A client's gradient is its nodes' part in the loss of all clients, so even one without labels has one.

    Each is scaled so that their plain mean is the gradient of the pooled mean loss.
    """

    def join(self, network: Network) -> None:
        run, visible = self.run, self.dist_graph.partition
        assert isinstance(run.exchange, ActivationExchange) and isinstance(run.model, LayeredModel)
        self.network = network
        network.module.to(self.device)
        self.crossing = HaloExchange(self.context, visible, run.exchange.timeout)
        encoder = network.module if isinstance(network, EncodedNetwork) else None
        self.stepping = DistributedForward(
            visible, self.crossing, self.encoder, encoder, run.model.dropout, self.device
        )
        self._passes = 0

    def outputs(self, examples: np.ndarray, step_seed: int, embed: bool = False) -> tuple[Tensor, Tensor | None]:
        """One pass, with a row for each example. The second tensor is what the last layer read, if asked for."""
        raise NotImplementedError

    def loader(self) -> "BatchLoader":
        examples = self.examples["train"]
        return _WholeGraph(TrainBatch(None, examples, tensor(self.labels[examples], self.device)))

    def weight(self, objective: Objective) -> float:
        return 1.0

    def share(self, objective: Objective, prepared: TrainBatch) -> float:
        rows, each = label_rows(self.target, self.context.label_sums), torch.arange(len(self.target.names))
        total = rows[0].sum()
        if self.target.kind == "class":
            total = rows[0] @ [objective.weight(one) for one in each.unsqueeze(1)]
        elif self.target.kind == "multilabel":
            positives = torch.where(each.unsqueeze(1) == each, 1.0, torch.nan).unsqueeze(1)
            total = rows[0] @ [objective.weight(one) for one in positives] + (rows[1] - rows[0]).sum()
        # Labels that their owner does not show count 1 each.
        total += self.context.unshown * (1 if self.target.kind == "class" else len(self.target.names))
        return float(total or 1) / len(self.partition.clients)

    def begin(self, round_number: int, best_round: int) -> None:
        self._passes = 0
        self.crossing.begin(round_number)

    def backward(self, prepared: TrainBatch, loss: Loss, step_seed: int) -> Tensor:
        self._passes += not is_counting()
        self.crossing.start(f"train-{self._passes}")
        outputs, _ = self.outputs(prepared.inputs, step_seed)
        value = loss(outputs, prepared.labels) if len(outputs) else outputs.sum()
        self.crossing.backward(value)
        return value.detach()

    def evaluate(self) -> dict[str, EvalOutput]:
        self.crossing.start("evaluate")
        parts = [self.examples[split] for split in HELD_OUT]
        outputs = self.outputs(np.concatenate(parts), 0)[0].float().cpu().split([len(rows) for rows in parts])
        return {
            split: EvalOutput(found, torch.from_numpy(self.labels[rows]))
            for split, rows, found in zip(HELD_OUT, parts, outputs, strict=True)
            if len(rows)
        }

    def scored(self, examples: np.ndarray, embed: bool) -> PairScores:
        self.crossing.start("predict")
        outputs, hidden = self.outputs(examples, 0, embed)
        return PairScores(outputs.float().cpu(), None if hidden is None else hidden.float().cpu().numpy(), None)


class _Nodes(_InStep, NodeData):
    def outputs(self, examples: np.ndarray, step_seed: int, embed: bool = False) -> tuple[Tensor, Tensor | None]:
        computed, places = self.stepping.run(step_seed), tensor(examples, self.device)
        hidden = computed.hidden[self.node_type][places] if embed else None
        return computed.outputs[self.node_type].index_select(0, places), hidden

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        nodes = self.partition.nodes[self.node_type]
        own = np.arange(nodes.own)
        outputs, hidden, _ = self.scored(own, embed)
        owners = owner_names(self.partition, self.node_type, own)
        return Predictions(
            take(nodes.book.ids, own), owners, nodes.rows, objective.predictions(outputs, val), hidden, None
        )


class _Edges(_InStep, EdgeData):
    """The last rows cross all cut edges of the relation, with a label or without."""

    def join(self, network: Network) -> None:
        self._pairs = self.network
        super().join(network)

    def outputs(self, examples: np.ndarray, step_seed: int, embed: bool = False) -> tuple[Tensor, Tensor | None]:
        own, ends = self.stepping.run(step_seed).outputs, (self.relation.source, self.relation.target)
        into = {end: tuple(name for name in self.stored.types if name.source == end) for end in ends}
        crossed = self.crossing.halo({types: own[end] for end, types in into.items() if types})
        parts = [crossed[types] if types else own[end] for end, types in into.items()]
        rows, start = torch.cat(parts), sum(map(len, parts[:-1]))
        sources, targets = (
            tensor(at, self.device).long() for at in (self.sources[examples], self.targets[examples] + start)
        )
        scorer, outputs = self._pairs.scorer(rows), []
        size = max(1, int(self.run.eval.chunk_mb * 2**20) // (32 * rows.shape[1]))
        for first in range(0, max(len(examples), 1), size):
            at = slice(first, first + size)
            features = None if self.features is None else tensor(dense(take(self.features, examples[at])), self.device)
            outputs.append(scorer(Pairs(sources[at, None], targets[at, None], features)))
        return torch.cat(outputs), torch.cat([rows[sources], rows[targets]], 1) if embed else None

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        chosen = self.predicted()
        return self.described(chosen, self.scored(chosen, embed), objective, val)


def _encoded_schema(run: TrainConfig, schema: Schema) -> Schema:
    """The graph as the network behind the encoder sees it."""
    assert isinstance(run.model, LayeredModel)
    rows = {FEATURES: ColumnSpec(layout="dense", dtype="float32", shape=(run.model.hidden,))}
    return replace(schema, nodes={name: of | rows if FEATURES in of else of for name, of in schema.nodes.items()})


def _behind_encoder(run: TrainConfig, schema: Schema, inner: Network, model: nn.Module) -> EncodedModule:
    assert isinstance(run.exchange, ActivationExchange) and isinstance(run.model, LayeredModel)
    types = read_types(inner.encoder if isinstance(inner, PairNetwork) else inner, schema)
    inputs = {name: schema.nodes[name][FEATURES].shape[0] for name in types}
    with seeded(torch.device("cpu"), "encoder", run.seed):
        return EncodedModule(
            model, inputs, run.model.hidden, run.exchange.encoder == "nonlinear", run.model.dropout
        ).float()


def _encodes(run: TrainConfig) -> bool:
    if not isinstance(run.model, LayeredModel):
        raise InputError(f"exchange=activations cannot take apart the model={run.model.name} that is registered here.")
    return isinstance(run.exchange, ActivationExchange) and run.exchange.encoder != "none"


MODELS = ("sage", "gcn", "gat")


@register_exchange("activations")
class ActivationExchange(CallingExchange):
    """`encoder` is what each owner applies to its features before the first layer."""

    services: ClassVar[tuple[str, ...]] = (MEET, CUT, ACTIVATIONS, GRADIENTS, RESEND)
    serves_by_run: ClassVar[bool] = True
    in_step: ClassVar[bool] = True
    exact: ClassVar[bool] = True

    encoder: Literal["nonlinear", "linear", "none"]

    def check_with(self, run: Any) -> None:
        strategy = getattr(run, "strategy", None)
        for refused, setting, why in (
            (
                not (run.task.traits.on_nodes or run.task.traits.needs_edge_labels),
                f"task={run.task.name}",
                "serves task=node and task=edge",
            ),
            (
                run.trainer.name != "full_batch",
                f"trainer={run.trainer.name}",
                "computes each layer for all nodes at once. Set trainer=full_batch",
            ),
            (
                strategy is not None and strategy.name != "fedsgd",
                f"strategy={strategy and strategy.name}",
                "needs all clients to hold the same weights. Set strategy=fedsgd",
            ),
            (run.model.name not in MODELS, f"model={run.model.name}", f"can take apart only {', '.join(MODELS)}"),
            (run.eval.estimate, "eval.fanout", "evaluates with all neighbours. Set eval.fanout=-1"),
            (self.skips, "exchange.on_failure=skip", "needs every peer for every layer. Leave that out"),
        ):
            if refused:
                raise InputError(f"{setting} does not combine with exchange=activations, which {why}.")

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
        inner = network.inner if isinstance(network, EncodedNetwork) else network
        data = (_Edges if isinstance(inner, PairNetwork) else _Nodes)(run, context, inner)
        if data.timing:
            raise InputError(
                "exchange=activations gives all examples one graph. Use task.window, not trainer.temporal."
            )
        data.join(network)
        return data

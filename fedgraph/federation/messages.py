"""What the server and a client say to each other, as Flower records. Both sides check what they read."""

import json
from dataclasses import field
from typing import Any, Literal, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedgraph.errors import InputError, RunError
from fedgraph.federation.comparison import Arm
from fedgraph.federation.flower.serde import from_record, to_record
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import Schema
from fedgraph.settings import Natural, NonNegative, Positive, Settings, parse
from fedgraph.training.weights import Arrays, Weights
from fedgraph.transport.wire import WireError, load_json

S = TypeVar("S", bound=Settings)
Records = dict[str, Any]  # some of a message's records, by name

SCALING, DESCRIBE, KEYS = "query.scaling", "query.describe", "query.keys"
TRAIN, EVALUATE, PREDICT = "train", "evaluate", "evaluate.predict"

# Records. Flower's strategies fix the first two.
PARAMETERS, CONFIG, BUFFERS, SUMS, NOTE = "arrays", "config", "buffers", "sums", "note"
LOCAL, PAYLOAD, CHANGE, MASKED, WITHHELD = "local", "payload", "change", "masked", "withheld"


class StaleModel(RunError):
    """A client was sent a change to a model that it does not hold. The server then sends the model whole."""

    status = 3


class Introduction(Settings):
    """What a client shows in order to join. An owner that imported its tables alone lists only itself."""

    clients: tuple[str, ...]
    partitioning: str
    schema: Schema
    imported: bool

    @classmethod
    def of(cls, partition: Partition) -> "Introduction":
        return cls(
            clients=partition.clients,
            partitioning=partition.partitioning,
            schema=partition.schema,
            imported=bool(partition.pending),
        )


class JoinSpec(Settings):
    """The terms on which imported tables become one graph."""

    clients: tuple[str, ...]
    encoding: dict[str, Any]


class Delivery(Settings):
    """The round that a finished model is from, and its validation scores.

    `run` is the id of the run that made it. With `own`, no weights come: the client kept its own model in that run.
    """

    round: Natural
    val: dict[str, Any]
    run: str = ""
    own: bool = False


class ModelSource(Settings):
    """The run and the round of the model that a run starts from. `own` is as in a model file."""

    run: str
    round: Natural
    own: dict[str, Natural] | None


class Masking(Settings):
    """`attempt` names one pass through secure aggregation. Weights are divided by `scale` before they multiply."""

    attempt: str
    scale: Positive


class RoundRequest(Settings):
    """Every message carries the whole plan, so a client that has just restarted needs nothing else.

    `last_trained` is the latest round in which the server took this client's update. `absent` are the
    clients that the server is not waiting for. `method` is the strategy's settings, if it has a part at the client.
    """

    run: str
    plan: dict[str, Any]
    label_sums: tuple[float, ...] = ()
    round: Natural = 0
    evaluate: bool = False
    last_trained: Natural = 0
    best_round: Natural = 0
    absent: tuple[str, ...] = ()
    joint: JoinSpec | None = None
    delivery: Delivery | None = None
    method: dict[str, Any] | None = None
    unshown: Natural | None = None  # training examples that `label_sums` leave out
    source: ModelSource | None = None
    masking: Masking | None = None
    arm: Arm | None = None  # in a comparison, a delivered model is scored and not kept

    def plain(self) -> dict[str, Any]:
        """The plan is plain already, and copying it for each client would be slow."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return {key: value.plain() if isinstance(value, Settings) else value for key, value in given.items()}


class PartitionStats(Settings):
    """A client's counts. `edges_from` counts the edges into its nodes, by their source's owner.

    `joined` says, for imported tables, what became of the cut edges with each peer.
    """

    nodes: Natural
    edges_from: dict[str, Natural]
    examples: dict[str, Natural]
    label_sums: tuple[float, ...]
    joined: dict[str, dict[str, Natural]]
    withheld: tuple[Literal["labels", "metrics"], ...] = ()  # what its owner's policy does not show
    graphs: Natural = 0  # small ones, for task=graph
    needs: dict[str, Natural] = field(default_factory=dict)  # see `Task.needs`


class RoundStats(Settings):
    """A client's account of a round. `loss` is None if it did not train or the loss is not finite."""

    weight: NonNegative = 0
    loss: float | None = None
    steps: Natural = 0
    flops: Natural = 0
    counts: dict[str, NonNegative]

    def plain(self) -> dict[str, Any]:
        """Counts are written at a fixed width, so that timings do not change the bytes of a run."""
        return super().plain() | {"counts": {name: f"{count:.16e}" for name, count in self.counts.items()}}


def note(content: Settings) -> Records:
    return {NOTE: ConfigRecord({"json": json.dumps(content.plain(), separators=(",", ":"))})}


def read_note(content: RecordDict, kind: type[S]) -> S:
    record = content.get(NOTE)
    if not isinstance(record, ConfigRecord) or not isinstance(text := record.get("json"), str):
        raise WireError("the message has no note")
    try:
        return parse(kind, load_json(text))
    except InputError as error:
        raise WireError(f"the message's note is malformed: {error}") from None


def weight_records(weights: Weights) -> Records:
    return {PARAMETERS: to_record(weights.parameters), BUFFERS: to_record(weights.buffers)}


def read_arrays(content: RecordDict, name: str) -> Arrays:
    if not isinstance(record := content.get(name), ArrayRecord):
        raise WireError(f"the message has no record {name}")
    return from_record(record)


def optional_record(name: str, arrays: Arrays) -> Records:
    return {name: to_record(arrays)} if arrays else {}


def read_optional(content: RecordDict, name: str) -> Arrays:
    return read_arrays(content, name) if name in content else {}


def read_weights(content: RecordDict) -> Weights:
    return Weights(read_arrays(content, PARAMETERS), read_arrays(content, BUFFERS))

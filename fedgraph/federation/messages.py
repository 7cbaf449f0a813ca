"""What the server and a client say to each other, as Flower records. Both sides check what they read.

A message has one *note*, which is a `Settings` object as JSON in a `ConfigRecord`, and may have records of arrays.
The server's note is a `RoundRequest`. A client answers with `PartitionStats` or `RoundStats`.
"""

from dataclasses import field
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedgraph.data.drift.findings import OnDrift
from fedgraph.data.drift.members import MemberChange
from fedgraph.errors import InputError, RunError
from fedgraph.federation.comparison import Arm
from fedgraph.federation.flower.serde import from_record, record_in, text_record, to_record
from fedgraph.graph.partition import Partition, in_name_order
from fedgraph.graph.schema import Schema
from fedgraph.settings import Natural, NonNegative, Positive, Settings, parse
from fedgraph.training.weights import Arrays, Weights
from fedgraph.transport.wire import WireError, dump_json, load_json

S = TypeVar("S", bound=Settings)
Records = dict[str, Any]  # some of a message's records, by name

# Message types. A client has a handler for each.
SCALING = "query.scaling"
NARROW = "query.narrow"
INPUTS = "query.inputs"
MATCH = "query.match"
DESCRIBE = "query.describe"
KEYS = "query.keys"
TRAIN = "train"
EVALUATE = "evaluate"
PREDICT = "evaluate.predict"
REFERENCE = "evaluate.reference"

# The names of records. Flower's strategies fix the first two.
PARAMETERS = "arrays"
CONFIG = "config"
BUFFERS = "buffers"
SUMS = "sums"
NOTE = "note"
LOCAL = "local"  # the first values of the weights that stay at a client
PAYLOAD = "payload"
CHANGE = "change"  # compressed parameters
MASKED = "masked"
HOLD = "hold"  # empty. It asks a client to score and check, but write nothing yet, or in the set-up whether it can.
RECOUNT = "recount"  # the server's wish for the counts at a finished model's threshold, and those counts
WITHHELD = "withheld"  # why a masked update is not sent


class StaleModel(RunError):
    """A client was sent a change to a model that it does not hold. The server then sends the model whole."""

    status = 3


class Introduction(Settings):
    """What a client shows in order to join.

    Attributes:
        clients: The names of all clients. An owner that imported its tables alone lists only itself.
        partitioning: A fingerprint of the data and the split that its partition comes from.
        schema: Its partition's schema.
        imported: Whether it holds imported tables, whose cut edges are still to be resolved.
    """

    clients: tuple[str, ...]
    partitioning: str
    schema: Schema
    imported: bool

    @classmethod
    def of(cls, partition: Partition) -> "Introduction":
        """Return the introduction of a partition's client.

        Args:
            partition: The client's.
        """
        return cls(
            clients=partition.clients,
            partitioning=partition.partitioning,
            schema=partition.schema,
            imported=bool(partition.pending),
        )


class JoinSpec(Settings):
    """How imported tables become one graph.

    Attributes:
        clients: The names of all clients.
        encoding: How columns become features, with the pooled scaling.
    """

    clients: tuple[str, ...]
    encoding: dict[str, Any]


class Delivery(Settings):
    """Which finished model a client is handed.

    Attributes:
        round: The round that it is from.
        val: Its validation scores.
        run: The id of the run that made it.
        own: Whether the client kept its own model in that run. No weights come then.
    """

    round: Natural
    val: dict[str, Any]
    run: str = ""
    own: bool = False


class ModelSource(Settings):
    """Where the model that a run starts from was made.

    Attributes:
        run: That run's id.
        round: The model's round.
        own: The round of each client's model, if each kept its own.
    """

    run: str
    round: Natural
    own: dict[str, Natural] | None


class Masking(Settings):
    """One pass through secure aggregation.

    Attributes:
        attempt: A random name for the pass.
        scale: A client divides its weight by this before it multiplies its update.
    """

    attempt: str
    scale: Positive


class RoundRequest(Settings):
    """The note in each of the server's messages. It has the whole config, so a restarted client needs nothing else.

    Attributes:
        run: The run's id.
        plan: The `ClientRunConfig`, as plain data.
        label_sums: The pooled statistics of the training labels.
        round: The round's number, from 1. It is 0 during the set-up.
        evaluate: Whether to evaluate the model in the message.
        last_trained: The latest round in which the server took this client's update.
        best_round: This client's best round so far, whose state it must keep.
        absent: The clients that the server is not waiting for.
        joint: During the set-up, how imported tables become one graph.
        delivery: With a finished model, which one it is.
        method: The strategy's settings, unless it is one of Flower's.
        unshown: The number of training examples that `label_sums` leave out.
        source: During the set-up, where the starting model was made.
        masking: The pass through secure aggregation that the message belongs to.
        arm: The run's place in a comparison. A delivered model is then scored and not kept.
        on_drift: In a run that only predicts, what gross drift does at a client that has no setting of its own.
        members: In such a run, who has joined and who has left since the model was trained, if anyone has.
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
    unshown: Natural | None = None
    source: ModelSource | None = None
    masking: Masking | None = None
    arm: Arm | None = None
    on_drift: OnDrift | None = None
    members: MemberChange | None = None

    def trained_by(self, clients: tuple[str, ...]) -> tuple[str, ...]:
        """Return the clients that trained the model, given this run's `clients`."""
        joined, left = self.members or MemberChange()
        return in_name_order({*clients, *left} - {*joined})

    def plain(self) -> dict[str, Any]:
        """Return the fields that are set. `plan` is plain already, and copying it for each client would be slow."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return {key: value.plain() if isinstance(value, Settings) else value for key, value in given.items()}


class PartitionStats(Settings):
    """A client's counts, which it sends before the first round.

    Attributes:
        nodes: The number of its nodes.
        edges_from: The number of edges into its nodes, by their source's owner.
        examples: The number of its examples, by split.
        label_sums: The statistics of its training labels.
        joined: For imported tables, what became of the cut edges with each peer.
        withheld: What its owner's policy does not show.
        graphs: The number of its small graphs, for task=graph.
        needs: The least value that its data needs of each setting that is too low. See `Task.needs`.
        holds: True if it can hold its predictions back until all clients have checked theirs, if it was asked.
        listed_from: As `edges_from`, with an edge that is stored from both its ends counted once. None if no edge is.
        recounts: True if it can count a finished model's decisions. Clients of the first release cannot.
        edges: The number of edges into its nodes, under `exchange=secure`, which hides their sources' owners.
    """

    nodes: Natural
    edges_from: dict[str, Natural]
    examples: dict[str, Natural]
    label_sums: tuple[float, ...]
    joined: dict[str, dict[str, Natural]]
    withheld: tuple[Literal["labels", "metrics"], ...] = ()
    graphs: Natural = 0
    needs: dict[str, Natural] = field(default_factory=dict)
    holds: bool | None = None
    listed_from: dict[str, Natural] | None = None
    recounts: bool | None = None
    edges: Natural | None = None

    @cached_property
    def stored(self) -> dict[str, Any]:
        """All fields, as each checkpoint holds them. It must not be changed."""
        return super().plain()

    def plain(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {name: value for name, value in super().plain().items() if value is not None}


class RoundStats(Settings):
    """A client's account of a round.

    Attributes:
        weight: Its update's share in an average.
        loss: Its mean training loss. None if it did not train, does not show the loss, or the loss is not finite.
        steps: The number of its training steps.
        flops: The operations of one step.
        counts: Its counters of bytes, calls, seconds and faults.
    """

    weight: NonNegative = 0
    loss: float | None = None
    steps: Natural = 0
    flops: Natural = 0
    counts: dict[str, NonNegative]

    def plain(self) -> dict[str, Any]:
        """Return the fields, with counts at a fixed width, so that timings do not change the bytes of a run."""
        return vars(self) | {"counts": {name: f"{count:.16e}" for name, count in self.counts.items()}}


def note(content: Settings, name: str = NOTE) -> Records:
    """Return the record that carries a message's note.

    Args:
        content: The note.
        name: The record's name, for a further note.
    """
    return {name: text_record({"json": dump_json(content.plain())})}


def read_note(content: RecordDict, kind: type[S], name: str = NOTE) -> S:
    """Return a message's note, or raise `WireError`.

    Args:
        content: The message's records.
        kind: The class that the note must parse as.
        name: As `note` was given.
    """
    record = record_in(content, name)
    if not isinstance(record, ConfigRecord) or not isinstance(text := record.get("json"), str):
        raise WireError("the message has no note")
    try:
        return _parsed_request(text) if kind is RoundRequest else parse(kind, load_json(text))
    except InputError as error:
        raise WireError(f"the message's note is malformed: {error}") from None


@lru_cache(maxsize=4)  # most of a simulation's clients are sent the same text
def _parsed_request(text: str) -> Any:
    return parse(RoundRequest, load_json(text))


def recount_wish() -> Records:
    """Return the record that has a client count a finished model's decisions, in place of keeping its predictions."""
    return {RECOUNT: ConfigRecord({})}


def weight_records(weights: Weights) -> Records:
    """Return the two records that carry a model or an update.

    Args:
        weights: Its parameters and buffers.
    """
    return {PARAMETERS: to_record(weights.parameters), BUFFERS: to_record(weights.buffers)}


def read_arrays(content: RecordDict, name: str) -> Arrays:
    """Return a record's arrays as read-only views, or raise `WireError`.

    Args:
        content: The message's records.
        name: The record's.
    """
    if not isinstance(record := record_in(content, name), ArrayRecord):
        raise WireError(f"the message has no record {name}")
    return from_record(record)


def optional_record(name: str, arrays: Arrays) -> Records:
    """Return a record of arrays, or no record if there are none.

    Args:
        name: The record's.
        arrays: What it holds.
    """
    return {name: to_record(arrays)} if arrays else {}


def read_optional(content: RecordDict, name: str) -> Arrays:
    """Return the arrays that `optional_record` was given.

    Args:
        content: The message's records.
        name: The record's.
    """
    return read_arrays(content, name) if record_in(content, name) is not None else {}


def read_weights(content: RecordDict) -> Weights:
    """Return the weights that `weight_records` was given. They are not checked against any model.

    Args:
        content: The message's records.
    """
    return Weights(read_arrays(content, PARAMETERS), read_arrays(content, BUFFERS))

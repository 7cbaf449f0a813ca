"""A client's session on several workers (docs/workers.md).

`LeadingSession` is worker 0's. Before it trains, evaluates or predicts, it sends a command with all that this takes,
and each follower's `FollowingSession` then does the same. So a follower keeps nothing but caches between commands.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedgraph.data.pairs import PairList
from fedgraph.distributed.follower import Follower, FollowerGate
from fedgraph.distributed.leader import Leader
from fedgraph.distributed.partitions import as_json_array, receive_partition, send_partition
from fedgraph.errors import InputError
from fedgraph.exchange.privacy.gate import Policy
from fedgraph.exchange.rpc.client import RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.federation.client.policy import PolicyEnforcer
from fedgraph.federation.client.session import Session, method_of
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.messages import RoundRequest
from fedgraph.federation.strategies.round_context import ClientInputs, LocalUpdate
from fedgraph.graph.array_files import Arrays, group, grouped
from fedgraph.graph.columns import Text, to_arrays
from fedgraph.graph.partition import Partition
from fedgraph.settings import parse
from fedgraph.training.context import ClientContext
from fedgraph.training.hardware import Hardware
from fedgraph.training.interfaces import TaskData
from fedgraph.training.loop import TrainLoop
from fedgraph.training.modes.base import CallingExchange
from fedgraph.training.objectives.base import Objective, Sums
from fedgraph.training.prediction import LinkQuery, Predictions
from fedgraph.training.weights import Weights
from fedgraph.transport.wire import load_json

_PAIR_TEXTS = ("sources", "targets", "source_owners", "target_owners")
_VALUES = "values"  # the array that holds a command's plain values, as JSON


def check_exchange(config: ClientRunConfig, name: str) -> None:
    """Raise `InputError` if the client `name` cannot use several workers under the exchange of this `config`."""
    if config.exchange.in_step or config.exchange.on_shares:
        raise InputError(
            f"{name} has several workers, and exchange={config.exchange.name} has no batches for them to split. "
            "Start that client with one worker and more threads, or choose exchange=features."
        )


def _command(leader: Leader, name: str, groups: dict[str, Arrays], **values: Any) -> AbstractContextManager[None]:
    """Have each follower's `CommandHandler` do the work `name`, with these arrays and values, during the block."""
    return leader.command(name, grouped(groups) | {_VALUES: as_json_array(values)})


def _hardware_of(workers: Leader | Follower, hardware: Hardware, clients: int) -> Hardware:
    """Set this worker's threads, and return the hardware with its own GPU, if it uses one."""
    hardware.use_threads(clients * workers.placement.local_size)
    return hardware.for_worker(workers.placement.local_rank)


class LeadingSession(Session):
    """The session of a client with several workers, at the leader.

    Args:
        request: As for `Session`.
        config: As for `Session`.
        context: As for `Session`.
        enforcer: As for `Session`.
        leader: Leads the other workers.
    """

    def __init__(
        self,
        request: RoundRequest,
        config: ClientRunConfig,
        context: ClientContext,
        enforcer: PolicyEnforcer,
        leader: Leader,
    ) -> None:
        self._leader = leader
        hardware = _hardware_of(leader, context.hardware, len(context.partition.clients))
        pairs = context.query.pairs
        texts = {name: to_arrays(text) for name in _PAIR_TEXTS if (text := getattr(pairs, name, None)) is not None}
        times = {} if pairs is None or pairs.times is None else {"times": pairs.times}
        with _command(
            leader,
            "open",
            {"pairs": grouped(texts) | times},
            request={name: getattr(request, name) for name in ("run", "plan", "label_sums", "method", "unshown")},
            policy=enforcer.gate.policy.plain(),
            hardware={"precision": hardware.precision, "cache_mb": hardware.cache_mb},
            folder=str(context.folder),
            pairs=pairs and str(pairs.path),
            top=context.query.top,
        ):
            send_partition(leader, context.partition, leader.mapped)
            super().__init__(request, config, replace(context, hardware=hardware, workers=leader), enforcer)

    def begin(self, request: RoundRequest) -> None:
        with _command(self._leader, "begin_round", {}, number=request.round, absent=request.absent):
            pass  # the leader's part is in `Session.begin`, which sends a command of its own
        super().begin(request)

    def _make_loop(self) -> TrainLoop:
        return _LeadingLoop(self.data, self.objective, self._leader)

    def _begin_data(self, round_number: int, best_round: int) -> None:
        with _command(self._leader, "begin_data", {}, round_number=round_number, best_round=best_round):
            super()._begin_data(round_number, best_round)

    def _train(self, inputs: ClientInputs) -> LocalUpdate:
        with self._method_command("train", inputs):
            return super()._train(inputs)

    def _personalise(self, inputs: ClientInputs) -> None:
        with self._method_command("personalise", inputs):
            super()._personalise(inputs)

    def _method_command(self, name: str, inputs: ClientInputs) -> AbstractContextManager[None]:
        groups = {"weights": inputs.weights.arrays, "state": inputs.state, "payload": inputs.payload}
        # Only numbers in the config record are read, and it may also hold bytes.
        config = {key: value for key, value in inputs.train_config.items() if isinstance(value, int | float | str)}
        return _command(self._leader, name, groups, round_number=inputs.round, train_config=config)


class _LeadingLoop(TrainLoop):
    """A loop whose inference is split among the workers, unless it is being recorded for an explanation."""

    def __init__(self, data: TaskData, objective: Objective, leader: Leader) -> None:
        super().__init__(data, objective)
        self._leader = leader

    def evaluate(self) -> dict[str, Sums]:
        with self._together("evaluate"):
            return super().evaluate()

    def count_decisions(self, val: dict[str, Any]) -> dict[str, np.ndarray]:
        with self._together("evaluate"):
            return super().count_decisions(val)

    def predict(self, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        with self._together("predict", val=val, embed=embed, mark_incomplete=mark_incomplete):
            return super().predict(val, embed, mark_incomplete)

    @contextmanager
    def _together(self, name: str, **values: Any) -> Iterator[None]:
        if self._data.recording is not None:
            yield
            return
        with _command(self._leader, name, {"weights": Weights.of(self._module).arrays}, **values):
            yield


class CommandHandler:
    """Carries out the leader's commands at a follower. `open` starts a `FollowingSession`, and `close` drops it.

    Args:
        follower: This worker.
        hardware: Its device and threads.
        mapped: The stored partition that it has mapped, if the leader expects that.
    """

    def __init__(self, follower: Follower, hardware: Hardware, mapped: Partition | None) -> None:
        self._follower = follower
        self._hardware = hardware
        self._mapped = mapped
        self._session: FollowingSession | None = None

    def perform(self, name: str, arrays: Arrays) -> None:
        """Carry out the command `name`, which came with these `arrays`."""
        values = load_json(arrays[_VALUES].tobytes())
        if name in ("open", "close"):
            self._session = None  # so that two are never in memory together
            if name == "open":
                self._session = self._open(arrays, values)
        else:
            assert self._session is not None
            self._session.commands()[name](arrays, **values)

    def _open(self, arrays: Arrays, values: dict[str, Any]) -> "FollowingSession":
        """The counterpart of `LeadingSession.__init__`. Peers are called through the leader, and are never served."""
        follower = self._follower
        partition = receive_partition(follower, self._mapped)
        request = parse(RoundRequest, values["request"])
        config = parse(ClientRunConfig, request.plan)
        gate = FollowerGate(partition, (), parse(Policy, values["policy"]))
        peers = None
        if isinstance(config.exchange, CallingExchange):
            view = config.task.view(config, partition.schema)
            half = config.compression.features == "half"
            peers = RpcClient(
                follower, gate, partition.clients, config.exchange, follower.counters, follower.stopping, view, half
            )
        pairs = values["pairs"] and _pair_list(values["pairs"], group(arrays, "pairs"))
        context = ClientContext(
            partition=partition,
            owner=RpcServer(partition, gate),
            peers=peers,
            counters=follower.counters,
            hardware=_hardware_of(follower, replace(self._hardware, **values["hardware"]), len(partition.clients)),
            folder=Path(values["folder"]),
            fsync=False,
            stopping=follower.stopping,
            label_sums=request.label_sums,
            query=LinkQuery(pairs, values["top"]),
            unshown=request.unshown or 0,
            workers=follower,
        )
        return FollowingSession(request, config, context)


class FollowingSession:
    """A follower's copy of its client's session. It computes its part, and leaves the results to the leader.

    Args:
        request: As for `Session`.
        config: As for `Session`.
        context: As for `Session`.
    """

    def __init__(self, request: RoundRequest, config: ClientRunConfig, context: ClientContext) -> None:
        self._data = config.task_data(context)
        self._loop = TrainLoop(self._data, config.objective(context.partition.schema, request.label_sums))
        self._method = method_of(request)

    def commands(self) -> dict[str, Callable[..., None]]:
        """Return the method for each command. It takes the command's arrays, and its plain values by name."""
        return {
            "begin_round": self._begin_round,
            "begin_data": self._begin_data,
            "train": self._train,
            "personalise": self._personalise,
            "evaluate": self._evaluate,
            "predict": self._predict,
        }

    def _begin_round(self, arrays: Arrays, number: int, absent: list[str]) -> None:
        if (peers := self._data.context.peers) is not None:
            peers.begin_round(number, absent)

    def _begin_data(self, arrays: Arrays, round_number: int, best_round: int) -> None:
        self._data.begin(round_number, best_round)

    def _train(self, arrays: Arrays, round_number: int, train_config: dict[str, Any]) -> None:
        inputs = self._inputs(arrays, round_number, train_config)
        self._method._local_update(inputs, self._method._local_names(self._data.network.module))
        self._data.end_training()

    def _personalise(self, arrays: Arrays, round_number: int, train_config: dict[str, Any]) -> None:
        self._method._at_client(self._method.personalise, self._inputs(arrays, round_number, train_config))

    def _evaluate(self, arrays: Arrays) -> None:
        self._load(arrays)
        self._loop.evaluate()

    def _predict(self, arrays: Arrays, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> None:
        self._load(arrays)
        self._loop.predict(val, embed, mark_incomplete)

    def _inputs(self, arrays: Arrays, round_number: int, train_config: dict[str, Any]) -> ClientInputs:
        state, payload = group(arrays, "state"), group(arrays, "payload")
        return ClientInputs(self._data, self._loop, round_number, self._load(arrays), state, payload, train_config)

    def _load(self, arrays: Arrays) -> Weights:
        """Give the network the command's weights, and return them."""
        module = self._data.network.module
        weights = Weights.of(module).updated(group(arrays, "weights"))
        weights.load_into(module)
        return weights


def close_sessions(leader: Leader) -> None:
    """Have the followers of `leader` drop what they hold of a run that has ended."""
    with _command(leader, "close", {}):
        pass


def _pair_list(path: str, arrays: Arrays) -> PairList:
    texts: Any = {name: Text(**parts) if (parts := group(arrays, name)) else None for name in _PAIR_TEXTS}
    return PairList(Path(path), times=arrays.get("times"), **texts)

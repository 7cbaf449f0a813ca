"""The server's side of secure aggregation: Flower's `SecAggPlusWorkflow`, run over the fleet for one round."""

import logging
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import FitIns, ndarray_to_bytes, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow

from fedgraph.errors import RunError
from fedgraph.federation import messages
from fedgraph.federation.flower import secagg, serde
from fedgraph.federation.flower.secagg import RECORD_KEY_CONFIGS, Key, Stage
from fedgraph.federation.messages import Masking, RoundRequest
from fedgraph.federation.server import costs
from fedgraph.federation.server.client_manager import ClientManager, NoQuorum
from fedgraph.federation.server.replies import CheckedReplies, why_dropped
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.training.weights import Weights, cast_like, flatten, unflatten

log = logging.getLogger(__name__)

_MOST_SHARES = 11  # in a larger round, a client exchanges keys with ten others

# Sends the round's own messages, with these records for the clients that train, and without those that are lost.
Ask = Callable[[RoundRequest, Mapping[str, dict[str, Any]], list[str]], CheckedReplies]


class SecureSum:
    """It is the grid and the strategy that the workflow is shown. `scale` is about the sum of the weights."""

    def __init__(
        self, client_manager: ClientManager, order: RoundRequest, clients: list[str], scale: float, ask: Ask
    ) -> None:
        present = [name for name in clients if name not in order.absent]
        clients = present if len(present) >= secagg.FEWEST_CLIENTS else clients
        self._client_manager, self._order, self._ask, self._scale = client_manager, order, ask, scale
        self._names = {client_manager.node_ids[name]: name for name in clients}
        self._shares, self._base = min(len(clients), _MOST_SHARES), secagg.base_for(len(clients))
        self._threshold = self._shares // 2 + 1
        self._missed: dict[str, str] = {}
        self._bytes, self._sum = 0, np.zeros(0)
        self._answers, self._unmasking = CheckedReplies({}), False

    def run(self) -> CheckedReplies:
        """If the round cannot do without a client that restarted, it begins again, once. Nothing was unmasked."""
        try:
            return self._attempt()
        except NoQuorum as problem:
            if self._unmasking or secagg.LOST_KEYS not in problem.missed.values():
                raise
        log.warning("Round %d begins again with new keys, because a client has restarted.", self._order.round)
        answers = self._attempt()
        answers.cost = costs.combine(answers.cost, {"faults": {"retries": 1}})
        return answers

    def _attempt(self) -> CheckedReplies:
        self._order = replace(self._order, masking=Masking(attempt=secrets.token_hex(8), scale=self._scale))
        self._missed = {}
        workflow = SecAggPlusWorkflow(
            self._shares,
            self._threshold,
            max_weight=1.0,
            clipping_range=self._base / 2,
            quantization_range=self._base,
            modulus_range=secagg.MODULUS,
        )
        me: Any = self
        context, state = LegacyContext(serde.empty_context(), strategy=me), secagg.WorkflowState()
        secagg.prepare(context, self._order.round)
        try:
            done = workflow.setup_stage(me, context, state) and workflow.share_keys_stage(me, context, state)
            # The workflow would later ask for shares of the secrets that those lost so far never gave out.
            state.sampled_node_ids = set(state.active_node_ids)
            state.nid_to_neighbours = {
                node: ids & state.active_node_ids for node, ids in state.nid_to_neighbours.items()
            }
            done = done and workflow.collect_masked_vectors_stage(me, context, state)
            done = done and workflow.unmask_stage(me, context, state)
        except (ValueError, KeyError, TypeError, IndexError, ZeroDivisionError) as error:
            raise RunError(f"Round {self._order.round}: a client's keys or shares are malformed ({error!r}).") from None
        answers = self._answers
        if not done:
            missed = self._missed | answers.cost.get("faults", {}).get("missed", {})
            reasons = "".join(f"\n  {name}: {why}" for name, why in missed.items()) + why_dropped(answers)
            raise RunError(
                f"Round {self._order.round} cannot unmask its sum, which takes {self._threshold} of each "
                f"{self._shares} clients.{reasons}\nOnce that is mended, resume=true continues the run."
            )
        cost = {"bytes": {"model": self._bytes}, **costs.of_faults("missed", self._missed)}
        answers.cost = costs.combine(answers.cost, cost)
        return answers

    def mean(self, sent: Weights, gradient: bool, weight: float) -> Contribution:
        """`weight` is the sum of those of the updates that were summed."""
        change, count = self._sum * (self._scale / weight), sum(array.size for array in sent.parameters.values())
        change[:count] += 0 if gradient else flatten(sent.parameters)
        change[count:] += flatten(sent.buffers, np.float64)
        arrays = {name: cast_like(array, sent.arrays[name]) for name, array in unflatten(change, sent.arrays).items()}
        return Contribution(sent.updated(arrays), weight)

    def send_and_receive(self, requests: Iterable[Message], timeout: float | None = None) -> list[Message]:
        by_name = {self._names[request.metadata.dst_node_id]: request for request in requests}
        records = {name: {RECORD_KEY_CONFIGS: one.content[RECORD_KEY_CONFIGS]} for name, one in by_name.items()}
        stage = next(iter(by_name.values())).content.config_records[RECORD_KEY_CONFIGS][Key.STAGE]
        contents = self._collect(records) if stage == Stage.COLLECT_MASKED_VECTORS else self._relay(records, stage)
        return [Message(content, reply_to=by_name[name]) for name, content in contents.items()]

    def configure_fit(self, round_number: int, parameters: Any, _: Any) -> list[Any]:
        return [(SimpleNamespace(node_id=node), FitIns(parameters, {})) for node in self._names]

    def aggregate_fit(self, round_number: int, results: list[Any], _: Any) -> tuple[None, dict[str, Any]]:
        (mean,) = parameters_to_ndarrays(results[0][1].parameters)
        self._sum = secagg.from_digits(mean * len(results), self._base)
        return None, {}

    def _relay(self, records: Mapping[str, dict[str, Any]], stage: object) -> dict[str, RecordDict]:
        note, client_manager = messages.note(self._order), self._client_manager
        requests = {
            name: Message(RecordDict(records[name] | note), node, messages.KEYS)
            for name, node in client_manager.node_ids.items()
            if name in records
        }
        # A client that is lost after it has sent its update still counts, so then the quorum does not apply.
        self._unmasking = stage == Stage.UNMASK
        needed = self._threshold if self._unmasking else None
        replies = client_manager.ask(requests, list(self._order.absent), f"Round {self._order.round}", needed)
        self._missed, self._bytes = self._missed | replies.missed, self._bytes + replies.bytes
        return {name: reply.content for name, reply in replies.answers.items()}

    def _collect(self, records: Mapping[str, dict[str, Any]]) -> dict[str, RecordDict]:
        self._answers = self._ask(self._order, records, list(self._missed))
        contents = {}
        for name, masked in self._answers.masked.items():
            parts = [ndarray_to_bytes(part.astype(np.int64)) for part in (masked[:1], masked[1:])]
            contents[name] = secagg.legacy_reply([])
            contents[name][RECORD_KEY_CONFIGS] = ConfigRecord({Key.MASKED_PARAMETERS: parts})
        return contents

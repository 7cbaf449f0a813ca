"""Updates that travel as they are."""

from flwr.app import RecordDict

from fedgraph.federation import messages
from fedgraph.federation.messages import Records
from fedgraph.federation.strategies import payloads
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.federation.updates.codec import Outgoing, UpdateCodec
from fedgraph.training.weights import Weights
from fedgraph.transport.wire import WireError


class PlainCodec(UpdateCodec):
    """Sends an update's tensors and its payload as they are. The server drops one of wrong shapes or with NaN."""

    def encode(self, outgoing: Outgoing) -> Records:
        return self._write_weights(outgoing) | messages.optional_record(messages.PAYLOAD, outgoing.update.payload)

    def decode(self, content: RecordDict, weight: float, sent: Weights, is_gradient: bool) -> Contribution:
        payload = payloads.unpack(messages.read_optional(content, messages.PAYLOAD), finite=True)
        weights = self._read_weights(content, sent, is_gradient)
        if why := sent.mismatch(weights) or weights.not_finite():
            raise WireError(why)
        return Contribution(sent.updated(weights.arrays), weight, payload)

    def _write_weights(self, outgoing: Outgoing) -> Records:
        return messages.weight_records(outgoing.update.weights)

    def _read_weights(self, content: RecordDict, sent: Weights, is_gradient: bool) -> Weights:
        return messages.read_weights(content)

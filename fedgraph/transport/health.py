"""The standard gRPC health service, for probes such as those of Docker and Kubernetes."""

from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedgraph.transport.credentials import Credentials
from fedgraph.transport.sockets import Listener, dial, split_address

_Reply = health_pb2.HealthCheckResponse


def serve_health(listener: Listener, healthy: Callable[[], bool]) -> None:
    """Add the health service to a `listener` that has not started. It reports SERVING while `healthy()` is true."""

    class Health(health_pb2_grpc.HealthServicer):
        def Check(self, request: Any, context: Any) -> Any:
            return _Reply(status=_Reply.SERVING if healthy() else _Reply.NOT_SERVING)

    health_pb2_grpc.add_HealthServicer_to_server(Health(), listener.server)


def health_port(address: str, healthy: Callable[[], bool]) -> Listener:
    """Start a server on `address` that answers only health checks, without TLS, for probes that hold no certificate.

    `healthy` gives the answer.
    """
    listener = Listener(address, None, "health")
    serve_health(listener, healthy)
    listener.server.start()
    return listener


def is_healthy(address: str, credentials: Credentials | None, seconds: float) -> bool:
    """Return whether the process at `address` reports SERVING within `seconds`. Without `credentials`, TLS is off."""
    split_address(address)
    with dial(address, credentials, None) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=seconds)
        except grpc.RpcError:
            return False
    return bool(reply.status == _Reply.SERVING)

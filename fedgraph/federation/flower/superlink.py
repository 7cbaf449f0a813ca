"""Wrappers around the Control and Runtime APIs of a SuperLink or SuperNode, whose Python clients Flower keeps private.

tests/federation/superlink/ checks them against the real programs. Flower's own retries and heartbeats are not used:
they wait without a deadline, and interrupt the process when a call is refused.
"""

import hashlib
import logging
import os
import secrets
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
from flwr.app import Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode, SubStatus
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message

from fedgraph.errors import RunError

log = logging.getLogger(__name__)

# The errors of a ClientApp. Any other is Flower's own, about a message or a node that it has lost.
APP_FAILED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
APP_ERRORS = (APP_FAILED, ErrorCode.LOAD_CLIENT_APP_EXCEPTION)

_HEARTBEAT_SECONDS = 10

# A run needs a bundle. Its code runs only where a program starts apps by itself, and then says what to change.
_BUNDLE_CODE = b'raise RuntimeError("fedgraph needs this program to be started with --isolation process")\n'
_BUNDLE_PROJECT = """
[project]
name = "fedgraph"
version = "1.0.0"
description = "{nonce}"
[tool.flwr.app]
publisher = "fedgraph"
[tool.flwr.app.components]
serverapp = "fedgraph_bundle:app"
clientapp = "fedgraph_bundle:app"
"""


class ApiError(RunError):
    """One of Flower's programs is out of reach, or has refused a call."""


class _Retries:
    """Retries a request twice, because a kept-alive connection can close just as it is used again."""

    def invoke(self, send: Callable[[], Any]) -> Any:
        for pause in (0.05, 0.5):
            with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
                return send()
            time.sleep(pause)
        return send()


@dataclass(frozen=True)
class Endpoint:
    """The HTTP API of one of Flower's programs. Creating one adds loopback to this process's `no_proxy`.

    Attributes:
        program: "SuperLink" or "SuperNode", for error messages.
        address: Its HOST:PORT.
        authority: The certificate of its CA as PEM, or None for plain HTTP.
        secret: Its SuperExec secret, if it has one.
    """

    program: str
    address: str
    authority: bytes | None
    secret: bytes | None

    def __post_init__(self) -> None:
        # Flower's clients follow the proxy variables, even to loopback.
        direct = urllib.request.getproxies().get("no", "")
        if direct != "*":
            hosts = filter(None, [*direct.split(","), "127.0.0.1", "localhost"])
            os.environ["no_proxy"] = ",".join(dict.fromkeys(hosts))

    def client(self, kind: Any, *interceptors: Any) -> Any:
        """Create a client of this API. `kind` is one of Flower's HTTP client classes, and takes the `interceptors`."""
        return kind.from_server_address(
            self.address, self.authority is None, self.authority, interceptors, retry_invoker=_Retries()
        )

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn the HTTP errors within a `with` block into an `ApiError` that names the program."""
        where = f"The {self.program} at {self.address}"
        try:
            yield
        except httpx.HTTPStatusError as error:
            raise ApiError(f"{where} refused a call: {error.response.text:.300}") from None
        except httpx.HTTPError as error:
            raise ApiError(f"{where} is out of reach: {error}.") from None


class TaskClient:
    """Takes tasks from a program's Runtime API, in place of a SuperExec.

    Args:
        endpoint: The program.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        methods = {"/flwr.proto.Runtime/AcquireTask"}
        secret = endpoint.secret
        signing = [SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods)] if secret else []
        self._client = endpoint.client(RuntimeHttpClient, *signing)

    def close(self) -> None:
        """Close the connection."""
        self._client.close()

    def acquire(self, **wanted: list[str]) -> str:
        """Take a waiting task and return its token, or "" if there is none.

        Args:
            **wanted: The filters of `AcquireTaskRequest`. With none, it only tries the connection and the secret.
        """
        with self._endpoint.translating_errors():
            return str(self._client.AcquireTask(runtime_pb2.AcquireTaskRequest(**wanted)).token)

    def answer_next(self, answer: Callable[[Message], Message]) -> bool:
        """At a SuperNode, reply to the next message with `answer`, as a `ClientApp` would. False if none waits."""
        if not (token := self.acquire(supported_task_types=[TaskType.CLIENT_APP])):
            return False
        with _holding(self._endpoint, token) as client, self._endpoint.translating_errors():
            message, context, _, _ = pull_task_input(client)
            push_message(client, answer(message), context)
        return True


@contextmanager
def _holding(endpoint: Endpoint, token: str) -> Iterator[Any]:
    """Yield a client for the task of this `token`. Send heartbeats meanwhile, and report how the task ended."""
    done = threading.Event()
    status = SubStatus.FAILED

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            try:
                with endpoint.translating_errors():
                    client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
            except ApiError as error:
                log.debug("A heartbeat failed. %s", error)

    with closing(endpoint.client(RuntimeHttpClient, RuntimeTokenHttpInterceptor(token))) as client:
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield client
            status = SubStatus.COMPLETED
        finally:
            done.set()
            with suppress(httpx.HTTPError):
                client.PushTaskOutput(runtime_pb2.PushTaskOutputRequest(sub_status=status))


class SuperLinkRun:
    """A run on a SuperLink, with the calls of both its `ServerApp` and its operator. `link_run` makes one.

    Args:
        endpoint: The SuperLink.
        control: A client of its Control API.
        runtime: A client of its Runtime API, which holds the run's task.
        token: That task's token.

    Attributes:
        id: Flower's id of the run.
    """

    def __init__(self, endpoint: Endpoint, control: Any, runtime: Any, token: str) -> None:
        self._endpoint = endpoint
        self._control = control
        task = runtime.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        self.id: int = task.run.run_id
        self._grid = HttpGrid(token=token)
        self._grid._client = runtime
        self._grid.set_run(run_from_proto(task.run))

    def register(self, public_key: str) -> int:
        """Register a SuperNode's `public_key`, given as PEM, and return the node's id."""
        with self._endpoint.translating_errors():
            request = control_pb2.RegisterNodeRequest(public_key=public_key.encode())
            return int(self._control.RegisterNode(request).node_id)

    def unregister(self, node: int) -> None:
        """Remove the SuperNode with the id `node`."""
        with self._endpoint.translating_errors():
            self._control.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node))

    def online(self) -> set[int]:
        """Return the ids of the SuperNodes that are online."""
        with self._endpoint.translating_errors():
            return set(self._grid.get_node_ids())

    def push(self, content: RecordDict, node: int, ttl: float) -> str:
        """Send a message, and return its id, which is empty if the SuperLink does not know the node.

        Args:
            content: The message's content.
            node: The id of the SuperNode to send it to.
            ttl: The seconds after which it expires.
        """
        metadata = Metadata(self.id, "", SUPERLINK_NODE_ID, node, "", "", time.time(), ttl, "query.fedgraph")
        with self._endpoint.translating_errors():
            return next(iter(self._grid.push_messages([make_message(metadata, content)])), "")

    def pull(self, message_id: str) -> Message | None:
        """Return the reply to the message `message_id`, or None if it has not come yet."""
        with self._endpoint.translating_errors():
            replies = self._grid.pull_messages([message_id])
        return next((reply for reply in replies if reply.metadata.reply_to_message_id == message_id), None)


@contextmanager
def link_run(endpoint: Endpoint) -> Iterator[SuperLinkRun]:
    """Start a run on the SuperLink at `endpoint`, and hold its task within a `with` block.

    The run's app bundle is unlike any other, so no other run's task is taken.
    """
    project = _BUNDLE_PROJECT.format(nonce=secrets.token_hex(16)).encode()
    bundle, _ = build_fab_from_files({"pyproject.toml": project, "fedgraph_bundle.py": _BUNDLE_CODE})
    fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
    with closing(endpoint.client(ControlHttpClient)) as control, closing(TaskClient(endpoint)) as tasks:
        with endpoint.translating_errors():
            control.StartRun(control_pb2.StartRunRequest(fab=fab))
        if not (token := tasks.acquire(agentapp_fab_hashes=[fab.hash_str])):
            raise ApiError(
                f"A SuperExec took the run at {endpoint.address}. "
                "Start the SuperLink with --isolation process, and no SuperExec for it."
            )
        with _holding(endpoint, token) as runtime:
            with endpoint.translating_errors():
                run = SuperLinkRun(endpoint, control, runtime, token)
            yield run


def await_program(endpoint: Endpoint, seconds: float, exit_reason: Callable[[], str | None] | None = None) -> None:
    """Wait until a program answers.

    Args:
        endpoint: The program.
        seconds: The longest wait.
        exit_reason: Says why the program will never answer, or returns None while it still may.

    Raises:
        ApiError: If the time runs out, or `exit_reason` gives a reason.
    """
    deadline = time.monotonic() + seconds
    with closing(TaskClient(endpoint)) as tasks:
        while exit_reason is None or (why := exit_reason()) is None:
            try:
                tasks.acquire()
            except ApiError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
            else:
                return
    raise ApiError(why)

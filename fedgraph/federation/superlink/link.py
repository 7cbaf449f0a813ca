"""The server's side of `runtime=superlink`: it sends its calls to the clients as messages through a SuperLink."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.federation.config import RoundConfig
from fedgraph.federation.flower.grid import ChannelGrid
from fedgraph.federation.flower.superlink import APP_ERRORS, ApiError, Endpoint, SuperLinkRun, await_program, link_run
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.host import HostConfig, Runtime
from fedgraph.federation.superlink import programs, protocol
from fedgraph.federation.superlink.fleet_proxy import fleet_proxy
from fedgraph.federation.superlink.protocol import NodeAssignment, Offer
from fedgraph.federation.superlink.settings import LinkSettings, read_authority, read_secret
from fedgraph.transport.authority import Authority
from fedgraph.transport.channel import CallError, Fault, failed
from fedgraph.transport.credentials import AUTHORITY, CERTIFICATE, KEY, SERVER_NAME
from fedgraph.transport.frames import decode_control, encode_control
from fedgraph.transport.relay import Relay
from fedgraph.transport.sockets import split_address
from fedgraph.transport.wire import WireError
from fedgraph.workers import DaemonThreadPool

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 20
_POLL_SECONDS = 0.5  # a SuperNode sleeps 3 s after each reply, so asking more often gains nothing
_RETRY_SECONDS = 3
_OFFER_SECONDS = 60


@contextmanager
def over_superlink(settings: LinkSettings, host_config: HostConfig) -> Iterator[Runtime]:
    """Provide the `Runtime` with which `serve` runs its rounds over a SuperLink.

    Unless one already runs, a SuperLink is started at once, and comes up while the clients join.

    Args:
        settings: Where the SuperLink is, or the port of the one to start.
        host_config: The server's address, credentials and timeout.
    """
    credentials = host_config.credentials()
    assert credentials is not None
    with ExitStack() as stack:
        if settings.address is None:
            endpoint, exit_reason = stack.enter_context(_own_link())
            assert endpoint.authority is not None
            host, _ = split_address(host_config.address)
            proxy = fleet_proxy(host, settings.port or 0, credentials, endpoint.address, endpoint.authority)
            port = stack.enter_context(proxy)
            log.info("Listening for SuperNodes on %s:%d.", host, port)
        else:
            authority = read_authority(settings.ca) or credentials.authority
            secret = read_secret(settings.secret, "superlink.secret")
            endpoint = Endpoint("SuperLink", settings.address, authority, secret)
            exit_reason = None
            _, port = split_address(settings.address)
            try:
                await_program(endpoint, min(host_config.wait, _ANSWER_SECONDS))
            except ApiError as error:
                raise InputError(f"{error} Check superlink.address, superlink.ca and superlink.secret.") from None

        @contextmanager
        def runtime(relay: Relay, names: Sequence[str], round_config: RoundConfig) -> Iterator[ClientManager]:
            await_program(endpoint, host_config.wait, exit_reason)
            with link_run(endpoint) as run:
                log.info("The rounds travel over the SuperLink, as its run %d.", run.id)
                link = _Link(run, port, ours=settings.address is None)
                with closing(SuperLinkChannel(relay, names, link, host_config.wait, round_config.timeout)) as channel:
                    channel.await_nodes()
                    grid = ChannelGrid(channel, names)
                    yield ClientManager(grid, grid.node_ids, round_config, grid.wait)

        yield runtime


@contextmanager
def _own_link() -> Iterator[tuple[Endpoint, Callable[[], str | None] | None]]:
    """Start a SuperLink on loopback. It gets a certificate of its own, as the server's need not name loopback."""
    with programs.private_folder() as folder:
        authority = Authority.open(folder, None, create=True)
        authority.issue(SERVER_NAME, 3650, [programs.LOOPBACK])
        own = authority.folder(SERVER_NAME)
        arguments = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
        arguments += [f"--ssl-ca-certfile={own / AUTHORITY}", f"--ssl-certfile={own / CERTIFICATE}"]
        with programs.running("flower-superlink", [*arguments, f"--ssl-keyfile={own / KEY}"], folder, {}) as link:
            yield Endpoint("SuperLink", link.address, (own / AUTHORITY).read_bytes(), link.secret), link.exit_reason


class _Link(NamedTuple):
    """The run on a SuperLink, the port that SuperNodes dial, and whether this server started the SuperLink."""

    run: SuperLinkRun
    port: int
    ours: bool


class _Member(NamedTuple):
    """A client's enrolled SuperNode. `ended` is the call with its assignment, which returns when the node stops."""

    node: int
    assignment: NodeAssignment
    ended: Future[bytes]


class SuperLinkChannel:
    """The server's `Channel` to its clients through a SuperLink.

    A thread for each client enrols its SuperNode over the relay, and does so again whenever it is lost. A client counts
    as connected while it is on the relay and its SuperNode serves.

    Args:
        relay: Carries the enrolment.
        names: The clients.
        link: The SuperLink and the run on it.
        node_wait: The seconds that a SuperNode gets to come online.
        ttl: The seconds that a message gets to be answered.
    """

    def __init__(self, relay: Relay, names: Sequence[str], link: _Link, node_wait: float, ttl: float) -> None:
        self._relay = relay
        self._link = link
        self._node_wait = node_wait
        self._ttl = ttl
        self._members: dict[str, _Member] = {}
        self._problems: dict[str, FedgraphError] = {}
        self._client_of_node: dict[int, str] = {}
        self._closed = threading.Event()
        # Flower can block for minutes on a reply whose sender died in mid-upload, so a call shares no thread.
        self._calls = DaemonThreadPool(8 * len(names), "superlink")
        self._supervisors = [threading.Thread(target=self._supervise, args=(name,), daemon=True) for name in names]
        for supervisor in self._supervisors:
            supervisor.start()

    def await_nodes(self) -> None:
        """Wait until each client on the relay has a SuperNode online, and raise the first reason why one cannot."""
        deadline = time.monotonic() + _OFFER_SECONDS + self._node_wait
        while missing := self._relay.connected() - set(self._members):
            for problem in self._problems.copy().values():
                raise problem
            if time.monotonic() > deadline:
                raise RunError(f"No SuperNode came online for {', '.join(sorted(missing))}. See the client's log.")
            time.sleep(0.05)

    def connected(self) -> set[str]:
        """Return the clients whose SuperNode serves."""
        return {name for name, member in self._members.copy().items() if not member.ended.done()}

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        """Send `payload` to the client `to` through its SuperNode. See `Channel.call`."""
        if (member := self._members.get(to)) is None:
            return failed(Fault.UNREACHABLE, "it has no SuperNode")
        return self._calls.submit(self._call, member, payload)

    def close(self) -> None:
        """Stop all threads, and wait a moment for them to unregister their nodes."""
        self._closed.set()
        self._calls.close()
        deadline = time.monotonic() + _RETRY_SECONDS
        for supervisor in self._supervisors:
            supervisor.join(max(0, deadline - time.monotonic()))

    def _call(self, member: _Member, payload: bytes) -> bytes:
        """Push one message to the SuperLink, and poll for its reply."""
        deadline = time.monotonic() + self._ttl
        reply = None
        try:
            message_id = self._link.run.push(member.assignment.seal(payload), member.node, self._ttl)
            while message_id and reply is None and not member.ended.done() and time.monotonic() < deadline:
                if self._closed.wait(_POLL_SECONDS):
                    break
                reply = self._link.run.pull(message_id)
            if reply is not None and reply.has_content():
                return member.assignment.unseal(reply.content, member.assignment.tag(payload))
        except (ApiError, WireError) as error:
            raise CallError(Fault.FAILED, str(error).removesuffix(".")) from None
        except Exception as error:
            raise CallError(Fault.FAILED, f"Flower could not carry it ({type(error).__name__})") from None
        if reply is not None and reply.error.code in APP_ERRORS:
            raise CallError(Fault.FAILED, f"{reply.error.reason:.2000}")
        wait([member.ended], _RETRY_SECONDS)
        raise CallError(Fault.UNREACHABLE, "its SuperNode did not answer")

    def _supervise(self, name: str) -> None:
        """Enrol a SuperNode for `name` whenever it is on the relay without one."""
        while not self._closed.wait(_POLL_SECONDS):
            if name not in self._relay.connected():
                self._problems.pop(name, None)
                continue
            try:
                self._enrol(name)
            except (CallError, FedgraphError) as error:
                if isinstance(error, CallError) and error.retryable:
                    continue  # its connection was lost, which the relay reports
                problem = error if isinstance(error, FedgraphError) else RunError(f"{name} has no SuperNode: {error}.")
                if self._members and str(problem) != str(self._problems.get(name)):
                    log.warning("%s", problem)
                self._problems[name] = problem
                self._closed.wait(_RETRY_SECONDS)

    def _enrol(self, name: str) -> None:
        """Register the client's SuperNode, send it its assignment, and return only when that has ended."""
        run = self._link.run
        offered = self._offer(name).node
        if isinstance(offered, int) and self._link.ours:
            raise InputError(
                f"{name} has a SuperNode that already runs, which the server's own SuperLink cannot know. "
                "Give the server superlink.address, or leave out the client's supernode.address."
            )
        node = offered if isinstance(offered, int) else run.register(offered)
        if (holder := self._client_of_node.setdefault(node, name)) != name:
            raise InputError(f"{name} and {holder} both give supernode.id={node}. Each needs its own SuperNode.")
        try:
            assignment = NodeAssignment(port=self._link.port, run=run.id, secret=secrets.token_hex(32))
            ended = self._relay.call(name, protocol.ASSIGN + encode_control(assignment))
            self._watch(name, _Member(node, assignment, ended))
        finally:
            self._members.pop(name, None)
            del self._client_of_node[node]
            if isinstance(offered, str):
                with suppress(ApiError):
                    run.unregister(node)

    def _offer(self, name: str) -> Offer:
        call = self._relay.call(name, protocol.ASK_OFFER)
        try:
            return decode_control(Offer, call.result(_OFFER_SECONDS), "the offer")
        except TimeoutError:
            call.cancel()
            raise RunError(f"{name} did not offer a SuperNode within {_OFFER_SECONDS} s.") from None
        except WireError as error:
            raise RunError(f"{name} answered wrongly: {error}") from None
        except CallError as error:
            if error.fault != Fault.REFUSED:
                raise
        raise InputError(
            f"Runtime mismatch: the server has runtime=superlink and {name} has runtime=grpc. Give both the same."
        )

    def _watch(self, name: str, member: _Member) -> None:
        """Make the client a member once its SuperNode is online, and raise when the node stops."""
        deadline = time.monotonic() + self._node_wait
        while not wait([member.ended], _POLL_SECONDS).done:
            if self._closed.is_set():
                return
            if name in self._members:
                continue
            if member.node in self._link.run.online():
                self._members[name] = member
                self._problems.pop(name, None)
                log.info("%s is SuperNode %d.", name, member.node)
            elif time.monotonic() > deadline:
                member.ended.cancel()
                raise RunError(
                    f"The SuperNode {member.node} of {name} was not online within {self._node_wait:g} s. "
                    "Check that it runs, and that it can reach the SuperLink."
                )
        raise RunError(f"The SuperNode of {name} stopped. {member.ended.result().decode(errors='replace'):.2000}")

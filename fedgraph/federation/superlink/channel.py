"""The server's calls to its clients, as messages on a SuperLink's `Grid`."""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass

from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.federation.flower.superlink import APP_ERRORS, ApiError, LinkRun
from fedgraph.federation.superlink import protocol
from fedgraph.federation.superlink.protocol import Duty, Offer
from fedgraph.transport.channel import CallError, Fault, failed
from fedgraph.transport.relay import Relay
from fedgraph.transport.wire import WireError
from fedgraph.workers import Workers

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5  # a SuperNode sleeps 3 s after each reply, so asking more often gains nothing
_RETRY_SECONDS = 3
_OFFER_SECONDS = 60


@dataclass(frozen=True)
class Link:
    """`port` is the one that SuperNodes dial. `ours` if this server started the SuperLink."""

    run: LinkRun
    port: int
    ours: bool


@dataclass(frozen=True)
class _Member:
    node: int
    duty: Duty
    ended: Future[bytes]


class NodeChannel:
    """A client is connected while it is on the relay and its SuperNode serves.

    A node gets `patience` seconds to come online, and a message `ttl` seconds to be answered.
    """

    def __init__(self, relay: Relay, names: Sequence[str], link: Link, patience: float, ttl: float) -> None:
        self._relay, self._link, self._patience, self._ttl = relay, link, patience, ttl
        self._members: dict[str, _Member] = {}
        self._problems: dict[str, FedgraphError] = {}
        self._holders: dict[int, str] = {}
        self._closed = threading.Event()
        # Flower can block for minutes on a reply whose sender died in mid-upload, so a call shares no thread.
        self._calls = Workers(8 * len(names), "superlink")
        self._keepers = [threading.Thread(target=self._keep, args=(name,), daemon=True) for name in names]
        for keeper in self._keepers:
            keeper.start()

    def await_nodes(self) -> None:
        """Wait until each client on the relay has a SuperNode online, and raise the first reason why one cannot."""
        deadline = time.monotonic() + _OFFER_SECONDS + self._patience
        while missing := self._relay.connected() - set(self._members):
            for problem in self._problems.copy().values():
                raise problem
            if time.monotonic() > deadline:
                raise RunError(f"No SuperNode came online for {', '.join(sorted(missing))}. See the client's log.")
            time.sleep(0.05)

    def connected(self) -> set[str]:
        return {name for name, member in self._members.copy().items() if not member.ended.done()}

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        if (member := self._members.get(to)) is None:
            return failed(Fault.UNREACHABLE, "it has no SuperNode")
        return self._calls.submit(self._exchange, member, payload)

    def close(self) -> None:
        self._closed.set()
        self._calls.close()
        deadline = time.monotonic() + _RETRY_SECONDS
        for keeper in self._keepers:
            keeper.join(max(0, deadline - time.monotonic()))

    def _exchange(self, member: _Member, payload: bytes) -> bytes:
        run, duty, deadline = self._link.run, member.duty, time.monotonic() + self._ttl
        try:
            message_id, reply = run.push(duty.seal(payload), member.node, self._ttl), None
            while message_id and reply is None and not member.ended.done() and time.monotonic() < deadline:
                if self._closed.wait(_POLL_SECONDS):
                    break
                reply = run.pull(message_id)
            if reply is not None and reply.has_content():
                return duty.unseal(reply.content, duty.tag(payload))
        except (ApiError, WireError) as error:
            raise CallError(Fault.FAILED, str(error).removesuffix(".")) from None
        except Exception as error:
            raise CallError(Fault.FAILED, f"Flower could not carry it ({type(error).__name__})") from None
        if reply is not None and reply.error.code in APP_ERRORS:
            raise CallError(Fault.FAILED, f"{reply.error.reason:.2000}")
        wait([member.ended], _RETRY_SECONDS)
        raise CallError(Fault.UNREACHABLE, "its SuperNode did not answer")

    def _keep(self, name: str) -> None:
        """Enrol a SuperNode for `name` whenever it is on the relay without one."""
        while not self._closed.wait(_POLL_SECONDS):
            if name not in self._relay.connected():
                self._problems.pop(name, None)
                continue
            try:
                self._enrol(name)
            except (CallError, FedgraphError) as error:
                if isinstance(error, CallError) and error.passing:
                    continue  # its connection was lost, which the relay reports
                problem = error if isinstance(error, FedgraphError) else RunError(f"{name} has no SuperNode: {error}.")
                if self._members and str(problem) != str(self._problems.get(name)):
                    log.warning("%s", problem)
                self._problems[name] = problem
                self._closed.wait(_RETRY_SECONDS)

    def _enrol(self, name: str) -> None:
        run, offered = self._link.run, self._offer(name).node
        if isinstance(offered, int) and self._link.ours:
            raise InputError(
                f"{name} has a SuperNode that already runs, which the server's own SuperLink cannot know. "
                "Give the server superlink.address, or leave out the client's supernode.address."
            )
        node = offered if isinstance(offered, int) else run.register(offered)
        if (holder := self._holders.setdefault(node, name)) != name:
            raise InputError(f"{name} and {holder} both give supernode.id={node}. Each needs its own SuperNode.")
        try:
            duty = Duty(port=self._link.port, run=run.id, secret=secrets.token_hex(32))
            self._serve(name, _Member(node, duty, self._relay.call(name, protocol.ASSIGN_DUTY + protocol.encode(duty))))
        finally:
            self._members.pop(name, None)
            del self._holders[node]
            if isinstance(offered, str):
                with suppress(ApiError):
                    run.unregister(node)

    def _offer(self, name: str) -> Offer:
        call = self._relay.call(name, protocol.ASK_OFFER)
        try:
            return protocol.decode(Offer, call.result(_OFFER_SECONDS))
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

    def _serve(self, name: str, member: _Member) -> None:
        deadline = time.monotonic() + self._patience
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
                    f"The SuperNode {member.node} of {name} was not online within {self._patience:g} s. "
                    "Check that it runs, and that it can reach the SuperLink."
                )
        raise RunError(f"The SuperNode of {name} stopped. {member.ended.result().decode(errors='replace'):.2000}")

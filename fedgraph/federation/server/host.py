"""The server as a process: it waits for its clients, runs the rounds, and dismisses them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from fedgraph.errors import FedgraphError, RunError
from fedgraph.federation.config import ClientRunConfig, RoundConfig, RunConfig
from fedgraph.federation.flower.grid import ChannelGrid
from fedgraph.federation.messages import Introduction
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.admission import Admission
from fedgraph.federation.server.app import Journal, Server, is_over
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.delivery import predict_only
from fedgraph.kernels.runtime import keep_freed_memory
from fedgraph.settings import Count, Seconds, Settings
from fedgraph.transport.credentials import SERVER_NAME, Credentials, credentials_for
from fedgraph.transport.frames import End, Hello
from fedgraph.transport.health import health_port
from fedgraph.transport.relay import Relay
from fedgraph.transport.sockets import split_address

log = logging.getLogger(__name__)

# A finished run that is resumed only has clients to dismiss, and they may all have left.
_DISMISSAL_SECONDS = 30


class HostConfig(Settings):
    clients: Count | None
    address: str
    certs: str | None
    insecure: bool
    wait: Seconds
    health: str | None

    def credentials(self) -> Credentials | None:
        split_address(self.address)
        return credentials_for(self.certs, self.insecure, SERVER_NAME)


Runtime = Callable[[Relay, Sequence[str], RoundConfig], AbstractContextManager[ClientManager]]


@contextmanager
def over_relay(relay: Relay, names: Sequence[str], rules: RoundConfig) -> Iterator[ClientManager]:
    """The default runtime: the server's messages share the connections that carry the peers' calls."""
    grid = ChannelGrid(relay, names)
    yield ClientManager(grid, grid.node_ids, rules, grid.wait)


def serve(
    hosting: HostConfig,
    settings: RunConfig,
    journal: Journal,
    start: Checkpoint | ModelFile | None,
    runtime: Runtime = over_relay,
) -> None:
    admission = Admission(hosting.clients, start)
    over = isinstance(start, Checkpoint) and is_over(start.progress, settings, delivering=True)

    def enough(missing: int, present: int) -> bool:
        return admission.settled and present >= settings.round.needed(missing + present)

    with hosted(hosting, admission) as relay:
        introduction = admission.settle(()) if over else gather(relay, admission, hosting.wait, enough)
        with (over_relay if over else runtime)(relay, introduction.clients, settings.round) as client_manager:
            client_manager.excuse(set(introduction.clients) - relay.connected())
            Server(settings, introduction, journal, start, delivering=True).run(client_manager)
            patience = min(hosting.wait, _DISMISSAL_SECONDS) if over else 0
            relay.dismiss(End(status=0, message="The run has finished."), len(introduction.clients), patience)


@contextmanager
def gathered(hosting: HostConfig, rules: RoundConfig) -> Iterator[tuple[Introduction, ClientManager]]:
    """Clients that stay for several runs, and are dismissed at the end of the block."""
    admission = Admission(hosting.clients, None)
    with hosted(hosting, admission) as relay:
        introduction = gather(relay, admission, hosting.wait, lambda missing, present: False)
        with over_relay(relay, introduction.clients, rules) as client_manager:
            yield introduction, client_manager
        relay.dismiss(End(status=0, message="The comparison has finished."), len(introduction.clients), 0)


def serve_predictions(hosting: HostConfig, plan: ClientRunConfig, rules: RoundConfig, model: ModelFile) -> None:
    """A run in which the model's clients only score their nodes."""
    admission = Admission(None, model, model.clients)
    with hosted(hosting, admission) as relay:
        introduction = gather(relay, admission, hosting.wait, lambda _, present: plan.exchange.skips and present > 0)
        absent = set(introduction.clients) - relay.connected()
        with over_relay(relay, introduction.clients, rules) as client_manager:
            missed = predict_only(client_manager, introduction, plan, model, absent)["missed"]
        log.info("%d of %d clients scored their nodes.", len(model.clients) - len(missed), len(model.clients))
        relay.dismiss(End(status=0, message="The run has finished."), 0, 0)


@contextmanager
def hosted(hosting: HostConfig, admission: Admission) -> Iterator[Relay]:
    """A failure dismisses the clients. An interrupt does not: they wait for the server to resume."""

    def admit(hello: Hello, connected: set[str]) -> None:
        admission.admit(hello.party, hello.introduction, connected, hello.trial)

    keep_freed_memory()
    with ExitStack() as stack:
        relay = Relay(hosting.address, hosting.credentials(), admit)
        stack.callback(relay.stop)
        if hosting.health:
            stack.callback(health_port(hosting.health, lambda: True).stop)
        host, _ = split_address(hosting.address)
        log.info("Listening on %s:%d%s.", host, relay.port, " without encryption" if hosting.insecure else "")
        try:
            yield relay
        except Exception as error:
            status, why = (error.status, error) if isinstance(error, FedgraphError) else (1, type(error).__name__)
            relay.dismiss(End(status=status, message=f"The server stopped the run: {why}"), 0, 0)
            raise


def gather(relay: Relay, admission: Admission, wait: float, enough: Callable[[int, int], bool]) -> Introduction:
    """Wait for every client. At the deadline, `enough(missing, present)` decides whether to go on."""
    deadline = time.monotonic() + wait
    while True:
        connected, late = relay.connected(), time.monotonic() >= deadline
        missing, who = admission.missing(connected)
        if not missing or (late and enough(missing, len(connected))):
            return admission.settle(connected)
        if late:
            raise RunError(f"{who} did not join within wait={wait:g} s. Try `fedgraph check` at each client.")
        relay.wait_for(len(connected) + 1, min(0.5, max(0, deadline - time.monotonic())))

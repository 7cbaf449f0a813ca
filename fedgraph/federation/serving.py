"""The server as a process: it waits for its clients, runs the rounds, and dismisses them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from fedgraph.errors import FedgraphError, RunError
from fedgraph.federation.checkpoint import Checkpoint
from fedgraph.federation.fleet import Fleet
from fedgraph.federation.grid import ChannelGrid
from fedgraph.federation.messages import Introduction
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.plan import RoundRules, RunSettings
from fedgraph.federation.roster import Roster
from fedgraph.federation.server import Journal, Server, is_finished
from fedgraph.settings import Count, Seconds, Settings
from fedgraph.transport.credentials import SERVER_NAME, Credentials, credentials_for
from fedgraph.transport.frames import End
from fedgraph.transport.health import health_port
from fedgraph.transport.relay import Relay
from fedgraph.transport.sockets import split_address

log = logging.getLogger(__name__)

# A finished run that is resumed only has clients to dismiss, and they may all have left.
_DISMISSAL_SECONDS = 30


class Hosting(Settings):
    clients: Count | None
    address: str
    certs: str | None
    insecure: bool
    wait: Seconds
    health: str | None

    def credentials(self) -> Credentials | None:
        split_address(self.address)
        return credentials_for(self.certs, self.insecure, SERVER_NAME)


Runtime = Callable[[Relay, Sequence[str], RoundRules], AbstractContextManager[Fleet]]


@contextmanager
def over_relay(relay: Relay, names: Sequence[str], rules: RoundRules) -> Iterator[Fleet]:
    """The default runtime: the server's messages share the connections that carry the peers' calls."""
    grid = ChannelGrid(relay, names)
    yield Fleet(grid, grid.node_ids, rules, grid.wait)


def serve(
    hosting: Hosting,
    settings: RunSettings,
    journal: Journal,
    start: Checkpoint | ModelFile | None,
    runtime: Runtime = over_relay,
) -> None:
    """On an interrupt the clients are not dismissed: they wait for the server to resume."""
    resumed = start.progress if isinstance(start, Checkpoint) else None
    roster = Roster(hosting.clients, resumed.introduction if resumed else None)
    with ExitStack() as stack:
        relay = Relay(hosting.address, hosting.credentials(), roster.admit)
        stack.callback(relay.stop)
        if hosting.health:
            stack.callback(health_port(hosting.health, lambda: True).stop)
        host, _ = split_address(hosting.address)
        log.info("Listening on %s:%d%s.", host, relay.port, " without encryption" if hosting.insecure else "")
        over = resumed is not None and is_finished(resumed, settings)
        try:
            introduction = resumed.introduction if resumed and over else _gather(relay, roster, hosting.wait, settings)
            fleet = stack.enter_context((over_relay if over else runtime)(relay, introduction.clients, settings.round))
            fleet.excuse(set(introduction.clients) - relay.connected())
            Server(settings, introduction, journal, start).run(fleet)
        except Exception as error:
            status, why = (error.status, error) if isinstance(error, FedgraphError) else (1, type(error).__name__)
            relay.end(End(status=status, message=f"The server stopped the run: {why}"), 0, 0)
            raise
        patience = min(hosting.wait, _DISMISSAL_SECONDS) if over else 0
        relay.end(End(status=0, message="The run has finished."), len(introduction.clients), patience)


def _gather(relay: Relay, roster: Roster, wait: float, settings: RunSettings) -> Introduction:
    """Wait for every client. A resumed run goes on at the deadline if a quorum is there."""
    deadline = time.monotonic() + wait
    while True:
        expected = set(roster.introduction.clients) if roster.introduction else set()
        missing = expected - relay.connected()
        late = time.monotonic() >= deadline
        quorate = roster.settled and len(expected - missing) >= settings.round.needed(len(expected))
        if roster.introduction is not None and (not missing or (late and quorate)):
            roster.settled = True
            return roster.introduction
        if late:
            who = ", ".join(sorted(missing)) + " did not join" if missing else "No client joined"
            raise RunError(f"{who} within wait={wait:g} s. Try `fedgraph check` at each client.")
        relay.wait_for(max(len(expected), 1), min(0.5, max(0, deadline - time.monotonic())))

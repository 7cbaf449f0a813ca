"""The server's side: a SuperLink, started here or already running, as the runtime of `serve`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from fedgraph.errors import InputError
from fedgraph.federation.config import RoundConfig
from fedgraph.federation.flower.grid import ChannelGrid
from fedgraph.federation.flower.superlink import ApiError, Endpoint, await_program, link_run
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.host import HostConfig, Runtime
from fedgraph.federation.superlink import programs
from fedgraph.federation.superlink.channel import Link, NodeChannel
from fedgraph.federation.superlink.front import fleet_front
from fedgraph.federation.superlink.settings import LinkSettings, read_authority, read_secret
from fedgraph.transport.authority import Authority
from fedgraph.transport.credentials import AUTHORITY, CERTIFICATE, KEY, SERVER_NAME
from fedgraph.transport.relay import Relay
from fedgraph.transport.sockets import split_address

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 20


@contextmanager
def over_superlink(settings: LinkSettings, hosting: HostConfig) -> Iterator[Runtime]:
    """A SuperLink of our own starts at once, and comes up while the clients join."""
    credentials = hosting.credentials()
    assert credentials is not None
    with ExitStack() as stack:
        if settings.address is None:
            endpoint, ending = stack.enter_context(_own_link())
            assert endpoint.authority is not None
            host, _ = split_address(hosting.address)
            front = fleet_front(host, settings.port or 0, credentials, endpoint.address, endpoint.authority)
            port = stack.enter_context(front)
            log.info("Listening for SuperNodes on %s:%d.", host, port)
        else:
            authority = read_authority(settings.ca) or credentials.authority
            secret = read_secret(settings.secret, "superlink.secret")
            endpoint, ending = Endpoint("SuperLink", settings.address, authority, secret), lambda: None
            _, port = split_address(settings.address)
            try:
                await_program(endpoint, min(hosting.wait, _ANSWER_SECONDS))
            except ApiError as error:
                raise InputError(f"{error} Check superlink.address, superlink.ca and superlink.secret.") from None

        @contextmanager
        def runtime(relay: Relay, names: Sequence[str], rules: RoundConfig) -> Iterator[ClientManager]:
            await_program(endpoint, hosting.wait, ending)
            with link_run(endpoint) as run:
                log.info("The rounds travel over the SuperLink, as its run %d.", run.id)
                link = Link(run, port, ours=settings.address is None)
                with closing(NodeChannel(relay, names, link, hosting.wait, rules.timeout)) as channel:
                    channel.await_nodes()
                    grid = ChannelGrid(channel, names)
                    yield ClientManager(grid, grid.node_ids, rules, grid.wait)

        yield runtime


@contextmanager
def _own_link() -> Iterator[tuple[Endpoint, Callable[[], str | None]]]:
    """Its certificate is made for the occasion, as the server's need not name loopback."""
    with programs.private_folder() as folder:
        authority = Authority.open(folder, None, create=True)
        authority.issue(SERVER_NAME, 3650, [programs.LOOPBACK])
        own = authority.folder(SERVER_NAME)
        arguments = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
        arguments += [f"--ssl-ca-certfile={own / AUTHORITY}", f"--ssl-certfile={own / CERTIFICATE}"]
        with programs.running("flower-superlink", [*arguments, f"--ssl-keyfile={own / KEY}"], folder, {}) as link:
            yield Endpoint("SuperLink", link.address, (own / AUTHORITY).read_bytes(), link.secret), link.ending

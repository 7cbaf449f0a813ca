"""An HTTPS reverse proxy that SuperNodes dial. It passes the Fleet API to a SuperLink on loopback, and nothing else.

A SuperLink serves all its APIs on one port, and its Control API, which registers nodes and starts runs, asks for
no login. Open to the network, it would undo the authentication of nodes.
"""

import http.client
import logging
import re
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from fedgraph.errors import InputError
from fedgraph.transport import limits
from fedgraph.transport.credentials import CERTIFICATE, KEY, Credentials

log = logging.getLogger(__name__)

_FLEET_PATH = re.compile(r"/v1/fleet/[a-z-]+")
_BODY_BYTES = 16 << 20  # Flower sends large arrays in chunks of 5 MiB
_IDLE_SECONDS = 60
_OWN_HEADERS = ("connection", "content-length", "transfer-encoding", "host", "date", "server")


class _ProxyServer(ThreadingTCPServer):
    """Terminates TLS, with a thread for each connection up to a limit."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, credentials: Credentials, link: str, link_authority: bytes) -> None:
        self.link = link
        self.link_tls = ssl.create_default_context(cadata=link_authority.decode())
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(credentials.folder / CERTIFICATE, credentials.folder / KEY)
        self._slots = threading.Semaphore(limits.CONNECTIONS)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Forwarder)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Runs on the connection's own thread, so a slow handshake holds up nobody else."""
        if not self._slots.acquire(blocking=False):
            return
        try:
            request.settimeout(_IDLE_SECONDS)
            with self._tls.wrap_socket(request, server_side=True) as connection:
                super().finish_request(connection, client_address)
        except OSError as error:
            log.debug("The connection of %s ended: %s", client_address[0], error)
        finally:
            self._slots.release()


class _Forwarder(BaseHTTPRequestHandler):
    """Forwards a request to the SuperLink, if it is for the Fleet API and not too large."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _ProxyServer

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "")
        if not re.fullmatch(r"[0-9]{1,12}", length) or int(length) > _BODY_BYTES:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"State a length of at most {_BODY_BYTES} bytes")
            return
        body = self.rfile.read(int(length))
        if not _FLEET_PATH.fullmatch(self.path):
            self.send_error(HTTPStatus.FORBIDDEN, "This port serves only the Fleet API")
            return
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _OWN_HEADERS}
        link = http.client.HTTPSConnection(self.server.link, timeout=_IDLE_SECONDS, context=self.server.link_tls)
        try:
            with closing(link):
                link.request("POST", self.path, body, headers)
                response = link.getresponse()
                body = response.read()
        except (OSError, ValueError, http.client.HTTPException):
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "The SuperLink does not answer")
            return
        self.send_response(response.status)
        for name, value in response.getheaders():
            if name.lower() not in _OWN_HEADERS:
                self.send_header(name, value)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)


@contextmanager
def fleet_proxy(host: str, port: int, credentials: Credentials, link: str, link_authority: bytes) -> Iterator[int]:
    """Run the proxy within a `with` block, and yield its port.

    Args:
        host: The host to listen on.
        port: The port to listen on, or 0 for a free one.
        credentials: The server's credentials, whose certificate SuperNodes are shown.
        link: The SuperLink's HOST:PORT.
        link_authority: The certificate, as PEM, of the CA that signed the SuperLink's.
    """
    try:
        server = _ProxyServer(host, port, credentials, link, link_authority)
    except OSError as error:
        raise InputError(
            f"Cannot listen for SuperNodes on {host}:{port}: {error.strerror}. Change superlink.port or address."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()

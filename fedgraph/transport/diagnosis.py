"""Finding out why a connection failed. gRPC says only that it did, so this repeats its steps with plain sockets."""

import socket
import ssl
from contextlib import suppress
from typing import NamedTuple

from fedgraph.transport.credentials import CERTIFICATE, KEY, Credentials
from fedgraph.transport.sockets import Proxy, split_address

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


class Problem(NamedTuple):
    """The cause of a failed connection.

    Attributes:
        step: The step that failed, such as "Proxy" or "TLS".
        detail: What happened, and what the user can do.
        lasting: Whether it is permanent, so that trying again cannot help.
    """

    step: str
    detail: str
    lasting: bool = False

    def __str__(self) -> str:
        return f"{self.step} failed: {self.detail}"


class _StepError(Exception):
    """Carries a `Problem` up to `diagnose`."""

    def __init__(self, step: str, detail: str, lasting: bool = False) -> None:
        self.problem = Problem(step, detail, lasting)


def diagnose(address: str, credentials: Credentials | None, proxy: Proxy | None, seconds: float) -> Problem:
    """Connect to the server step by step, and return the first problem. Call it after a connection has failed.

    Args:
        address: The server's HOST:PORT.
        credentials: The client's credentials, or None without TLS.
        proxy: The proxy on the way, if any.
        seconds: The longest wait for each step.
    """
    try:
        with _open(address, proxy, seconds) as connection:
            if credentials is not None:
                _handshake(connection, address, credentials)
            elif not _answers(connection) and _speaks_tls(address, proxy, seconds):
                detail = f"the server at {address} wants a certificate. Give certs=, not insecure=true."
                return Problem("TLS", detail, lasting=True)
    except _StepError as failure:
        return failure.problem
    except OSError as error:
        return Problem("Connection", f"{address} accepted it and then did not answer ({error}).")
    return Problem("Connection", f"{address} accepted it, but no fedgraph server answered.")


def _open(address: str, proxy: Proxy | None, seconds: float) -> socket.socket:
    """A TCP connection to `address`, through the proxy if there is one."""
    first = proxy.address if proxy else address
    host, port = split_address(first)
    try:
        connection = socket.create_connection((host, port), seconds)
    except (socket.gaierror, UnicodeError):
        step = "Proxy" if proxy else "Name look-up"
        raise _StepError(step, f"the host name {host} is unknown. Check it and DNS.") from None
    except OSError as error:
        step = "Proxy" if proxy else "Connection"
        raise _StepError(step, f"nothing answers at {first} ({error.strerror or error}).") from None
    if proxy:
        try:
            _tunnel(connection, address, proxy)
        except BaseException:
            connection.close()
            raise
    return connection


def _tunnel(connection: socket.socket, address: str, proxy: Proxy) -> None:
    """Ask the proxy for a tunnel, with HTTP CONNECT."""
    login = f"Proxy-Authorization: {proxy.authorization}\r\n" if proxy.authorization else ""
    head = b""
    with suppress(OSError):
        connection.sendall(f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n{login}\r\n".encode())
        while not head.endswith(b"\r\n\r\n") and len(head) < 1 << 14 and (byte := connection.recv(1)):
            head += byte
    status = head.split(b"\r\n")[0].decode("latin-1").partition(" ")[2][:100]
    if status.startswith(("401", "407")):
        raise _StepError("Proxy", f"{proxy.address} wants another user name or password ({status}).", lasting=True)
    if not status.startswith("2"):
        detail = f"{proxy.address} did not open a tunnel to {address} ({status or 'no answer'})."
        raise _StepError("Proxy", detail, lasting=status.startswith("403"))


def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    return context


def _handshake(connection: socket.socket, address: str, credentials: Credentials) -> None:
    context = _context()
    context.load_verify_locations(cadata=credentials.authority.decode())
    context.load_cert_chain(credentials.folder / CERTIFICATE, credentials.folder / KEY)
    host, _ = split_address(address)
    try:
        with context.wrap_socket(connection, server_hostname=host) as secured:
            # Under TLS 1.3 the server judges our certificate only after the handshake.
            if not _answers(secured):
                raise _StepError("Certificate check", "the server hung up on this certificate; its CA may not know it.")
    except ssl.SSLCertVerificationError as error:
        remedy = (
            f"Dial a name that it holds, or renew it with hosts=[{host}]."
            if "mismatch" in error.verify_message
            else f"It must be in date and signed by the CA in {credentials.folder}; is that of another federation?"
        )
        detail = f"the server's certificate is unknown or invalid here ({error.verify_message}). {remedy}"
        raise _StepError("Certificate check", detail, lasting=True) from None
    except ssl.SSLError as error:
        if "ALERT" in (error.reason or ""):
            detail = f"the server refused this certificate ({error.reason})."
            raise _StepError("Certificate check", detail, lasting=True) from None
        if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            detail = f"{address} does not speak it. Was the server started with insecure=true?"
            raise _StepError("TLS", detail, lasting=True) from None
        raise


def _answers(connection: socket.socket) -> bool:
    """Whether an HTTP/2 server sends its settings."""
    try:
        with suppress(ConnectionError, ssl.SSLEOFError):
            connection.sendall(_HTTP2_PREFACE)
        return connection.recv(9)[3:4] == b"\x04"
    except (ConnectionError, ssl.SSLEOFError):
        return False


def _speaks_tls(address: str, proxy: Proxy | None, seconds: float) -> bool:
    """Whether the server uses TLS. A context that trusts nobody gets as far as rejecting its certificate."""
    try:
        with _open(address, proxy, seconds) as connection:
            _context().wrap_socket(connection, server_hostname=split_address(address)[0]).close()
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return False

"""The settings that choose the runtime, and that say where Flower's programs are if they already run."""

from pathlib import Path
from typing import Annotated, Literal

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.settings import Count, Settings
from fedgraph.transport.credentials import read_pem
from fedgraph.transport.sockets import split_address


class LinkSettings(Settings):
    """The server's `superlink` settings.

    Attributes:
        port: The port that SuperNodes dial, if the server starts the SuperLink. None picks a free one.
        address: The HOST:PORT of a running SuperLink. None starts one.
        ca: That SuperLink's CA file. None is the federation's.
        secret: That SuperLink's `--superexec-auth-secret-file`.
    """

    port: Annotated[int, Field(ge=1, le=65535)] | None
    address: str | None
    ca: str | None
    secret: str | None


class NodeSettings(Settings):
    """A client's `supernode` settings.

    Attributes:
        superlink: The SuperLink's HOST:PORT. None is the server's host, with the port that the server announces.
        ca: The SuperLink's CA file. None is the federation's.
        address: The HOST:PORT of a running SuperNode's Runtime API. None starts a SuperNode.
        id: That SuperNode's id.
        secret: That SuperNode's `--superexec-auth-secret-file`.
    """

    superlink: str | None
    ca: str | None
    address: str | None
    id: Count | None
    secret: str | None


class _RuntimeConfig(Settings):
    """What the server and the clients have in common: `runtime` carries the rounds, and `insecure` turns TLS off."""

    runtime: Literal["grpc", "superlink"]
    insecure: bool

    def _check(self, group: str, settings: LinkSettings | NodeSettings, only_if_running: set[str]) -> None:
        """Refuse settings of `group` that would have no effect. `only_if_running` are those that need an `address`."""
        if self.runtime == "superlink" and self.insecure:
            raise InputError(
                "runtime=superlink cannot run with insecure=true, as Flower authenticates nodes only over TLS. "
                "Give certs=DIR (`fedgraph certs` makes them)."
            )
        for key in (key for key, value in settings.plain().items() if value is not None):
            if self.runtime != "superlink":
                raise InputError(f"{group}.{key} needs runtime=superlink. Add that, or leave it out.")
            if settings.address is None and key in only_if_running:
                raise InputError(f"{group}.{key} describes a program that already runs. Give {group}.address too.")
            if settings.address is not None and key not in {"address", *only_if_running}:
                raise InputError(f"{group}.{key} has no effect on the program at {group}.address. Leave one out.")
        if settings.address is not None:
            split_address(settings.address, f"{group}.address")


class ServerRuntime(_RuntimeConfig):
    """The server's choice of runtime.

    Attributes:
        superlink: The SuperLink to use under `runtime=superlink`.
    """

    superlink: LinkSettings

    def __post_init__(self) -> None:
        self._check("superlink", self.superlink, {"ca", "secret"})


class ClientRuntime(_RuntimeConfig):
    """A client's choice of runtime.

    Attributes:
        supernode: The SuperNode to use under `runtime=superlink`.
    """

    supernode: NodeSettings

    def __post_init__(self) -> None:
        self._check("supernode", self.supernode, {"id", "secret"})
        if self.supernode.address is not None and self.supernode.id is None:
            raise InputError("supernode.address needs supernode.id too. `flwr supernode list` shows it.")
        if self.supernode.superlink is not None:
            split_address(self.supernode.superlink, "supernode.superlink")


def read_secret(path: str | None, setting: str) -> bytes | None:
    """Read the SuperExec secret in the file `path`, if one is given. An `InputError` names `setting`."""
    if path is None:
        return None
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {setting}={path}: {error.strerror}. Give the file of --superexec-auth-secret-file."
        ) from None


def read_authority(path: str | None) -> bytes | None:
    """Read the CA certificates in the file `path` as PEM, if one is given."""
    if path is None:
        return None
    certificates = read_pem(Path(path).expanduser(), x509.load_pem_x509_certificates)
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)

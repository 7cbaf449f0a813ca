"""Which runtime carries the rounds, and where Flower's programs are if they already run."""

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
    port: Annotated[int, Field(ge=1, le=65535)] | None
    address: str | None
    ca: str | None
    secret: str | None


class NodeSettings(Settings):
    superlink: str | None
    ca: str | None
    address: str | None
    id: Count | None
    secret: str | None


class _Choice(Settings):
    runtime: Literal["grpc", "superlink"]
    insecure: bool

    def _check(self, group: str, settings: LinkSettings | NodeSettings, only_if_running: set[str]) -> None:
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


class ServerRuntime(_Choice):
    superlink: LinkSettings

    def __post_init__(self) -> None:
        self._check("superlink", self.superlink, {"ca", "secret"})


class ClientRuntime(_Choice):
    supernode: NodeSettings

    def __post_init__(self) -> None:
        self._check("supernode", self.supernode, {"id", "secret"})
        if self.supernode.address is not None and self.supernode.id is None:
            raise InputError("supernode.address needs supernode.id too. `flwr supernode list` shows it.")
        if self.supernode.superlink is not None:
            split_address(self.supernode.superlink, "supernode.superlink")


def read_secret(path: str | None, setting: str) -> bytes | None:
    if path is None:
        return None
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {setting}={path}: {error.strerror}. Give the file of --superexec-auth-secret-file."
        ) from None


def read_authority(path: str | None) -> bytes | None:
    if path is None:
        return None
    certificates = read_pem(Path(path).expanduser(), x509.load_pem_x509_certificates)
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)

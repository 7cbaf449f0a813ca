"""One party's certificate folder: `ca.pem`, `cert.pem`, `key.pem`, and `crl.pem` once any is revoked."""

import hashlib
import logging
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization

from fedgraph.errors import InputError
from fedgraph.files import folder_name

log = logging.getLogger(__name__)

AUTHORITY, CERTIFICATE, KEY, REVOKED = "ca.pem", "cert.pem", "key.pem", "crl.pem"
SERVER_NAME = "server"
_WARN_DAYS = 14


def common_name(subject: x509.Name) -> str:
    names = subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if names else ""


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def client_host(name: str) -> str:
    """The DNS name in a client's certificate. It is never looked up, and can never be the server's."""
    plain = re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?", name)
    return f"{name if plain else hashlib.sha256(name.encode()).hexdigest()[:40]}.client.fedgraph.invalid"


def caller_certificate(context: Any) -> x509.Certificate | None:
    """The certificate that a gRPC caller showed in the handshake."""
    shown = context.auth_context().get("x509_pem_cert")
    return x509.load_pem_x509_certificate(shown[0]) if shown else None


def issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def lapse(certificate: x509.Certificate) -> str | None:
    """Why the certificate is not valid today, if it is not."""
    now = datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
    if now < certificate.not_valid_before_utc:
        return f"is not valid before {certificate.not_valid_before_utc:%Y-%m-%d %H:%M} UTC (check the clock)"
    return None


def read_pem(path: Path, load: Any) -> Any:
    try:
        return load(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. `fedgraph certs` writes a certificate folder."
        ) from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not the unencrypted PEM file that it should be: {error}") from None


def read_key(path: Path) -> Any:
    return read_pem(path, lambda pem: serialization.load_pem_private_key(pem, None))


@dataclass(frozen=True)
class Credentials:
    folder: Path
    name: str
    authority: bytes
    chain: bytes
    key: bytes

    @classmethod
    def load(cls, folder: Path, name: str) -> Self:
        """Read `folder`, or its subfolder for `name`. gRPC reports no cause, so what can be is checked here."""
        if not (folder / CERTIFICATE).exists() and (folder / folder_name(name)).is_dir():
            folder /= folder_name(name)
        path = folder / CERTIFICATE
        chain = read_pem(path, x509.load_pem_x509_certificates)
        authorities = read_pem(folder / AUTHORITY, x509.load_pem_x509_certificates)
        if read_key(folder / KEY).public_key() != chain[0].public_key():
            raise InputError(f"The certificate {path} does not belong to the key beside it.")
        issuers = [authority for authority in authorities if issued_by(chain[-1], authority)]
        if not issuers:
            raise InputError(f"The certificate {path} is unknown to this federation: {AUTHORITY} did not sign it.")
        if why := lapse(chain[0]):
            raise InputError(f"The certificate {path} {why}. Renew it with `fedgraph certs action=renew`.")
        if why := next(filter(None, map(lapse, [*chain[1:], issuers[0]])), None):
            raise InputError(f"The certificate of the CA in {folder} {why}. The federation needs a new CA.")
        if (days := (chain[0].not_valid_after_utc - datetime.now(UTC)).days) < _WARN_DAYS:
            log.warning("The certificate %s expires in %d days.", path, days)
        authority, pem, key = ((folder / file).read_bytes() for file in (AUTHORITY, CERTIFICATE, KEY))
        return cls(folder, common_name(chain[0].subject), authority, pem, key)

    def revoked(self) -> set[int]:
        """The serial numbers on the revocation list, read anew."""
        path = self.folder / REVOKED
        if not path.exists():
            return set()
        revoked = read_pem(path, x509.load_pem_x509_crl)
        signers: list[Any] = x509.load_pem_x509_certificates(self.authority + self.chain)
        if not any(revoked.is_signature_valid(signer.public_key()) for signer in signers):
            raise InputError(f"The revocation list {path} was not signed by this federation's CA.")
        return {entry.serial_number for entry in revoked}


def credentials_for(certs: str | None, insecure: bool, name: str) -> Credentials | None:
    if insecure and certs:
        raise InputError("Give certs= or insecure=true, not both.")
    if not insecure and not certs:
        raise InputError(
            "Connections use mutual TLS. Give certs=DIR (`fedgraph certs` makes them), "
            "or insecure=true for a trial without encryption."
        )
    return Credentials.load(Path(certs), name) if certs else None

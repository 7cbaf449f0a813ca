"""A federation's certificate authority: issue, sign requests, renew and revoke."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedgraph.errors import InputError
from fedgraph.files import folder_name, make_folder, write_file
from fedgraph.transport.credentials import (
    AUTHORITY,
    CERTIFICATE,
    KEY,
    REVOKED,
    SERVER_NAME,
    client_host,
    common_name,
    issued_by,
    read_key,
    read_pem,
)

REQUEST = "request.pem"
_HOME = "ca"
_CA_DAYS = 3650
_CLOCK_SKEW = timedelta(minutes=10)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def check_client_name(name: str) -> None:
    if name.lower() in (SERVER_NAME, _HOME) or not 0 < len(name.encode()) <= 64:
        raise InputError(f"{name!r} cannot name a client: use 1 to 64 bytes, other than 'server' and 'ca'.")


def _key_in(folder: Path) -> Any:
    """The folder's private key, made if there is none."""
    if not (folder / KEY).exists():
        make_folder(folder)
        key = ec.generate_private_key(ec.SECP256R1())
        write_file(folder / KEY, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), mode=0o600)
    return read_key(folder / KEY)


def _certificate(name: str, public_key: Any, issuer: x509.Name, days: float, is_ca: bool) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False)
    return (
        x509.CertificateBuilder(issuer, _subject(name), public_key, x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
    )


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host.isascii() or not host or set(host) & set(":/ "):
            raise InputError(f"hosts holds {host!r}. Give host names or IP addresses, without a port.") from None
        return x509.DNSName(host)


def make_request(name: str, folder: Path) -> Path:
    """At a client: make a key that stays in `folder`, and a request to send to the CA's holder."""
    check_client_name(name)
    request = x509.CertificateSigningRequestBuilder(_subject(name)).sign(_key_in(folder), hashes.SHA256())
    write_file(folder / REQUEST, request.public_bytes(Encoding.PEM))
    return folder / REQUEST


@dataclass(frozen=True)
class Authority:
    """`root` holds a folder for each party, and `ca/` with every certificate issued and those revoked."""

    root: Path
    chain: list[x509.Certificate]
    key: Any

    @classmethod
    def open(cls, root: Path, existing: tuple[Path, Path] | None, create: bool) -> Self:
        """Use `existing` (certificate and key) if given, else the CA in `root`. An existing key is not copied."""
        home = root / _HOME
        if existing is None and not (home / AUTHORITY).exists():
            if not create:
                raise InputError(f"{root} holds no CA. Set out to the folder that `fedgraph certs` first wrote.")
            key, name = _key_in(home), "fedgraph federation CA"
            own = _certificate(name, key.public_key(), _subject(name), _CA_DAYS, True).sign(key, hashes.SHA256())
            write_file(home / AUTHORITY, own.public_bytes(Encoding.PEM))
        if existing is None and not (home / KEY).exists():
            raise InputError(f"The key of the CA is not in {home}. Give ca.cert= and ca.key=.")
        certificate_path, key_path = existing or (home / AUTHORITY, home / KEY)
        authority = cls(root, read_pem(certificate_path, x509.load_pem_x509_certificates), read_key(key_path))
        signer = authority.chain[0]
        if authority.key.public_key() != signer.public_key():
            raise InputError(f"{key_path} is not the key of {certificate_path}.")
        if not isinstance(authority.key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise InputError(f"{key_path} must be an RSA or elliptic-curve (P-256, P-384) key.")
        if not any(isinstance(e.value, x509.BasicConstraints) and e.value.ca for e in signer.extensions):
            raise InputError(f"{certificate_path} is not the certificate of a CA.")
        if not (home / AUTHORITY).exists():
            make_folder(home)
            write_file(home / AUTHORITY, authority._trusted())
        elif read_pem(home / AUTHORITY, x509.load_pem_x509_certificate) != signer:
            raise InputError(f"{root} belongs to another CA. Choose another out=.")
        return authority

    def folder(self, name: str) -> Path:
        return self.root / folder_name(name)

    def issue(self, name: str, days: float, hosts: Sequence[str] = ()) -> bool:
        """Make a key and a certificate for `name`. False, and no change, if it has one in force."""
        if held := self._in_force(name):
            if hosts and set(map(_host_name, hosts)) != set(_alternative_names(held[-1])):
                raise InputError("The server has a certificate for other hosts. Change them with action=renew.")
            return False
        names = [_host_name(host) for host in hosts] or [x509.DNSName(client_host(name))]
        if self._issued(name):
            (self.folder(name) / KEY).unlink(missing_ok=True)  # it was revoked, so the key may be known
        self._certify(name, _key_in(self.folder(name)).public_key(), names, days)
        return True

    def sign(self, path: Path, name: str, days: float) -> None:
        """Certify the key in a request, if it asks for the name that the CA's holder expects."""
        request = read_pem(path, x509.load_pem_x509_csr)
        if not request.is_signature_valid:
            raise InputError(f"The signature of the request {path} is wrong.")
        if common_name(request.subject) != name:
            raise InputError(f"The request {path} is for {common_name(request.subject)!r}, not for {name!r}.")
        in_force = self._in_force(name)
        for earlier in self._issued(name):
            if earlier in in_force and earlier.public_key() != request.public_key():
                raise InputError(f"{name} has a certificate for another key. Revoke it first (action=revoke).")
            if earlier not in in_force and earlier.public_key() == request.public_key():
                raise InputError(f"The key in {path} was revoked. Make a request with a new key.")
        self._certify(name, request.public_key(), [x509.DNSName(client_host(name))], days)

    def renew(self, name: str, days: float, hosts: Sequence[str] = ()) -> None:
        """A new certificate for the same key, which need not be here."""
        if not (held := self._in_force(name)):
            raise InputError(f"{name} has no certificate to renew: none was issued, or it was revoked.")
        names = [_host_name(host) for host in hosts] or _alternative_names(held[-1])
        self._certify(name, held[-1].public_key(), names, days)

    def revoke(self, name: str) -> None:
        """Put every certificate of `name` on the list, here and in the parties' folders."""
        if not (issued := self._issued(name)):
            raise InputError(f"No certificate was issued to {name} from {self.root}.")
        now = datetime.now(UTC)
        dates = {certificate.serial_number: now for certificate in issued} | self._revoked()
        entries = [x509.RevokedCertificateBuilder(serial, date).build() for serial, date in dates.items()]
        builder = x509.CertificateRevocationListBuilder(self.chain[0].subject, revoked_certificates=entries)
        signed = builder.last_update(now).next_update(now + timedelta(_CA_DAYS)).sign(self.key, hashes.SHA256())
        write_file(self.root / _HOME / REVOKED, signed.public_bytes(Encoding.PEM))
        self._publish_revoked()

    def _certify(self, name: str, public_key: Any, names: list[x509.GeneralName], days: float) -> None:
        purposes = [x509.ExtendedKeyUsageOID.SERVER_AUTH, x509.ExtendedKeyUsageOID.CLIENT_AUTH]
        certificate = (
            _certificate(name, public_key, self.chain[0].subject, days, False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(self._key_identifier(), critical=False)
            .sign(self.key, hashes.SHA256())
        )
        pem, records = certificate.public_bytes(Encoding.PEM), self.root / _HOME / "issued"
        make_folder(records)
        make_folder(self.folder(name))
        # The record comes first: a certificate without one could not be revoked.
        write_file(records / f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}.pem", pem)
        write_file(self.folder(name) / AUTHORITY, self._trusted())
        write_file(self.folder(name) / CERTIFICATE, pem)
        self._publish_revoked()

    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        for extension in self.chain[0].extensions:
            if isinstance(extension.value, x509.SubjectKeyIdentifier):
                return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(extension.value)
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())

    def _trusted(self) -> bytes:
        return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in self.chain)

    def _publish_revoked(self) -> None:
        """To every party's folder that is here: clients check their peers against their own copy."""
        if (source := self.root / _HOME / REVOKED).exists():
            for certificate in self.root.glob(f"*/{CERTIFICATE}"):
                write_file(certificate.with_name(REVOKED), source.read_bytes())

    def _revoked(self) -> dict[int, datetime]:
        path = self.root / _HOME / REVOKED
        entries = read_pem(path, x509.load_pem_x509_crl) if path.exists() else []
        return {entry.serial_number: entry.revocation_date_utc for entry in entries}

    def _issued(self, name: str) -> list[x509.Certificate]:
        """Oldest first."""
        paths = sorted((self.root / _HOME / "issued").glob("*.pem"))
        found = (read_pem(path, x509.load_pem_x509_certificate) for path in paths)
        return [one for one in found if common_name(one.subject) == name and issued_by(one, self.chain[0])]

    def _in_force(self, name: str) -> list[x509.Certificate]:
        revoked = self._revoked()
        return [certificate for certificate in self._issued(name) if certificate.serial_number not in revoked]


def _alternative_names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    return list(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)

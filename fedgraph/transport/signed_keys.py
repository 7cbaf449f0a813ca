"""A client's key for end-to-end encryption, signed with the key of its certificate."""

import logging
import time
from typing import Annotated, Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.x509 import verification
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.settings import Settings
from fedgraph.transport.credentials import SERVER_NAME, Credentials, common_name, lapse
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)

_CONTEXT = b"fedgraph peer key 1\0"
_REVIEW_SECONDS = 1


class SignedKey(Settings):
    """`key` is an X25519 public key and `signature` covers it and the name, both in hex. `chain` is PEM.

    Under insecure=true the last two are empty.
    """

    key: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    chain: Annotated[str, Field(max_length=1 << 16)]
    signature: Annotated[str, Field(pattern="^([0-9a-f]{2})*$", max_length=1 << 12)]


def _scheme(key: Any) -> tuple[Any, ...]:
    if isinstance(key, rsa.RSAPrivateKey | rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH), hashes.SHA256()
    if isinstance(key, ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey):
        return (ec.ECDSA(hashes.SHA256()),)
    raise InputError("A client's certificate needs an RSA or elliptic-curve (P-256, P-384) key.")


def sign_key(name: str, public: bytes, credentials: Credentials | None) -> SignedKey:
    if credentials is None:
        return SignedKey(key=public.hex(), chain="", signature="")
    key: Any = serialization.load_pem_private_key(credentials.key, None)
    signature = key.sign(_CONTEXT + public + name.encode(), *_scheme(key))
    # Only the certificates: a file from other tools may hold the private key too.
    chain = [one.public_bytes(serialization.Encoding.PEM) for one in x509.load_pem_x509_certificates(credentials.chain)]
    return SignedKey(key=public.hex(), chain=b"".join(chain).decode(), signature=signature.hex())


class KeyVerifier:
    """Checks cards against this client's own `ca.pem` and `crl.pem`, so the server need not be believed."""

    def __init__(self, credentials: Credentials, server_host: str) -> None:
        self._credentials, self._reserved = credentials, {SERVER_NAME, server_host}
        self._store = verification.Store(x509.load_pem_x509_certificates(credentials.authority))
        self._genuine: dict[tuple[str, SignedKey], list[x509.Certificate]] = {}
        self._in_force: set[tuple[str, SignedKey]] = set()
        self._revoked, self._reviewed = credentials.revoked(), time.monotonic()
        self._problem: str | None = None

    def check(self, name: str, card: SignedKey) -> None:
        """Raises `WireError` with the reason why this is not the key of the client `name`."""
        if time.monotonic() > self._reviewed + _REVIEW_SECONDS:
            self._review()
        if (name, card) in self._in_force:
            return
        if (name, card) not in self._genuine:
            self._genuine[name, card] = self._verify(name, card)
        for certificate in self._genuine[name, card]:
            if why := "was revoked" if certificate.serial_number in self._revoked else lapse(certificate):
                raise WireError(f"the certificate of {common_name(certificate.subject)} {why}")
        self._in_force.add((name, card))

    def _review(self) -> None:
        self._reviewed = time.monotonic()
        self._in_force.clear()
        try:
            self._revoked |= self._credentials.revoked()
        except InputError as error:
            if str(error) != self._problem:
                log.warning("%s The previous list stays in force.", error)
            self._problem = str(error)

    def _verify(self, name: str, card: SignedKey) -> list[x509.Certificate]:
        # TLS has checked what the certificates are for. An issuer must still be a CA, which the verifier checks.
        anything = verification.ExtensionPolicy.permit_all()
        issuer = anything.require_present(x509.BasicConstraints, verification.Criticality.AGNOSTIC, None)
        policy = (
            verification.PolicyBuilder().store(self._store).extension_policies(ca_policy=issuer, ee_policy=anything)
        )
        try:
            leaf, *others = x509.load_pem_x509_certificates(card.chain.encode())
            chain = policy.build_client_verifier().verify(leaf, others).chain
            if common_name(leaf.subject) != name or name in self._reserved:
                raise WireError(f"its key comes with the certificate of {common_name(leaf.subject)}, not a client's")
            key: Any = leaf.public_key()
            key.verify(bytes.fromhex(card.signature), _CONTEXT + bytes.fromhex(card.key) + name.encode(), *_scheme(key))
        except WireError:
            raise
        except (InvalidSignature, InputError, UnsupportedAlgorithm):
            raise WireError("its key is not signed by its certificate") from None
        except (ValueError, x509.InvalidVersion, verification.VerificationError) as error:
            raise WireError(f"its key comes with no valid certificate of this federation ({error!s:.200})") from None
        return chain

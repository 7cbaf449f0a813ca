import logging
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedgraph.config.compose import Job
from fedgraph.errors import InputError
from fedgraph.settings import Settings, pick
from fedgraph.transport.authority import Authority, check_client_name, make_request
from fedgraph.transport.credentials import AUTHORITY, CERTIFICATE, REVOKED, SERVER_NAME

log = logging.getLogger(__name__)

# The settings that each action reads, beside names and out.
_READS = {
    "issue": {"hosts", "days", "ca"},
    "request": set(),
    "sign": {"request", "days", "ca"},
    "renew": {"hosts", "days", "ca"},
    "revoke": {"ca"},
}


class _ExistingCa(Settings):
    cert: str | None
    key: str | None


class _Certs(Settings):
    action: Literal["issue", "request", "sign", "renew", "revoke"]
    names: tuple[str, ...]
    hosts: tuple[str, ...]
    request: str | None
    days: Annotated[float, Field(gt=0, le=36500)]
    ca: _ExistingCa
    out: str


def _check(settings: _Certs, job: Job) -> None:
    action = settings.action
    if unread := [key for key in ("hosts", "request", "days", "ca") if job.mentions(key) and key not in _READS[action]]:
        raise InputError(f"action={action} does not use {unread[0]}. Leave it out.")
    if action in ("request", "sign") and len(settings.names) != 1:
        raise InputError(f"action={action} needs the one client's name: names=[NAME].")
    if action == "sign" and not settings.request:
        raise InputError("action=sign needs request=FILE.")
    if not settings.names and not settings.hosts:
        raise InputError("Give names=[...] for clients, hosts=[...] for the server, or both.")
    if bool(settings.ca.cert) != bool(settings.ca.key):
        raise InputError("An existing CA needs both ca.cert= and ca.key=.")
    for name in settings.names:
        if not (action == "renew" and name == SERVER_NAME):
            check_client_name(name)


def run(job: Job) -> None:
    settings = pick(_Certs, job.config)
    _check(settings, job)
    out, action = Path(settings.out).expanduser(), settings.action
    if action == "request":
        log.info("Send %s to the holder of the CA. The key beside it stays here.", make_request(settings.names[0], out))
        return
    existing = (Path(settings.ca.cert), Path(settings.ca.key)) if settings.ca.cert and settings.ca.key else None
    authority = Authority.open(out, existing, create=action == "issue")
    for name in dict.fromkeys([*([SERVER_NAME] if settings.hosts else []), *settings.names]):
        folder, hosts = authority.folder(name), settings.hosts if name == SERVER_NAME else ()
        if action == "issue":
            made = authority.issue(name, settings.days, hosts)
            log.info("%s: %s", folder, "issued." if made else "already issued, and left as it is.")
        elif action == "sign":
            authority.sign(Path(str(settings.request)), name, settings.days)
            log.info("Send %s and %s in %s back to %s.", CERTIFICATE, AUTHORITY, folder, name)
        elif action == "renew":
            authority.renew(name, settings.days, hosts)
            log.info("Give %s to %s, which takes it up when it next starts.", folder / CERTIFICATE, name)
        else:
            authority.revoke(name)
            log.info(
                "Revoked %s. The server and the other clients need %s in their folders.", name, out / "ca" / REVOKED
            )

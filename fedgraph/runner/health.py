"""`fedgraph health`: the health check that containers run, which must start without torch."""

from pathlib import Path

from fedgraph.config.compose import Job
from fedgraph.errors import RunError
from fedgraph.settings import Seconds, Settings, pick
from fedgraph.transport.credentials import SERVER_NAME, Credentials
from fedgraph.transport.health import is_healthy


class _Probe(Settings):
    """The settings of `fedgraph health`, which conf/health.yaml describes."""

    address: str
    certs: str | None
    wait: Seconds


def check_health(job: Job) -> None:
    """Say that the server or client that `job` names is serving, or raise `RunError` if it is not within `wait`."""
    config = pick(_Probe, job.config)
    credentials = Credentials.load(Path(config.certs), SERVER_NAME) if config.certs else None
    if not is_healthy(config.address, credentials, config.wait):
        raise RunError(f"{config.address} is not serving.")
    print(f"{config.address} is serving.")

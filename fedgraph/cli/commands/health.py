from pathlib import Path

from fedgraph.config.compose import Job
from fedgraph.errors import RunError
from fedgraph.settings import Seconds, Settings, pick
from fedgraph.transport.credentials import SERVER_NAME, Credentials
from fedgraph.transport.health import is_healthy


class _Probe(Settings):
    address: str
    certs: str | None
    wait: Seconds


def run(job: Job) -> None:
    probe = pick(_Probe, job.config)
    credentials = Credentials.load(Path(probe.certs), SERVER_NAME) if probe.certs else None
    if not is_healthy(probe.address, credentials, probe.wait):
        raise RunError(f"{probe.address} is not serving.")
    print(f"{probe.address} is serving.")

"""A second `up` of a finished run: its server must outlast the slowest client's start."""

import time

import pytest

from tests.docker.services import resolve
from tests.processes import REPOSITORY


@pytest.mark.slow
def test_a_finished_server_waits_for_a_slow_client_and_no_longer(command, processes):
    words = resolve(REPOSITORY / "docker/compose.yaml")["server"]["command"]
    (linger,) = [word for word in words if word.startswith("linger=")]
    command("partition", "data.nodes=100", "clients=1", "out=parts")
    settings = ("insecure=true", "out=run", "resume=true", "rounds=1", linger)
    joining = ("parts/client-0", "insecure=true", "allow=features")
    for process in (processes.server(*settings), processes.client(*joining)):
        process.exits(0)

    server = processes.server(*settings, "wait=0.1")  # without linger, it would be gone after that
    server.says("Listening on")
    time.sleep(2)
    assert "The run has finished" in processes.client(*joining, "wait=20").exits(0)
    server.exits(0, seconds=60)

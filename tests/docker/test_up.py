"""The commands of the Compose files, run as processes against the built wheel."""

import os
import shutil
import sys

import pytest

from tests.docker.services import ComposeProject, resolve
from tests.processes import REPOSITORY, lines_of, summary_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8, and GNU chown")

OWNER = {"FEDGRAPH_UID": os.getuid(), "FEDGRAPH_GID": os.getgid()}


@pytest.fixture
def project(wheel, processes, tmp_path):
    shutil.copytree(REPOSITORY / "docker", tmp_path / "docker", ignore=shutil.ignore_patterns("runs"))
    return ComposeProject(wheel, processes)


@pytest.mark.slow
def test_a_lone_server_and_a_lone_client_and_a_second_up(project, command, tmp_path):
    """It comes first, so that one client compiles the wheel's kernels and not three at once."""
    command("partition", "data.nodes=200", "clients=1", "out=parts")
    command("certs", "names=[client-0]", f"hosts=[{project.host('server')}]")
    server = {"FEDGRAPH_CERTS": tmp_path / "certs/server", "FEDGRAPH_ARGS": "rounds=1"}
    client = {"FEDGRAPH_CERTS": tmp_path / "certs/client-0", "FEDGRAPH_PARTITION": tmp_path / "parts/client-0"}
    client |= {"FEDGRAPH_SERVER": "server:9090", "FEDGRAPH_ALLOW": "features"}
    services = resolve(tmp_path / "docker/server.yaml", **OWNER, **server)
    services |= {"client": resolve(tmp_path / "docker/client.yaml", **OWNER, **client)["client"]}
    project.up(services)
    lines = lines_of(tmp_path / "docker/runs/run")
    assert len(lines) == 1
    assert "The run has finished" in project.up(services)["client"]
    assert lines_of(tmp_path / "docker/runs/run") == lines


@pytest.mark.slow
def test_up_trains_and_leaves_the_run_on_the_host(project, tmp_path):
    overrides = {"FEDGRAPH_ARGS": "rounds=2 model.hidden=8", "FEDGRAPH_PARTITION_ARGS": "data.nodes=300"}
    project.up(resolve(tmp_path / "docker/compose.yaml", **OWNER, **overrides))
    run = tmp_path / "docker/runs/demo"
    assert [line["round"] for line in lines_of(run)] == [1, 2]
    summary = summary_of(run)
    assert list(summary["clients"]) == ["client-0", "client-1", "client-2"]
    assert summary["graph"]["nodes"] == 300
    assert summary["bytes"]["exchange"] > 0
    assert (tmp_path / "volumes/state-client-0/predictions.csv").is_file()


@pytest.mark.slow
def test_the_superlink_profile_of_a_written_file(project, command, tmp_path):
    command("partition", "data.nodes=200", "clients=1", "out=parts")
    command("compose", "parts=parts")
    services = resolve(tmp_path / "compose.yaml", "superlink", FEDGRAPH_ARGS="rounds=1", **OWNER)
    assert set(services) == {"prepare", "certs", "superlink", "superlink-client-0"}
    assert "client-0 is SuperNode" in project.up(services)["superlink"]
    assert summary_of(tmp_path / "runs/run-superlink")["rounds"] == 1

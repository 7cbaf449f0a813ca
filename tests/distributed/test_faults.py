"""Workers that die or raise, and runs that several workers cannot take."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.distributed.support import CLIENT, PLUGIN, assert_as_one_worker, launch
from tests.processes import eventually
from tests.standing.parties import Consortium

SETTINGS = ("rounds=3", "trainer.batch_size=32", "trainer.fanout=3", "model.hidden=16")


@pytest.mark.slow
def test_a_killed_worker_ends_its_client_which_then_resumes(command, processes, two_parts):
    Path("hold").touch()
    client = processes.client(two_parts / "client-0", *CLIENT, "workers=2")
    other = processes.client(two_parts / "client-1", *CLIENT)
    server = processes.server("insecure=true", "clients=2", PLUGIN, "out=deployed", "hooks=[hold]", *SETTINGS)
    eventually(lambda: len(list(Path().glob("held-*"))) == 2, explain=lambda: client.output)
    (worker,) = psutil.Process(client.popen.pid).children()
    assert any(str(two_parts / "client-0") in mapping.path for mapping in worker.memory_maps())
    assert {one.laddr.ip for one in worker.net_connections()} == {"127.0.0.1"}
    worker.kill()
    output = client.exits(1)
    assert "Error: Worker 1 of this client has died" in output and "Traceback" not in output

    # Now the leader dies. Its follower must not outlive it.
    leader, follower = launch(lambda: processes.client(two_parts / "client-0", *CLIENT), 2)
    eventually(Path(f"held-{leader.popen.pid}").exists, explain=lambda: leader.output)
    os.kill(leader.popen.pid, signal.SIGKILL)
    assert "another worker of its client" in follower.exits(1)

    Path("hold").unlink()
    for process in (*launch(lambda: processes.client(two_parts / "client-0", *CLIENT), 2), other, server):
        process.exits(0)
    assert_as_one_worker(command, two_parts, *SETTINGS)


@pytest.mark.slow
def test_the_workers_of_a_site_stay_in_step_after_each_failed_job(command, processes, two_parts):
    consortium = Consortium(command, processes, ["client-0", "client-1"])
    consortium.server(PLUGIN)
    staying = ("approve=auto", "allow=[features,activations]", "threads=1", PLUGIN)
    workers = launch(lambda: consortium.site("client-0", two_parts / "client-0", *staying), 3)
    consortium.site("client-1", two_parts / "client-1", *staying)

    def failure(*settings, status):
        return consortium.run("clients=2", PLUGIN, *settings, status=status)[1]

    for order, message in (
        ("2 batch raise", "worker 2 raised ValueError"),
        ("0 batch raise", "It raised ValueError"),
        ("1 round raise", "worker 1 raised ValueError"),
        ("1 batch drift", "fell out of step"),
    ):
        Path("misbehave").write_text(order)
        printed = failure("hooks=[misbehave]", *SETTINGS, status=1)
        assert message in printed and "secret" not in printed
    assert "Set model.norm=layer" in failure("model.norm=batch", status=2)
    assert "Choose trainer=neighbor" in failure("trainer=saint", status=2)
    assert "no batches for them to split" in failure("exchange=activations", status=2)

    job, _ = consortium.run("clients=2", *SETTINGS)
    Path("deployed").symlink_to(Path("jobs", job))
    assert_as_one_worker(command, two_parts, *SETTINGS)
    assert all(worker.popen.poll() is None for worker in workers)


@pytest.mark.slow
def test_a_followers_calls_pass_the_leaders_gate(processes, two_parts):
    workers = launch(lambda: processes.client(two_parts / "client-0", *CLIENT, "policy.peers=[]"), 2)
    processes.client(two_parts / "client-1", *CLIENT)
    server = processes.server("insecure=true", "clients=2", "exchange.on_failure=skip", "rounds=1")
    for process in (server, *workers):
        process.exits(0)
    assert all("goes on without client-1" in one.output and "policy.peers" in one.output for one in workers)


@pytest.mark.slow
def test_workers_with_different_partitions_are_refused(processes, two_parts):
    folders = iter(("client-0", "client-1"))
    for worker in launch(lambda: processes.client(two_parts / next(folders), *CLIENT), 2):
        assert "Worker 1 has another partition than worker 0" in worker.exits(2)


def test_mistaken_launches_are_refused(command, monkeypatch, two_parts):
    client = ("client", f"folder={two_parts / 'client-0'}", "insecure=true")
    assert "workers=0" in command(*client, "workers=0", status=2)
    assert "processes=" in command("simulate", "workers=2", status=2)
    assert "workers=" in command(*client, "processes=2", status=2)
    assert "threads=" in command("predict", "workers=2", status=2)
    launched = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in (launched | {"TORCHELASTIC_RUN_ID": "a"}).items():
        monkeypatch.setenv(name, value)
    assert "torchrun has started 2" in command(*client, "workers=3", status=2)
    assert "without torchrun" in command("simulate", status=2)

"""Runs that follow each other on one relay and one set of clients, over real sockets in this process."""

import gc
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedgraph.config import compose
from fedgraph.exchange.rpc.mailbox import Mailbox
from fedgraph.federation.client.connection import Connection, ConnectionConfig
from fedgraph.federation.client.policy import Consent
from fedgraph.federation.client.session import Session
from fedgraph.federation.server.admission import Admission
from fedgraph.federation.server.app import Server
from fedgraph.federation.server.host import HostConfig, gather, hosted, over_relay
from fedgraph.graph.storage import open_partition
from fedgraph.runner.run import open_run
from fedgraph.settings import pick
from fedgraph.training.hardware import Hardware
from fedgraph.transport.channel import CallError, Dispatcher
from fedgraph.transport.frames import End
from fedgraph.transport.wire import Packet, encode
from fedgraph.workers import DaemonThreadPool
from tests.processes import eventually

RUNS = {"first": ("exchange=activations", "rounds=2"), "second": ("exchange=features", "rounds=2", "model.hidden=8")}
OVER = End(status=0, message="The run has finished.")


def job_of(command, *overrides):
    return next(compose.expand(command, overrides))


def start_client(folder, state, port):
    """A client that stays up, and the future of its connection."""
    allow = "allow=[features,activations,aggregates]"
    config = job_of("client", f"folder={folder}", f"address=127.0.0.1:{port}", "insecure=true", allow).config
    partition = open_partition(folder)
    connection = Connection(partition, pick(ConnectionConfig, config))
    client = connection.make_client(pick(Consent, config), pick(Hardware, config), state, None)
    dispatcher = Dispatcher(client.name, client.owner.answer, client.handle)
    return client, DaemonThreadPool(1, client.name).submit(connection.serve, client, dispatcher, True)


@pytest.mark.slow
def test_two_runs_follow_each_other_and_the_first_leaves_nothing_behind(command, parts, tmp_path):
    for name, settings in RUNS.items():
        command("simulate", "data=partitions", f"data.root={parts}", *settings, f"out=simulated-{name}")
    admission = Admission(3, None)
    hosting = pick(HostConfig, job_of("server", "address=127.0.0.1:0", "insecure=true").config)
    with hosted(hosting, admission) as relay:
        started = [start_client(parts / f"client-{i}", tmp_path / f"state-{i}", relay.port) for i in range(3)]
        clients = [client for client, _ in started]
        introduction = gather(relay, admission, 60, lambda missing, present: False)
        connections = dict(relay._members)
        for name, settings in RUNS.items():
            with (
                open_run(job_of("server", "insecure=true", *settings, f"out={name}")) as run,
                over_relay(relay, introduction.clients, run.settings.round) as client_manager,
            ):
                Server(run.settings, introduction, run.folder, None).run(client_manager)
            np.testing.assert_equal(*(load_file(f"{out}/last.safetensors") for out in (name, f"simulated-{name}")))
            assert (Mailbox in clients[0].gate.run.state) == (name == "first")
            sessions = [weakref.ref(client.gate.run.state[Session]) for client in clients]

            relay.end_run(OVER)
            eventually(lambda: not list(tmp_path.glob("state-*/accepted.json")), 60)
            gc.collect()
            assert not any(session() for session in sessions)
            assert not any(client.gate.run.id or client.gate.sent() for client in clients)
            with pytest.raises(CallError, match="has not been told the run's settings"):
                clients[0].owner.answer("client-1", encode(Packet({"kind": "pull"})))
        assert relay._members == connections

        relay.dismiss(OVER)
        for _, serving in started:
            serving.result(60)
    assert len(list(tmp_path.glob("state-0/ledger/*.ledger"))) == len(RUNS)

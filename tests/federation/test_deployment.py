"""A server and clients as real processes, with the simulation of the same folders as the oracle."""

import os
import shutil
import signal
import socket
import threading
import time
import urllib.request
from contextlib import suppress

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

from tests.processes import PLUGIN, eventually, free_port, lines_of, summary_of

NAMES = ["client-0", "client-1", "client-2"]


@pytest.fixture
def start(processes, parts, certs):
    """Starts the server, or a client that is given a copy of its own folder alone."""

    def run(name, *overrides):
        if name == "server":
            return processes.server(f"certs={certs / name}", PLUGIN, "out=deployed", *overrides)
        folder = shutil.copytree(parts / name, processes.folder / f"owner-{name}" / "part", dirs_exist_ok=True)
        return processes.client(folder, f"certs={certs / name}", "allow=features", PLUGIN, *overrides)

    return run


def assert_as_simulated(command, parts, *settings):
    command("simulate", "data=partitions", f"data.root={parts}", PLUGIN, "out=simulated", *settings)
    for name in ("last.safetensors", "model.safetensors"):
        np.testing.assert_equal(load_file(f"deployed/{name}"), load_file(f"simulated/{name}"))
    assert [line["val"] for line in lines_of("deployed")] == [line["val"] for line in lines_of("simulated")]


def pause(folder, name, round_number):
    """Returns the function that waits for the client to get there, and the file that holds it."""
    flag = folder / f"pause-{name}-{round_number}"
    flag.touch()
    return lambda: eventually((folder / f"paused-{name}-{round_number}").exists), flag


def scrape(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}", timeout=30
    ) as page:
        return page.read().decode()


@pytest.mark.slow
def test_processes_give_the_simulations_weights_and_bytes(start, command, processes, parts, certs, tmp_path):
    """A third party's model with dropout, over mutual TLS, with one peer called directly. Clients start first."""
    settings = ("model=third_party", "rounds=4", "trainer.batch_size=16", "trainer.fanout=[4,3]", "hooks=[pause]")
    (reached, flag), ports = pause(tmp_path, "client-0", 4), [free_port() for _ in range(3)]
    watched = (f"metrics=127.0.0.1:{ports[0]}", f"health=127.0.0.1:{ports[1]}")
    clients = [start("client-0", *watched), start("client-1", "listen=127.0.0.1:0"), start("client-2")]
    clients[0].says("waiting for the server")
    command("health", f"address=127.0.0.1:{ports[1]}", status=1)
    server = start("server", "clients=3", f"metrics=127.0.0.1:{ports[2]}", *settings)
    reached()
    command("health", f"address=127.0.0.1:{ports[1]}")
    assert 'fedgraph_sent_bytes_total{kind="pull",recipient="client-1"}' in scrape(ports[0])
    assert "fedgraph_round 2.0" in scrape(ports[2])

    check = ("check", f"address={processes.address}", f"certs={certs / 'client-1'}")
    assert "would admit" in command(*check, f"folder={parts / 'client-1'}")
    for other, cause in ((["seed=1"], "Partitioning mismatch"), (["data.normalize=row"], "Feature schema mismatch")):
        command("partition", "data.nodes=300", "partition=random", "overwrite=true", *other)
        assert cause in command(*check, "folder=parts/client-1", status=2)
    flag.unlink()
    for process in (server, *clients):
        process.exits(0)

    assert_as_simulated(command, parts, *settings)
    deployed, simulated = summary_of("deployed"), summary_of("simulated")
    assert deployed["bytes"]["exchange"] == simulated["bytes"]["exchange"]
    assert deployed["calls"]["direct"] > 0 and not deployed["faults"]
    command("predict", "run=simulated", PLUGIN)
    own = pl.concat(pl.read_csv(f"runs/{name}/predictions.csv") for name in NAMES).sort("id")
    np.testing.assert_allclose(own.to_numpy(), pl.read_csv("predictions.csv").to_numpy(), atol=1e-5)
    assert not list(tmp_path.glob("deployed/**/predictions*"))


def test_a_client_that_does_not_consent_stops_the_run(command, processes):
    command("partition", "data.nodes=50", "clients=2")
    server = processes.server("insecure=true")
    clients = [
        processes.client(f"parts/client-{i}", "insecure=true", *allow)
        for i, allow in enumerate([["allow=features"], []])
    ]
    for process in (server, *clients):
        printed = process.exits(2)
        assert "client-1 does not allow exchange=features. Start that client with allow=features" in printed
        assert "Traceback" not in printed


@pytest.mark.slow
def test_kills_and_restarts_leave_no_trace_in_the_weights(start, command, parts, tmp_path):
    settings = ("rounds=40", "strategy=fedadam", "trainer.batch_size=32", "hooks=[pause]")
    (first, first_flag), (second, second_flag), (third, third_flag) = (
        pause(tmp_path, "client-1", r) for r in (1, 30, 35)
    )
    clients, server = [start(name) for name in NAMES], start("server", *settings)
    first()  # before any checkpoint
    server.kill()
    first_flag.unlink()
    server = start("server", *settings, "resume=true")
    for lines, delay in ((3, 0.013), (12, 0.05)):  # wherever it happens to be
        eventually(lambda lines=lines: len(lines_of("deployed")) >= lines, explain=lambda s=server: s.output)
        time.sleep(delay)
        server.kill()
        server = start("server", "resume=true")

    second()  # a client in mid-round
    clients[1].kill()
    second_flag.unlink()
    clients[1] = start("client-1")
    third()
    server.popen.send_signal(signal.SIGTERM)
    assert "resume=true" in server.exits(143) and summary_of("deployed")["status"] == "stopped"
    third_flag.unlink()
    for process in (start("server", "resume=true"), *clients):
        process.exits(0)
    assert [line["round"] for line in lines_of("deployed")] == list(range(1, 41))
    assert_as_simulated(command, parts, *settings)


class Cable:
    """Forwards a port on loopback until it is cut. Then it swallows everything, as a dead link does."""

    def __init__(self, address):
        self.cut, self.sockets = False, [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._accept, args=(int(address.split(":")[1]),), daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                near, far = self.sockets[0].accept()[0], socket.socket()
                if far.connect_ex(("127.0.0.1", port)):
                    near.close()
                    continue
                self.sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.cut:
                    sink.sendall(data)

    def mend(self):
        for connection in self.sockets[1:]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.cut = False


@pytest.mark.slow
def test_frozen_cut_off_and_dead_clients_are_missed_and_named(start, command, processes, parts, tmp_path):
    command("simulate", "data=partitions", f"data.root={parts}", "rounds=1")  # compiles the kernels, in no deadline
    rules = ("round.quorum=0.6", "round.timeout=10", "exchange.timeout=2", "exchange.on_failure=skip")
    cable, holds = Cable(processes.address), {r: pause(tmp_path, "client-0", r) for r in (2, 4, 8, 10, 14, 16)}
    server = start("server", "rounds=20", "hooks=[pause]", *rules)
    clients = [start("client-0"), start("client-1"), start("client-2", f"address={cable.address}")]

    def freeze():
        os.kill(clients[1].popen.pid, signal.SIGSTOP)

    def thaw():
        os.kill(clients[1].popen.pid, signal.SIGCONT)
        time.sleep(3)

    def mend():
        cable.mend()
        eventually(lambda: server.output.count("client-2 joined") == 2)

    acts = (freeze, thaw, lambda: setattr(cable, "cut", True), mend, clients[1].kill, clients[2].kill)
    for (reached, flag), act in zip(holds.values(), acts, strict=True):
        reached()
        act()
        flag.unlink()

    printed, summary = server.exits(1), summary_of("deployed")
    assert "needs 2 of 3 clients" in printed and "The server stopped the run" in clients[0].exits(1)
    missed = summary["faults"]["missed"]
    assert {3, 4, 15, 16} <= set(missed["client-1"]) and {9, 10} <= set(missed["client-2"])
    assert summary["status"] == "failed" and set(summary["faults"]["skipped_nodes"]) >= {"client-1", "client-2"}
    counts = [line["train"]["clients"] for line in lines_of("deployed")]
    assert 3 in counts[4:7] and 3 in counts[10:13]  # each came back

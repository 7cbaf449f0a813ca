"""`runtime=superlink`, with Flower's real programs."""

import os
import secrets
import shutil
import sys
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from threading import Thread

import httpx
import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from flwr.app import RecordDict
from flwr.proto.control_pb2 import RegisterNodeRequest
from flwr.supercore.control import ControlHttpClient
from safetensors.numpy import load_file

from fedgraph.cli import main
from fedgraph.federation.flower.superlink import ApiError, Endpoint, await_program, link_run
from fedgraph.federation.superlink.protocol import NodeAssignment
from fedgraph.transport.wire import WireError
from tests.processes import eventually, free_port, lines_of, summary_of

NAMES = ("client-0", "client-1")
RUN = ("rounds=2", "model.hidden=8")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two partitions in parts/, and their simulation in simulated/."""
    folder = tmp_path_factory.mktemp("pair")
    assert main.run(["partition", "data.nodes=300", "clients=2", "partition=random", f"out={folder}/parts"]) == 0
    simulate = ["simulate", "data=partitions", f"data.root={folder}/parts", "threads=1", f"out={folder}/simulated"]
    assert main.run([*simulate, *RUN]) == 0
    return folder


def assert_equals_the_simulation(run, pair):
    found, expected = (load_file(folder / "last.safetensors") for folder in (run, pair / "simulated"))
    assert {name: array.tolist() for name, array in found.items()} == {
        name: array.tolist() for name, array in expected.items()
    }
    assert [line["round"] for line in lines_of(run)] == [1, 2]
    assert summary_of(run)["test"] == summary_of(pair / "simulated")["test"]


def in_thread(*arguments):
    """A command's exit status, as a future. A thread saves the import of torch."""
    status = Future()
    Thread(target=lambda: status.set_result(main.run(list(map(str, arguments)))), daemon=True).start()
    return status


def children(process):
    found = psutil.Process(process.popen.pid).children(recursive=True)
    assert found
    return found


def have_ended(started):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return eventually(lambda: not any(map(alive, started)), 20)


@pytest.mark.slow
def test_a_run_on_programs_of_its_own_survives_a_killed_client(processes, pair, certs, tmp_path):
    port, home, scratch = free_port(), tmp_path / "home", tmp_path / "scratch"
    home.mkdir()
    scratch.mkdir()
    # Nothing listens at this proxy, so any call that took it would fail.
    proxies = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{free_port()}") | {"no_proxy": ""}
    env = os.environ | proxies | {"NO_PROXY": "", "HOME": str(home), "TMPDIR": str(scratch)}
    common = ("runtime=superlink", f"certs={certs}")

    def client(name):
        return processes.client(pair / "parts" / name, *common, "allow=features", "threads=1", env=env)

    server = processes.server(*common, *RUN, f"superlink.port={port}", "out=run", env=env)
    clients = [client(name) for name in NAMES]
    for name in NAMES:
        server.says(f"{name} is SuperNode")
    programs = [program for process in (server, *clients) for program in children(process)]
    assert len(programs) == 3
    sockets = [connection for program in programs for connection in program.net_connections()]
    assert {end.ip for connection in sockets for end in (connection.laddr, connection.raddr) if end} == {"127.0.0.1"}

    front = Endpoint("SuperLink", f"127.0.0.1:{port}", (certs / "server/ca.pem").read_bytes(), None)
    with pytest.raises(ApiError, match="refused a call"), link_run(front):
        pass
    with closing(front.client(ControlHttpClient)) as control, pytest.raises(httpx.HTTPStatusError, match="Fleet API"):
        control.RegisterNode(RegisterNodeRequest(public_key=b""))

    server.says("2 clients hold")
    orphans = children(clients[1])
    clients[1].kill()
    clients[1] = client("client-1")
    assert have_ended(orphans)

    for process in (server, *clients):
        process.exits(0)
    assert server.output.count("client-1 is SuperNode") == 2
    assert_equals_the_simulation(tmp_path / "run", pair)
    assert have_ended(programs)
    assert not (home / ".flwr").exists()
    assert not list(scratch.glob("fedgraph-*"))


@pytest.mark.slow
def test_programs_that_already_run(processes, command, pair, certs, tmp_path):
    """client-0 has a SuperNode that runs, and client-1 starts one. A third is not registered."""
    own, port, node_port = certs / "server", free_port(), free_port()
    (tmp_path / "secret").write_text(secrets.token_hex(16))

    def flower(name, *arguments):
        program = shutil.which(name, path=Path(sys.executable).parent)
        env = os.environ | {"FLWR_HOME": str(tmp_path / "flower")}
        return processes.start(program, "--isolation=process", *arguments, env=env)

    def supernode(key, port):
        path = tmp_path / f"key-{port}"
        path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
        options = (f"--root-certificates={own}/ca.pem", f"--auth-supernode-private-key={path}", f"--port={port}")
        return flower("flower-supernode", f"--superlink={link.address}", *options)

    tls = (f"--ssl-ca-certfile={own}/ca.pem", f"--ssl-certfile={own}/cert.pem", f"--ssl-keyfile={own}/key.pem")
    options = ("--enable-supernode-auth", "--disable-runtime-dependency-installation", f"--port={port}")
    superlink = flower("flower-superlink", *tls, *options, "--superexec-auth-secret-file=secret")
    link = Endpoint("SuperLink", f"127.0.0.1:{port}", (own / "ca.pem").read_bytes(), (tmp_path / "secret").read_bytes())
    stranger = supernode(ec.generate_private_key(ec.SECP384R1()), free_port())
    await_program(link, 120)
    key = ec.generate_private_key(ec.SECP384R1())
    with closing(link.client(ControlHttpClient)) as control:
        public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        node_id = control.RegisterNode(RegisterNodeRequest(public_key=public)).node_id
    node = supernode(key, node_port)

    common = ("runtime=superlink", f"certs={certs}", f"address={processes.address}")
    server = ("server", *common, *RUN, f"superlink.address={link.address}", "out=run")
    assert "superlink.secret" in command(*server, "wait=0.1", status=2)

    running = {"client-0": (f"supernode.address=127.0.0.1:{node_port}", f"supernode.id={node_id}"), "client-1": ()}
    node.says("SuperNode ID")
    clients = [
        in_thread("client", f"folder={pair}/parts/{name}", *common, "allow=features", "threads=1", "wait=60", *more)
        for name, more in running.items()
    ]
    assert f"client-0 is SuperNode {node_id}" in command(*server, "superlink.secret=secret", "wait=120")
    assert [client.result(60) for client in clients] == [0, 0]
    assert_equals_the_simulation(tmp_path / "run", pair)
    assert node.output.count("Sent successfully") >= 4  # the description, two rounds and the last evaluation
    assert (superlink.popen.poll(), node.popen.poll()) == (None, None)
    stranger.says("Failed to initialize the connection to the SuperLink")
    assert stranger.popen.wait(60) != 0
    assert "SuperNode ID" not in stranger.output


@pytest.mark.slow
@pytest.mark.parametrize(("at_server", "at_clients"), [("superlink", "grpc"), ("grpc", "superlink")])
def test_a_mismatch_of_runtime_stops_both_sides(processes, command, pair, certs, at_server, at_clients):
    common = (f"certs={certs}", f"address={processes.address}", "wait=60")
    clients = [
        in_thread("client", f"folder={pair}/parts/{name}", *common, "allow=features", f"runtime={at_clients}")
        for name in NAMES
    ]
    printed = command("server", *common, f"runtime={at_server}", status=2)
    assert f"Runtime mismatch: the server has runtime={at_server}" in printed
    assert [client.result(60) for client in clients] == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("server runtime=ray", "'grpc' or 'superlink'"),
        ("server runtime=superlink insecure=true", "only over TLS"),
        ("client runtime=superlink insecure=true", "only over TLS"),
        ("server superlink.port=9092", "needs runtime=superlink"),
        ("server runtime=superlink superlink.secret=file", "Give superlink.address too"),
        ("server runtime=superlink superlink.address=127.0.0.1:1 superlink.port=2", "has no effect"),
        ("client runtime=superlink supernode.address=127.0.0.1:1", "needs supernode.id"),
        ("client runtime=superlink supernode.superlink=nowhere", "is not HOST:PORT"),
    ],
)
def test_settings_that_cannot_work_are_refused(command, arguments, message):
    folder = ["folder=unread"] if arguments.startswith("client") else []
    assert message in command(*arguments.split(), *folder, status=2)


def test_a_seal_binds_the_sender_the_payload_and_the_request():
    own, other = (NodeAssignment(port=1, run=1, secret=secrets.token_hex(32)) for _ in range(2))
    request = own.tag(b"round 2")
    assert own.unseal(own.seal(b"update", request), request) == b"update"
    altered = own.seal(b"update", request)
    altered["payload"] = own.seal(b"another", request)["payload"]
    earlier, echo = own.seal(b"update", own.tag(b"round 1")), own.seal(b"round 2")
    for content in (other.seal(b"update", request), altered, earlier, echo, RecordDict()):
        with pytest.raises(WireError, match="seal"):
            own.unseal(content, request)

"""Reading from a real PostgreSQL server, which these tests start on loopback."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import polars as pl
import psycopg
import pytest

from fedgraph.data.tables.io import location
from fedgraph.errors import InputError
from tests.data.tables.io.support import COUNT, EDGES, NODES, as_csv, contents, load
from tests.docker.services import tool
from tests.processes import eventually, free_port

SECRET = "Zebra42"
PASSWORD = f"p@{SECRET}#/"
TABLES = """
CREATE TABLE accounts (id bigint, amount float8, city text, opened date, vip boolean, label text);
CREATE SCHEMA ledger;
CREATE TABLE ledger."Transfers" (source int, target int, paid numeric);
CREATE SEQUENCE counter;
"""


@pytest.fixture(scope="module")
def server():
    """The host, port and database. PostgreSQL refuses to run as root."""
    programs = Path(tool("initdb")).resolve().parent
    user = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            os.chown(folder, user["user"], user["group"])
        options = ["--no-sync", "--auth=scram-sha-256", "--pwfile=password", "-U", "ann", "-E", "UTF8", "--no-locale"]
        subprocess.run([programs / "initdb", "-D", "db", *options], cwd=folder, check=True, timeout=120, **user)
        line = [programs / "postgres", "-D", "db", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with subprocess.Popen(line, cwd=folder, **user) as process:
            try:
                ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
                eventually(lambda: subprocess.run(ready, check=False).returncode == 0)
                address = f"127.0.0.1:{port}/postgres"
                with psycopg.connect(f"postgresql://ann@{address}", password=PASSWORD) as connection:
                    connection.execute(TABLES)
                    for name, rows in (("accounts", NODES), ('ledger."Transfers"', EDGES)):
                        insert = f"INSERT INTO {name} VALUES ({', '.join(['%s'] * len(rows[0]))})"
                        connection.cursor().executemany(insert, [list(row.values()) for row in rows])
                # Nothing but this server may be contacted, however a URL is spelled.
                assert location.hide_passwords(f"postgres://ann:{PASSWORD}@{address}") == f"postgres://ann@{address}"
                yield address
            finally:
                process.send_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def forget_passwords(monkeypatch):
    """As in a new process."""
    monkeypatch.delenv("PGPASSWORD", raising=False)
    monkeypatch.setattr(location, "_passwords", {})


@pytest.mark.slow
def test_a_table_and_a_query_give_the_graph_of_csv(server, tmp_path):
    expected = contents(load(as_csv(tmp_path / "n", NODES), as_csv(tmp_path / "e", EDGES), edge_features="all"))
    url = f"postgresql://ann:{quote(PASSWORD, safe='')}@{server}"
    query = """select * from ledger."Transfers" where 'a@b' like '%@%' order by paid;"""
    for edges in ("ledger.transfers", query):
        assert contents(load(f"{url}#public.accounts", f"{url}#{edges}", edge_features="all")) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "several tables. Choose among accounts, ledger.Transfers"),
        ("#select nope from accounts", 'column "nope" does not exist'),
        ("#select nextval('counter'), 1", "read-only transaction"),
        ("#select 1, 2; commit; delete from accounts", "multiple commands"),
        ("x#accounts", 'database "postgresx" does not exist'),
        ("?nonsense#accounts", "nonsense"),
    ],
)
def test_refusals_hold_no_password(server, ending, message):
    with pytest.raises(InputError, match=message) as refusal:
        load(None, f"postgresql://ann:{PASSWORD}@{server}{ending}")
    assert SECRET not in str(refusal.value)


@pytest.mark.slow
def test_a_run_stores_no_password_and_still_resumes_and_predicts(server, tmp_path, command, monkeypatch):
    def weights(run):
        return (tmp_path / run / "model.safetensors").read_bytes()

    url = f"postgresql://ann:{PASSWORD}@{server}"
    files = (f"data.nodes={url}#accounts", f'data.edges={url}#SELECT source, target, paid FROM ledger."Transfers"')
    settings = ("simulate", "data=tables", "clients=2", "partition=random", "rounds=1")
    printed = command(*settings, *files, "out=run") + command(*settings, *files, "--cfg", "job")
    plain = (f"data.nodes={as_csv(tmp_path / 'n', NODES)}", f"data.edges={as_csv(tmp_path / 'e', EDGES)}")
    command(*settings, *plain, "out=plain")
    assert weights("run") == weights("plain")
    location._passwords.clear()
    assert "set PGPASSWORD" in command("simulate", "out=run", "resume=true", "rounds=2", status=2)
    printed += command("simulate", "out=run", "resume=true", "rounds=2", files[0])
    location._passwords.clear()
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    printed += command("predict", "run=run", "out=scores.csv")
    assert pl.read_csv(tmp_path / "scores.csv").height == COUNT
    assert SECRET not in printed
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("given", "kept", "password"),
    [
        ("postgres://u:a%40b@h/d#t", "postgres://u@h/d#t", "a@b"),
        ("postgresql+psycopg2://u:123@h:5432/d", "postgresql+psycopg2://u@h:5432/d", "123"),
        ("postgresql://h/d?user=u&password=x&sslmode=require#t", "postgresql://h/d?user=u&sslmode=require#t", "x"),
        ("postgres://u:a@b#/c@h/d?options=x@y#t", "postgres://u@h/d?options=x@y#t", "a@b#/c"),
        ("postgres://u:a@b@h#t", "postgres://u@h#t", "a@b"),
        ("postgres://u:a@h/d#n,postgres://v:b@h/d", "postgres://u@h/d#n,postgres://v@h/d", "a"),
        ("postgresql://h:5432/d#select'a@b'", "postgresql://h:5432/d#select'a@b'", None),
    ],
)
def test_passwords_leave_urls(given, kept, password):
    assert location.hide_passwords({"data": [given]}) == {"data": [kept]}
    assert location.password_of(kept) == password

"""Simulated clients in several processes. The same run in one process is the oracle."""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

import fedgraph
from fedgraph.errors import InputError, RunError
from fedgraph.exchange.privacy import ledger_file
from fedgraph.machine import cores
from tests.graphs import random_data
from tests.processes import PLUGIN, eventually, summary_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

SMALL = ("partition=random", "clients=4", "model.hidden=8", "threads=1")


def run(out, *overrides):
    return fedgraph.simulate(random_data(count=120), *SMALL, *overrides, out=out, quiet=True)


def outcome(out):
    """The last weights, the counts and scores, and every ledger's entries."""
    summary = summary_of(out)
    entries = {}
    for ledger in map(ledger_file.load, out.glob("clients/*/ledger/*")):
        for address, entry in ledger.entries.items():
            nodes = {name: sorted(keys.tolist()) for name, keys in entry.nodes.items()}
            edges = np.flatnonzero(np.unpackbits(entry.edges)).tolist()
            entries[ledger.client, *address] = (entry.bytes, entry.payloads, entry.rounds, entry.columns, nodes, edges)
    weights = {name: array.tobytes() for name, array in load_file(out / "last.safetensors").items()}
    return weights, {key: summary[key] for key in ("bytes", "calls", "val", "test", "flops", "faults")}, entries


def children():
    return {child.pid for child in psutil.Process().children() if child.cmdline() == psutil.Process().cmdline()}


@fedgraph.register_hook("name_process")
class NameProcess(fedgraph.Hook):
    def on_round_end(self, state):
        logging.getLogger("fedgraph.data.test").warning("%s is in process %d.", state.client, os.getpid())


@fedgraph.register_hook("end_process")
class EndProcess(fedgraph.Hook):
    def on_batch_end(self, state):
        if (state.client, state.round) == ("client-1", 3) and not Path("ended").exists():
            Path("ended").touch()
            os.kill(os.getpid(), signal.SIGKILL)


def process_ids(summary):
    return [int(text.split()[-1][:-1]) for text in summary["warnings"] if " is in process " in text]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "trainer.batch_size=8",
        "task=link trainer=full_batch",
        "strategy=scaffold optimizer=sgd strategy.fraction=0.5 model.hidden=512",  # large parts, not all the same
        "strategy=scaffold optimizer=sgd strategy.fraction=0.5 compression.model=int8",
        "privacy.secure_aggregation=true policy.show_labels=false policy_of=client-0",
    ],
)
def test_weights_bytes_and_ledgers_do_not_depend_on_the_processes(settings, tmp_path):
    for count in (1, 3):
        run(tmp_path / str(count), *settings.split(), "rounds=3", f"processes={count}")
    alone = outcome(tmp_path / "1")
    assert any(entry[4] for entry in alone[2].values())
    assert outcome(tmp_path / "3") == alone


@pytest.mark.slow
def test_a_brief_exchange_of_keys_does_not_have_clients_train_in_lockstep(tmp_path):
    def note_thread(*_):
        sys.setprofile(None)
        (tmp_path / f"{os.getpid()}-{threading.current_thread().name}.thread").touch()

    threading.setprofile(note_thread)
    try:
        run(tmp_path / "out", "privacy.secure_aggregation=true", "clients=8", "rounds=2", "processes=2")
    finally:
        threading.setprofile(None)
    threads = [path.stem.split("-", 1) for path in tmp_path.glob("*.thread")]
    assert len({process for process, _ in threads}) == 3
    assert "lockstep" not in {name for _, name in threads}


@pytest.mark.slow
def test_a_run_resumes_with_another_number_of_processes(tmp_path):
    for name, counts in (("one", (1, 1, 1)), ("mixed", (2, 1, 3))):
        for rounds, count in enumerate(counts, 1):
            run(tmp_path / name, "resume=true", f"rounds={2 * rounds}", f"processes={count}")
    assert outcome(tmp_path / "mixed") == outcome(tmp_path / "one")


def test_a_resumed_run_says_which_rounds_its_ledgers_lack(tmp_path, capsys):
    run(tmp_path, "rounds=1")
    saved = {path: path.read_bytes() for path in tmp_path.glob("clients/*/ledger/*")}
    run(tmp_path, "rounds=4", "resume=true")
    assert "ledgers lack" not in capsys.readouterr().err
    for path, content in saved.items():  # as after a kill
        path.write_bytes(content)
    run(tmp_path, "rounds=5", "resume=true")
    assert "ledgers lack rounds 3 to 4" in capsys.readouterr().err


def test_each_client_stays_in_one_process_whose_log_reaches_the_run(tmp_path):
    found = process_ids(run(tmp_path, "hooks=[name_process]", "rounds=3", "processes=2"))
    assert len(found) == 4 and [found.count(pid) for pid in found] == [2, 2, 2, 2]
    assert os.getpid() not in found and not any(map(psutil.pid_exists, found))


@pytest.mark.slow
def test_by_default_only_a_long_run_of_built_in_parts_forks(tmp_path, caplog):
    def forks(name, *overrides):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "fedgraph.federation.processes"):
            run(tmp_path / name, "model=mlp", "exchange=none", "trainer=full_batch", "eval.every=25", *overrides)
        return "The clients run in 2 processes." in caplog.messages

    assert forks("long", "rounds=25") == (cores() > 1)
    assert not forks("short", "rounds=2")
    assert not forks("hook", "rounds=25", "hooks=[name_process]")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("exchange=activations trainer=full_batch", "exchange=activations"),
        ("task.embedding.width=4 task.embedding.types=[node]", "learnable embeddings"),
        ("policy.max_rows=1000", "policy.max_rows"),
        ("round.quorum=0.5", "round.quorum"),
    ],
)
def test_a_run_that_needs_one_process_refuses_more(settings, reason, tmp_path):
    with pytest.raises(InputError, match=f"processes=2 does not work here: .*{reason}"):
        run(tmp_path / "run", *settings.split(), "processes=2")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_process_that_dies_fails_the_run_which_then_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = ("hooks=[end_process]", "rounds=4", "processes=2")
    with pytest.raises(RunError, match="its process has ended"):
        run(tmp_path / "run", *settings)
    assert not children()
    run(tmp_path / "run", *settings, "resume=true")
    run(tmp_path / "whole", "rounds=4", "processes=1")
    assert outcome(tmp_path / "run")[0] == outcome(tmp_path / "whole")[0]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_processes_end_with_the_command_even_in_mid_step(number, processes, tmp_path):
    (tmp_path / "pause-client-1-2").touch()
    settings = (PLUGIN, "hooks=[pause]", "data.nodes=200", *SMALL, "processes=2", "out=run")
    command = processes.start(sys.executable, "-m", "fedgraph", "simulate", *settings, start_new_session=True)
    eventually((tmp_path / "paused-client-1-2").exists, explain=lambda: command.output)
    forked = psutil.Process(command.popen.pid).children()
    assert len(forked) == 2

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    if number == signal.SIGINT:
        os.killpg(command.popen.pid, number)  # as a terminal does
        assert "Traceback" not in command.exits(130)
        summary, entries = outcome(tmp_path / "run")[1:]
        assert sum(entry[0] for key, entry in entries.items() if key[1] != "round") >= summary["bytes"]["exchange"] > 0
    else:
        command.kill()
    eventually(lambda: not any(map(is_running, forked)), 60)

"""The command line: help, messages for mistakes, exit statuses, and folders that must not be overwritten."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml

import fedgraph
from fedgraph.cli.main import COMMANDS
from tests.processes import eventually, lines_of, summary_of

SMALL = ("data.nodes=60", "rounds=1")


def settings(command, *arguments):
    return yaml.safe_load(command(*arguments, "--cfg", "job"))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_names_every_setting(command, name):
    text = command(name, "--help")
    assert all(re.search(rf"^  {key}:", text, re.MULTILINE) for key in settings(command, name))


def test_help_does_not_wait_for_torch():
    script = "import sys; from fedgraph.cli.main import run; run(['simulate', '-h']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120).returncode == 0


def test_compose_does_not_wait_for_torch(tmp_path):
    arguments = ["compose", "source=null", "allow=[features,aggregates]", f"out={tmp_path}/compose.yaml"]
    script = f"import sys; from fedgraph.cli.main import run; sys.exit(run({arguments}) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120).returncode == 0


def test_a_preset_yields_to_overrides_and_to_other_options(command):
    preset = settings(command, "simulate", "experiment=fedgcn", "model=gcn", "model.dropout=0.1", "clients=4")
    assert (preset["model"]["hidden"], preset["model"]["dropout"], preset["clients"]) == (16, 0.1, 4)
    other = settings(command, "simulate", "experiment=fedgcn", "model=gat", "model.heads=2", "partition=random")
    assert (other["model"]["hidden"], other["model"]["heads"], other["optimizer"]["lr"]) == (64, 2, 0.5)
    assert "beta" not in other["partition"]
    assert "data" not in settings(command, "server", "experiment=fedgcn")
    assert settings(command, "partition", "experiment=fedgcn")["partition"]["beta"] == 10000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("simulate round_s=3", "Unknown setting round_s for `fedgraph simulate`. Did you mean rounds?"),
        ("simulate model.width=3", "Unknown setting model.width"),
        ("simulate +model.width=3", "Unknown setting model.width"),
        ("simulate model=gnc", "Did you mean gcn?"),
        ("simulate rounds=-1", "rounds=-1: Input should be greater than or equal to 0"),
        ("simulate rounds", "Write key=value"),
        ("simulate seed=0,1", "--multirun"),
        ("simulate data.nodes=5 clients=6", "clients=6 is more than the graph's 5 nodes"),
        ("simulate trainer.fanout=[5,5,5]", "trainer.fanout=[5, 5, 5] has 3 entries, but model.layers=2"),
        ("simulate eval.fanout=[5]", "eval.fanout=[5] has 1 entries"),
        ("simulate device=cuda:99", "no such GPU"),
        ("simulate hooks=[absent] data.nodes=9", "The hook absent is not registered"),
        ("simulate plugins=[absent.py]", "Cannot load the plug-in absent.py"),
        ("simulate strategy=krum strategy.malicious=1 data.nodes=60", "needs 5 updates a round, not 3"),
        ("simulate data=partitions", "Set data.root="),
        ("simulate data=partitions data.root=.", "holds no partition folders"),
        ("simulate data=pyg data.kind=Planetiod", "Did you mean Planetoid?"),
        ("server", "Give certs=DIR"),
        ("server data=cora", "Unknown setting data for `fedgraph server`"),
        ("server insecure=true address=nowhere", "is not HOST:PORT"),
        ("client folder=. insecure=true", "is not a partition"),
        ("client folder=. allow=labels", "allow=labels is unknown"),
        ("predict run=.", "There is no model at"),
        ("train", "There is no command"),
    ],
)
def test_a_mistake_exits_with_2_names_the_cause_and_leaves_nothing(command, tmp_path, arguments, cause):
    assert cause in command(*arguments.split(), status=2)
    assert not [path for path in tmp_path.rglob("*") if path.name != "runs"]


def test_a_run_is_never_overwritten_unasked(command, tmp_path):
    command("simulate", *SMALL, "out=a (1)")
    (tmp_path / "a (1)/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.glob("a (1)/*.*")}
    assert {"config.yaml", "metrics.jsonl", "model.safetensors", "last.safetensors", "summary.json", "report.html"} <= {
        path.name for path in before
    }
    assert "already holds a run" in command("simulate", *SMALL, "out=a (1)", status=2)
    assert "has model.name=sage, not gcn" in command("simulate", "model=gcn", "resume=true", "out=a (1)", status=2)
    command("simulate", *SMALL, "clients=99", "overwrite=true", "out=a (1)", status=2)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("a (1)/*.*")}
    command("simulate", *SMALL, "rounds=2", "overwrite=true", "out=a (1)")
    assert len(lines_of("a (1)")) == 2 and (tmp_path / "a (1)/notes.txt").exists()


def test_a_users_own_files_and_runs_are_never_replaced(command, tmp_path, parts):
    for name in ("config.yaml", "clients"):
        (tmp_path / f"has-{name}").mkdir()
        (tmp_path / f"has-{name}" / name).write_text("a: 1")
        assert "Choose another out=" in command("simulate", *SMALL, f"out=has-{name}", "overwrite=true", status=2)
        assert (tmp_path / f"has-{name}" / name).read_text() == "a: 1"
    command("simulate", *SMALL, "out=run")
    assert "holds a run" in command("client", f"folder={parts}/client-0", "insecure=true", "out=run", status=2)


def test_partitions_are_replaced_only_when_asked(command, tmp_path):
    command("partition", "data.nodes=60", "clients=4")
    assert "overwrite=true" in command("partition", "data.nodes=60", status=2)
    command("partition", "data=partitions", "data.root=parts", "clients=2", "overwrite=true")
    assert sorted(path.name for path in (tmp_path / "parts").iterdir()) == ["client-0", "client-1"]
    (tmp_path / "parts/client-1").rename(tmp_path / "away")
    assert "client-1 is missing" in command("simulate", "data=partitions", "data.root=parts", status=2)


def test_multirun_numbers_its_folders(command):
    command("simulate", "--multirun", *SMALL, "clients=1,2", "out=sweep")
    assert [len(summary_of(f"sweep/{number}")["clients"]) for number in (0, 1)] == [1, 2]


def test_the_python_call_takes_keywords_and_raises(tmp_path):
    summary = fedgraph.simulate(
        "demo", *SMALL, model={"name": "gat", "heads": 2}, out=tmp_path / "it's, here", quiet=True
    )
    config = yaml.safe_load((tmp_path / "it's, here/config.yaml").read_text())
    assert (config["model"]["name"], config["model"]["heads"], config["clients"], summary["rounds"]) == ("gat", 2, 3, 1)
    with pytest.raises(fedgraph.InputError, match=r"Graph 0 is a int, not a torch_geometric.data.Data"):
        fedgraph.simulate([1], out=tmp_path / "b")


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_and_ctrl_c_stops_cleanly(tmp_path):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "fedgraph", "simulate", "data.nodes=60", "rounds=100000", "out=a"]
    process = subprocess.Popen(
        arguments, cwd=tmp_path, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.set_blocking(ours, False)
    screen = bytearray()

    def shows(text):
        with suppress(BlockingIOError):
            screen.extend(os.read(ours, 1 << 16))
        return text in screen

    try:
        eventually(lambda: shows(b"val accuracy"), explain=screen.decode)
        process.send_signal(signal.SIGINT)
        eventually(lambda: shows(b"resume=true"), explain=screen.decode)
        assert process.wait(60) == 130
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert "━" in screen.decode() and b"Traceback" not in screen and summary_of(tmp_path / "a")["status"] == "stopped"

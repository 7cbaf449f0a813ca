"""The ledger on disk, `fedgraph audit`, and its preview against what a run then sends."""

import json
import shutil

import numpy as np
import pytest

from fedgraph.config import compose
from fedgraph.data.conversion import from_pyg
from fedgraph.errors import InputError
from fedgraph.exchange.privacy import ledger_file
from fedgraph.exchange.privacy.ledger import Ledger
from fedgraph.graph.schema import NODE
from fedgraph.graph.storage import open_partition, save_partition
from tests.exchange.privacy.support import NODES, marked_data
from tests.graphs import partitions_of
from tests.processes import REPOSITORY, summary_of
from tests.report.test_page import Page

PULL = ("pull", "client-1")


def test_a_ledger_outlasts_its_process_wherever_that_dies(parts, tmp_path):
    partition = open_partition(parts / "client-0")
    ledger = Ledger(partition, tmp_path / "live", write_ahead=True)
    ledger.tell(PULL, NODE, np.array([5, 9, 5]), ["x"])  # before the server has named the run
    ledger.count(PULL, 100, 0)
    ledger.begin("a/run")
    (path,) = (tmp_path / "live").iterdir()
    shortest = path.stat().st_size
    ledger.tell(PULL, NODE, np.array([9, 64]), ["x"])
    ledger.count(PULL, 20, 3)
    content, states = path.read_bytes(), []
    for size in range(shortest, len(content) + 1):
        path.write_bytes(content[:size])
        entry = ledger_file.load(path).entries[PULL]
        states.append((len(entry.nodes[NODE]), entry.bytes, sorted(entry.rounds)))
    assert [state for i, state in enumerate(states) if state not in states[:i]] == [
        (2, 100, [0]),
        (3, 100, [0]),
        (3, 120, [0, 3]),
    ]

    path.write_bytes(content[:-3])
    restarted = Ledger(partition, tmp_path / "live", write_ahead=True)
    restarted.count(PULL, 1, 4)
    restarted.begin("a/run")
    restarted.count(PULL, 1, 4)
    (recorded,) = ledger_file.load_all(tmp_path / "live")
    assert (recorded.run, recorded.entries[PULL].bytes, recorded.entries[PULL].payloads) == ("a/run", 102, 3)
    assert set(recorded.entries[PULL].nodes[NODE]) == set(partition.nodes[NODE].book.keys[[5, 9, 64]])

    for place in range(0, len(content), 7):
        path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        with pytest.raises(InputError, match="is damaged"):
            Ledger(partition, tmp_path / "live", write_ahead=True, cap=10)


def test_the_sample_ledger_opens(command):
    shutil.copytree(REPOSITORY / "tests/samples/ledger-1", "state/ledger")
    (recorded,) = json.loads(command("audit", "out=state", "json=true"))["ledgers"]
    counts = {"nodes": 3, "columns": ["x"], "bytes": 120, "payloads": 2, "rounds": [1, 2]}
    assert recorded["entries"] == [{"kind": "pull", "recipient": "client-1", "edges": None, **counts}]


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["exchange=features", "exchange=aggregates", "exchange=activations"])
def test_the_preview_bounds_what_the_run_sends(settings, command, tmp_path):
    data = marked_data()
    data.edge_index = data.edge_index[:, data.edge_index.sum(dim=0) % 2 == 0]  # so sparse that not all is in reach
    for part in partitions_of(from_pyg(data), np.arange(NODES) // 20):
        save_partition(part, tmp_path / "parts" / part.name)
    run = ("rounds=1", "trainer=full_batch", settings)
    command("simulate", "data=partitions", "data.root=parts", *run, "out=run")
    preview = json.loads(command("audit", "folder=parts/client-0", *run, "json=true"))
    assert preview == json.loads(command("audit", "folder=parts/client-0", "run=run", "json=true"))
    assert preview["refusals"] == [f"it needs allow={settings.partition('=')[2]}"]
    (ledger,) = json.loads(command("audit", "run=run", "client=client-0", "json=true"))["ledgers"]
    foreseen = {item["to"]: item["nodes"] for item in preview["items"] if item["nodes"]}
    sent = {one["recipient"]: one["nodes"] for one in ledger["entries"] if one["columns"] and one["nodes"]}
    assert sent and sent.keys() == foreseen.keys()
    for peer, nodes in sent.items():
        assert nodes == foreseen[peer] if "features" not in settings else nodes <= foreseen[peer] < ledger["nodes"]

    allowed = ("audit", "folder=parts/client-0", "run=run", settings.replace("exchange", "allow"))
    assert "would accept" in command(*allowed)
    assert "only under differential privacy" in command(*allowed, "policy.require=dp")
    printed = command(*allowed, "policy.peers=[client-1]", "policy.max_rows=1", "policy.node_types=[]")
    assert all(f"policy.{name}" in printed for name in ("peers", "max_rows", "node_types")) and "accept" not in printed


def test_a_preview_takes_every_task():
    (job,) = compose.expand("audit", ["task=graph"])
    assert job.config["trainer"]["name"] == "packed"


def test_a_resumed_runs_ledgers_add_up_in_the_audit_and_the_report(parts, command, tmp_path):
    command("simulate", "data=partitions", f"data.root={parts}", "rounds=1", "out=run")
    command("simulate", "resume=true", "rounds=2", "out=run")
    ledgers = json.loads(command("audit", "run=run", "json=true"))["ledgers"]
    assert sum(one["bytes_to_peers"] for one in ledgers) == summary_of("run")["bytes"]["exchange"] and len(ledgers) == 3
    pull = next(one for one in ledgers[0]["entries"] if (one["kind"], one["recipient"]) == PULL)
    words = [line.split() for line in command("audit", "run=run/clients/client-0").splitlines()]
    assert [*PULL, str(pull["nodes"]), f"{pull['bytes']:,}"] in [line[:4] for line in words]
    rows = Page((tmp_path / "run/report.html").read_text()).rows
    assert ["client-0", *PULL, f"{pull['nodes']} of {ledgers[0]['nodes']}", "x"] in [row[:5] for row in rows]

    mistakes = {
        "Give run=": [],
        "holds no ledger": [f"run={parts}"],
        "is a partition": [f"run={parts / 'client-0'}"],
        "with run=run": ["folder=run"],
        "is for a preview": ["run=run", "exchange=none"],
        "has no ledger of nobody": ["run=run", "client=nobody"],
        "leave out rounds": [f"folder={parts / 'client-0'}", "run=run", "rounds=3"],
        "positions 0-15": [f"folder={parts / 'client-0'}", "policy.columns=[16]"],
    }
    for cause, arguments in mistakes.items():
        assert cause in command("audit", *arguments, status=2)

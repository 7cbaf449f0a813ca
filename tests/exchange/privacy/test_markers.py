"""Marker values planted in features and labels, looked for in everything that leaves a client."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

import fedgraph
from fedgraph.data.conversion import from_pyg
from fedgraph.graph.storage import save_partition
from fedgraph.transport.frames import Kind
from fedgraph.transport.relay import Relay
from tests.exchange.privacy.support import (
    EDGE_MARKERS,
    FEATURE_MARKERS,
    LABEL_MARKERS,
    NODES,
    SMALL,
    marked_data,
    shown,
    tapped,
    to_peers,
)
from tests.graphs import partitions_of
from tests.processes import summary_of

MODES = {
    "exchange=features": True,
    "exchange=features policy.columns=[0,2]": False,
    "exchange=none": False,
    "exchange=activations": False,
    "exchange=activations model=gat privacy.secure_aggregation=true": False,
    "exchange=aggregates": False,
    "exchange=aggregates exchange.min_group=1": True,
}


def ledgers(command, folder):
    return json.loads(command("audit", f"run={folder}", "json=true"))["ledgers"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_markers_leave_only_where_rows_do_and_the_ledger_has_every_byte(mode, command, tmp_path):
    with tapped() as sent:
        summary = fedgraph.simulate(marked_data(), *SMALL, *mode.split(), out=tmp_path / "run", quiet=True)
    everything = [one.payload for one in sent]
    assert bool(to_peers(sent)) == (mode != "exchange=none")
    assert shown(FEATURE_MARKERS, to_peers(sent)) > 10 if MODES[mode] else not shown(FEATURE_MARKERS, everything)
    assert not shown(LABEL_MARKERS, everything)

    recorded = Counter()
    for one in sent:
        recorded[one.sender, one.to or None, one.kind] += len(one.payload)
    found = ledgers(command, "run")
    noted = {(one["client"], to["recipient"], to["kind"]): to["bytes"] for one in found for to in one["entries"]}
    assert noted == recorded
    assert sum(one["bytes_to_peers"] for one in found) == summary["bytes"]["exchange"]
    if mode == "exchange=features":
        for one in found:
            for entry in (entry for entry in one["entries"] if entry["kind"] == "pull"):
                rows = [to.payload for to in sent if to[:3] == (one["client"], entry["recipient"], "pull")]
                assert entry["nodes"] == shown(FEATURE_MARKERS, rows) and entry["columns"] == ["x"]


@pytest.mark.parametrize("exchange", ["features", "activations"])
def test_labels_of_edges_never_leave_and_their_features_only_as_rows(exchange, tmp_path):
    data = marked_data()
    data.y, data.edge_label, data.edge_index = None, data.y, data.edge_index[:, :NODES]
    data.edge_attr = torch.from_numpy(EDGE_MARKERS[:, None])
    with tapped() as sent:
        settings = ("task=edge", "model.layers=2", f"exchange={exchange}")
        fedgraph.simulate(data, *SMALL, *settings, out=tmp_path, quiet=True)
    everything = [one.payload for one in sent]
    for markers in (FEATURE_MARKERS, EDGE_MARKERS):
        assert shown(markers, to_peers(sent)) > 10 if exchange == "features" else not shown(markers, everything)
    assert not shown(LABEL_MARKERS, everything)


@pytest.mark.slow
def test_the_relay_carries_the_rows_and_sees_none(command, processes, certs, monkeypatch, tmp_path):
    """The server runs in this process, with a tap on its relay. The clients are processes of their own."""
    names, frames, route = ["client-0", "client-1"], [], Relay._route
    for part in partitions_of(from_pyg(marked_data()), np.arange(NODES) // 30):
        save_partition(part, tmp_path / "parts" / part.name)
    monkeypatch.setattr(Relay, "_route", lambda *given: frames.append(given[2]) or route(*given))
    clients = [processes.client(f"parts/{name}", f"certs={certs / name}", "allow=features") for name in names]
    command(
        "server", f"address={processes.address}", f"certs={certs / 'server'}", "rounds=2", "out=deployed", "wait=200"
    )
    for client in clients:
        client.exits(0)
    with tapped() as sent:
        command("simulate", "data=partitions", "data.root=parts", "rounds=2", "out=simulated")

    passed = [frame.payload for frame in frames]
    assert shown(FEATURE_MARKERS, to_peers(sent)) > NODES / 2
    assert not shown(FEATURE_MARKERS, passed) and not shown(LABEL_MARKERS, passed)
    relayed = [frame for frame in frames if frame.party]
    assert not any(b"kind" in frame.payload for frame in relayed)
    deployed, noted = summary_of("deployed"), [ledgers(command, f"runs/{name}")[0] for name in names]
    assert deployed["bytes"]["exchange"] == summary_of("simulated")["bytes"]["exchange"]
    in_clear = sum(len(frame.payload) - {Kind.CALL: 24, Kind.REPLY: 16}[frame.kind] for frame in relayed)
    assert sum(one["bytes_to_peers"] for one in noted) == in_clear
    assert in_clear == deployed["bytes"]["exchange"] + deployed["delivery"]["bytes"]["exchange"]

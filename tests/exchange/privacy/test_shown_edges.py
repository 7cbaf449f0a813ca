"""The audit names the user's columns, and counts each edge that a peer was shown once."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

from fedgraph.exchange.privacy import ledger_file
from fedgraph.exchange.privacy.ledger import Ledger
from fedgraph.graph.schema import EDGE
from fedgraph.graph.storage import open_partition
from fedgraph.report.ledger import count_edges
from tests.banks import COLUMNS, bank_tables, import_banks, write_tables

SAMPLES = Path(__file__).parents[2] / "samples"


def entries_of(command, *settings):
    ledgers = json.loads(command("audit", *settings, "json=true"))["ledgers"]
    return {entry["kind"]: entry for entry in ledgers[0]["entries"]}


@pytest.mark.slow
@pytest.mark.parametrize("directed", ["true", "false"])
def test_the_edges_and_columns_are_those_of_the_tables(command, tmp_path, directed):
    nodes, edges = bank_tables(accounts=60)
    command("schema", *write_tables(tmp_path, nodes, edges), *COLUMNS, f"data.directed={directed}", "out=s.yaml")
    import_banks(command, tmp_path / "parts", nodes, edges, "schema=s.yaml")
    policy = ("policy.columns=[age,region,amount]", "policy_of=a")
    command("simulate", "data=partitions", "data.root=parts", "rounds=2", "trainer=full_batch", *policy, "out=run")
    cut = edges.filter(pl.col("payer_bank") != pl.col("payee_bank"))
    border = nodes.filter(pl.col("id").is_in({*cut["payer"], *cut["payee"]}), bank="a")["id"].to_list()
    entries = entries_of(command, "run=run", "client=a")
    assert (entries["meet"]["edges"], entries["meet"]["columns"]) == (len(cut), ["amount", "id", "ref"])
    assert entries["sample"]["edges"] == len(
        edges.filter(pl.col("payer").is_in(border) | pl.col("payee").is_in(border))
    )
    assert entries["sample"]["columns"] == ["amount"]
    assert {"age", "region"} <= set(entries["pull"]["columns"]) <= {"age", "region", "degree"}


def test_the_count_outlasts_a_crash_and_ignores_the_view(parts, tmp_path):
    partition = open_partition(parts / "client-0")
    view = partition.keeping({EDGE: np.arange(partition.own_edges(EDGE)) % 2 == 0})
    for shown, positions in ((partition, [0, 1, 2, 2]), (view, [0, 1, 2]), (partition, [4, 9])):
        ledger = Ledger(partition, tmp_path, write_ahead=True)
        ledger.begin("run")
        ledger.show(("sample", "client-1"), shown, EDGE, np.array(positions))
    (stored,) = ledger_file.load_all(tmp_path)
    assert count_edges(stored, stored.entries.values()) == len({0, 1, 2, 4, 9})


@pytest.mark.parametrize("folder", ["run", "run/clients/a", "state/a"])
def test_an_old_ledger_gets_its_names_from_its_model_and_has_unknown_edges(command, folder):
    stored = f"run={SAMPLES / 'format-1' / folder}"
    schema = yaml.safe_load((SAMPLES / "format-1/schema.yaml").read_text())
    pulled = entries_of(command, stored)["pull"]
    assert pulled["edges"] is None
    assert set(pulled["columns"]) - {"degree"} == {feature["column"] for feature in schema["features"]}
    assert "unknown" in command("audit", stored)

"""The daily job's checks for drift, through the commands: on pooled tables, on imported ones, and as processes."""

import json
import logging
import shutil
from pathlib import Path

import polars as pl
import pytest

from fedgraph.cli import main
from tests.banks import BANKS, COLUMNS, TRAINING, bank_tables, import_banks, write_tables

pytestmark = pytest.mark.slow

AT_B = pl.col("bank") == "b"
IN_CENTS = pl.col("amount") * 100


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def changed(table, column, where, value):
    return table.with_columns(pl.when(where).then(value).otherwise(pl.col(column)).alias(column))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daily")
    tables = write_tables(folder, *bank_tables())
    owners = ("partition=column", "partition.column=bank")
    assert main.run(["simulate", "data=tables", *tables, *COLUMNS, *owners, *TRAINING, f"out={folder / 'run'}"]) == 0
    return folder / "run"


@pytest.mark.parametrize("accounts", [6, 400])
def test_an_ordinary_next_day_passes_quietly(run, command, caplog, tmp_path, accounts):
    nodes, edges = bank_tables(day=1, accounts=accounts)
    nodes = changed(nodes, "region", pl.int_range(accounts) % 10 == 0, pl.lit("west")).drop("fraud")
    command("predict", f"run={run}", *write_tables(tmp_path, nodes, edges))
    assert warnings_in(caplog) == []


def test_the_profile_holds_no_rows_value_and_the_model_holds_no_profile(run):
    nodes, _ = bank_tables()
    (path,) = run.glob("clients/a/run-*/profile.json")
    figures = json.loads(path.read_text())["columns"]["node/balance"]
    balances = nodes.filter(bank="a")["balance"]
    assert figures.keys() == {"a"}
    assert figures["a"][5] == pytest.approx(balances.sum(), rel=1e-4)
    assert not any(figure == pytest.approx(balances.max(), rel=1e-3) for figure in figures["a"])
    assert b"log_squares" not in (run / "model.safetensors").read_bytes()


FAULTS = {
    "balance at b is far outside": lambda n, e: (changed(n, "balance", AT_B, pl.col("balance") / 100), e),
    "region at b is empty, or has categories": lambda n, e: (changed(n, "region", AT_B, pl.lit("07")), e),
    "amount at b is far outside": lambda n, e: (n, changed(e, "amount", pl.col("payer_bank") == "b", IN_CENTS)),
    "alert rate at a has soared": lambda n, e: (n, changed(e, "amount", pl.col("payee_bank") == "a", pl.lit(45))),
    "alert rate at a has collapsed": lambda n, e: bank_tables(day=1, mules=0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gross_fault_in_pooled_tables_keeps_the_earlier_predictions(run, command, caplog, tmp_path, fault):
    tables = write_tables(tmp_path, *FAULTS[fault](*bank_tables(day=1)))
    Path("predictions.csv").write_text("yesterday")
    printed = command("predict", f"run={run}", *tables, status=2)
    assert fault in printed
    assert "column" not in fault or " at a " not in printed
    assert Path("predictions.csv").read_text() == "yesterday"
    command("predict", f"run={run}", *tables, "on_drift=warn")
    assert any(fault in warning for warning in warnings_in(caplog))
    assert len(pl.read_csv("predictions.csv")) == 400


def test_an_export_in_cents_is_refused_on_import_and_on_predicting(run, command, tmp_path):
    nodes, edges = bank_tables(day=1)
    import_banks(command, tmp_path / "today", nodes, edges, f"run={run}")
    scoring = ("data=partitions", "data.root=today")
    command("predict", f"run={run}", *scoring)
    cents = ("import", "name=b", *write_tables(tmp_path, nodes, edges.with_columns(IN_CENTS), "b"), "overwrite=true")
    shared = len(edges.filter(pl.col("payer_bank") != pl.col("payee_bank")))
    for model in (run, shutil.copy(run / "model.safetensors", tmp_path)):  # a bare file has only its scaling
        assert "amount at b is far outside" in command(*cents, f"run={model}", "out=refused", status=2)
        assert not Path("refused").exists()
        command(*cents, f"run={model}", "out=today/b", "on_drift=warn")
        printed = command("predict", f"run={model}", *scoring, status=2)
        assert "amount at b is far outside" in printed
        assert f"a and b disagree on the column amount of their shared edges: {shared:,} of {shared:,}" in printed
    assert "with run=" in command(*cents, "on_drift=warn", status=2)


def test_in_a_deployment_one_clients_drift_replaces_nobodys_predictions(command, processes, tmp_path):
    nodes, edges = bank_tables()
    command("schema", *write_tables(tmp_path, nodes, edges), *COLUMNS, "out=schema.yaml")
    import_banks(command, tmp_path / "parts", nodes, edges, "schema=schema.yaml")

    def clients(*settings):
        common = ("insecure=true", "allow=features", "threads=1", *settings)
        return [processes.client(tmp_path / "parts" / bank, f"out=state-{bank}", *common) for bank in BANKS]

    def daily(status, *settings):
        started = clients()
        printed = command(
            "predict", "run=run", f"address={processes.address}", "insecure=true", *settings, status=status
        )
        return printed, *(client.exits(status) for client in started)

    def delivered():
        return [Path(f"state-{bank}/predictions.csv").read_bytes() for bank in BANKS]

    for process in (processes.server("insecure=true", "clients=2", *TRAINING, "out=run"), *clients()):
        process.exits(0)
    nodes, edges = bank_tables(day=1)
    import_banks(command, tmp_path / "parts", nodes, edges, "run=run", "on_drift=warn")
    assert not any(word in output for output in daily(0) for word in ("training", "disagree"))
    yesterday = delivered()
    assert b"A1-0" in yesterday[0]

    nodes, edges = bank_tables(day=2)
    cents = write_tables(tmp_path, nodes, edges.with_columns(IN_CENTS), "b")
    assert "amount at b" in command("import", "name=b", *cents, "run=state-b", "out=refused", status=2)

    no_mules = changed(edges, "amount", pl.col("payee_bank") == "b", pl.lit(200))
    import_banks(command, tmp_path / "parts", nodes, no_mules, "run=run", "on_drift=warn")
    server, at_a, at_b = daily(2)
    assert "The alert rate at b has collapsed." in server
    assert "0 of 200 rows" in at_b
    assert "rows are flagged" not in server + at_a
    assert delivered() == yesterday
    daily(0, "on_drift=warn")
    assert b"A2-1" in delivered()[1]

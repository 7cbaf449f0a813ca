"""Runs on tables of transfers with no settings but the files, the label and the owner."""

import shutil

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

from tests.processes import REPOSITORY, summary_of

FILES = ("data=tables", "data.nodes=accounts.csv", "data.edges=transfers.csv")
FILES_AND_OWNER = (*FILES, "partition=column", "partition.column=bank")


def write_transfers(folder, mules, accounts=600):
    """Mules receive as many payments as anyone else, but small ones. A few ordinary payments are huge."""
    random = np.random.default_rng(0)
    fraud = np.arange(accounts) < mules * accounts
    payee = np.arange(accounts).repeat(6)
    amount = np.where(fraud[payee], random.uniform(2, 9, len(payee)), 40 + random.lognormal(5, 3, len(payee)))
    bank = random.choice(list("abc"), accounts)
    nodes = {"id": np.arange(accounts), "bank": bank, "balance": random.uniform(0, 900, accounts), "fraud": fraud}
    edges = {"ref": np.arange(len(payee)), "payer": random.integers(accounts, size=len(payee)), "payee": payee}
    pl.DataFrame(nodes).write_csv(folder / "accounts.csv")
    pl.DataFrame(edges | {"amount": amount}).write_csv(folder / "transfers.csv", float_precision=2)


@pytest.mark.slow
@pytest.mark.parametrize("mules", [0.05, 0.15])
def test_small_payments_are_found_under_a_heavy_tail(command, tmp_path, mules):
    write_transfers(tmp_path, mules)
    command("simulate", *FILES_AND_OWNER, "rounds=20", "eval.every=5", "out=run")
    summary = summary_of("run")
    assert summary["metric"] == "ap" and summary["test"]["ap"] > 0.95


@pytest.mark.slow
def test_amlsim_is_learned(command, tmp_path, real_data):
    """A few rounds of what benchmarks/amlsim.py runs in full. Chance is 0.09, and trees without amounts reach 0.5."""
    folder = real_data / "tables/amlsim"
    accounts = pl.read_csv(folder / "nodes.csv").drop("fraudStep")
    accounts.with_columns(bank=np.random.default_rng(0).choice(list("abc"), len(accounts))).write_csv("accounts.csv")
    shutil.copyfile(folder / "transactions.csv", "transfers.csv")
    command("simulate", *FILES_AND_OWNER, "data.label=isFraud", "rounds=5", "eval.every=5", "out=run")
    assert summary_of("run")["test"]["ap"] > 0.62


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["model=gcn exchange=aggregates", "strategy=fedpub", "model=gcn_head"])
def test_what_needs_bare_edges_gets_them(command, tmp_path, choice):
    write_transfers(tmp_path, 0.2, accounts=60)
    printed = command("simulate", *FILES_AND_OWNER, *choice.split(), "rounds=1", "out=run")
    assert f"{choice.split()[-1]} needs edges without features" in printed


@pytest.mark.slow
def test_a_run_of_the_first_release_keeps_its_inputs_and_its_metric(command, tmp_path):
    """Today's draft of these tables would read `amount`, take the logarithm of `balance`, and judge by ap."""
    shutil.copytree(REPOSITORY / "tests/samples/defaults-1", tmp_path, dirs_exist_ok=True)
    command("predict", "run=run", "out=found.csv")
    assert pl.read_csv("found.csv")["prediction"].equals(pl.read_csv("expected/predictions.csv")["prediction"])
    command("simulate", *FILES_AND_OWNER, "model.hidden=3", "init=run", "rounds=1", "out=anew")
    command("simulate", "resume=true", "rounds=4", "out=run")
    assert summary_of("run")["metric"] == "accuracy"
    found = load_file("run/last.safetensors")
    for name, expected in load_file("expected/last.safetensors").items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-5)

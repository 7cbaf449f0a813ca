"""A client of several workers gives what one worker does. The oracle is the simulation of the same folders."""

import json
from pathlib import Path

import numpy as np
import pytest

from fedgraph.exchange.privacy import ledger_file
from tests.banks import COLUMNS, bank_tables, import_banks, write_tables
from tests.distributed.support import assert_as_one_worker, assert_same_predictions, deploy, rating_parts
from tests.processes import summary_of

pytestmark = pytest.mark.slow

SAMPLED = ("rounds=2", "trainer.fanout=3", "model.hidden=16")


def pulled_from(state):
    """The bytes of the rows that the owner of this state folder has sent to client-0."""
    (ledger,) = ledger_file.load_all(Path(state, ledger_file.FOLDER))
    return ledger.entries["pull", "client-0"].bytes


def test_workers_split_each_batch_and_fetch_each_row_once(command, processes, two_parts):
    """Hops differ in fan-out and nodes recur among them, dropout is on, and a spare worker has no part."""
    settings = (*SAMPLED, "model.layers=3", "trainer.fanout=[3,2,4]", "trainer.batch_size=19", "hooks=[trace]")
    settings += ("eval.fanout=2",)
    deploy(processes, two_parts, settings, workers=3)
    parts = [list(map(json.loads, path.read_text().splitlines())) for path in Path().glob("seeds-client-0-*")]
    for path in Path().glob("seeds-*"):
        path.unlink()
    assert_as_one_worker(command, two_parts, *settings)
    assert_same_predictions(command, ["id"], "eval.fanout=2")

    (whole,) = Path().glob("seeds-client-0-*")
    batches = list(map(json.loads, whole.read_text().splitlines()))
    assert len(parts) == 3 and min(map(len, batches)) < 3
    for batch, *pieces in zip(batches, *parts, strict=True):
        assert set(batch) == set().union(*pieces) and max(map(len, pieces)) == -(-len(batch) // 3)

    # The rows are the bulk of these bytes, and a cache for each worker would triple them.
    pulled = [pulled_from(folder) for folder in ("runs/client-1", "simulated/clients/client-1")]
    assert pulled[0] < 1.5 * pulled[1]
    assert summary_of("deployed")["bytes"]["exchange"] > summary_of("simulated")["bytes"]["exchange"]


def test_only_the_leader_fetches_and_counts_aggregates(command, processes, two_parts):
    settings = (*SAMPLED, "exchange=aggregates", "exchange.min_group=3")
    deploy(processes, two_parts, settings)
    assert_as_one_worker(command, two_parts, *settings)
    found, expected = summary_of("deployed"), summary_of("simulated")
    assert found["aggregates"]["withheld_edges"] == expected["aggregates"]["withheld_edges"] > 0
    assert found["bytes"]["exchange"] == expected["bytes"]["exchange"]


def test_typed_links_with_learned_embeddings(command, processes):
    parts = rating_parts(command, "task=link")
    settings = (*SAMPLED, "task=link", "trainer.batch_size=128", "optimizer=sgd")
    deploy(processes, parts, settings, ["pairs=ratings.csv"])
    assert_as_one_worker(command, parts, *settings)
    assert_same_predictions(command, ["source", "target"], "pairs=ratings.csv")


def test_imported_tables_with_a_withheld_column_and_a_methods_loss(command, processes):
    """The follower gets the joined partition from the leader. The cache is too small for all rows."""
    nodes, edges = bank_tables(accounts=120)
    command("schema", *write_tables(Path("pooled"), nodes, edges), *COLUMNS, "out=schema.yaml")
    import_banks(command, Path("parts"), nodes, edges, "schema=schema.yaml")
    policy = "policy.columns=[age,region,amount]"
    settings = (*SAMPLED, "strategy=moon", "task.class_weight=balanced", "trainer.batch_size=15")
    deploy(processes, "parts", settings, [policy, "cache_mb=0.001"])
    assert_as_one_worker(command, "parts", *settings, policy)
    assert_same_predictions(command, ["id"], client="a")


def test_packed_graphs_with_attention_batch_norm_and_an_auxiliary_loss(command, processes):
    random = np.random.default_rng(0)
    molecules = ["".join(random.choice(list("CCNO"), random.integers(2, 20))) for _ in range(200)]
    Path("assay.csv").write_text("smiles,label\n" + "".join(f"{one},{one.count('N') % 2}\n" for one in molecules))
    command("partition", "data=smiles", "data.file=assay.csv", "clients=2", "out=parts")
    model = ("model.hidden=16", "model.dropout=0.2", "model.noisy_nodes=0.1")
    settings = ("rounds=2", "task=graph", "model=gps", *model, "trainer.batch_size=16", "trainer.accumulate=2")
    deploy(processes, "parts", settings)
    assert_as_one_worker(command, "parts", *settings)
    assert_same_predictions(command, ["id"])

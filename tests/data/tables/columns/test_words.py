"""Free text as hashed words, and names that are probably not meant as they are spelled."""

import numpy as np
import polars as pl
import pytest

from fedgraph.data.tables.columns.words import hashed_words
from fedgraph.data.tables.infer import draft_schema
from fedgraph.data.tables.schema.merge import merge_schemas
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE
from tests.data.tables.support import features, tables

EDGES = "source,target\n0,1\n"
TEXT = {"types": {"note": "text"}}


def column(name, cells):
    return pl.DataFrame({"id": range(len(cells)), name: cells}).write_csv()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_owners_hash_words_alike_and_share_none(tmp_path):
    a = tables(tmp_path / "a", column("note", ["Card lost, card stolen!", None, "Müller"]), EDGES, **TEXT)
    b = tables(tmp_path / "b", column("note", ["rent", "stolen  LOST card", "mu\u0308ller"]), EDGES, **TEXT)
    ours, theirs = features(a.load(0)), features(b.load(0))
    assert ours.sum(1).tolist() == [3, 0, 1]
    np.testing.assert_array_equal(ours[[0, 2]], theirs[[1, 2]])
    schema = draft_schema([a])
    assert schema == draft_schema([b]) == merge_schemas(schema, schema)
    assert schema.format == 2
    assert "stolen" not in str(schema.encoding())


def test_the_hashes_never_change():
    rows, buckets = hashed_words(pl.Series(["Lost card", None, "银行"]), 2048)
    assert (rows.tolist(), buckets.tolist()) == ([0, 0, 2, 2], [54, 1240, 1667, 1861])


def test_text_on_edges_and_the_advice_that_leads_to_it(tmp_path, caplog):
    caplog.set_level("INFO", "fedgraph")
    edges = "source,target,label,note\n" + "".join(f"{i},{i + 1},{i % 2},invoice {i} for the rent\n" for i in range(20))
    tables(tmp_path, None, edges, task="edge").load(0)
    assert "data.types={note:text}" in caplog.text
    inputs = tables(tmp_path, None, edges, task="edge", **TEXT).load(0).edges[EDGE].columns[FEATURES]
    assert inputs.shape == (20, 128)
    assert inputs.all(axis=0).sum() == 4


@pytest.mark.parametrize(
    ("cells", "alike"),
    [
        (["web", "branch", "WEB", "web."], "WEB, web, web."),
        (["credit card", "credit_card", "Credit-Card", "cash"], "Credit-Card, credit card, credit_card"),
        (["Zürich", "Zurich", "Bern"], "Zurich, Zürich"),
        (["A", "A+", "A-", "C", "C++", "v1.5", "v15"], None),
    ],
)
def test_categories_that_differ_only_in_spelling(tmp_path, caplog, cells, alike):
    tables(tmp_path, column("channel", cells * 3), EDGES).load(0)
    found = [message.rpartition("stay apart: ")[2] for message in warnings(caplog)]
    assert found == ([f"{alike}."] if alike else [])


@pytest.mark.parametrize("word", ["unknown", "Unlabeled", "?", "-1", "None"])
def test_a_class_that_may_mean_no_label(tmp_path, caplog, word):
    nodes = column("class", ["0", "1"] * 4 + [word] * 12)
    tables(tmp_path, nodes, EDGES).load(0)
    (message,) = warnings(caplog)
    assert f"data.nulls=[{word}]" in message.replace("'", "")
    caplog.clear()
    graph = tables(tmp_path, nodes, EDGES, nulls=[word]).load(0)
    assert graph.nodes[NODE].columns[LABEL].tolist() == [0, 1] * 4 + [-1] * 12
    assert not warnings(caplog)

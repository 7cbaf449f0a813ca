"""What is read of tables, and how, when the settings say nothing: edge columns, heavy tails, and labels by a rule."""

import logging
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from fedgraph.data.tables.build.graph import encode_tables
from fedgraph.data.tables.infer import draft_schema
from fedgraph.data.tables.join.local import import_tables
from fedgraph.data.tables.schema.merge import merge_schemas
from fedgraph.data.tables.schema.model import load_schema, save_schema, schema_of
from fedgraph.data.tables.schema.tails import choose_log_unit, table_values
from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, LABEL, NODE
from tests.data.tables.support import edge_rows, features, join_all, tables
from tests.processes import REPOSITORY

NODES = "id,age,opened,mule\n1,30,1,0\n2,40,2,1\n3,50,3,0\n"
EDGES = """tx_id,source,target,Amount Paid,booked,step,channel,is_sar,fraud_score,alertId,mule
7,1,2,9.5,2024-01-30,4,web,0,0.2,11,3
8,2,3,20,2024-01-31,5,app,1,0.9,12,4
"""
NO_EDGES = "source,target\n"


def drafted(tmp_path, edges=EDGES, **settings):
    return draft_schema([tables(tmp_path, NODES, edges, **{"task": "node", "label": "mule"} | settings)])


@pytest.mark.parametrize(
    "settings, columns",
    [
        ({}, ["Amount Paid", "booked", "step"]),
        ({"time": "step"}, ["Amount Paid", "booked", "step"]),
        ({"time": {"nodes": "opened", "edges": "step"}}, ["Amount Paid", "booked"]),
        ({"weight": "amount_paid", "exclude": ["booked"]}, ["Amount Paid", "step"]),
        ({"types": {"channel": "category"}}, ["Amount Paid", "booked", "channel", "step"]),
        ({"edge_features": []}, []),
        ({"features": ["age"]}, []),
        ({"task": "link"}, []),
    ],
)
def test_a_task_on_nodes_reads_numbers_and_dates_but_no_ids_or_labels(tmp_path, settings, columns):
    schema = drafted(tmp_path, **settings)
    assert [feature.column for feature in schema.edge_features] == columns
    assert schema.directed == schema.reverse == bool(columns)


def test_the_notice_says_what_is_read_and_how_to_turn_it_off(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        drafted(tmp_path)
    assert "features are Amount Paid, booked, step; data.edge_features=[] turns them off" in caplog.text
    assert "not read, unless data.edge_features lists them: alertId, channel," in caplog.text
    assert all(record.levelno == logging.INFO for record in caplog.records)


@pytest.mark.parametrize("header, directed", [("source,target", False), ("from,to", False), ("payer,payee", True)])
def test_bare_edges_have_a_direction_if_their_columns_say_so(tmp_path, header, directed):
    schema = drafted(tmp_path, f"{header}\n1,2\n")
    assert schema.directed == schema.reverse == directed


def test_a_bad_cell_in_a_column_that_nobody_asked_for_is_a_warning(tmp_path, caplog):
    edges = "source,target,amount\n" + "1,2,5.5\n" * 9 + "2,3,pending\n"
    assert not drafted(tmp_path, edges).edge_features
    assert "column amount is left out" in caplog.text
    with pytest.raises(InputError, match="line 11, column amount"):
        drafted(tmp_path, edges, edge_features=["amount"])


def test_only_heavy_tails_take_a_logarithm():
    random = np.random.default_rng(0)
    light = [random.normal(size=5000), random.uniform(0, 1e9, 5000), random.exponential(size=5000)]
    light += [random.poisson(0.1, 5000), random.normal(100, 5, 5000) * (random.random(5000) < 0.01), np.zeros(50)]
    assert [choose_log_unit(column) for column in light] == [None] * len(light)
    heavy = random.lognormal(6, 2, 5000)
    signed = heavy * random.choice([-1, 1], 5000)
    assert [choose_log_unit(column) for column in (heavy, signed, heavy * 100, heavy / 1e9)] == [10, 10, 1000, 1e-8]


def balances(values, first_id=0, **columns):
    return pl.DataFrame({"id": first_id + np.arange(len(values)), "balance": values, **columns}).write_csv()


HEAVY = np.random.default_rng(0).lognormal(6, 2, 200) * np.resize([1, 1, -1], 200)
LIGHT = np.linspace(100, 200, 50)


def standardised_logarithm(values):
    logarithms = np.sign(values) * np.log(1 + np.abs(values) / 10)
    return (logarithms - logarithms.mean()) / logarithms.std()


def test_a_heavy_tail_is_scaled_by_its_logarithm_in_format_2(tmp_path):
    source = tables(tmp_path, balances(HEAVY), NO_EDGES)
    graph = source.load(0)
    np.testing.assert_allclose(features(graph)[:, 0], standardised_logarithm(HEAVY), atol=1e-6)
    schema = schema_of(graph.encoding)
    np.testing.assert_allclose(table_values(features(graph)[:, 0], schema.features[0]), HEAVY, rtol=1e-5)
    assert draft_schema([source], scaling=True) == schema
    save_schema(schema, tmp_path / "schema.yaml")
    assert "format: 2" in (tmp_path / "schema.yaml").read_text()
    assert load_schema(tmp_path / "schema.yaml") == schema


def test_a_schema_without_anything_new_is_format_1_and_scales_as_it_did(tmp_path):
    source = tables(tmp_path, balances(HEAVY), NO_EDGES)
    schema = draft_schema([source])
    save_schema(schema.with_numeric([replace(schema.features[0], log_unit=None)]), tmp_path / "schema.yaml")
    text = (tmp_path / "schema.yaml").read_text()
    assert "format: 1" in text and "log_unit" not in text
    graph = replace(source, schema=str(tmp_path / "schema.yaml")).load(0)
    np.testing.assert_allclose(features(graph)[:, 0], (HEAVY - HEAVY.mean()) / HEAVY.std(), atol=1e-6)


def test_owners_who_decide_differently_pool_the_sums_of_logarithms(tmp_path):
    owners = {
        "a": tables(tmp_path / "a", balances(LIGHT), NO_EDGES),
        "b": tables(tmp_path / "b", balances(HEAVY), NO_EDGES),
    }
    light, heavy = (draft_schema([source], scaling=True) for source in owners.values())
    schema = merge_schemas(light, heavy)
    assert (light.format, heavy.format, schema.format) == (1, 2, 2)
    assert schema == merge_schemas(heavy, light) == heavy.unscaled()
    joined = join_all([import_tables(name, source, schema, scoring=False) for name, source in owners.items()], 0)
    found = np.concatenate([features(result.partition)[:, 0] for result in joined])
    np.testing.assert_allclose(np.sort(found), np.sort(standardised_logarithm(np.r_[LIGHT, HEAVY])), atol=1e-6)


RATED = "id,age,rating\n1,30,-2.5\n2,40,0\n3,50,4\n4,60,\n"


@pytest.mark.parametrize(
    "rule, classes",
    [
        ({"below": 0}, [1, 0, 0, -1]),
        ({"at_most": 0}, [1, 1, 0, -1]),
        ({"above": 0}, [0, 0, 1, -1]),
        ({"at_least": 0, "below": 4}, [0, 1, 0, -1]),
    ],
)
def test_a_rule_makes_a_number_a_label(tmp_path, rule, classes):
    graph = tables(tmp_path, RATED, NO_EDGES, label="rating", label_rule=rule).load(0)
    assert graph.nodes[NODE].columns[LABEL].tolist() == classes
    assert (graph.target.kind, graph.target.names) == ("class", ("0", "1"))
    save_schema(schema_of(graph.encoding), tmp_path / "schema.yaml")
    by_schema = tables(tmp_path, RATED, NO_EDGES, schema=str(tmp_path / "schema.yaml")).load(0)
    scored = encode_tables(tables(tmp_path, RATED, NO_EDGES), graph.encoding)
    assert by_schema.nodes[NODE].columns[LABEL].tolist() == scored.nodes[NODE].columns[LABEL].tolist() == classes


def test_a_rule_labels_edges(tmp_path):
    edges = "source,target,rating\na,b,-10\nb,c,3\n"
    graph = tables(tmp_path, None, edges, task="edge", label="rating", label_rule={"below": 0}).load(0)
    assert edge_rows(graph, EDGE.reverse(), LABEL) == [("b", "a", 1), ("c", "b", 0)]
    assert not schema_of(graph.encoding).edge_features


@pytest.mark.parametrize(
    "nodes, settings, message",
    [
        (RATED, {"label_rule": {}}, "needs above, at_least, below or at_most"),
        (RATED, {"label_rule": "<0"}, "as in {below:0}"),
        (RATED, {"label_rule": {"under": 0}}, "as in {below:0}"),
        (RATED, {"label": None}, "data.label_rule needs a label"),
        (RATED, {"label_kind": "regression"}, "two classes of one column"),
        (RATED, {"label": ["rating", "age"]}, "two classes of one column"),
        (RATED.replace("-2.5", "bad"), {}, "line 2, column rating: 'bad' is not a number"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused(tmp_path, nodes, settings, message):
    with pytest.raises(InputError, match=message):
        tables(tmp_path, nodes, NO_EDGES, **{"label": "rating", "label_rule": {"below": 0}} | settings).load(0)


def test_owners_must_agree_on_the_rule(tmp_path):
    sources = [tables(tmp_path, RATED, NO_EDGES, label="rating", label_rule={"below": bound}) for bound in (0, 1)]
    ours, theirs = (draft_schema([source]) for source in sources)
    assert merge_schemas(ours, ours) == ours
    with pytest.raises(InputError, match="below 0 and below 1"):
        merge_schemas(ours, theirs)
    save_schema(ours, tmp_path / "schema.yaml")
    with pytest.raises(InputError, match=r"data\.label_rule contradicts"):
        replace(sources[1], schema=str(tmp_path / "schema.yaml")).load(0)


def test_the_sample_of_format_2_keeps_its_meaning(tmp_path):
    samples = REPOSITORY / "tests/samples"
    accounts = samples / "defaults-1/accounts.csv"
    schema = str(samples / "schema-2-scaling/schema.yaml")
    graph = tables(tmp_path, accounts, samples / "defaults-1/transfers.csv", schema=schema).load(0)
    table = pl.read_csv(accounts)
    logarithms = np.log1p(table["balance"].to_numpy() / 10)
    np.testing.assert_allclose(features(graph)[:, 0], (logarithms - logarithms.mean()) / logarithms.std(), atol=1e-6)
    assert graph.nodes[NODE].columns[LABEL].tolist() == table["fraud"].to_list()

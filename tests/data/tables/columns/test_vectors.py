"""Cells that hold vectors, against the same numbers in columns of their own, and lists that are no vectors."""

import io
import json

import numpy as np
import polars as pl
import pytest

from fedgraph.data.tables.build.graph import encode_tables
from fedgraph.data.tables.infer import draft_schema
from fedgraph.data.tables.schema.model import save_schema, schema_of
from fedgraph.errors import InputError
from fedgraph.federation.client.blanking import _withheld_inputs
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE
from tests.data.tables.support import features, tables

RANDOM = np.random.default_rng(0)
FLOATS = RANDOM.normal(size=(20, 12)).round(4)
FLAGS = RANDOM.integers(2, size=(20, 4))
COUNTS = RANDOM.integers(5, size=(20, 6))
EDGES = "source,target\n0,1\n"


def joined(mark, wrapper="{}"):
    return lambda row: wrapper.format(mark.join(map(str, row.tolist())))


SPELLINGS = {
    "commas": joined(","),
    "commas and spaces": joined(", "),
    "spaces": joined(" "),
    "semicolons": joined(";"),
    "pipes": joined("|"),
    "json": lambda row: json.dumps(row.tolist()),
    "tuple": joined(", ", "({})"),
    "postgres": joined(",", "{{{}}}"),
    "nested": joined(", ", "[[{}]]"),
    "numpy": str,
    "numpy repr": repr,
    "numpy scalars": lambda row: str(list(row)),
    "torch": joined(", ", "tensor([{}], dtype=torch.float64)"),
    "decimal commas": lambda row: joined(";")(row).replace(".", ","),
}


def csv(cells, name="feat"):
    return pl.DataFrame({"id": range(len(cells)), name: cells}).write_csv()


def parquet(cells):
    out = io.BytesIO()
    pl.DataFrame({"id": range(len(cells)), "feat": cells}).write_parquet(out)
    return out.getvalue()


def expected(matrix):
    return matrix if matrix is FLAGS else (matrix - matrix.mean(0)) / matrix.std(0)


def kinds(graph):
    return [(feature.column, feature.type) for feature in schema_of(graph.encoding).features]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_place_is_an_input(tmp_path, caplog, spelling):
    for matrix in (FLOATS, FLAGS, COUNTS):
        graph = tables(tmp_path, csv([SPELLINGS[spelling](row) for row in matrix]), EDGES).load(0)
        np.testing.assert_allclose(features(graph), expected(matrix), atol=1e-5)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("matrix", [FLOATS, FLAGS, COUNTS])
def test_parquet_gives_the_schema_and_inputs_of_csv(tmp_path, matrix):
    text = tables(tmp_path, csv(list(map(joined(","), matrix))), EDGES).load(0)
    for cells in (pl.Series(matrix), pl.Series(matrix.tolist())):
        for settings in ({}, {"features": ["feat"]}, {"types": {"feat": "vector"}}):
            graph = tables(tmp_path, parquet(cells), EDGES, **settings).load(0)
            assert graph.encoding == text.encoding
            np.testing.assert_array_equal(features(graph), features(text))
        assert not kinds(tables(tmp_path, parquet(cells), EDGES, exclude=["feat"]).load(0))


def test_vectors_on_edges(tmp_path):
    edges = pl.DataFrame({"source": range(20), "target": range(1, 21), "attr": list(map(str, COUNTS))}).write_csv()
    labelled = csv(["a", "b"] * 11, "label")
    for nodes, settings in ((None, {"edge_features": ["attr"]}), (labelled, {"task": "node"})):
        graph = tables(tmp_path, nodes, edges, **settings).load(0)
        np.testing.assert_allclose(graph.edges[EDGE].columns[FEATURES], expected(COUNTS), atol=1e-5)


def test_gaps_take_the_mean_and_are_marked(tmp_path):
    graph = tables(tmp_path, csv(["[1.5, 2]", None, "[2.5, nan]", "NULL", "[2, 4]"]), EDGES).load(0)
    assert features(graph)[:, 2:].tolist() == [[0, 0], [1, 1], [0, 1], [1, 1], [0, 0]]
    assert features(graph)[:, 1].tolist() == [-1, 0, 0, 0, 1]


def test_a_vector_beside_a_column_with_a_like_name(tmp_path):
    graph = tables(tmp_path, 'id,x,x1\n0,"1,0,1",5\n1,"0,1,1",7\n', EDGES).load(0)
    assert features(graph).tolist() == [[-1, 1, 0, 1], [1, 0, 1, 1]]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1,5", "2,25", "10,0"], "number"),
        (["1,234,567", "2,345,678", "3,456,789"], "number"),
        (["1 200", "3 450", "12 000"], "number"),
        (["1'200.5", "3'450.5"], "number"),
        (["31 01 2024", "28 02 2024"], "date"),
        (["030 1234", "040 5678"], "category"),
        (["a|b", "b|c"], "tokens"),
        (["[3, 5]", "[5]", "[1, 2, 3]"], "tokens"),
        (["[3]", "[5]"], "tokens"),
        (["3 5", "5", "1 2 3"], "tokens"),
    ],
)
def test_what_only_looks_like_a_vector(tmp_path, cells, kind):
    assert kinds(tables(tmp_path, csv(cells, "c"), EDGES).load(0)) == [("c", kind)]


def test_equally_long_bags_of_ids_are_in_doubt_and_a_setting_decides(tmp_path, caplog):
    bags = np.array([RANDOM.choice(9, 3, replace=False) for _ in range(40)])
    for rows in (bags, np.sort(bags)):
        caplog.clear()
        nodes = csv(list(map(joined("|"), rows)), "c")
        assert features(tables(tmp_path, nodes, EDGES).load(0)).tolist() == np.eye(9)[rows].sum(1).tolist()
        assert "set data.types={c:vector}" in caplog.text
    assert features(tables(tmp_path, nodes, EDGES, types={"c": "vector"}).load(0)).shape == (40, 3)
    sizes = csv([f"[{20 + i}, {160 + i}]" for i in range(20)], "c")
    assert features(tables(tmp_path, sizes, EDGES).load(0)).shape == (20, 2)
    assert "set data.types={c:tokens}" in caplog.text


def test_numpys_print_form_of_ids_and_of_long_vectors(tmp_path):
    graph = tables(tmp_path, csv([str(np.array(ids)) for ids in ([3, 10], [10], [1, 3, 10])]), EDGES).load(0)
    assert features(graph).tolist() == [[0, 1, 1], [0, 0, 1], [1, 1, 1]]
    with pytest.raises(InputError, match="was shortened when it was printed"):
        tables(tmp_path, csv([str(np.arange(2000) / 7)] * 2), EDGES).load(0)


def test_a_policy_names_a_vector_as_one_column(tmp_path):
    graph = tables(tmp_path, 'id,feat,x\n0,"1,0,1",5\n1,"0,1,1",7\n', EDGES).load(0)
    assert _withheld_inputs(graph.schema, ["feat"])[NODE].tolist() == [True, False, False, False]


def test_a_cell_of_another_length_is_refused(tmp_path):
    cells = list(map(joined(","), FLOATS))
    with pytest.raises(InputError, match=r"line 21, column feat: '1.5,2.5' is not a vector of 12 numbers"):
        tables(tmp_path, csv([*cells[:-1], "1.5,2.5"]), EDGES).load(0)
    trained = tables(tmp_path, csv(cells), EDGES).load(0)
    np.testing.assert_array_equal(
        features(encode_tables(tables(tmp_path, csv(cells[:2]), EDGES), trained.encoding)), features(trained)[:2]
    )
    with pytest.raises(InputError, match="vectors of 13 numbers, and the schema has 12"):
        encode_tables(tables(tmp_path, csv([cell + ",1" for cell in cells]), EDGES), trained.encoding)


def test_a_schema_keeps_its_meaning_and_agrees_with_its_settings(tmp_path):
    nodes = csv(list(map(joined(","), FLAGS)))
    path = tmp_path / "schema.yaml"
    old = draft_schema([tables(tmp_path, nodes, EDGES, types={"feat": "tokens"})])
    assert old.format == 1
    save_schema(old, path)
    assert kinds(tables(tmp_path, nodes, EDGES, schema=str(path)).load(0)) == [("feat", "tokens")]
    settings = {"features": ["feat"], "types": {"feat": "vector"}}
    save_schema(draft_schema([tables(tmp_path, nodes, EDGES, **settings)]), path)
    np.testing.assert_array_equal(features(tables(tmp_path, nodes, EDGES, schema=str(path), **settings).load(0)), FLAGS)


@pytest.mark.parametrize(("matrix", "kind"), [(FLAGS, "multilabel"), (FLOATS, "regression")])
def test_a_vector_as_the_label(tmp_path, matrix, kind):
    config = tables(tmp_path, csv(list(map(joined(", ", "[{}]"), matrix)), "label"), EDGES)
    graph = config.load(0)
    assert (graph.target.kind, kinds(graph)) == (kind, [])
    for read in (graph, encode_tables(config, graph.encoding)):
        np.testing.assert_allclose(read.nodes[NODE].columns[LABEL], matrix, atol=1e-6)

"""Ends that match something else than the guessed id, and advice that works and loses little."""

import re

import pytest

from fedgraph.data.tables.build.graph import encode_tables
from fedgraph.data.tables.join.local import import_tables
from fedgraph.data.tables.schema.model import schema_of
from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, LABEL, NODE
from tests.data.tables.support import tables


def ring(first=0):
    return "source,target\n" + "".join(f"{i + first},{(i + 1) % 20 + first}\n" for i in range(20))


def nodes(header, row):
    return f"{header},label\n" + "".join(f"{row(i)},{i}.5\n" for i in range(20))


def refusal(config):
    with pytest.raises(InputError) as caught:
        config.load(0)
    return str(caught.value)


@pytest.mark.parametrize(
    ("table", "first", "setting"),
    [
        (nodes("id,days,new_id", lambda i: f"{9000 + i},{100 + i % 7},{i}"), 0, "new_id"),
        (nodes("id,number", lambda i: f"{i * 7 % 20 + 1},{i}"), 0, "number"),
        (nodes("name", lambda i: f"n{i}"), 0, "rows_from_0"),
        (nodes("name", lambda i: f"n{i}"), 1, "rows_from_1"),
        (nodes("id", lambda i: i + 1), 0, "rows_from_0"),
        (nodes("id", lambda i: i), 1, "rows_from_1"),
        (nodes("x", lambda i: i / 3), 0, "rows_from_0"),
        (nodes("x", lambda i: i % 3), 0, "rows_from_0"),
    ],
)
def test_the_advised_id_gives_the_right_graph(tmp_path, table, first, setting):
    message = refusal(tables(tmp_path, table, ring(first)))
    assert re.search(r"data\.id=(\w+)", message)[1] == setting
    assert "=drop" not in message
    config = tables(tmp_path, table, ring(first), id=setting)
    graph = config.load(0)
    assert "id" not in [feature.column for feature in schema_of(graph.encoding).features]
    for read in (graph, encode_tables(tables(tmp_path, table, ring(first)), graph.encoding)):
        rows = read.nodes[NODE].columns[LABEL].ravel()
        edges = read.edges[EDGE]
        assert sorted((rows[edges.sources] - rows[edges.targets]) % 20) == [1] * 20 + [19] * 20


def test_dropping_does_not_hide_a_wrong_guess(tmp_path, caplog):
    table = nodes("id,new_id", lambda i: f"{9000 + i},{i}")
    assert "data.id=new_id" in refusal(tables(tmp_path, table, ring(), unknown_nodes="drop"))
    tables(tmp_path, nodes("id", lambda i: i + 1), ring(), unknown_nodes="drop").load(0)
    assert "data.id=rows_from_0" in caplog.text
    with pytest.raises(InputError, match=r"data\.id=new_id"):
        import_tables("a", tables(tmp_path, table, ring()))


def test_two_columns_that_both_match(tmp_path, caplog):
    tables(tmp_path, nodes("id,new_id", lambda i: f"{i * 7 % 20},{i}"), ring()).load(0)
    assert "match both id, which is taken as the id, and new_id" in caplog.text


def test_no_advice_drops_most_of_the_data(tmp_path):
    message = refusal(tables(tmp_path, nodes("id", lambda i: f"A{i}"), ring(100)))
    assert "such as 'A0', 'A1', 'A2'" in message
    assert "=drop" not in message
    assert "=drop" not in refusal(tables(tmp_path, nodes("id", lambda i: i % 4), ring()))
    edges = "source,target,source_owner,target_owner\n0,1,b,c\n1,2,b,c\n2,3,a,b\n"
    with pytest.raises(InputError, match=r"Check name=, and give"):
        import_tables("a", tables(tmp_path, nodes("id", str), edges))

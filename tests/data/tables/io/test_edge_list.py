import io

import numpy as np
import pytest

from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, TIME
from tests.data.tables.support import edge_rows, pairs, tables

PAIRS = [(i, (i + step) % 6) for i in range(6) for step in (1, 2)]


def rows(separator=" ", *more):
    return "".join(separator.join(map(str, (*pair, *more))) + "\n" for pair in PAIRS)


PUBLISHED = {
    "snap": "# Directed graph (each pair once): g.txt\n# Nodes: 6 Edges: 12\n# FromNodeId\tToNodeId\n" + rows("\t"),
    "sizes in a comment": "# Nodes: 6 Edges: 12\n" + rows(),
    "a sentence as wide as the table": "# edges from snap\n" + rows(" ", 1),
    "a long licence": '# "It may be copied, shared, and sold\n' * 300 + rows(),
    "header with spaces over tabs": "# source target weight\n" + rows("\t", 1),
    "header with no space": "#source target\n" + rows(),
    "header in another order": "# time target source\n" + "".join(f"9 {v} {u}\n" for u, v in PAIRS),
    "header, then more comments": "% dst, src\n% made today, by us\n" + "".join(f"{v},{u}\n" for u, v in PAIRS),
    "comments above a header": "# from the ledger\n// second try\nsource,target\n" + rows(","),
    "comments between rows": rows().replace("\n3 4", "\n# the second half of it\n#9 9\n3 4") + "% end\n",
    "comments between commas": "src,dst\n" + rows(",").replace("\n3,4", "\n# 7,8\n# a, b, c\n3,4") + "#end\n",
    "konect": "% asym unweighted\n% 12 6 6\n" + rows(),
    "nodes": "6\n" + rows(),
    "nodes, then edges": "6\n12\n" + rows(),
    "nodes and edges": "6 12\n" + rows(),
    "nodes and edges over tabs": "6 12\n" + rows("\t"),
    "nodes and edges over weights": "6 12\n" + rows(" ", 0.5),
    "rows, columns and edges": "%MatrixMarket matrix coordinate pattern general\n6 6 12\n" + rows(),
    "rows, columns and edges over weights": "6 6 12\n" + rows(" ", 3),
    "neo4j": ":END_ID,:START_ID,:TYPE\n" + "".join(f"{v},{u},KNOWS\n" for u, v in PAIRS),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_edge_lists_as_published(tmp_path, name, caplog):
    graph = tables(tmp_path, None, PUBLISHED[name], directed=True, edge_features=[]).load(0)
    assert pairs(graph) == sorted((str(u), str(v)) for u, v in PAIRS)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_commented_header_names_the_columns(tmp_path):
    graph = tables(tmp_path, None, "# a b stamp\n1 2 50\n", time="stamp").load(0)
    assert edge_rows(graph, EDGE, TIME)[0] == ("1", "2", 50)


@pytest.mark.parametrize(
    ("edges", "settings", "first"),
    [
        ("6 11\n" + rows(), {}, ("6", "11")),
        ("6 12\n" + rows(), {"header": False}, ("6", "12")),
        ("source,target\nx,y\n#tag,#other\n", {}, ("#tag", "#other")),
        ("source,target\n1,2\n#N/A,2\n", {}, ("#N/A", "2")),
        ('source,target\n1,2\n"a\n# b",c\n', {}, ("a\n# b", "c")),
        ("source,target\n1,2\n3,4\n100005,INV2000\n", {}, ("100005", "INV2000")),
        ("1 2 0.5\n2 3 0.5\n3 1 2\n", {}, ("1", "2")),
    ],
)
def test_rows_that_resemble_sizes_comments_or_a_matrix_are_kept(tmp_path, edges, settings, first):
    assert first in pairs(tables(tmp_path, None, edges, directed=True, **settings).load(0))


def saved(array, **options):
    text = io.StringIO()
    np.savetxt(text, array, **{"fmt": "%g"} | options)
    return text.getvalue()


RING = np.roll(np.eye(7), 1, axis=1)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (saved(RING), "an adjacency matrix"),
        (saved(RING * 2.5, delimiter=",", fmt="%.18e"), "an adjacency matrix"),
        (saved(RING, delimiter=",", header="0,1,2,3,4,5,6", comments=""), "an adjacency matrix"),
        ("0 1 1\n1 0 0\n1 0 0\n", "an adjacency matrix"),
        (",u,v,w\nu,0,1,0\nv,1,0,1\nw,0,1,0\n", "an adjacency matrix"),
        (saved(np.vstack([RING, RING])), "a matrix"),
        (saved(np.random.default_rng(0).normal(size=(30, 4))), "a matrix"),
        (saved(np.array(PAIRS).T), "an edge_index"),
        ("0 1 2 3\n1 0\n2 0 3\n3 0 2\n", "an adjacency list"),
        (saved((np.arange(9)[:, None] + [0, 2, 3, 5]) % 9), "an adjacency list"),
        ("6 6 13\n" + rows(), "12 rows follow and not 13"),
        ("3 2\n2 1\n1 0\n", "cannot tell whether '3 2' is an edge"),
    ],
)
def test_what_is_no_edge_list_is_not_read_as_one(tmp_path, edges, message):
    with pytest.raises(InputError, match=message):
        tables(tmp_path, None, edges).load(0)


def sizes(graph):
    return {name: len(nodes) for name, nodes in graph.nodes.items()}


def test_two_id_spaces_stay_apart(tmp_path):
    konect = "% bip unweighted\n1 1\n1 2\n2 3\n"
    assert sizes(tables(tmp_path, None, konect).load(0)) == {"left": 2, "right": 3}
    assert sizes(tables(tmp_path, None, konect, source_type="a", target_type="b").load(0)) == {"a": 2, "b": 3}
    with pytest.raises(InputError, match="different kinds of node"):
        tables(tmp_path, "id,x\n1,1\n2,2\n3,5\n", konect).load(0)
    neo4j = ":START_ID(Actor),role,:END_ID(Movie)\n1,x,1\n1,y,2\n2,z,1\n"
    assert sizes(tables(tmp_path, None, neo4j).load(0)) == {"Actor": 2, "Movie": 2}
    nodes = {"films": "year:int,key:ID(Movie)\n1999,1\n2003,2\n2004,3\n", "people": "age,:ID(Actor)\n30,1\n40,2\n"}
    graph = tables(tmp_path, nodes, neo4j, features=["year", "age"]).load(0)
    assert sizes(graph) == {"films": 3, "people": 2}
    assert next(iter(graph.edges))[::2] == ("people", "films")

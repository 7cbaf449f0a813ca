"""Edge tables with contents, and tables of several types."""

import pytest

from fedgraph.data.tables.build.graph import encode_tables
from fedgraph.data.tables.infer import draft_schema
from fedgraph.data.tables.schema.merge import merge_schemas
from fedgraph.data.tables.schema.model import load_schema, save_schema, schema_of
from fedgraph.errors import InputError
from fedgraph.graph.partitioners.base import partitioners
from fedgraph.graph.schema import EDGE, NODE, EdgeType
from tests.data.tables.support import edge_rows, tables

TRANSFERS = """tx,from,to,ts,amount,kind,is_fraud
t0,a,b,1,10,wire,0
t1,a,b,1,10,wire,1
t2,b,a,2,,card,0
t3,c,c,3,40,card,
"""
ACCOUNTS = "id,age,is_fraud\na,30,1\nb,40,0\nc,50,0\n"
BACK = EDGE.reverse()


def feature_names(graph):
    return {name: [one.column for one in part.features] for name, part in schema_of(graph.encoding).parts.items()}


def test_transfers_are_stored_from_both_ends_with_one_label(tmp_path):
    graph = tables(tmp_path, None, TRANSFERS, label="is_fraud", time="ts", edge_id="tx", split=[0.5, 0.25, 0.25]).load(
        0
    )
    assert (graph.target.level, graph.target.edge_type, graph.target.names) == ("edge", EDGE, ("0", "1"))
    low, high = -(0.5**0.5), 2**0.5
    # amount, amount is missing, card, wire
    expected = [
        ("a", "b", "t0", 1, 1, pytest.approx([low, 0, 0, 1])),
        ("a", "b", "t1", 1, 1, pytest.approx([low, 0, 0, 1])),
        ("b", "a", "t2", 2, 4, pytest.approx([0, 1, 1, 0])),
        ("c", "c", "t3", 3, 4, pytest.approx([high, 0, 1, 0])),
    ]
    assert edge_rows(graph, EDGE, "id", "time", "split", "x") == expected
    assert sorted((b, a, *rest) for a, b, *rest in edge_rows(graph, BACK, "id", "time", "split", "x")) == expected
    assert {row[2]: row[3] for row in edge_rows(graph, BACK, "id", "y")} == {"t0": 0, "t1": 1, "t2": 0, "t3": -1}
    assert (graph.edges[EDGE].columns["y"] == -1).all()
    # A degree would count later transfers.
    assert graph.structural == (NODE,) and graph.nodes[NODE].columns["x"].tolist() == [[1]] * 3


def test_equal_rows_stay_apart_and_go_by_their_positions(tmp_path):
    graph = tables(tmp_path, None, "from,to,fraud\na,b,x\na,b,x\nb,a,y\na,b,y\n", task="edge").load(0)
    assert edge_rows(graph, BACK, "id", "y") == [
        ("a", "b", "2", 1),
        ("b", "a", "0", 0),
        ("b", "a", "1", 0),
        ("b", "a", "3", 1),
    ]


def test_an_undirected_edge_has_its_label_at_its_sources_owner(tmp_path):
    graph = tables(tmp_path, None, "from,to,y\nb,a,p\nb,c,q\nc,c,p\n", label="y", directed=False).load(0)
    assert list(graph.edges) == [EDGE]
    assert edge_rows(graph, EDGE, "id", "y", "reversed") == [
        ("a", "b", "0", 0, True),
        ("b", "a", "0", -1, False),
        ("b", "c", "1", -1, False),
        ("c", "b", "1", 1, True),
        ("c", "c", "2", 0, True),
    ]


@pytest.mark.parametrize(
    ("settings", "level", "of_nodes", "of_edges"),
    [
        ({"task": "edge"}, "edge", ["age"], ["amount", "kind"]),
        ({"task": "edge", "label": "is_fraud", "features": ["amount"]}, "edge", [], ["amount"]),
        ({"label": {"edges": "is_fraud"}, "exclude": ["kind"]}, "edge", ["age"], ["amount"]),
        ({"label": "is_fraud"}, "node", ["age"], []),
        ({"label": "is_fraud", "features": ["age", "amount"]}, "node", ["age"], ["amount"]),
        ({"edge_features": ["kind"]}, "node", ["age"], ["kind"]),
        ({"task": "link"}, None, ["age"], []),
    ],
)
def test_columns_are_found_in_whichever_table_has_them(tmp_path, settings, level, of_nodes, of_edges):
    graph = tables(tmp_path, ACCOUNTS, TRANSFERS, time="ts", **settings).load(0)
    assert (graph.target and graph.target.level) == level
    assert feature_names(graph) == {NODE: of_nodes, EDGE: of_edges}
    assert (BACK in graph.edges) == bool(of_edges)


def test_links_split_by_time_or_by_a_column(tmp_path):
    rows = "".join(f"{i},{i + 1},{19 - i},{i},{'test' if i % 2 else 'train'}\n" for i in range(20))
    timed = tables(tmp_path, None, "from,to,ts,w,part\n" + rows, time="ts", weight="w", task="link").load(0)
    found = {(time, weight, flag) for _, _, time, weight, flag in edge_rows(timed, EDGE, "time", "weight", "split")}
    assert found == {(t, 19 - t, 1 if t < 14 else 2 if t < 17 else 4) for t in range(20)}
    given = tables(tmp_path, None, "from,to,ts,w,part\n" + rows, split="part").load(0)
    assert all(flag == (4 if min(int(a), int(b)) % 2 else 1) for a, b, flag in edge_rows(given, EDGE, "split"))


def test_new_transfers_take_the_frozen_encoding(tmp_path):
    trained = tables(tmp_path, None, TRANSFERS, task="edge", time="ts").load(0)
    fresh = encode_tables(tables(tmp_path, None, "KIND,amount,ts,to,from,tx\ncash,40,9,x,y,new\n"), trained.encoding)
    assert trained.schema.difference(fresh.schema) is None
    assert edge_rows(fresh, EDGE, "id", "x") == [("y", "x", "new", pytest.approx([2**0.5, 0, 0, 0]))]


def owners(graph, column):
    assignment = partitioners.parse({"name": "column", "column": column, "halo_hops": 1}).assign(graph, None, 0)
    return {
        f"{name} {one}": assignment.clients[owner]
        for name, nodes in graph.nodes.items()
        for one, owner in zip(nodes.ids.tolist(), assignment.owners[name], strict=True)
    }


def test_owners_come_from_the_edges_or_else_from_the_neighbours(tmp_path):
    both = tables(tmp_path, None, "from,to,from_bank,to_bank\n1,2,p,q\n3,1,q,p\n", owner="bank").load(0)
    assert owners(both, "bank") == {"node 1": "p", "node 2": "q", "node 3": "q"}
    one = tables(tmp_path, None, "from,to,bank\n1,2,p\n2,4,q\n3,4,q\n1,4,p\n", owner="bank").load(0)
    assert owners(one, "bank") == {"node 1": "p", "node 2": "q", "node 3": "q", "node 4": "q"}


USERS, ITEMS = "user_id,age,label\n1,20,x\n2,30,y\n", "item_id,colour\n1,red\n2,red\n3,blue\n"
BUYS, KNOWS = "user_id,item_id\n1,1\n2,1\n2,3\n", "source,target\n1,2\n"
MIXED = "id,kind,age,colour,label\n1,user,20,,x\n2,user,30,,y\n1,item,,red,\n2,item,,red,\n3,item,,blue,\n"
MIXED_EDGES = "source,target,how,target_type\n1,1,buys,item\n2,1,buys,item\n2,3,buys,item\n1,2,knows,user\n"
FILES = ({"user": USERS, "item": ITEMS}, {"buys": BUYS, "knows": KNOWS})
FROM_USERS = {"source_type": {"knows": "user"}, "target_type": {"knows": "user"}}


@pytest.mark.parametrize(
    ("nodes", "edges", "settings"),
    [(*FILES, FROM_USERS), (MIXED, MIXED_EDGES, {"node_type": "kind", "edge_type": "how", "source_type": "user"})],
)
def test_types_from_files_or_from_columns(tmp_path, nodes, edges, settings):
    graph = tables(tmp_path, nodes, edges, **settings).load(0)
    buys, knows = EdgeType("user", "buys", "item"), EdgeType("user", "knows", "user")
    assert {name: edge_rows(graph, name) for name in graph.edges} == {
        buys: [("1", "1"), ("2", "1"), ("2", "3")],
        buys.reverse(): [("1", "1"), ("1", "2"), ("3", "2")],
        knows: [("1", "2"), ("2", "1")],
    }
    assert graph.nodes["user"].columns["x"].tolist() == [[-1], [1]]
    assert graph.nodes["item"].columns["x"].tolist() == [[0, 1], [0, 1], [1, 0]]
    assert (graph.target.node_type, graph.nodes["user"].columns["y"].tolist()) == ("user", [0, 1])
    save_schema(schema_of(graph.encoding), tmp_path / "schema.yaml")
    again = encode_tables(tables(tmp_path, nodes, edges), load_schema(tmp_path / "schema.yaml").encoding())
    assert again.schema.difference(graph.schema) is None
    assert all(edge_rows(again, one) == edge_rows(graph, one) for one in graph.edges)


def test_the_ends_of_one_table_may_be_two_types(tmp_path):
    graph = tables(tmp_path, None, "item,user\n1,1\n1,2\n", source_type="user", target_type="item").load(0)
    assert edge_rows(graph, EdgeType("user", "to", "item")) == [("1", "1"), ("2", "1")]
    by_id = tables(tmp_path, {"user": "id\nu1\nu2\n", "item": "id\ni1\n"}, "from,to\nu1,i1\nu1,u2\n").load(0)
    assert {name[::2]: len(edges) for name, edges in by_id.edges.items()} == {
        ("user", "item"): 1,
        ("item", "user"): 1,
        ("user", "user"): 2,
    }


def test_users_and_items_that_share_ids_are_pointed_out(tmp_path, caplog):
    tables(tmp_path, None, BUYS).load(0)
    assert "set data.source_type=user data.target_type=item" in caplog.text


def test_drafts_unite_their_types(tmp_path):
    shop = draft_schema([tables(tmp_path, {"item": ITEMS}, {"buys": BUYS}, source_type="user", target_type="item")])
    club = draft_schema([tables(tmp_path, {"user": USERS}, {"knows": KNOWS})])
    whole = draft_schema([tables(tmp_path, *FILES, **FROM_USERS)])
    assert merge_schemas(shop, club) == merge_schemas(club, shop) == whole


@pytest.mark.parametrize(
    ("nodes", "edges", "settings", "message"),
    [
        (ACCOUNTS, TRANSFERS, {"features": ["amont"]}, "no column 'amont'.*Did you mean amount"),
        (None, TRANSFERS, {"weight": "amount"}, "line 4, column amount: the empty cell is no weight"),
        (None, TRANSFERS, {"label": "to", "target": "to"}, "to is an end"),
        (None, TRANSFERS, {"task": "edge", "features": ["is_fraud"], "label": "is_fraud"}, "cannot be a feature"),
        (None, TRANSFERS, {"task": "edge", "reverse": False}, "need both ends"),
        (None, TRANSFERS, {"task": "edge", "edge_type": "kind"}, r"all have labels.*data.label=\{card:is_fraud\}"),
        (None, TRANSFERS, {"owner": "bank"}, "no column 'bank'"),
        (*FILES, {}, "line 2, column source: '1' could be a node of more than one.*data.source_type"),
        (*FILES, FROM_USERS | {"id": {"users": "user_id"}}, "names the type 'users'"),
        (ITEMS, BUYS, {"source_type": "user", "target_type": "item"}, "name the node table's"),
    ],
)
def test_refusals(tmp_path, nodes, edges, settings, message):
    with pytest.raises(InputError, match=message):
        tables(tmp_path, nodes, edges, **settings).load(0)

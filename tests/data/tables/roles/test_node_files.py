"""Several node tables, joined by id."""

import numpy as np
import pytest

from fedgraph.data.base import sources
from fedgraph.errors import InputError
from fedgraph.graph.schema import LABEL, NODE
from tests.data.tables.support import DEFAULTS, features, tables

EDGES = "source,target\n0,1\n1,2\n"
PEOPLE = "id,age\n0,30\n1,40\n2,70\n"


def load(folder, files, **settings):
    for name, content in (files | {"edges.csv": EDGES}).items():
        (folder / name).write_text(content)
    paths = {"nodes": [str(folder / name) for name in files], "edges": str(folder / "edges.csv")}
    return sources.parse(DEFAULTS | settings | paths).load(0)


@pytest.mark.parametrize("order", [1, -1])
def test_the_join_equals_the_table_joined_by_hand(tmp_path, order):
    files = {"a.csv": PEOPLE, "b.csv": "label,person\nok,2\nbad,0\n", "c.csv": "ID,city,age\n1,Rome,40\n2,Oslo,\n"}
    files["b.csv"] = files["b.csv"].replace("person", "person_id")
    graph = load(tmp_path, dict(list(files.items())[::order]))
    by_hand = tables(tmp_path, "id,age,label,city\n0,30,bad,\n1,40,,Rome\n2,70,ok,Oslo\n", EDGES).load(0)
    assert graph.nodes[NODE].ids.tolist() == ["0", "1", "2"]
    assert graph.nodes[NODE].columns[LABEL].tolist() == [0, -1, 1]
    np.testing.assert_array_equal(features(graph), features(by_hand))


def test_a_json_object_keyed_by_id(tmp_path):
    files = {"nodes.csv": "id,new_id\n9000,0\n9001,1\n9002,2\n", "features.json": '{"0": [3, 5], "1": [5]}'}
    graph = load(tmp_path, files, id="new_id", exclude=["id"])
    assert features(graph).tolist() == [[1, 1], [0, 1], [0, 0]]
    with pytest.raises(InputError, match=r"set data\.id=new_id"):
        load(tmp_path, files)


def test_tables_without_a_header_or_without_ids(tmp_path):
    graph = load(tmp_path, {"x.csv": "0,1.5,7.5\n1,2.5,7.5\n2,3.5,7.5\n", "y.csv": "txId,class\n2,a\n1,b\n"})
    assert (features(graph).shape, graph.nodes[NODE].columns[LABEL].tolist()) == ((3, 2), [-1, 1, 0])
    graph = load(tmp_path, {"x.csv": "p,q\n1.5,7.5\n2.5,7.5\n3.5,1\n", "y.csv": "label\nb\na\nb\n"}, id="rows_from_0")
    assert (features(graph).shape, graph.nodes[NODE].columns[LABEL].tolist()) == ((3, 2), [1, 0, 1])


def test_owners_that_reuse_ids(tmp_path):
    main = "id,owner\n0,a\n1,a\n2,a\n7,a\n7,b\n"
    graph = load(tmp_path, {"a.csv": main, "b.csv": "id,owner,label\n7,b,x\n7,a,y\n"})
    assert graph.nodes[NODE].columns[LABEL].tolist() == [-1, -1, -1, 1, 0]
    with pytest.raises(InputError, match="is the id of several nodes"):
        load(tmp_path, {"a.csv": main, "b.csv": "id,label\n7,x\n"})


@pytest.mark.parametrize(
    ("further", "message"),
    [
        ("id,x\n1,5\n1,6\n", r"b.csv, line 3, column id: '1' repeats an id"),
        ("id,age,x\n1,41,5\n", r"column age: '40' is not the value that .*b.csv gives"),
        ("id,x\n7,5\n8,6\n", r"b.csv, line 2, column id: '7' is no id in"),
    ],
)
def test_tables_that_do_not_fit(tmp_path, further, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, {"a.csv": PEOPLE, "b.csv": further})


def test_rows_of_other_nodes_are_reported(tmp_path, caplog):
    assert len(load(tmp_path, {"a.csv": PEOPLE, "b.csv": "id,x\n0,5\n1,6\n9,7\n"}).nodes[NODE]) == 3
    assert "'9' is no id in" in caplog.text

"""Tables that could be misread without anyone noticing."""

import pytest

from fedgraph.cli.main import run
from fedgraph.data.tables.infer import draft_schema
from fedgraph.data.tables.join.local import import_tables
from fedgraph.data.tables.schema.merge import merge_schemas
from fedgraph.errors import InputError
from fedgraph.graph.schema import NODE
from tests.data.tables.support import tables

NODES = "account,age,label\n1,30,ok\n2,40,fraud\n3,50,ok\n"
EDGES = "source,target\n2,3\n"
OWNED = "source,target,target_owner\n1,2,a\n3,2,b\n"


def ids(graph):
    return graph.nodes[NODE].ids.tolist()


def test_another_owners_node_is_not_taken_for_an_own_one(tmp_path, caplog):
    with pytest.raises(InputError, match=r"line 2, column target: '2' is an id at several owners.*fedgraph import"):
        tables(tmp_path, NODES, OWNED).load(0)
    tables(tmp_path, NODES, OWNED, ids="global").load(0)
    assert "by id alone" not in caplog.text
    tables(tmp_path, NODES, OWNED.replace("3,2", "2,3")).load(0)
    assert "by id alone" in caplog.text


def test_a_first_row_that_holds_a_likely_column_name_is_kept(tmp_path):
    assert ids(tables(tmp_path, "1,3.5,fraud\n2,2.5,ok\n3,1,ok\n", EDGES).load(0)) == ["1", "2", "3"]
    with pytest.raises(InputError, match=r"line 1: cannot tell .*data\.header"):
        tables(tmp_path, "1,4,owner\n2,5,tenant\n3,6,tenant\n", EDGES).load(0)
    for header in ("0,1,label", "id,2023,2024"):
        assert ids(tables(tmp_path, header + "\n2,5,a\n3,6,b\n", EDGES).load(0)) == ["2", "3"]


def test_row_numbers_are_neither_nodes_nor_ends(tmp_path):
    assert ids(tables(tmp_path, "Unnamed: 0,account\n0,2\n1,3\n", EDGES).load(0)) == ["2", "3"]
    with pytest.raises(InputError, match=r"data\.source and data\.target"):
        tables(tmp_path, None, "txn,a,b\n100,1,2\n101,2,3\n").load(0)


def test_columns_that_differ_from_the_schema(tmp_path, caplog):
    schema = draft_schema([tables(tmp_path, NODES, OWNED)])
    renamed = tables(tmp_path, "age,acct\n30,1\n40,2\n50,3\n", OWNED.replace("target_owner", "institute"))
    assert sorted(import_tables("a", renamed, schema).nodes[NODE].book.ids.tolist()) == ["1", "2", "3"]
    assert "has no column target_owner" in caplog.text
    import_tables("A", tables(tmp_path, NODES, OWNED), schema)
    assert "names the owners a, b, and never A" in caplog.text


@pytest.mark.parametrize(
    ("nodes", "warning"),
    [
        ("id,label\n1,1\n2,0\n3,?\n", "column label mixes numbers with '?'"),
        ("id,x\n1,1.5\n2,2.5\n3,unknown\n", "column x mixes numbers with 'unknown'"),
        ("id,label\n1,fraud\n2,\n3,\n", "only one class"),
        ("id,owner\n2,North\n3,north\n", "owners differ only in case or punctuation, and stay apart: North, north"),
    ],
)
def test_doubtful_readings_are_pointed_out(tmp_path, caplog, nodes, warning):
    tables(tmp_path, nodes, EDGES).load(0)
    assert warning in caplog.text


@pytest.mark.parametrize("types", [None, {"tags": "tokens"}])
def test_merging_takes_the_wider_reading(tmp_path, types):
    contents = [
        ("id,kids,tags\n2,0,x\n3,1,y\n", EDGES),
        ("id,kids,tags,label\n2,0,x,p\n3,1,y,r\n", EDGES),
        ("id,kids,tags,label\n2,0,x|z,p|q\n3,4,z,p\n", OWNED),
    ]
    a, b, c = (draft_schema([tables(tmp_path, *pair, types=types)]) for pair in contents)
    merged = merge_schemas(merge_schemas(a, b), c)
    kids, tags = merged.features
    assert (kids.type, tags.separator, tags.values) == ("number", "|", ("x", "y", "z"))
    assert (merged.label.kind, merged.label.names) == ("multilabel", ("p", "q", "r"))
    assert merged.columns.target_owner == "target_owner"


def test_a_draft_takes_no_schema(tmp_path, capsys):
    assert run(["schema", "data.edges=e.csv", "data.schema=s.yaml", f"out={tmp_path}/out.yaml"]) == 2
    assert "Leave data.schema out" in capsys.readouterr().err


def test_a_model_trained_without_cut_edges_scores_without_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = "id,Bank,x,label\n" + "".join(f"{i},b{i % 2},{i % 7},c{i % 3}\n" for i in range(30))
    tables(tmp_path, nodes, "source,target\n" + "".join(f"{i},{i * i % 29 // 2}\n" for i in range(30)))
    files = "data.nodes=nodes.csv data.edges=edges.csv"
    data = f"data=tables {files} partition=column partition.column=bank"
    for command in (
        f"simulate {data} exchange=none rounds=1 out=whole",
        f"partition {data} out=parts",
        "simulate data=partitions data.root=parts exchange=none rounds=1 out=split",
        "predict run=split out=0.csv",
        "predict run=whole out=1.csv",
        f"predict run=split {files} out=2.csv",
        f"predict run=whole/model.safetensors {files} out=3.csv",
    ):
        assert run(command.split()) == 0
    assert len({(tmp_path / f"{i}.csv").read_text() for i in range(4)}) == 1

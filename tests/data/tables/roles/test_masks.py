"""Mask columns are the split."""

import pytest

from fedgraph.data.tables.build.graph import encode_tables
from fedgraph.data.tables.infer import draft_schema
from fedgraph.data.tables.join.local import import_tables
from fedgraph.data.tables.schema.model import schema_of
from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, NODE, SPLIT
from tests.data.tables.support import features, tables

EDGES = "source,target\n0,1\n"
MASKS = "train_mask,val_mask,test_mask"
PARTS = [1] * 4 + [2] * 4 + [4] * 11 + [0]


def cells(part, no="False", yes="True"):
    return ",".join(yes if part == flag else no for flag in (1, 2, 4))


def nodes(names=MASKS, *spelling):
    return f"id,label,{names},f\n" + "".join(f"{i},{i % 2},{cells(p, *spelling)},{i}.5\n" for i, p in enumerate(PARTS))


def feature_names(graph):
    return [feature.column for part in schema_of(graph.encoding).parts.values() for feature in part.features]


@pytest.mark.parametrize(
    ("names", "spelling"),
    [
        (MASKS, ()),
        ("is_train,is_valid,is_test", ("0", "1")),
        ("Train,Validation,Test", ("", "1.0")),
        ("mask_train,mask_dev,mask_test", ("no", "yes")),
        ("trainMask,valMask,testMask", ('"[0, 1]"', '"[1, 0]"')),
    ],
)
def test_masks_are_the_split_and_no_features(tmp_path, caplog, names, spelling):
    config = tables(tmp_path, nodes(names, *spelling), EDGES)
    graph = config.load(0)
    assert graph.nodes[NODE].columns[SPLIT].tolist() == PARTS
    assert feature_names(graph) == ["f"]
    assert sorted(import_tables("a", config, draft_schema([config])).nodes[NODE].columns[SPLIT]) == sorted(PARTS)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_masks_of_labelled_edges(tmp_path):
    edges = f"source,target,label,{MASKS}\n" + "".join(f"{i},{i + 1},{i % 2},{cells(p)}\n" for i, p in enumerate(PARTS))
    graph = tables(tmp_path, None, edges, task="edge").load(0)
    assert graph.edges[EDGE].columns[SPLIT].tolist() == PARTS
    assert not feature_names(graph)


def test_overlapping_masks_are_named(tmp_path):
    overlapping = nodes().replace("5,1,False,True", "5,1,True,True")
    with pytest.raises(InputError, match=r"line 7, column val_mask: .* train_mask marks too, so the masks overlap"):
        tables(tmp_path, overlapping, EDGES).load(0)
    assert feature_names(tables(tmp_path, overlapping, EDGES, split=[0.6, 0.2, 0.2]).load(0)) == ["f"]


def test_one_of_several_sets(tmp_path):
    table = "id,label,train_mask_0,test_mask_0,train_mask_1,test_mask_1\n0,a,1,0,0,1\n1,b,0,1,1,0\n"
    for split, flags in ((None, [1, 4]), ("train_mask_1", [4, 1])):
        graph = tables(tmp_path, table, EDGES, split=split).load(0)
        assert (graph.nodes[NODE].columns[SPLIT].tolist(), feature_names(graph)) == (flags, [])


def test_a_lone_mask_and_booleans_that_are_none(tmp_path, caplog):
    graph = tables(tmp_path, "id,label,train_mask,is_valid,test\n0,a,1,1,0\n1,b,0,0,1\n", EDGES).load(0)
    assert feature_names(graph) == ["is_valid", "test"]
    assert "train_mask is no feature, and the split ignores it" in caplog.text


def test_a_schema_with_masks_as_features_keeps_them(tmp_path):
    old = tables(tmp_path, nodes(), EDGES, features=MASKS.split(","), split=[0.6, 0.2, 0.2]).load(0)
    again = encode_tables(tables(tmp_path, nodes(), EDGES), old.encoding)
    assert features(again).shape == (20, 3)
    assert again.nodes[NODE].columns[SPLIT].tolist() == old.nodes[NODE].columns[SPLIT].tolist() != PARTS

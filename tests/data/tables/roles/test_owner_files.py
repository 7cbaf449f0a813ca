"""One file for each owner gives the graph of the pooled tables, and that of an import at each owner."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedgraph.data.base import sources
from fedgraph.data.tables.build.graph import encode_tables
from fedgraph.data.tables.join.local import import_tables
from fedgraph.data.tables.roles.file_names import distinct_names
from fedgraph.data.tables.schema.model import schema_of
from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, OWNER, SPLIT
from fedgraph.graph.splitting import Assignment, split
from tests.data.tables.support import DEFAULTS, features, join_all, tables

BANKS = ["east", "north", "west"]
RANDOM = np.random.default_rng(0)
NODES = pl.DataFrame({"id": list(range(8)) * 3, "bank": np.repeat(BANKS, 8), "age": RANDOM.integers(20, 80, 24)})
EDGES = pl.DataFrame(
    {
        **{end: RANDOM.integers(8, size=60) for end in ("source", "target")},
        **{end: RANDOM.choice(BANKS, 60) for end in ("source_bank", "target_bank")},
        "amount": RANDOM.integers(1, 4, 60) * 10,
        "ts": RANDOM.integers(1000, size=60),
        "label": RANDOM.integers(2, size=60),
    }
)
EDGES = pl.concat([EDGES, EDGES[:5]])  # Equal transfers, which stay distinct.


def write(folder, pattern, nodes, edges):
    """Each bank's files, which name only other banks. Returns the paths by bank."""
    paths = {}
    for bank in BANKS:
        own = edges.filter((pl.col("source_bank") == bank) | (pl.col("target_bank") == bank))
        frames = {"edges": own.with_columns(pl.col("source_bank", "target_bank").replace(bank, None))}
        if nodes is not None:
            frames["nodes"] = nodes.filter(bank=bank).drop("bank")
        paths[bank] = {kind: str(folder / pattern.format(bank=bank, kind=kind)) for kind in frames}
        for kind, frame in frames.items():
            Path(paths[bank][kind]).parent.mkdir(exist_ok=True)
            frame.write_csv(paths[bank][kind])
    return paths


def together(paths, **settings):
    files = {kind: [own[kind] for own in paths.values()] for kind in paths["east"]}
    return sources.parse(DEFAULTS | settings | files)


def contents(graph):
    """The nodes and edges by owner and id, with their columns, in no order."""
    nodes = graph.nodes[NODE]
    names = list(zip(nodes.columns[OWNER].tolist(), nodes.ids.tolist(), strict=True))
    edges = graph.edges[EDGE]
    columns = [np.round(edges.columns[name], 4).tolist() for name in (FEATURES, LABEL, SPLIT) if name in edges.columns]
    rows = zip((names[i] for i in edges.sources), (names[i] for i in edges.targets), *columns, strict=True)
    return dict(zip(names, features(graph).round(4).tolist(), strict=True)), sorted(rows)


@pytest.mark.parametrize("pattern", ["{bank}_{kind}.csv", "{bank}/{kind}.csv", "{kind}-bank-{bank}-2024.csv"])
@pytest.mark.parametrize("kind", ["labelled", "with ids", "plain", "no nodes"])
def test_files_equal_the_pooled_tables(tmp_path, caplog, pattern, kind):
    nodes = None if kind == "no nodes" else NODES
    edges = {"with ids": EDGES.with_row_index("tx"), "plain": EDGES.drop("amount", "ts", "label")}.get(kind, EDGES)
    settings = {"owner": "bank"} | ({} if kind == "plain" else {"task": "edge", "time": "ts"})
    pooled = tables(tmp_path, None if nodes is None else nodes.write_csv(), edges.write_csv(), **settings).load(0)
    paths = write(tmp_path, pattern, nodes, edges)
    graph = together(paths, **settings).load(0)
    assert contents(graph) == contents(pooled)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    if nodes is not None:
        assert contents(encode_tables(together(paths), graph.encoding)) == contents(graph)


def test_listings_that_disagree_are_pointed_out(tmp_path, caplog):
    paths = write(tmp_path, "{bank}_{kind}.csv", NODES, EDGES)
    in_cents = pl.read_csv(paths["east"]["edges"]).with_columns(pl.col("amount") * 100)
    in_cents.write_csv(paths["east"]["edges"])
    together(paths, owner="bank", task="edge").load(0)
    assert "but differ in their time or features, so both count" in caplog.text


def test_files_equal_an_import_at_each_owner(tmp_path):
    paths = write(tmp_path, "{bank}_{kind}.csv", NODES, EDGES.drop("label"))
    graph = together(paths, owner="bank", edge_features=["amount"]).load(0)
    schema = schema_of(graph.encoding)
    joined = join_all([import_tables(bank, sources.parse(DEFAULTS | paths[bank]), schema) for bank in BANKS], 0)
    owners = np.searchsorted(BANKS, graph.nodes[NODE].columns[OWNER].tolist()).astype(np.int32)
    for ours, result in zip(split(graph, Assignment(tuple(BANKS), {NODE: owners})), joined, strict=True):
        theirs = result.partition
        np.testing.assert_allclose(features(ours), features(theirs), atol=1e-6)
        for name, edges in ours.edges.items():
            np.testing.assert_allclose(edges.columns[FEATURES], theirs.edges[name].columns[FEATURES], atol=1e-6)


def test_ends_without_owner_columns_and_an_owner_without_labels(tmp_path):
    files = {
        "a_nodes.csv": "id,x,label\n1,1.5,p\n2,2.5,q\nA,3.5,p\n",
        "b_nodes.csv": "X,id\n4.5,1\n5.5,2\n6.5,B\n",
        "a_edges.csv": "source,target,amount\n1,2,5\nA,B,7.50\n",
        "b_edges.csv": "source,target,amount\n2,1,6\nA,B,7.5\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    globs = {kind: str(tmp_path / f"*_{kind}.csv") for kind in ("nodes", "edges")}
    graph = sources.parse(DEFAULTS | globs | {"owner": "bank", "edge_features": ["amount"]}).load(0)
    ends = [row[:2] for row in contents(graph)[1]]
    assert ends == [(("a", "1"), ("a", "2")), (("a", "A"), ("b", "B")), (("b", "2"), ("b", "1"))]
    assert graph.nodes[NODE].columns[LABEL].tolist() == [0, 1, 0, -1, -1, -1]
    with pytest.raises(InputError, match="no column 'lable'"):
        sources.parse(DEFAULTS | globs | {"owner": "lable"}).load(0)


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ("x/a.csv x/b.csv.gz", ["a", "b"]),
        ("bank-a_accounts.csv bank-b_accounts.csv", ["bank-a", "bank-b"]),
        ("nodes_1.csv nodes_2.csv", ["1", "2"]),
        ("north/data/n.csv south/data/n.csv", ["north", "south"]),
        ("part-00000.csv part-00001.csv", None),
        ("nodes_2024-01.csv nodes_2025-01.csv", None),
    ],
)
def test_the_names_in_paths(files, names):
    assert distinct_names(list(map(Path, files.split()))) == names

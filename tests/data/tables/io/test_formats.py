import bz2
import gzip
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import networkx as nx
import numpy as np
import polars as pl
import pytest
import scipy.io
import scipy.sparse
from rdkit import Chem
from safetensors.numpy import load_file

from fedgraph.data.tables.io.dialect import Hints
from fedgraph.data.tables.io.read import read_table
from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, LABEL, NODE, SPLIT
from tests.data.tables.io.support import (
    COUNT,
    EDGES,
    NODES,
    as_csv,
    as_json,
    as_lines,
    as_ogb,
    as_spark,
    as_sqlite,
    as_workbook,
    contents,
    load,
    network,
)
from tests.data.tables.support import features, pairs, tables

CASES = Path(__file__).parent / "cases"


def each(write, suffix):
    return lambda folder: (write(folder / f"n{suffix}", NODES), write(folder / f"e{suffix}", EDGES))


def columns(rows):
    return {key: [row[key] for row in rows] for key in rows[0]}


def in_list(path, rows):
    shuffled = [dict(reversed(row.items())) for row in rows[5:]]
    return [as_csv(path / "a.csv", rows[:5]), as_csv(path / "b.csv", shuffled)]


def graphml(folder):
    nx.write_graphml(network(), folder / "g.graphml.gz")
    return None, folder / "g.graphml.gz"


def chosen(book):
    return f"{book}#Accounts", f"{book}#transfers"


FORMATS = {
    "workbooks": each(lambda path, rows: as_workbook(path, 2, Notes=[{"about": "x"}], Data=rows, Sheet3=[]), ".xlsx"),
    "sheets by role": lambda folder: (None, as_workbook(folder / "g.xlsx", Edges=EDGES, Nodes=NODES)),
    "sheets by name": lambda folder: chosen(as_workbook(folder / "g #1.xlsx", Transfers=EDGES, Accounts=NODES)),
    "json": each(as_json, ".json"),
    "json lines": each(as_lines, ".txt"),
    "json in a wrapper": each(lambda path, rows: as_json(path, {"count": len(rows), "results": rows}), ".json"),
    "json columns": each(lambda path, rows: as_json(path, columns(rows)), ".json"),
    "json of pandas": each(
        lambda path, rows: as_json(path, {key: dict(enumerate(cells)) for key, cells in columns(rows).items()}), ".json"
    ),
    "json split": each(
        lambda path, rows: as_json(path, {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}), ".j"
    ),
    "node-link": lambda folder: (None, as_json(folder / "g.json", nx.node_link_data(network(), edges="links"))),
    "sqlite": lambda folder: (None, as_sqlite(folder / "g?.db", nodes=NODES, edges=EDGES)),
    "sqlite by name": lambda folder: chosen(as_sqlite(folder / "g.db", accounts=NODES, transfers=EDGES)),
    "sqlite query": each(lambda path, rows: f"sqlite:///{as_sqlite(path, t=rows)}#SELECT * FROM t WHERE 2/2;", ".db"),
    "graphml": graphml,
    "parquet parts": each(lambda path, rows: as_spark(path, rows, "parquet"), ".parquet"),
    "csv parts": each(lambda path, rows: as_spark(path, rows, "csv"), "[1]"),
    "hive": lambda folder: (as_spark(folder / "n", NODES, "json", "city"), as_spark(folder / "e", EDGES, "csv")),
    "glob": each(lambda path, rows: as_spark(path, rows, "parquet") / "*", ""),
    "list": each(in_list, ""),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_graph_of_csv(tmp_path, name):
    expected = load(*each(as_csv, ".csv")(tmp_path), edge_features="all")
    assert (len(expected.nodes[NODE]), len(expected.edges[EDGE])) == (COUNT, len(EDGES))
    assert contents(load(*FORMATS[name](tmp_path), edge_features="all")) == contents(expected)


def ogb_and_csv(folder):
    numbers = np.arange(COUNT * 12).reshape(COUNT, 12) % 17 / 4
    arrays = {
        "raw/edge": [(row["source"], row["target"]) for row in EDGES],
        "raw/num-node-list": [COUNT],
        "raw/node-feat": numbers,
        "raw/node-label": np.arange(COUNT) % 3,
        "raw/node_year": range(2000, 2000 + COUNT),
        **{f"split/time/{name}": range(i, COUNT, 4) for i, name in enumerate(["train", "valid", "test"])},
    }
    rows = [
        {"id": i, "label": i % 3, "split": ("train", "val", "test", None)[i % 4]}
        | {f"feat.{place}": value for place, value in enumerate(numbers[i])}
        for i in range(COUNT)
    ]
    ends = [{"source": row["source"], "target": row["target"]} for row in EDGES]
    return (None, as_ogb(folder / "ogbn_x", arrays)), (as_csv(folder / "n.csv", rows), as_csv(folder / "e.csv", ends))


def matrix_and_csv(folder):
    ends = columns(EDGES)
    matrix = scipy.sparse.coo_array((ends["paid"], (ends["source"], ends["target"])), shape=(COUNT, COUNT))
    scipy.io.mmwrite(folder / "g.mtx", matrix)
    rows = [{"source": row["source"] + 1, "target": row["target"] + 1, "weight": row["paid"]} for row in EDGES]
    nodes = as_csv(folder / "n.csv", [{"id": i + 1} for i in range(COUNT)])
    return (None, folder / "g.mtx"), (nodes, as_csv(folder / "e.csv", rows))


def molecules_and_csv(folder):
    rows = [
        {"name": f"m{i}", "smiles": "C" * (1 + i // 3) + ("O", "N", "c1ccccc1")[i % 3], "y": i / 4} for i in range(21)
    ]
    with Chem.SDWriter(str(folder / "m.sdf")) as writer:
        for row in rows:
            molecule = Chem.MolFromSmiles(row["smiles"])
            molecule.SetProp("_Name", row["name"])
            molecule.SetProp("y", str(row["y"]))
            writer.write(molecule)
    return folder / "m.sdf", as_csv(folder / "m.csv", rows)


@pytest.mark.parametrize("write", [ogb_and_csv, matrix_and_csv])
def test_published_formats_give_the_graph_of_csv(tmp_path, write):
    published, plain = write(tmp_path)
    assert contents(load(*published, edge_features="all")) == contents(load(*plain, edge_features="all"))


@pytest.mark.slow
def test_each_format_gives_the_weights_of_csv(tmp_path, command):
    def weights(*settings):
        command("simulate", *settings, "rounds=1", "clients=2", "partition=random", "out=run", "overwrite=true")
        return {name: value.tobytes() for name, value in load_file(tmp_path / "run/model.safetensors").items()}

    def of_tables(nodes, edges, *settings):
        return weights("data=tables", f"data.nodes={nodes or 'null'}", f"data.edges={edges}", *settings)

    expected = of_tables(*each(as_csv, ".csv")(tmp_path))
    for name in ("sheets by name", "json lines", "sqlite", "graphml", "hive"):
        assert of_tables(*FORMATS[name](tmp_path)) == expected, name
    for write, task in ((ogb_and_csv, "task=node"), (matrix_and_csv, "task=link")):
        published, plain = write(tmp_path)
        assert of_tables(*published, task) == of_tables(*plain, task), write
    from_sdf, from_csv = (weights("data=smiles", f"data.file={file}") for file in molecules_and_csv(tmp_path))
    assert from_sdf == from_csv


@pytest.mark.slow
def test_parts_are_found_from_another_folder_on_resuming_and_predicting(tmp_path, command, monkeypatch):
    in_list(tmp_path / "n", NODES)
    as_spark(tmp_path / "e", EDGES, "csv")
    files = ("data.nodes=[n/a.csv,n/b.csv]", "data.edges=e/part-*.csv")
    command("simulate", "data=tables", *files, "rounds=1", "clients=2", "partition=random", "out=run")
    monkeypatch.chdir(tmp_path / "e")
    command("simulate", "out=../run", "resume=true", "rounds=2")
    command("predict", "run=../run", "out=scores.csv")
    assert pl.read_csv("scores.csv").height == COUNT
    for out in ("../n/b.csv", "part-7.csv"):
        assert "one of the input tables" in command("predict", "run=../run", f"out={out}", status=2)


@pytest.mark.parametrize(
    ("file", "nodes", "edges"),
    [
        ("hash-header-shifts-columns/edges.txt", 20, 40),
        ("hash-header-shifts-columns/two.txt", 20, 40),
        ("matrix-market-pattern/g.mtx", 20, 40),
        ("other-formats/g.graphml", 20, 40),
        ("parquet-parts/edges.parquet", 20, 40),
        ("size-line-as-edge/real.mtx", 20, 40),
        ("size-line-as-edge/counted.txt", 20, 40),
        ("two-id-spaces-merged/out.bip", 14, 32),
    ],
)
def test_published_files(file, nodes, edges):
    graph = load(None, CASES / file, task="link")
    assert sum(map(len, graph.nodes.values())) == nodes
    assert sum(map(len, graph.edges.values())) == 2 * edges  # each from both ends


def test_a_workbook_and_a_database_of_the_same_rows():
    folder = CASES / "workbook-and-database"
    book, database = (load(None, folder / file, directed=True) for file in ("t.xlsx", "t.db#transfers"))
    assert len(book.edges[EDGE]) == 20
    assert contents(book) == contents(database)


def cells(file, setting="data.nodes", **settings):
    config = tables(Path(), None, Path("unused"), **settings)
    return read_table(str(file), setting, config, Hints("data.", None, None, frozenset({"id"}))).frame.to_dict(
        as_series=False
    )


def test_lists_in_json_are_spelled_as_those_in_parquet(tmp_path):
    assert cells(CASES / "json-features/features.json") == {"id": ["0", "1"], "features": ["[3|5]", "[5]"]}
    rows = [
        {"id": 2**62 + 1, "v": [1.0, 0.5], "t": ["a", "b"], "n": [1, None]},
        {"id": 7, "v": [2, 3], "t": [], "n": None},
    ]
    pl.DataFrame(rows, strict=False).write_parquet(tmp_path / "n.parquet")
    expected = {"id": [str(2**62 + 1), "7"], "v.0": ["1.0", "2.0"], "v.1": ["0.5", "3.0"], "t": ["[a|b]", "[]"]}
    assert (
        cells(as_lines(tmp_path / "n.jsonl", rows))
        == cells(tmp_path / "n.parquet")
        == expected | {"n": ["[1|nan]", None]}
    )
    nested = {"a": {"age": 3, "home": {"city": "Oslo"}}, "b": {"age": float("nan")}}
    assert cells(as_json(tmp_path / "n.json", nested)) == {
        "id": ["a", "b"],
        "age": ["3", None],
        "home.city": ["Oslo", None],
    }


def test_json_lists_keyed_by_id_are_tokens_of_those_nodes():
    folder = CASES / "json-features"
    graph = load(
        [folder / "nodes.csv", folder / "features.json"], folder / "edges.csv", id="new_id", features="features"
    )
    assert graph.nodes[NODE].ids.tolist()[:3] == ["0", "1", "2"]
    assert features(graph).tolist() == [[1, 1], [0, 1]] + [[0, 0]] * (len(graph.nodes[NODE]) - 2)


@pytest.mark.slow
def test_a_file_that_holds_a_whole_graph_is_imported_and_scored(tmp_path, command):
    file = graphml(tmp_path)[1]
    command("schema", f"data.edges={file}", "out=schema.yaml")
    assert f"{COUNT} nodes" in command("import", "name=a", f"data.edges={file}", "schema=schema.yaml", "out=a")
    command("simulate", "data=tables", f"data.edges={file}", "rounds=1", "clients=2", "partition=random", "out=run")
    command("predict", "run=run", f"data.edges={FORMATS['sqlite'](tmp_path)[1]}", "out=scores.csv")
    assert pl.read_csv("scores.csv").height == COUNT


def test_cells_of_a_workbook(tmp_path):
    book = as_workbook(tmp_path / "n.xlsx", 3, Data=[{"id": 123456789012345, "x": 1.234}, {"id": "007", "x": 1e-12}])
    assert cells(book) == {"id": ["123456789012345", "007"], "x": ["1.234", "1e-12"]}
    assert cells(book, decimal="comma")["x"] == ["1,234", "1e-12"]
    as_workbook(book, 3, Data=[{"id": 1, "x": 1}, {"id": 1.2345678901234567e18, "x": 2}])
    with pytest.raises(InputError, match=r"n.xlsx#Data, line 6, column id: .* rounded"):
        load(book, as_csv(tmp_path / "e.csv", EDGES))


def test_a_record_that_is_no_molecule_keeps_its_place_and_fields(tmp_path):
    assert cells(CASES / "other-formats/m.sdf", "data.file")["smiles"][:3] == ["CCO", "CCN", "CCC"]
    text = (CASES / "other-formats/m.sdf").read_text().replace("  2  3  1  0", "  2  3  3  0", 1)
    (tmp_path / "m.sdf").write_text(text.replace("\n", "\r\n"))
    found = cells(tmp_path / "m.sdf", "data.file")
    assert (found["smiles"][:2], found["name"][:2], found["y"][0]) == ([None, "CCN"], ["m0", "m1"], "0.0")
    assert len(found["y"]) == text.count("$$$$")


def test_a_graph_declared_undirected_stays_so_with_features_on_its_edges(tmp_path):
    nx.write_graphml(network(nx.Graph), tmp_path / "g.xml")
    both_ways = sorted((str(u), str(v)) for u, v in network(nx.Graph).to_directed().edges)
    assert pairs(load(None, tmp_path / "g.xml", edge_features="all")) == both_ways


def test_a_matrix_that_is_not_square_joins_two_types(tmp_path):
    scipy.io.mmwrite(tmp_path / "g.mtx", scipy.sparse.coo_array(np.ones((2, 3))))
    assert {name: len(nodes) for name, nodes in load(None, tmp_path / "g.mtx").nodes.items()} == {"row": 2, "column": 3}


def test_ogb_with_several_types_and_several_labels(tmp_path):
    arrays = {
        "raw/num-node-dict": [("author", "paper"), (2, 4)],
        "raw/relations/author___writes___paper/edge": [(0, 0), (1, 0), (1, 3)],
        "raw/relations/paper___cites___paper/edge": [(0, 1), (2, 1)],
        "raw/node-feat/paper/node-feat": np.eye(4) / 2,
        "raw/node-label/paper/node-label": [(1, 0), (1, 1), (0, 0), (0, 1)],
        **{f"split/time/paper/{name}": ids for name, ids in {"train": [0, 1], "valid": [2], "test": [3]}.items()},
    }
    graph = load(None, as_ogb(tmp_path, arrays) / "raw", directed=True)
    assert {name: len(nodes) for name, nodes in graph.nodes.items()} == {"author": 2, "paper": 4}
    assert {tuple(name): len(edges) for name, edges in graph.edges.items() if not name.is_reverse} == {
        ("author", "writes", "paper"): 3,
        ("paper", "cites", "paper"): 2,
    }
    assert graph.nodes["paper"].columns[LABEL].tolist() == [[1, 0], [1, 1], [0, 0], [0, 1]]
    assert graph.nodes["paper"].columns[SPLIT].tolist() == [1, 1, 2, 4]


def written(name, content):
    def write(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
        return folder / Path(name).parts[0]

    return write


def by(writer, name):
    def write(folder):
        writer(nx.path_graph(5), folder / name)
        return folder / name

    return write


def zipped(folder):
    with zipfile.ZipFile(folder / "e.zip", "w") as archive:
        archive.writestr("e.csv", "source,target\n1,2\n")
    return folder / "e.zip"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (by(nx.write_gml, "g.txt"), "is a GML file"),
        (by(nx.write_gexf, "g.txt"), "is a GEXF file"),
        (by(nx.write_pajek, "g.net"), "is a Pajek file"),
        (by(nx.write_adjlist, "g.adjlist"), "is an adjacency list"),
        (by(lambda _, path: np.save(path, np.eye(2)), "g.npy"), "is a NumPy array"),
        (by(lambda _, path: np.savez(path, np.eye(2)), "g.npz"), "is a NumPy archive"),
        (by(lambda _, path: pl.DataFrame(EDGES).write_ipc(path), "g"), "is an Arrow or Feather file"),
        (by(lambda _, path: pl.DataFrame(EDGES).write_avro(path), "g"), "is an Avro file"),
        (by(lambda _, path: scipy.io.savemat(path, {"a": 1}), "g.mat"), "is a MATLAB file"),
        (by(lambda _, path: scipy.io.mmwrite(path, np.eye(3)), "g.mtx"), "is a dense or complex Matrix Market file"),
        (written("g", b"digraph G {\n a -> b;\n}"), "is a Graphviz DOT file"),
        (written("g", b"c a graph\np edge 2 1\ne 1 2\n"), "is a DIMACS file"),
        (written("g", pickle.dumps([1])), "is a Python pickle"),
        (written("g", bz2.compress(b"1,2\n")), "is a bzip2 file"),
        (zipped, "is a zip archive"),
        (lambda _: "s3://bucket/edges", "is a s3:// address"),
        (lambda _: CASES / "other-formats/m.sdf", "Give data=smiles"),
        (written("g.gz", gzip.compress(b"1,2\n" * 99)[:-9]), "damaged gzip"),
        (written("g.xlsx", (CASES / "workbook-and-database/t.xlsx").read_bytes()[:-99]), "as a workbook"),
        (written("g.mtx", (CASES / "matrix-market-pattern/g.mtx").read_bytes()[:-30]), "as Matrix Market"),
        (written("g.xml", (CASES / "other-formats/g.graphml").read_bytes()[:-30]), "as GraphML"),
        (written("g.json", b'{"source": 1, "target": 2}\n{"source": 1,\n'), "as JSON: .* line 3"),
        (written("g.json", b'{"0": [1, 2], "1": [0, 2], "2": [0, 1]}'), "keyed by id"),
        (written("g.csv", "source,target\n1,2\n".encode("utf-16-le")), "zero bytes.*data.encoding"),
        (written("t/_delta_log", b""), "is a Delta Lake table"),
        (written("t/_SUCCESS", b""), "There are no files in"),
        (lambda folder: folder / "*.csv", "There are no files in"),
        (lambda folder: [as_csv(folder / "e", EDGES), as_csv(folder / "n", NODES)], "only parts of one table"),
        (lambda folder: f"{as_csv(folder / 'e', EDGES)}#x", "holds one table"),
        (lambda folder: as_workbook(folder / "g.xlsx", A=EDGES, B=EDGES), "several sheets. Choose among A, B, .*#A"),
        (lambda folder: f"{as_sqlite(folder / 'g', paid=EDGES)}#piad", "no table 'piad'. Did you mean paid"),
        (lambda folder: f"{as_sqlite(folder / 'g', t=EDGES)}#WITH x AS (SELECT 1) DELETE FROM t", "readonly"),
        (lambda folder: as_ogb(folder, {"raw/num-node-list": [3, 4]}), "holds 2 graphs of OGB"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_name(tmp_path, write, message):
    with pytest.raises(InputError, match=message):
        load(None, write(tmp_path))


def test_a_fault_in_a_part_names_that_part(tmp_path):
    edges = in_list(tmp_path / "e", [*EDGES[:6], {"source": 1, "target": 99, "paid": 0}, *EDGES[6:]])
    with pytest.raises(InputError, match=r"line 3 of \S*b\.csv"):
        load(as_csv(tmp_path / "n.csv", NODES), edges)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce the cap")
def test_a_gzip_file_that_unpacks_past_the_memory_is_refused(tmp_path):
    (tmp_path / "e.gz").write_bytes(gzip.compress(b"1,2\n" * (1 << 22)) * 1000)
    line = f"ulimit -v 4000000; exec '{sys.executable}' -m fedgraph schema data.edges=e.gz"
    done = subprocess.run(["bash", "-c", line], cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 2 and "unpacks to more than 0.51 GB" in done.stderr, done.stderr

import json

import numpy as np
import pytest

from fedgraph.errors import InputError
from fedgraph.graph.columns import SparseRows, Text, spec_of, to_arrays
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.keys import key_order, node_keys
from fedgraph.graph.partition import PartitionBook
from fedgraph.graph.schema import EDGE, NODE, EdgeType
from fedgraph.graph.splitting import assemble
from fedgraph.graph.storage import open_partition, open_partitions, save_partition
from fedgraph.kernels.hashing import combine, stream
from fedgraph.kernels.segments import segment_ids
from tests.graphs import graph_of, partitions_of, random_graph

BUYS, SOLD, KNOWS = (
    EdgeType("user", "buys", "item"),
    EdgeType("item", "sold", "user"),
    EdgeType("user", "knows", "user"),
)


def typed_graph(rng, dtype):
    users = Nodes(
        Text.of(["007", "7", "ü/..", *(f"u{i}" for i in range(17))]),
        {"x": SparseRows.from_dense(np.float32(rng.random((20, 9)) > 0.8)), "../note": Text.of(["", "é"] * 10)},
    )
    items = Nodes(rng.permutation(12) * 1000 - 5, {"x": rng.random((12, 2, 3)), "time": rng.integers(99, size=12)})

    def edges(sources, targets, count):
        ends = (rng.integers(limit, size=count).astype(dtype) for limit in (sources, targets))
        return Edges(*ends, {"weight": rng.random(count)})

    nodes = {"user": users, "item": items, "nobody": Nodes(np.arange(0))}
    return Graph(nodes, {BUYS: edges(20, 12, 90), SOLD: edges(12, 20, 0), KNOWS: edges(20, 20, 70)})


def edge_book(partition, edge_type):
    """A book of the partition's edges. An edge belongs to its target's owner, and its id is its place in the input.

    Its key hashes the type, the two ends and the count of earlier edges between them, which are adjacent.
    """
    edges = partition.edges[edge_type]
    targets = segment_ids(edges.indptr)
    source_book, target_book = partition.nodes[edge_type.source].book, partition.nodes[edge_type.target].book
    pairs = combine(combine(source_book.keys[edges.sources], stream("edge", *edge_type)), target_book.keys[targets])
    positions = np.arange(len(pairs))
    firsts = np.maximum.accumulate(np.where(np.diff(pairs, prepend=~pairs[:1]) != 0, positions, 0))
    return PartitionBook(combine(pairs, positions - firsts), target_book.owners[targets], edges.rows)


def assert_same_columns(found, expected):
    assert found.keys() == expected.keys()
    for name, column in expected.items():
        assert spec_of(found[name]) == spec_of(column)
        np.testing.assert_equal(to_arrays(found[name]), to_arrays(column))


@pytest.mark.parametrize(("dtype", "halo_hops"), [(np.int32, 1), (np.int64, 3)])
def test_stored_partitions_give_back_the_graph(tmp_path, dtype, halo_hops):
    rng = np.random.default_rng(0)
    graph = typed_graph(rng, dtype)
    owners = {"user": rng.integers(4, size=20), "item": rng.integers(2, size=12), "nobody": np.arange(0)}
    for partition in partitions_of(graph, owners, halo_hops):
        save_partition(partition, tmp_path / partition.name)
    whole = assemble(open_partitions(tmp_path))
    for name, nodes in graph.nodes.items():
        assert whole.nodes[name].ids.tolist() == nodes.ids.tolist()
        assert_same_columns(whole.nodes[name].columns, nodes.columns)
    for name, edges in graph.edges.items():
        np.testing.assert_equal([whole.edges[name].sources, whole.edges[name].targets], [edges.sources, edges.targets])
        assert_same_columns(whole.edges[name].columns, edges.columns)


@pytest.mark.parametrize("halo_hops", [1, 2, 3])
def test_the_halo_is_the_nodes_within_reach_and_has_no_columns(halo_hops):
    rng = np.random.default_rng(1)
    graph, owners = random_graph(rng, 80, 120), rng.integers(6, size=80)
    pairs = list(zip(graph.edges[EDGE].sources.tolist(), graph.edges[EDGE].targets.tolist(), strict=True))
    for index, partition in enumerate(partitions_of(graph, owners, halo_hops)):
        distances = dict.fromkeys(np.flatnonzero(owners == index).tolist(), 0)
        for hop in range(halo_hops):
            distances = {s: hop + 1 for s, t in pairs if distances.get(t) == hop} | distances
        nodes = partition.nodes[NODE]
        assert dict(zip(nodes.book.ids.tolist(), nodes.hops.tolist(), strict=True)) == distances
        assert (nodes.hops[: nodes.own] == 0).all() and len(nodes.columns["x"]) == nodes.own == (owners == index).sum()
        stored = [i for i, (_, t) in enumerate(pairs) if distances.get(t, halo_hops) < halo_hops]
        assert sorted(partition.edges[EDGE].rows.tolist()) == stored


def test_the_book_maps_nodes_and_edges_alike_at_every_client():
    rng = np.random.default_rng(2)
    graph, owners = random_graph(rng), rng.integers(3, size=40)
    pooled = edge_book(partitions_of(graph, np.zeros(40, int))[0], EDGE)
    assert len(set(pooled.keys.tolist())) == 160
    for partition in partitions_of(graph, owners, 2):
        nodes, edges = partition.nodes[NODE].book, edge_book(partition, EDGE)
        assert np.array_equal(nodes.keys, node_keys(NODE, nodes.ids)) and np.array_equal(
            nodes.owners, owners[nodes.ids]
        )
        assert np.array_equal(edges.owners, owners[graph.edges[EDGE].targets[edges.ids]])
        assert np.array_equal(pooled.ids[pooled.find(edges.keys)], edges.ids)
        for book in (nodes, edges):
            assert book.find(book.keys).tolist() == book.find_ids(book.ids).tolist() == list(range(len(book)))
            assert book.find(np.array([1])).tolist() == book.find_ids(np.array([999])).tolist() == [-1]


def test_keys_depend_on_type_id_and_owner():
    twelve = node_keys("a", np.array([12]))
    assert twelve == node_keys("a", Text.of(["12"]))
    others = [
        node_keys("b", np.array([12])),
        node_keys("a", Text.of(["012"])),
        node_keys("a", np.array([12]), Text.of(["x"])),
    ]
    assert twelve not in others


def test_a_collision_is_told_from_a_repeat():
    with pytest.raises(InputError, match="'a' and 'b' have the same key"):
        key_order(NODE, np.array([5, 5]), Text.of("ab"))
    with pytest.raises(InputError, match="'a' is repeated"):
        key_order(NODE, np.array([5, 5]), Text.of("aa"))


def test_an_edge_to_no_node_is_refused():
    with pytest.raises(InputError, match="names node 3"):
        graph_of(3, [0], [3])


@pytest.fixture
def folder(tmp_path):
    save_partition(partitions_of(random_graph(np.random.default_rng(3)), np.arange(40) % 2)[0], tmp_path / "part")
    return tmp_path / "part"


def test_an_opened_partition_is_mapped_and_read_only(folder):
    features = open_partition(folder).nodes[NODE].columns["x"]
    assert not features.flags.owndata and not features.flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        features[0] = 1


def test_every_damaged_file_is_named(folder):
    for path in sorted(folder.iterdir()):
        whole = path.read_bytes()
        for damaged, word in ((whole[:-5], "truncated"), (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged")):
            path.write_bytes(damaged if path.suffix == ".npy" else whole[:-5])
            with pytest.raises(InputError, match=f"{path.name} is .*{word}"):
                open_partition(folder)
        path.unlink()
        with pytest.raises(InputError, match=path.name):
            open_partition(folder)
        path.write_bytes(whole)


def test_a_later_format_is_refused(folder):
    manifest = folder / "partition.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="has format 2"):
        open_partition(folder)

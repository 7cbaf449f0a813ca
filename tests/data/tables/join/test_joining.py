import random

import numpy as np
import pytest

from fedgraph.data.tables.build.graph import encode_tables
from fedgraph.data.tables.infer import draft_schema
from fedgraph.data.tables.join.local import import_tables
from fedgraph.data.tables.join.protocol import answer_offer, make_offer, nodes_listed_with
from fedgraph.data.tables.join.resolve import PeerCounts, join, pooled_encoding, scaling_sums
from fedgraph.data.tables.schema.model import schema_of
from fedgraph.errors import InputError, RunError
from fedgraph.graph.partitioners.base import partitioners
from fedgraph.graph.schema import EDGE, LABEL, NODE, SPLIT, TIME
from fedgraph.graph.splitting import assemble
from fedgraph.graph.storage import open_partition, save_partition
from tests.data.tables.support import features, join_all, pairs, tables

OWNERS = ("<script>", "=1+1", "bank a/b")
BY_BANK = {"name": "column", "column": "bank", "halo_hops": 1}


def banks(folder, unique, cities=3, **settings):
    """Each owner's tables and the joined ones. A cut edge is listed by one of its owners or by both."""
    draw = random.Random(0)
    nodes = [(owner, f"{k}-{i}" if unique else f"{i:03}") for k, owner in enumerate(OWNERS) for i in range(30)]
    rows = {
        (owner, name): f"{name},{draw.choice([draw.gauss(len(owner), 1), ''])},"
        f"c{draw.randrange(cities) + len(owner)},{draw.choice(['ok', 'fraud', ''])},{draw.randrange(99)}"
        for owner, name in nodes
    }
    ends = [(draw.choice(nodes), draw.choice(nodes)) for _ in range(200)]
    own, pooled = {owner: [] for owner in OWNERS}, []
    for i, ((a, source), (b, target)) in enumerate(ends + ends[:40]):
        line = f"{source},{target},t{i},{i % 7}"
        pooled.append(line if unique else f"{line},{a},{b}")
        for owner in set(draw.choice([[a], [b], [a, b]])):
            own[owner].append(f"{line},{'' if a == owner else a},{b}")
    head, edge_head = "id,x,city,label,seen", "source,target,ref,when,source_bank,target_bank"
    apart = {
        owner: tables(
            folder / str(k),
            "\n".join([head, *(row for node, row in rows.items() if node[0] == owner)]),
            "\n".join([edge_head, *own[owner]]),
            **settings,
        )
        for k, owner in enumerate(OWNERS)
    }
    joined = tables(
        folder / "all",
        "\n".join([f"bank,{head}", *(f"{node[0]},{row}" for node, row in rows.items())]),
        "\n".join(["source,target,ref,when" if unique else edge_head, *pooled]),
        owner="bank",
        **settings,
    )
    return apart, joined


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unique", "settings"),
    [
        (False, {}),
        (True, {"cities": 9}),
        (True, {"ids": "global", "features": []}),
        (False, {"edge_id": "ref", "time": "when"}),
        (False, {"directed": True, "edge_id": "ref", "time": "seen"}),
        (True, {"directed": True, "time": "when", "features": []}),
    ],
)
def test_owners_who_import_apart_get_the_joined_tables_graph(tmp_path, unique, settings):
    apart, together = banks(tmp_path, unique, **settings)
    schema, imported = draft_schema(list(apart.values())), []
    for k, (owner, options) in enumerate(apart.items()):
        save_partition(import_tables(owner, options, schema), tmp_path / f"part{k}")
        imported.append(open_partition(tmp_path / f"part{k}"))
    graph = together.load(7)
    joined = [each.partition for each in join_all(imported, 7)]
    for ours, theirs in zip(joined, partitioners.parse(BY_BANK).split(graph, None, 7), strict=True):
        assert (ours.name, ours.clients) == (theirs.name, theirs.clients)
        assert (ours.schema.nodes, ours.schema.edges) == (theirs.schema.nodes, theirs.schema.edges)
        a, b = ours.nodes[NODE], theirs.nodes[NODE]
        assert a.book.ids.tolist() == b.book.ids.tolist()
        np.testing.assert_equal(
            *(
                [
                    n.book.keys,
                    n.book.owners,
                    n.hops,
                    n.columns[LABEL],
                    n.columns[SPLIT],
                    e.indptr,
                    e.sources,
                    e.columns.get(TIME),
                ]
                for n, e in ((a, ours.edges[EDGE]), (b, theirs.edges[EDGE]))
            )
        )
        np.testing.assert_allclose(features(ours), features(theirs), atol=1e-6)
    assert len({partition.partitioning for partition in joined}) == 1
    whole = assemble(joined)
    assert pairs(whole) == pairs(graph)
    assert sorted(whole.keys[NODE]) == sorted(graph.keys[NODE])


def test_fresh_tables_join_under_a_finished_runs_encoding(tmp_path):
    apart, together = banks(tmp_path, unique=False)
    encoding = together.load(0).encoding
    imported = [import_tables(name, apart[name], schema_of(encoding), scoring=True) for name in OWNERS]
    assert not scaling_sums(imported[0]).any()
    whole = assemble([each.partition for each in join_all(imported, 0, encoding)])
    np.testing.assert_allclose(features(whole), features(encode_tables(together, encoding)), atol=1e-6)


@pytest.fixture
def pair(tmp_path):
    head = "source,target,target_owner\n"
    a = tables(tmp_path / "a", "id,x\n1,2\n2,4\n", head + "1,2,\n1,1,b\n2,1,b\n1,9,b\n2,5,c\n")
    b = tables(tmp_path / "b", "id,x\n1,6\n2,8\n", head + "1,1,a\n2,2,a\n2,7,a\n2,8,a\n")
    schema = draft_schema([a, b])
    return import_tables("a", a, schema), import_tables("b", b, schema)


def test_what_cannot_be_resolved_is_counted(pair):
    joined, _ = join_all(pair, 0)
    assert joined.counts == {
        "b": PeerCounts(listed=3, shared=1, learned=1, unknown_there=1, unknown_here=2),
        "c": PeerCounts(listed=1, unresolved=1),
    }
    ids = joined.partition.nodes[NODE].book.ids.tolist()
    assert [ids[i] for i in nodes_listed_with(pair[0], "c")[NODE]] == ["2"]
    assert joined.partition.edges_by_owner().tolist() == [2, 3]
    assert schema_of(joined.partition.schema.encoding).features[0].mean == 5


def test_a_silent_peer_leaves_the_local_graph(pair):
    encoding = pooled_encoding(pair[0].schema.encoding, map(scaling_sums, pair))
    joined = join(pair[0], ["a", "b"], {}, {}, encoding, 0)
    assert joined.partition.edges_by_owner().tolist() == [2, 0]
    assert joined.counts["b"].unresolved == 3


@pytest.mark.parametrize(
    "change",
    [
        {"out0.ends": np.array([0, 1, 99])},
        {"out0.ends": np.array([0, -1, 0])},
        {"out0.ids_indptr": np.array([0, 2**40, 2])},
        {"out0.ids": np.array([0xC3, 0xA9], np.uint8)},
        {"out0.keys": np.zeros(3)},
        {"out0.tag": np.zeros(2, np.int64)},
        {"edge_ids": np.zeros(2, np.int8)},
        {"more": np.zeros(1)},
    ],
)
def test_malformed_offers_are_refused(pair, change):
    with pytest.raises(RunError, match="a sent a malformed"):
        answer_offer(pair[1], "a", make_offer(pair[0], "b") | change)


def test_disagreements_are_refused(tmp_path, pair):
    with pytest.raises(InputError, match="sums for scaling"):
        pooled_encoding(pair[0].schema.encoding, [np.ones(1)])
    other = import_tables("b", tables(tmp_path, "id,z\n1,6\n", "source,target\n"))
    with pytest.raises(InputError, match="different schemas"):
        join_all([pair[0], other], 0)

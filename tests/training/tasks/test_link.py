import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from sklearn.metrics import average_precision_score, roc_auc_score
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

import fedgraph
from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, NODE
from fedgraph.graph.views import EdgeSplit, View
from fedgraph.kernels.segments import segment_ids
from fedgraph.training.objectives.links import LinkExistence
from tests.graphs import graph_of, partitions_of

SMALL = ("task=link", "partition=random", "model.hidden=16")


def communities(count=200, edges=900, groups=10, features=True):
    rng = np.random.default_rng(0)
    sources = rng.integers(count, size=edges)
    targets = (sources + groups * rng.integers(1, count // groups, size=edges)) % count
    index = to_undirected(torch.tensor(np.stack([sources, targets])))
    x = torch.tensor(rng.standard_normal((count, 16))).float()
    return Data(x=x, edge_index=index) if features else Data(edge_index=index, num_nodes=count)


def test_metrics_match_their_definitions():
    scores = torch.tensor(np.random.default_rng(0).standard_normal((200, 6)), dtype=torch.float32)
    objective = LinkExistence(False, (1, 3))
    found = objective.pool(objective.sums(part, part) for part in scores.split(70))
    ranks, truth, pairs = 1 + (scores[:, 1:] > scores[:, :1]).sum(1).double(), [1, 0] * 200, scores[:, :2].flatten()
    assert found["mrr"] == pytest.approx(float((1 / ranks).mean()))
    assert found["hits_at_3"] == pytest.approx(float((ranks <= 3).double().mean()))
    assert found["auc"] == pytest.approx(roc_auc_score(truth, pairs))
    assert found["ap"] == pytest.approx(average_precision_score(truth, pairs))
    assert objective.scores(objective.sums(torch.zeros(5, 4), scores))["hits_at_1"] == 0.25  # ties earn nothing


def test_both_owners_hide_a_held_out_edge():
    index = communities().edge_index.numpy()
    view = View(hidden=EdgeSplit(edge_type=EDGE, shares=(0.6, 0.2, 0.2), seed=0))
    seen = []
    for owners in (np.zeros(200, int), np.arange(200) % 3):
        seen.append(set())
        for part in map(view.of, partitions_of(graph_of(200, *index), owners)):
            ids, edges = part.nodes[NODE].book.ids, part.edges[EDGE]
            seen[-1] |= set(zip(ids[edges.sources], ids[segment_ids(edges.indptr)], strict=True))
    assert seen[0] == seen[1] == {(b, a) for a, b in seen[1]}
    assert 0.55 < len(seen[1]) / index.shape[1] < 0.65


def test_many_clients_give_the_pooled_model_and_its_predictions(tmp_path):
    data, same = communities(), (*SMALL, "strategy=fedsgd", "optimizer=sgd", "trainer=full_batch", "rounds=2")
    one, many = (fedgraph.simulate(data, *same, clients=n, out=tmp_path / str(n), quiet=True) for n in (1, 3))
    model = fedgraph.load_model(tmp_path / "3")
    torch.testing.assert_close(model.state_dict(), fedgraph.load_model(tmp_path / "1").state_dict())
    assert many["test"] == pytest.approx(one["test"], abs=1e-3)

    everything = torch.cartesian_prod(torch.arange(200), torch.arange(200)).T
    scores = model(data.x, data.edge_index, everything).detach().reshape(200, 200)
    (tmp_path / "pairs.csv").write_text("source,target\n3,7\n3,nobody\n150,9\n")
    fedgraph.predict(data, run=tmp_path / "3", pairs=tmp_path / "pairs.csv", out=tmp_path / "p.csv", quiet=True)
    given = pl.read_csv(tmp_path / "p.csv")["score"].to_list()
    assert given == [pytest.approx(scores[3, 7].item(), abs=1e-5), None, pytest.approx(scores[150, 9].item(), abs=1e-5)]

    fedgraph.predict(data, run=tmp_path / "3", top=3, out=tmp_path / "top.csv", quiet=True)
    scores[tuple(data.edge_index)] = -torch.inf
    best = scores.fill_diagonal_(-torch.inf).topk(3).indices
    assert pl.read_csv(tmp_path / "top.csv")["target"].to_list() == best.flatten().tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "negatives", "least", "most"), [(1, "binary", 0.42, 0.58), (10, "triplet", 0.85, 1)]
)
def test_embeddings_learn_structure_and_nothing_leaks(tmp_path, groups, negatives, least, most):
    data, settings = (
        communities(groups=groups, features=False),
        (f"task.negatives={negatives}", "data.split=[0.7,0.1,0.2]"),
    )
    summary = fedgraph.simulate(
        data, *SMALL, *settings, "rounds=20", "eval.every=10", clients=2, out=tmp_path, quiet=True
    )
    assert least < summary["test"]["auc"] < most


@pytest.mark.slow
@pytest.mark.parametrize("temporal", ["uniform", "last"])
def test_later_events_change_no_prediction(tmp_path, temporal):
    rng = np.random.default_rng(0)
    events = pl.DataFrame(
        {"source": rng.integers(20, size=300), "target": rng.integers(20, size=300), "time": range(300)}
    )
    altered = events.with_columns(
        pl.when(pl.col("time") >= 150).then((pl.col("target") * 7 + 1) % 20).otherwise("target").alias("target")
    )
    pl.DataFrame({"source": [1, 2, 3, 1], "target": [4, 5, 6, 4], "time": [60, 150, 100, 280]}).write_csv(
        tmp_path / "pairs.csv"
    )
    scores = []
    for number, table in enumerate((events, altered, events.head(140))):
        table.write_csv(edges := tmp_path / f"{number}.csv")
        if not number:
            settings = ("data.time=time", "data.directed=true", "rounds=2", f"trainer.temporal={temporal}")
            fedgraph.simulate("tables", *SMALL, *settings, f"data.edges={edges}", out=tmp_path / "run", quiet=True)
        out = tmp_path / "p.csv"
        fedgraph.predict(
            None, f"data.edges={edges}", run=tmp_path / "run", pairs=tmp_path / "pairs.csv", out=out, quiet=True
        )
        scores.append(pl.read_csv(out)["score"].to_list())
    assert scores[0][:3] == pytest.approx(scores[1][:3], abs=1e-6)
    without = events.filter(~pl.col("time").is_between(140, 149))  # the last event before a seed is not the last of all
    without.write_csv(edges)
    fedgraph.predict(
        None, f"data.edges={edges}", run=tmp_path / "run", pairs=tmp_path / "pairs.csv", out=out, quiet=True
    )
    assert pl.read_csv(out)["score"][1] == pytest.approx(scores[2][1], abs=1e-6)
    assert scores[0][3] != pytest.approx(scores[1][3], abs=1e-6)


def test_partition_folders_score_each_pair_once_and_rank_all_nodes(tmp_path, command):
    pl.DataFrame(communities(60, 70).edge_index.numpy(), ["source", "target"]).write_csv(tmp_path / "e.csv")
    ends = pl.read_csv(tmp_path / "e.csv")["source"].unique().sort()
    pl.DataFrame({"source": [999, *ends], "target": [1, *ends.reverse()]}).write_csv(tmp_path / "pairs.csv")
    command("partition", "data=tables", "data.edges=e.csv", "task=link", "partition=random", "out=parts")
    command("simulate", "data=partitions", "data.root=parts", "task=link", "rounds=1", "out=run")
    for query in ("pairs=pairs.csv", "top=2"):
        command("predict", "run=run", query, "out=split.csv")
        command("predict", "run=run", query, "data.edges=e.csv", "out=whole.csv")
        assert_frame_equal(pl.read_csv("split.csv"), pl.read_csv("whole.csv"), abs_tol=1e-5)


def test_without_exchange_a_cut_link_ties_with_its_negatives(tmp_path):
    data = Data(x=communities().x, edge_index=to_undirected(torch.stack([torch.arange(199), torch.arange(1, 200)])))
    data.side = torch.arange(200) % 2
    settings = ("task=link", "exchange=none", "partition=column", "partition.column=side", "rounds=0")
    found = fedgraph.simulate(data, *settings, out=tmp_path, quiet=True)["test"]
    assert (found["auc"], found["hits_at_1"]) == pytest.approx((0.5, 1 / 21))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("task.amount=2", "about negatives"),
        ("task.split=[0.5,0.2,0.3]", "data does not split"),
        ("task.embedding.width=8", "task.embedding.types"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, setting, message):
    data = communities(20, 40, 2)
    data.edge_label = data.edge_index.sum(0) % 3
    with pytest.raises(InputError, match=message):
        fedgraph.simulate(data, *SMALL, setting, out=tmp_path, quiet=True)


def test_a_relation_that_mirrors_the_links_is_refused(tmp_path, command):
    (tmp_path / "e.csv").write_text("source,target,kind\n1,2,pays\n2,3,pays\n2,1,paid_by\n3,2,paid_by\n")
    settings = ("data=tables", "data.edges=e.csv", "data.edge_type=kind", "data.directed=true", "task.edge_type=pays")
    assert "from its other end" in command("simulate", "task=link", *settings, status=2)

"""The public loader, against the PyG graph that it was given."""

import runpy

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected

import fedgraph
from fedgraph.errors import InputError, RunError
from fedgraph.workers import DaemonThreadPool
from tests.graphs import random_data
from tests.processes import REPOSITORY, free_port

BUYS = ("user", "buys", "item")


@pytest.fixture(scope="module")
def plain():
    data = random_data()
    data.edge_index = to_undirected(data.edge_index)
    return data, fedgraph.samplers(data, clients=3, partition="random")


@pytest.fixture(scope="module")
def typed():
    data, random = HeteroData(), torch.Generator().manual_seed(0)
    data["user"].x, data["item"].x = torch.arange(30.0)[:, None], torch.arange(20.0)[:, None]
    data[BUYS].edge_index = torch.stack([torch.randint(n, (150,), generator=random) for n in (30, 20)])
    data[BUYS].edge_attr, data[BUYS].time = torch.arange(150.0)[:, None], torch.randint(20, (150,), generator=random)
    data[BUYS].edge_label = torch.arange(150) % 3
    return data, fedgraph.samplers(data, clients=3, partition="random")


def pairs_of(index):
    return set(map(tuple, index.t().tolist()))


def test_a_model_sees_in_node_batches_what_it_sees_in_the_whole_graph(plain):
    data, samplers = plain
    model, seen = GraphSAGE(5, 8, 2, 3), []
    for number, sampler in enumerate(samplers):
        own = sampler.own_nodes()
        for batch in sampler.nodes([-1, -1], "train", batch_size=7, shuffle=True):
            seeds, mine = batch.n_id[: batch.batch_size], torch.isin(batch.n_id, own)
            assert type(batch) is Data and torch.equal(sampler.own_nodes(split="train")[batch.input_id], seeds)
            assert torch.equal(batch.x, data.x[batch.n_id]) and torch.equal(batch.owner == number, mine)
            assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
            assert torch.equal(batch.y, data.y[batch.n_id].where(mine, -1)) and not mine.all()
            assert torch.equal(batch.val_mask, data.val_mask[batch.n_id] & mine)
            trimming = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes}
            out = model(batch.x, batch.edge_index, **trimming, num_sampled_edges_per_hop=batch.num_sampled_edges)
            assert torch.allclose(out[: batch.batch_size], model(data.x, data.edge_index)[seeds], atol=1e-5)
            seen += seeds.tolist()
    assert sorted(seen) == data.train_mask.nonzero()[:, 0].tolist()


def test_a_batch_names_its_rows_in_the_store(plain):
    for number, sampler in enumerate(plain[1]):
        sampler.store.create("mark", init=number, shape=(), dtype="int64")
        sampler.store.open("mark", "add")
    (batch,) = plain[1][0].holding_out().nodes([3, 3])
    plain[1][1].store.push("mark", (batch.n_key, batch.owner), 10 * batch.n_id, "add")
    assert (
        plain[1][2].store.pull("mark", (batch.n_key, batch.owner)).tolist() == (batch.owner + 10 * batch.n_id).tolist()
    )


def test_seeds_may_be_anyones_and_each_epoch_draws_anew(plain):
    loaders = [sampler.nodes([2, 2], [0, 1, 2, 0], disjoint=True) for sampler in plain[1][:2]]
    (first,), (other,), (second,) = *loaders, loaders[0]
    assert first.n_id.tolist() == other.n_id.tolist() != second.n_id.tolist()
    assert first.n_id[:4].tolist() == [0, 1, 2, 0] and first.batch[:4].tolist() == [0, 1, 2, 3]


def test_held_out_edges_are_seeds_but_never_messages(plain):
    data, samplers = plain
    seeds, messages = {"train": set(), "val": set(), "test": set()}, set()
    for sampler in samplers:
        for split, found in seeds.items():
            for batch in sampler.holding_out(shares=(0.6, 0.2, 0.2)).links([-1], split, negatives="binary", amount=2):
                index, count = batch.n_id[batch.edge_label_index], len(batch.input_id)
                assert batch.edge_label.tolist() == [1] * count + [0] * 2 * count
                assert torch.equal(index[:, :count], data.edge_index[:, batch.input_id])
                assert not pairs_of(index[:, count:]) & pairs_of(batch.n_id[batch.edge_index])
                found |= pairs_of(index[:, :count])
                messages |= pairs_of(batch.n_id[batch.edge_index])
    assert messages == seeds["train"] and seeds["val"] and set.union(*seeds.values()) == pairs_of(data.edge_index)


def test_typed_triplets_see_only_what_is_earlier(typed):
    data, samplers = typed
    real, drawn, seen = pairs_of(data[BUYS].edge_index), set(), []
    for sampler in samplers:
        for batch in sampler.links(
            {"buys": [3, 3], "rev_buys": [2, 2]}, times=True, labels=False, negatives="triplet", amount=2
        ):
            users, items, edges = batch["user"], batch["item"], batch[BUYS]
            ends = torch.stack([users.n_id[users.src_index], items.n_id[items.dst_pos_index]])
            assert torch.equal(ends, data[BUYS].edge_index[:, edges.input_id])
            assert torch.equal(items.x[:, 0], items.n_id.float()) and torch.equal(
                edges.edge_attr[:, 0], edges.e_id.float()
            )
            assert (edges.edge_time < data[BUYS].time[edges.input_id][items.batch[edges.edge_index[1]]]).all()
            assert torch.equal(items.batch[items.dst_neg_index], users.batch[users.src_index, None].expand(-1, 2))
            drawn |= pairs_of(torch.stack([ends[0].repeat_interleave(2), items.n_id[items.dst_neg_index].flatten()]))
            seen += edges.input_id.tolist()
    assert sorted(seen) == list(range(150)) and len(drawn & real) < 0.02 * len(drawn)


@pytest.mark.slow
def test_node_times_and_weights_come_from_the_pyg_graph():
    data = random_data()
    data.time, data.edge_weight = torch.arange(60) * 7 % 61, torch.arange(240.0) % 2
    (batch,) = fedgraph.samplers(data, clients=2, partition="random")[0].nodes([3, 3], times=True, weight="weight")
    assert torch.equal(batch.seed_time, data.time[batch.n_id[: batch.batch_size]].double())
    assert (batch.time <= batch.seed_time[batch.batch]).all() and torch.equal(
        batch.time, data.time[batch.n_id].double()
    )
    assert batch.num_edges > 20 and (data.edge_weight[batch.e_id] == 1).all() and (batch.edge_weight == 1).all()


def test_edge_labels_come_from_their_holder_or_the_caller(typed):
    data, samplers = typed
    (batch,) = samplers[0].links([1])
    assert torch.equal(batch[BUYS].edge_label, data[BUYS].edge_label[batch[BUYS].input_id])
    (batch,) = samplers[0].links([1], [[4, 9], [7, 7]], labels=[2, 0], negatives="binary")
    assert batch[BUYS].edge_label.tolist() == [3, 1, 0, 0]
    assert batch["user"].n_id[batch[BUYS].edge_label_index[0, :2]].tolist() == [4, 9]


def test_walks_follow_the_edges(plain):
    data, samplers = plain
    walks = samplers[0].walks(4, torch.arange(60), traces=3, restart=0.2)
    taken = walks.e_id >= 0
    assert torch.equal(
        torch.stack([walks.n_id[..., 1:], walks.n_id[..., :-1]])[:, taken], data.edge_index[:, walks.e_id[taken]]
    )
    assert walks.n_id.shape == (60, 3, 5) and torch.equal(walks.lengths, (walks.n_id >= 0).sum(-1))
    assert set(walks.lengths.flatten().tolist()) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sampler: sampler.nodes(10), "must be a list"),
        (lambda sampler: sampler.nodes([2], [60]), "at position 60"),
        (lambda sampler: sampler.nodes([2], [1, 1]), "repeated"),
        (lambda sampler: sampler.nodes([2], [1], times=[3]), "needs times on nodes or edges"),
        (lambda sampler: sampler.nodes([2], num_workers=2), "no option num_workers"),
        (lambda sampler: sampler.links([2], "val"), "holding_out"),
        (lambda sampler: sampler.links([2], amount=3), "needs negatives="),
        (lambda sampler: sampler.links([2], [[0], [1]], labels=[1], negatives="triplet"), "no place for labels"),
        (lambda sampler: fedgraph.samplers(rounds=3), "rounds has no part"),
    ],
)
def test_mistakes_are_named(plain, call, message):
    with pytest.raises(InputError, match=message):
        call(plain[1][0])


@pytest.mark.slow
@pytest.mark.parametrize("failing", [None, "client-1"])
def test_joined_clients_get_the_same_batches_over_sockets(parts, certs, tmp_path, failing):
    address, workers = f"127.0.0.1:{free_port()}", DaemonThreadPool(4, "party")

    def loop(name):
        where = {"folder": parts / name, "certs": certs / name, "out": tmp_path / name}
        with fedgraph.join(address=address, allow="features", wait=60, timeout=60, **where) as sampler:
            if name == failing:
                raise ZeroDivisionError
            return [] if failing else list(sampler.nodes([3, 3], "train"))

    relay = workers.submit(lambda: fedgraph.relay(address=address, certs=certs / "server", wait=60, timeout=60))
    loops = [workers.submit(loop, f"client-{i}") for i in range(3)]
    workers.close()
    if failing:
        assert [type(one.exception(120)) for one in (relay, *loops)] == [
            RunError,
            RunError,
            ZeroDivisionError,
            RunError,
        ]
        assert "client-1 did not finish" in str(loops[0].exception())
        return
    for sampler, found in zip(fedgraph.samplers("partitions", f"data.root={parts}"), loops, strict=True):
        (expected,), (batch,) = sampler.nodes([3, 3], "train"), found.result(120)
        assert all(np.array_equal(batch[key], value) for key, value in expected)
    assert relay.result(120) is None


@pytest.mark.slow
def test_the_example_learns():
    assert runpy.run_path(str(REPOSITORY / "examples/own_loop.py"))["accuracy"] > 0.7

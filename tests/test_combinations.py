import math

import pytest
from torch_geometric.utils import to_undirected

from fedgraph.config.compose import Job
from fedgraph.registry import load_plugins
from fedgraph.runner import simulate
from tests import combinations
from tests.combinations import GROUPS
from tests.graphs import random_data
from tests.processes import REPOSITORY


def each(group, names, other, refused):
    return {((group, name), (other, one)) for name in names.split() for one in refused.split()}


def all_but(group, *names):
    return " ".join(name for name in GROUPS[group] if name not in names)


REFUSED = {
    *each("task", "node link edge", "trainer", "packed"),
    *each("task", "link edge", "trainer", "saint layer"),
    *each("task", "graph", "trainer", all_but("trainer", "packed")),
    *each("task", "link", "exchange", "activations aggregates"),
    *each("task", "edge", "exchange", "aggregates"),
    *each("task", "graph", "exchange", all_but("exchange", "none")),
    *each("task", "link edge graph", "strategy", "fedpub"),
    *each("task", "node link edge", "strategy", "gcfl"),
    *each("trainer", "packed", "exchange", all_but("exchange", "none")),
    *each("trainer", "neighbor saint layer", "exchange", "activations"),
    *each("trainer", "saint layer", "exchange", "aggregates"),
    *each("trainer", "saint layer", "strategy", "fedbn"),
    *each("exchange", "aggregates", "strategy", "fedbn"),
    *each("trainer", "packed", "strategy", "fedpub"),
    *each("trainer", all_but("trainer", "packed"), "strategy", "gcfl"),
    *each("exchange", "activations", "strategy", all_but("strategy", "fedsgd")),
    *each("exchange", "features aggregates", "strategy", "alone gcfl"),
}


def test_these_pairs_are_refused_and_no_others():
    every_pair = set().union(*map(combinations.pairs_of, combinations.verdicts()))
    assert every_pair - combinations.accepted_pairs() == REFUSED


def test_a_combination_is_refused_only_for_one_of_those_pairs_and_by_name():
    for chosen, refusal in combinations.verdicts().items():
        assert bool(refusal) == bool(combinations.pairs_of(chosen) & REFUSED), chosen
        assert refusal is None or any(f"{group}={name}" in refusal for group, name in chosen), refusal


def test_the_manual_is_current():
    assert combinations.PAGE.read_text() == combinations.page(), "run python -m tests.combinations"


def data_for(task):
    if task == "graph":
        graphs = [random_data(seed, count=6, edges=10) for seed in range(40)]
        return [type(one)(x=one.x, edge_index=one.edge_index, y=one.y[:1]) for one in graphs]
    data = random_data(count=50, edges=300)
    data.edge_index = to_undirected(data.edge_index)
    if task == "edge":
        return type(data)(x=data.x, edge_index=data.edge_index, edge_label=data.edge_index.sum(0) % 2)
    return data


@pytest.mark.parametrize("task", GROUPS["task"])
def test_every_other_pair_trains(task, tmp_path):
    load_plugins([f"{REPOSITORY}/tests/plugin.py"])
    data = data_for(task)
    for number, chosen in enumerate(one for one in combinations.covering() if dict(one)["task"] == task):
        strategy, config = dict(chosen)["strategy"], combinations.config_for(chosen)
        config |= {"rounds": 1, "clients": 5 if strategy == "krum" else 2, "out": str(tmp_path / str(number))}
        config["model"]["hidden"] = 8
        if strategy == "fedbn" and task != "graph":
            config["model"] = {"name": "third_party"}
        try:
            summary = simulate.run_simulation(Job(config, frozenset()), data)
        except Exception as error:
            pytest.fail(f"{chosen}: {error}")
        assert summary["flops"]["total"] > 0 and math.isfinite(summary["val"]["loss"]), chosen

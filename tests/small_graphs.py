"""Generated small graphs, and a client's `TaskData` for them."""

import copy
import threading
from functools import cache
from pathlib import Path

import numpy as np
import torch
import yaml
from torch_geometric.data import Data

from fedgraph.config.compose import expand
from fedgraph.data.graphs.importing import partition_of_graphs
from fedgraph.data.graphs.sources import from_list
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.rpc.client import Counters
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.federation.config import ClientRunConfig
from fedgraph.settings import pick
from fedgraph.training.context import ClientContext
from fedgraph.training.hardware import Hardware

EVERY_INPUT = "model.inputs=[laplacian,random_walk,degree,differences,bond_lengths,shortest_paths,distances]"


def some_graphs(count=24, seed=0):
    """The first has one node, the second no edges, and every third no coordinates. The class is -1 or 1."""
    generator, graphs = np.random.default_rng(seed), []
    for index in range(count):
        nodes = 1 if index == 0 else int(generator.integers(2, 12))
        pairs = np.argwhere(np.triu(generator.random((nodes, nodes)) < 0.35 * (index != 1), 1))
        kinds, x = generator.integers(0, 3, (len(pairs), 1)), generator.integers(0, (4, 2), (nodes, 2))
        data = Data(
            x=torch.tensor(x),
            edge_index=torch.tensor(np.concatenate([pairs, pairs[:, ::-1]]).T),
            edge_attr=torch.tensor(np.concatenate([kinds, kinds])),
            y=torch.tensor([1 if (x[:, 0] == 0).sum() > 1 else -1]),
        )
        data.pos = torch.tensor(generator.normal(size=(nodes, 3))).float() if index % 3 else None
        graphs.append(data)
    return graphs


@cache
def _composed(*choices):
    return next(expand("simulate", ["task=graph", *choices])).config


def config_of(*overrides):
    """Hydra is slow, so it composes each choice of options once, and the values are put in here."""
    pairs = [override.split("=") for override in overrides]
    config = copy.deepcopy(_composed(*(f"{key}={value}" for key, value in pairs if "." not in key)))
    for key, value in pairs:
        if "." in key:
            config[key.split(".")[0]][key.split(".")[1]] = yaml.safe_load(value)
    return config


def run_config_of(*overrides):
    return pick(ClientRunConfig, config_of("model.hidden=8", *overrides))


def task_data_of(graphs, run, shares=(1, 0, 0)):
    partition = partition_of_graphs(from_list(graphs, shares, 0), "lab")
    hardware = pick(Hardware, config_of())
    context = ClientContext(
        partition,
        RpcServer(partition, Gate(partition, [])),
        None,
        Counters(),
        hardware,
        Path(),
        False,
        threading.Event(),
    )
    return run.task_data(context)


def positions(data, members):
    """Where the graphs `members` of `data` are in the list that it was made from."""
    return data.graph_nodes.rows[members]

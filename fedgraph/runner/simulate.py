from typing import Any

from fedgraph.config.compose import Job
from fedgraph.data.partitions import Partitions
from fedgraph.federation.client.policy import SimulatedConsent
from fedgraph.federation.model_file import CLIENTS
from fedgraph.federation.simulation import simulate
from fedgraph.graph.partition import Partition
from fedgraph.runner.partition import Splitting
from fedgraph.runner.run import Run, open_run
from fedgraph.settings import pick
from fedgraph.training.hardware import Hardware


def train(opened: Run, partitions: list[Partition]) -> dict[str, Any]:
    hardware, folder = pick(Hardware, opened.config), opened.folder
    if isinstance(pick(Splitting, opened.config).data, Partitions):
        del opened.config["partition"]
    opened.config["clients"] = len(partitions)
    terms = pick(SimulatedConsent, opened.config)
    simulate(partitions, opened.settings, hardware, folder, opened.start, folder.path / CLIENTS, terms)
    return folder.summary | {"out": str(folder.path)}


def run_simulation(job: Job, data: Any = None) -> dict[str, Any]:
    """`data` is the PyG graph of a Python call."""
    with open_run(job) as opened:
        splitting = pick(Splitting, opened.config)
        graph = None if data is None else splitting.graph(data)
        return train(opened, splitting.partitions(Job(opened.config, job.given), graph))

from typing import Any

from fedgraph.cli.commands.partition import Splitting
from fedgraph.cli.jobs import Job
from fedgraph.cli.runs import open_run
from fedgraph.data.partitions import Partitions
from fedgraph.data.pyg import GivenGraph, from_pyg
from fedgraph.errors import InputError
from fedgraph.federation.simulation import simulate
from fedgraph.graph.partition import Partition
from fedgraph.report.run_folder import CLIENTS
from fedgraph.settings import pick
from fedgraph.training.hardware import Hardware


def _partitions(job: Job, splitting: Splitting, data: Any) -> list[Partition]:
    source = splitting.data
    if isinstance(source, Partitions):
        if job.mentions("partition"):
            raise InputError(
                "data=partitions is already split, so leave out partition=. `fedgraph partition` splits anew."
            )
        partitions = source.open()
        if job.mentions("clients") and splitting.clients not in (None, len(partitions)):
            raise InputError(f"clients={splitting.clients}, but {source.root} holds {len(partitions)} partitions.")
        return partitions
    if isinstance(source, GivenGraph) and data is not None:
        graph = source.prepare(from_pyg(data), splitting.seed)
    else:
        graph = source.load(splitting.seed)
    return list(splitting.partition.split(graph, splitting.clients, splitting.seed))


def run(job: Job, data: Any = None) -> dict[str, Any]:
    """`data` is the PyG graph of a Python call."""
    with open_run(job) as opened:
        hardware, folder, splitting = pick(Hardware, opened.config), opened.folder, pick(Splitting, opened.config)
        partitions = _partitions(job, splitting, data)
        if isinstance(splitting.data, Partitions):
            del opened.config["partition"]
        opened.config["clients"] = len(partitions)
        simulate(partitions, opened.settings, hardware, folder, opened.start, folder.path / CLIENTS)
        return folder.summary | {"out": str(folder.path)}

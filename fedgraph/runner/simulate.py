"""`fedgraph simulate`: open a run, split the graph, and train all clients in this process."""

from typing import Any

from fedgraph.config.compose import Job
from fedgraph.data.partitions import Partitions
from fedgraph.federation.client.policy import SimulatedConsent
from fedgraph.federation.model_file import CLIENTS
from fedgraph.federation.simulation import simulate
from fedgraph.graph.partition import Partition
from fedgraph.runner.partition import SplitConfig
from fedgraph.runner.run import Run, open_run
from fedgraph.runner.run_tables import splitting_of
from fedgraph.settings import pick
from fedgraph.training.hardware import Hardware


def run_simulation(job: Job, data: Any = None) -> dict[str, Any]:
    """Run or resume one simulation.

    Args:
        job: The settings of `fedgraph simulate`.
        data: The PyG graph, or the small graphs, of a Python call. None reads what the settings name.

    Returns:
        The run's summary, with its folder under "out".
    """
    with open_run(job) as run:
        splitting = splitting_of(run.config, run.start)
        graph = None if data is None else splitting.graph(data)
        return train(run, splitting.partitions(Job(run.config, job.given), graph))


def train(run: Run, partitions: list[Partition]) -> dict[str, Any]:
    """Run the rounds of an opened run, with a simulated client for each partition.

    Args:
        run: The run. Its `config` is brought in line with the partitions before it is stored.
        partitions: The clients' partitions, in name order.

    Returns:
        The run's summary, with its folder under "out".
    """
    hardware = pick(Hardware, run.config)
    if isinstance(pick(SplitConfig, run.config).data, Partitions):
        del run.config["partition"]
    run.config["clients"] = len(partitions)
    consent = pick(SimulatedConsent, run.config)
    simulate(partitions, run.settings, hardware, run.folder, run.start, run.folder.path / CLIENTS, consent)
    return run.folder.summary | {"out": str(run.folder.path)}

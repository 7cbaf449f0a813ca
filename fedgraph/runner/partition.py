"""From the settings of data and partition to the clients' partitions."""

import logging
import tempfile
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from fedgraph.config.compose import Job
from fedgraph.data.base import Source, sources
from fedgraph.data.graphs.sources import GivenGraphs
from fedgraph.data.partitions import Partitions
from fedgraph.data.pyg import GivenGraph
from fedgraph.data.splits import apply_split_file
from fedgraph.errors import InputError
from fedgraph.files import folder_name, make_folder, writing
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition
from fedgraph.graph.partitioners.base import Partitioner, partitioners
from fedgraph.graph.splitting import Assignment, split
from fedgraph.graph.storage import partition_folders, save_partition
from fedgraph.settings import Count, Natural, Settings, pick
from fedgraph.task_traits import traits_of


class Splitting(Settings):
    data: Annotated[Source, PlainValidator(sources.parse)]
    partition: Annotated[Partitioner, PlainValidator(partitioners.parse)]
    clients: Count | None
    seed: Natural
    partition_seed: Natural | None = None
    split_seed: Natural | None = None
    split_file: str | None = None

    def __post_init__(self) -> None:
        if self.split_file and self.split_seed is not None:
            raise InputError("split_file fixes the split, so leave out split_seed.")
        if self.partition_seed is not None and self.partition.name in ("column", "file"):
            raise InputError(f"partition={self.partition.name} draws nothing, so leave out partition_seed.")

    def graph(self, data: Any = None) -> Graph:
        """`data` is the PyG graph of a Python call."""
        seed = self.seed if self.split_seed is None else self.split_seed
        if isinstance(self.data, GivenGraph | GivenGraphs) and data is not None:
            graph = self.data.graph_of(data, seed)
        else:
            graph = self.data.load(seed)
        if self.split_file:
            apply_split_file(graph, self.split_file)
        return graph

    def assign(self, graph: Graph) -> Assignment:
        seed = self.seed if self.partition_seed is None else self.partition_seed
        return self.partition.assign(graph, self.clients, seed)

    def partitions(self, job: Job, graph: Graph | None = None) -> list[Partition]:
        """Partition folders as they are, or the graph split anew. `graph` spares reading it again."""
        if self.split_file and {"data.split", "split_file"} <= job.given:
            raise InputError("split_file fixes the split, so leave out data.split.")
        splits_edges = traits_of(job.config["task"]["name"]).holds_out_edges
        if self.split_file and splits_edges:
            raise InputError("split_file lists nodes or graphs, and task=link splits edges. Leave it out.")
        if not isinstance(self.data, Partitions):
            graph = graph or self.graph()
            return list(split(graph, self.assign(graph), self.partition.halo_hops))
        fixed = ["partition", "partition_seed", "split_file", *["split_seed"] * (not splits_edges)]
        if given := next(filter(job.mentions, fixed), None):
            raise InputError(
                f"data=partitions is already split, so leave out {given}=. `fedgraph partition` splits anew."
            )
        partitions = self.data.open()
        if job.mentions("clients") and self.clients not in (None, len(partitions)):
            raise InputError(f"clients={self.clients}, but {self.data.root} holds {len(partitions)} partitions.")
        return partitions


log = logging.getLogger(__name__)


class _Partitioning(Splitting):
    out: str
    overwrite: bool


def write_partitions(job: Job) -> None:
    settings = pick(_Partitioning, job.config)
    out = Path(settings.out).expanduser()
    earlier = partition_folders(out)
    if earlier and not settings.overwrite:
        raise InputError(f"{out} already holds partitions. Choose another out=, or replace them with overwrite=true.")
    graph = settings.graph()
    assignment = settings.assign(graph)
    folders = [out / folder_name(name) for name in assignment.clients]
    if taken := [folder for folder in folders if folder not in earlier and folder.exists() and not _is_empty(folder)]:
        raise InputError(f"{taken[0]} exists and is not a partition. Move it, or choose another out=.")
    make_folder(out)
    # All are written before any is replaced, so a failure leaves the earlier split whole.
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch, writing(out):
        for partition, folder in zip(split(graph, assignment, settings.partition.halo_hops), folders, strict=True):
            save_partition(partition, Path(scratch, "new", folder.name))
            counts = partition.edges_by_owner()
            own = sum(nodes.own for nodes in partition.nodes.values())
            cut = counts.sum() - counts[partition.index]
            log.info("%s: %s", folder, f"{own:,} nodes, {counts.sum():,} edges, of which {cut:,} are cut edges.")
        for folder in earlier:
            folder.rename(Path(scratch, f"old {folder.name}"))
        for folder in folders:
            Path(scratch, "new", folder.name).replace(folder)


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and not any(folder.iterdir())

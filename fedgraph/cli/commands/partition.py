import logging
import tempfile
from pathlib import Path

from fedgraph.cli.jobs import Job
from fedgraph.cli.splitting import Splitting
from fedgraph.errors import InputError
from fedgraph.files import folder_name, make_folder, writing
from fedgraph.graph.splitting import split
from fedgraph.graph.storage import partition_folders, save_partition
from fedgraph.settings import pick

log = logging.getLogger(__name__)


class _Partitioning(Splitting):
    out: str
    overwrite: bool


def run(job: Job) -> None:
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

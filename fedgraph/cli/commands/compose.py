import logging
import shlex
from pathlib import Path

from fedgraph.cli.compose_file import DOCKERFILE, Federation, compose_file
from fedgraph.cli.jobs import Job
from fedgraph.errors import InputError
from fedgraph.exchange import NONE, exchanges
from fedgraph.files import make_folder, write_file
from fedgraph.graph.partition import in_name_order
from fedgraph.graph.storage import open_partition, open_partitions, partition_folders
from fedgraph.settings import Count, Settings, pick
from fedgraph.transport.authority import check_client_name

log = logging.getLogger(__name__)

_DEMO_CLIENTS = 3


class _Compose(Settings):
    parts: str | None
    clients: Count | None
    allow: str | tuple[str, ...]
    source: str | None
    image: str
    out: str
    overwrite: bool

    def __post_init__(self) -> None:
        if self.parts is not None and self.clients is not None:
            raise InputError("The partitions in parts= decide the clients. Leave clients= out.")
        known = exchanges.load()
        if unknown := [name for name in self.allowed if name not in known]:
            raise InputError(f"allow={unknown[0]} is unknown. Choose from {', '.join(known)}.")
        if NONE in self.allowed and len(set(self.allowed)) > 1:
            raise InputError("allow lists none beside an exchange. Give one or the other.")

    @property
    def allowed(self) -> tuple[str, ...]:
        return (self.allow,) if isinstance(self.allow, str) else self.allow


def _folders(root: Path) -> dict[str, Path]:
    """Each client's folder, in name order."""
    partitions = open_partitions(root)
    if len({partition.partitioning for partition in partitions}) > 1:
        raise InputError(f"The partitions in {root} must come from one `fedgraph partition`, or all be imported.")
    folders = {open_partition(folder).name: folder for folder in partition_folders(root)}
    if missing := [name for partition in partitions for name in partition.clients if name not in folders]:
        raise InputError(
            f"{root} lacks the partition of {missing[0]}. For a client on another host, see docker/client.yaml."
        )
    for name in folders:
        check_client_name(name)
    return {name: folders[name] for name in in_name_order(folders)}


def run(job: Job) -> None:
    settings = pick(_Compose, job.config)
    out = Path(settings.out).expanduser()
    if out.is_dir():
        raise InputError(f"out={out} is a folder. Name the file to write, such as {out / 'compose.yaml'}.")
    if out.exists() and not settings.overwrite:
        raise InputError(f"{out} exists. Choose another out=, or replace it with overwrite=true.")
    source = Path(settings.source).expanduser() if settings.source is not None else None
    if source is not None and not (source / DOCKERFILE).is_file():
        raise InputError(
            f"source={source} has no {DOCKERFILE}. Give a checkout of fedgraph, or source=null if image= exists."
        )
    folders = _folders(Path(settings.parts).expanduser()) if settings.parts is not None else {}
    names = list(folders) or [f"client-{number}" for number in range(settings.clients or _DEMO_CLIENTS)]
    make_folder(out.parent)
    write_file(out, compose_file(Federation(names, folders, settings.allowed, settings.image, source), out))
    log.info("Start its %d clients with: docker compose -f %s up --build", len(names), shlex.quote(str(out)))

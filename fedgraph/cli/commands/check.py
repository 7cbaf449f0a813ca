from pathlib import Path

from fedgraph.cli.jobs import Job
from fedgraph.federation.joining import Dialling, check
from fedgraph.graph.storage import open_partition
from fedgraph.settings import pick


def run(job: Job) -> None:
    folder = Path(str(job.config["folder"])).expanduser()
    check(open_partition(folder), folder, pick(Dialling, job.config))

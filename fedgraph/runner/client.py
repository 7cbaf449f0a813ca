from pathlib import Path

from fedgraph.config.compose import Job
from fedgraph.data.pairs import read_pairs
from fedgraph.errors import InputError
from fedgraph.federation.client.app import Client
from fedgraph.federation.client.connection import Connection, ConnectionConfig, DialConfig, check_connection
from fedgraph.federation.client.policy import Consent
from fedgraph.federation.model_file import CONFIG
from fedgraph.federation.superlink.settings import ClientRuntime
from fedgraph.files import folder_name, make_folder
from fedgraph.graph.partition import Partition
from fedgraph.graph.storage import open_partition
from fedgraph.report.predictions import ClientResults
from fedgraph.report.prometheus import serve_client_metrics
from fedgraph.report.run_folder import METRICS
from fedgraph.settings import Count, Settings, pick
from fedgraph.training.hardware import Hardware
from fedgraph.training.prediction import LinkQuery
from fedgraph.transport.channel import Dispatcher


class _Keeping(Settings):
    predictions: str
    embeddings: bool
    pairs: str | None
    top: Count | None

    def __post_init__(self) -> None:
        if self.pairs and self.top:
            raise InputError("Give pairs= to score those, or top= to list the likeliest links, not both.")


def open_folders(job: Job) -> tuple[Partition, Path]:
    """The partition, and the state folder."""
    folder = Path(str(job.config["folder"])).expanduser()
    partition = open_partition(folder)
    state = Path(str(job.config["out"] or Path("runs", folder_name(partition.name)))).expanduser()
    if state.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"A partition is read-only, so the state folder {state} must lie outside it. Set out=.")
    if (state / CONFIG).exists() and (state / METRICS).exists():
        raise InputError(f"{state} holds a run, whose model a client would replace. Choose another out=.")
    make_folder(state)
    return partition, state


def run_client(job: Job) -> None:
    joining, hardware = pick(ConnectionConfig, job.config), pick(Hardware, job.config)
    choice, keeping = pick(ClientRuntime, job.config), pick(_Keeping, job.config)
    terms = pick(Consent, job.config)
    query = LinkQuery(read_pairs(keeping.pairs, {}) if keeping.pairs else None, keeping.top)
    results = ClientResults(keeping.predictions, keeping.embeddings, query)
    partition, state = open_folders(job)
    connection = Connection(partition, joining)
    client = Client(
        partition,
        terms,
        hardware,
        state,
        connection.channel,
        connection.counters,
        restartable=True,
        verbose=True,
        results=results,
    )
    dispatcher = Dispatcher(client.name, client.owner.answer, client.handle)
    if job.config["metrics"]:
        serve_client_metrics(str(job.config["metrics"]), client)
    if choice.runtime == "superlink":
        from fedgraph.federation.superlink.node import NodeDispatcher  # takes a second to import

        dispatcher = NodeDispatcher(client.name, dispatcher, choice.supernode, joining)
    connection.serve(client, dispatcher)


def check_client(job: Job) -> None:
    folder = Path(str(job.config["folder"])).expanduser()
    check_connection(open_partition(folder), folder, pick(DialConfig, job.config))

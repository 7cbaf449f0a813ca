import logging
from functools import reduce
from pathlib import Path
from typing import Annotated

from pydantic import PlainValidator

from fedgraph.config.compose import Job
from fedgraph.data.base import Source, sources
from fedgraph.data.graphs.base import GraphSet
from fedgraph.data.graphs.importing import import_graphs
from fedgraph.data.tables.infer import draft_schema
from fedgraph.data.tables.join.local import import_tables
from fedgraph.data.tables.schema.merge import merge_schemas
from fedgraph.data.tables.schema.model import TableSchema, load_schema, save_schema, schema_of
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.files import folder_name
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import Schema
from fedgraph.graph.storage import MANIFEST, save_partition
from fedgraph.settings import Settings, pick

log = logging.getLogger(__name__)


def refuse_training_settings(job: Job) -> None:
    """These groups are in the configuration only so that a data set may override them."""
    if given := [group for group in ("trainer", "model", "exchange") if job.mentions(group)]:
        raise InputError(f"{given[0]} is the server's to choose, so leave it out here.")


class TableCommand(Settings):
    data: Annotated[Source, PlainValidator(sources.parse)]
    run: str | None
    overwrite: bool

    def tables(self) -> TableSource:
        if isinstance(self.data, GraphSet):
            raise InputError("Molecules need no schema. Owners agree by giving the same data.label and data.classes.")
        if not isinstance(self.data, TableSource):
            raise InputError("This command reads data=tables. `fedgraph partition` splits the other data sets.")
        return self.data

    def trained_schema(self) -> Schema:
        from fedgraph.federation.model_file import ModelFile

        return ModelFile.load(Path(str(self.run)).expanduser()).schema

    def frozen_schema(self) -> TableSchema:
        return schema_of(self.trained_schema().encoding)


class _Import(TableCommand):
    name: str
    schema: str | None
    out: str | None


def _imported(settings: _Import) -> Partition:
    if isinstance(settings.data, GraphSet) and settings.schema is None:
        return import_graphs(settings.name, settings.data, settings.trained_schema() if settings.run else None)
    tables = settings.tables()
    if settings.run and settings.schema:
        raise InputError("Give schema= to train, or run= to score with a trained model's schema, not both.")
    schema = (
        settings.frozen_schema() if settings.run else load_schema(Path(settings.schema)) if settings.schema else None
    )
    if schema is None and tables.schema is None:
        log.warning("There is no schema=, so one is guessed from these tables. Other owners must use the very same.")
    return import_tables(settings.name, tables, schema, scoring=bool(settings.run))


def import_partition(job: Job) -> None:
    refuse_training_settings(job)
    settings = pick(_Import, job.config)
    out = Path(settings.out or Path("parts", folder_name(settings.name))).expanduser()
    if (out / MANIFEST).exists():
        if not settings.overwrite:
            raise InputError(f"{out} already holds a partition. Choose another out=, or give overwrite=true.")
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not a partition. Choose another out=.")
    save_partition(_imported(settings), out)
    log.info("Wrote the partition of %s to %s.", settings.name, out)


class _Schema(TableCommand):
    merge: tuple[str, ...]
    scaling: bool
    out: str


def draft_schema_file(job: Job) -> None:
    refuse_training_settings(job)
    settings, drafting = pick(_Schema, job.config), job.mentions("data")
    if drafting + bool(settings.merge) + bool(settings.run) != 1 or (drafting and not settings.tables().edges):
        raise InputError("Give one of: tables to draft from (data.nodes= data.edges=), merge=[FILE,...], or run=.")
    if settings.scaling and not drafting:
        raise InputError("scaling=true takes the means and scales of tables, so it needs data.edges=.")
    if drafting and settings.tables().schema is not None:
        raise InputError("A draft comes from the tables alone. Leave data.schema out; merge= unites two schemas.")
    if (out := Path(settings.out).expanduser()).is_dir():
        raise InputError(f"{out} is a folder. Give a file's name in out=.")
    if out.exists() and not settings.overwrite:
        raise InputError(f"{out} exists. Choose another out=, or give overwrite=true.")
    if drafting:
        schema = draft_schema([settings.tables()], scaling=settings.scaling)
    elif settings.merge:
        schema = reduce(merge_schemas, (load_schema(Path(path)) for path in settings.merge))
    else:
        schema = settings.frozen_schema()
    save_schema(schema, out)
    log.info(
        "Wrote %s, with %d feature columns. It shows every category and class: read it before you share it.",
        out,
        sum(len(part.features) for part in schema.parts.values()),
    )

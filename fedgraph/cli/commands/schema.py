import logging
from functools import reduce
from pathlib import Path

from fedgraph.cli.commands.importing import TableCommand, refuse_training_settings
from fedgraph.cli.jobs import Job
from fedgraph.data.tables.drafting import draft_schema
from fedgraph.data.tables.merging import merge_schemas
from fedgraph.data.tables.schema_file import load_schema, save_schema
from fedgraph.errors import InputError
from fedgraph.settings import pick

log = logging.getLogger(__name__)


class _Schema(TableCommand):
    merge: tuple[str, ...]
    scaling: bool
    out: str


def run(job: Job) -> None:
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

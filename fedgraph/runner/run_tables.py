"""How a run reads `data=tables`: as the run that it continues did, and without defaults that it cannot use."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedgraph.data.tables.config import uses_edge_defaults
from fedgraph.data.tables.schema.model import ENCODING_KEY, schema_of
from fedgraph.data.tables.source import TableSource
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.models.conv.hetero import RELATIONAL
from fedgraph.report.run_folder import CHECKPOINT
from fedgraph.runner.partition import SplitConfig
from fedgraph.settings import pick

log = logging.getLogger(__name__)

_NEED_BARE_EDGES = ("exchange=aggregates", "strategy=fedpub")


def splitting_of(config: dict[str, Any], start: Checkpoint | ModelFile | None) -> SplitConfig:
    """Return the settings by which a run reads and splits its data.

    What is guessed from tables changes between releases. So a run that starts from stored weights reads its tables by
    the schema of those weights, and does not guess again.

    Args:
        config: The run's plain settings.
        start: The checkpoint that it resumes, the model that gives its first weights, or None.

    Raises:
        InputError: A setting contradicts the schema of the model that gives the first weights.
    """
    splitting = pick(SplitConfig, config)
    if not isinstance(splitting.data, TableSource) or splitting.data.schema is not None:
        return splitting
    if isinstance(start, Checkpoint):
        return replace(splitting, encoding=start.progress.introduction.schema.encoding)
    if start is not None and ENCODING_KEY in start.schema.encoding:
        from fedgraph.data.tables.build.graph import given_schema  # imports polars

        given_schema(splitting.data, schema_of(start.schema.encoding))
        return replace(splitting, encoding=start.schema.encoding)
    if config["model"]["name"] not in RELATIONAL:
        return with_bare_edges(splitting, f"model={config['model']['name']}")
    for group in ("exchange", "strategy"):
        if (choice := f"{group}={config[group]['name']}") in _NEED_BARE_EDGES:
            return with_bare_edges(splitting, choice)
    return splitting


def start_of_comparison(config: dict[str, Any], out: Path) -> Checkpoint | ModelFile | None:
    """Return what `splitting_of` needs for runs that share one reading of the data.

    Args:
        config: The plain settings of `fedgraph compare`.
        out: The comparison's folder.
    """
    if config["resume"] and (checkpoints := sorted(out.glob(f"*/seed-*/{CHECKPOINT}"))):
        return Checkpoint.load(checkpoints[0])
    return ModelFile.load(Path(str(config["init"])).expanduser()) if config["init"] else None


def with_bare_edges(splitting: SplitConfig, reader: str) -> SplitConfig:
    """Return the settings, with edges that have no features or direction unless the user asked for them.

    Args:
        splitting: The settings that the user gave.
        reader: What cannot read them, for the notice.
    """
    tables = splitting.data
    if not isinstance(tables, TableSource) or tables.schema is not None or not uses_edge_defaults(tables):
        return splitting
    log.info("%s needs edges without features, so none are taken from the tables by default.", reader)
    return replace(splitting, data=replace(tables, edge_features=()))

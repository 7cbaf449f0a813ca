"""Writing predictions as a CSV or Parquet file, in the user's own ids and class names."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedgraph.attribution.results import ExplainQuery, Explanation
from fedgraph.errors import InputError
from fedgraph.federation.model_file import BEST, ModelFile
from fedgraph.files import make_folder, write_file, writing
from fedgraph.graph.columns import Text
from fedgraph.report.explanations import in_order, write_explanations
from fedgraph.report.table_files import write_table
from fedgraph.training.prediction import LinkQuery, Predictions

if TYPE_CHECKING:
    import polars as pl

log = logging.getLogger(__name__)

EXPLANATIONS = "explanations.csv"


def check_suffix(path: Path, setting: str) -> None:
    """Raise `InputError`, naming `setting`, unless `path` is that of a CSV or Parquet file."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"{setting}={path} must end in .csv or .parquet.")


def _frame(part: Predictions, order: int) -> "pl.DataFrame":
    """One client's predictions as a table. The columns that start with an underscore serve to sort and deduplicate."""
    import polars as pl

    columns = part.columns if part.ids is None else {"id": part.ids, **part.columns, "owner": part.owners}
    columns = {name: values.tolist() if isinstance(values, Text) else values for name, values in columns.items()}
    if part.incomplete is not None:
        columns["incomplete"] = part.incomplete
    if part.embeddings is not None:
        columns |= {f"embedding_{i}": values for i, values in enumerate(part.embeddings.T)}
    if part.spare is not None:
        columns |= {"_key": part.keys, "_spare": part.spare}
    return pl.DataFrame(columns, nan_to_null=True).with_columns(_part=pl.lit(order), _row=part.rows.astype(np.int64))


def _each_edge_once(table: "pl.DataFrame") -> "pl.DataFrame":
    """Drop the copies of edges that two owners both scored.

    An edge that an owner only heard of may have no id there. If the ids are numbers, they give the order.
    """
    import polars as pl

    if table["_part"].n_unique() > 1:
        first = pl.col("_part") == pl.col("_part").first().over("_key")
        table = table.filter(pl.col("id").cast(pl.String) != "").sort("_spare", "_part").filter(first)
    numbers = table["id"].cast(pl.Int64, strict=False)
    return (table if numbers.has_nulls() else table.with_columns(_row=numbers)).drop("_key", "_spare")


def write_predictions(path: Path, parts: Sequence[Predictions]) -> int:
    """Write predictions to one file, in the order of the input, and return the number of rows.

    The file has an `owner` column only if ids repeat.

    Args:
        path: The file. Its suffix selects CSV or Parquet.
        parts: The predictions of each client.
    """
    import polars as pl

    filled = [part for part in parts if len(part.rows)] or parts[:1]
    table = pl.concat([_frame(part, order) for order, part in enumerate(filled)], how="vertical_relaxed")
    if "_spare" in table.columns:
        table = _each_edge_once(table)
    table = table.sort(["_row"] if table["_row"].is_unique().all() else ["_part", "_row"]).drop("_part", "_row")
    if "id" in table.columns and table["id"].is_unique().all():
        table = table.drop("owner")
    write_table(path, table)
    return len(table)


@dataclass(frozen=True)
class ClientResults:
    """Stores the model and the predictions that a client receives at the end of a run.

    They go in the run's folder, and the latest are also linked into the client's state folder above it.

    Attributes:
        name: The name of the predictions file, without a folder.
        embeddings: Whether the file includes embeddings.
        query: What to score in link prediction.
        explain: Which predictions to explain, if any.
    """

    name: str
    embeddings: bool
    query: LinkQuery = field(default_factory=LinkQuery)
    explain: ExplainQuery | None = None

    def __post_init__(self) -> None:
        check_suffix(Path(self.name), "predictions")
        if Path(self.name).name != self.name:
            raise InputError(f"predictions={self.name} must be a file's name. It is written to the folder in out=.")
        if self.explain is not None and self.name.lower() == EXPLANATIONS:
            raise InputError(f"explain= writes {EXPLANATIONS}. Choose another name in predictions=.")

    def keep_model(self, folder: Path, model: ModelFile) -> None:
        """Save the best `model` in the run's `folder`."""
        make_folder(folder)
        model.save(folder / BEST)
        _link_latest(folder / BEST)

    def keep_predictions(self, folder: Path, predictions: Predictions) -> None:
        """Write the client's `predictions` in the run's `folder`."""
        count = write_predictions(folder / self.name, [predictions])
        log.info("Wrote the model and %d predictions to %s.", count, _link_latest(folder / self.name).parent)

    def keep_explanations(self, folder: Path, explanations: list[Explanation]) -> None:
        """Write the client's `explanations` in the run's `folder`."""
        assert self.explain is not None
        if missing := self.explain.missing(explanations):
            log.warning("explain= names ids that this client did not score: %s.", ", ".join(missing))
        page = write_explanations(folder / EXPLANATIONS, in_order(explanations, self.explain))
        _link_latest(folder / EXPLANATIONS)
        log.info("Wrote the reasons for %d predictions to %s.", len(explanations), _link_latest(page))


def _link_latest(path: Path) -> Path:
    """Hard-link a file into the folder above its own, in place of an earlier run's, and return the link."""
    latest = path.parent.parent / path.name
    scratch = path.with_name(f".{path.name}.link")
    with writing(latest):
        scratch.unlink(missing_ok=True)
        try:
            os.link(path, scratch)
            scratch.replace(latest)
        except OSError:  # a file system without links
            write_file(latest, path.read_bytes())
    return latest

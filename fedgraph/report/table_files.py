"""Writing a table of results as a CSV or Parquet file."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from fedgraph.files import make_folder, write_file

if TYPE_CHECKING:
    import polars as pl

# A spreadsheet would run a cell that begins so, unless it is just a number.
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"^[+-]?\d+(\.\d+)?$"


def write_table(path: Path, table: "pl.DataFrame") -> None:
    """Write `table` to `path`, whose suffix selects CSV or Parquet. In CSV, a formula gets a leading `'`."""
    import polars as pl

    content = io.BytesIO()
    if path.suffix.lower() == ".parquet":
        table.write_parquet(content)
    else:
        text = pl.col(pl.String)
        is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
        table.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep()).write_csv(content)
    make_folder(path.parent)
    write_file(path, content.getvalue())

"""Parquet files, through polars."""

import io

import polars as pl

from fedgraph.data.tables.io.formats.base import TableRequest
from fedgraph.data.tables.io.table import Table
from fedgraph.errors import InputError


def read_parquet(request: TableRequest) -> Table:
    """Read the Parquet file of `request`."""
    try:
        return request.table(pl.read_parquet(io.BytesIO(request.data)))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"Cannot read {request.path} as Parquet: {error}. Write it again.") from None

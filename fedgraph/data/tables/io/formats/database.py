"""A table or query on SQLite or PostgreSQL. Both are opened read-only."""

import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from fedgraph.data.tables.io.formats.base import TableRequest, columns_of
from fedgraph.data.tables.io.location import password_of
from fedgraph.data.tables.io.table import Table
from fedgraph.errors import InputError

_CONNECT_SECONDS = 10
_QUERY_SECONDS = 3600
_QUERY = re.compile(r"(?is)(\s|\(|--[^\n]*\n|/\*.*?\*/)*(select|with|values|table)[\s(*]")
_SQLITE_TABLES = (
    r"SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"
)
# The name by which a user knows each table, and its name in SQL.
_POSTGRES_TABLES = """
SELECT CASE WHEN pg_table_is_visible(c.oid) THEN c.relname ELSE n.nspname || '.' || c.relname END::text,
       n.nspname || '.' || c.relname, format('%I.%I', n.nspname, c.relname)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'v', 'm', 'f', 'p') AND NOT c.relispartition
  AND n.nspname NOT IN ('pg_catalog', 'information_schema') ORDER BY 1
"""


@contextmanager
def _sqlite(request: TableRequest) -> Iterator[sqlite3.Connection]:
    deadline = time.monotonic() + _QUERY_SECONDS
    try:
        with closing(sqlite3.connect(f"{request.path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1_000_000)
            yield connection
    except sqlite3.Error as error:
        raise InputError(f"Cannot read {request.location} with SQLite: {error}. Check {request.setting}.") from None


def table_names(request: TableRequest) -> list[str]:
    """Return the names of the tables and views in the SQLite file of `request`."""
    with _sqlite(request) as connection:
        return [name for (name,) in connection.execute(_SQLITE_TABLES)]


def read_sqlite(request: TableRequest) -> Table:
    """Read the table or query that `request` chooses from a SQLite file."""
    if not (query := _query(request)):
        name = request.choose(table_names(request), "table").replace('"', '""')
        query = f'SELECT * FROM "{name}"'
    with _sqlite(request) as connection:
        cursor = connection.execute(query)
        return _table(request, cursor.description, cursor.fetchall())


def read_postgres(request: TableRequest) -> Table:
    """Read the table or query that `request` chooses from a PostgreSQL server."""
    try:
        import psycopg
    except ImportError:
        raise InputError(
            "Reading PostgreSQL needs psycopg, which is not installed. Run `pip install 'psycopg[binary]'`, or install "
            "this package with its extra `postgres`."
        ) from None
    url = str(request.location.place)
    try:
        given = psycopg.conninfo.conninfo_to_dict(re.sub(r"\+\w+://", "://", url), password=password_of(url))
        options: dict[str, Any] = {"connect_timeout": _CONNECT_SECONDS, "keepalives_idle": 30, **given}
        with closing(psycopg.connect(**options)) as connection:
            connection.read_only = True
            connection.execute(f"SET LOCAL statement_timeout = '{_QUERY_SECONDS}s'")
            if not (query := _query(request)):
                tables = connection.execute(_POSTGRES_TABLES).fetchall()
                names = {full if full == request.location.selector else name: sql for name, full, sql in tables}
                query = f"SELECT * FROM {names[request.choose(list(names), 'table')]}"
            # A named cursor takes a single SELECT, so no second statement can end the read-only transaction.
            with connection.cursor("fedgraph") as cursor:
                cursor.execute(query)
                return _table(request, cursor.description or (), cursor.fetchall())
    except psycopg.Error as error:
        problem = str(error).strip().partition("\n")[0].rstrip(".")
        remedy = f"Check {request.setting}."
        if "password" in problem:
            remedy = "Passwords are never stored: set PGPASSWORD, use ~/.pgpass, or give the URL with its password."
        raise InputError(f"Cannot read {request.location}: {problem}. {remedy}") from None


def _query(request: TableRequest) -> str | None:
    """What follows the `#`, if that is SQL and not a table's name."""
    selector = request.location.selector or ""
    return selector.rstrip("; \n") if _QUERY.match(selector) else None


def _table(request: TableRequest, description: Sequence[Any], rows: list[Any]) -> Table:
    names = [column[0] for column in description]
    return request.table(
        column for i, name in enumerate(names) for column in columns_of(name, [row[i] for row in rows])
    )

"""One small graph, and its files in each format, written by other libraries than those that read them."""

import csv
import gzip
import json
import sqlite3
from contextlib import closing
from datetime import date, timedelta

import networkx as nx
import numpy as np
import polars as pl
import xlsxwriter

from fedgraph.data.base import sources
from tests.data.tables.support import DEFAULTS, edge_rows

COUNT = 24
NODES = [
    {
        "id": i,
        "amount": None if i == 3 else (i * 7919 % 101) / 7 + 1e-11,
        "city": ("Köln", "Paris", "Oslo")[i % 3],
        "opened": date(2024, 1, 1) + timedelta(days=5 * i),
        "vip": i % 4 == 0,
        "label": ("ok", "fraud")[i % 2],
    }
    for i in range(COUNT)
]
# The last node has no edge.
EDGES = [
    {"source": i, "target": (i + step) % (COUNT - 1), "paid": i / 8 + step} for i in range(COUNT - 1) for step in (1, 5)
]


def load(nodes, edges, **settings):
    def named(files):
        if isinstance(files, dict):
            return {name: str(file) for name, file in files.items()}
        return list(map(str, files)) if isinstance(files, list) else files and str(files)

    return sources.parse(DEFAULTS | settings | {"nodes": named(nodes), "edges": named(edges)}).load(0)


def contents(graph):
    """All that a model can read of a graph, in an order that does not depend on the file's."""
    found = {"target": graph.target}
    for name, nodes in graph.nodes.items():
        order = np.argsort(graph.keys[name])
        found[name] = np.array(nodes.ids.tolist())[order].tolist()
        for key, column in nodes.columns.items():
            values = np.array(column.dense() if hasattr(column, "dense") else column.tolist())[order]
            found[name, key] = (
                np.nan_to_num(values, nan=-9).round(5).tolist() if values.dtype.kind == "f" else values.tolist()
            )
    return found | {name: edge_rows(graph, name, *sorted(edges.columns)) for name, edges in graph.edges.items()}


def as_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def as_json(path, value):
    path.write_text(json.dumps(value, default=str))
    return path


def as_lines(path, rows):
    lines = (json.dumps({key: cell for key, cell in row.items() if cell is not None}, default=str) for row in rows)
    path.write_text("\n".join(lines) + "\n")
    return path


def as_workbook(path, top=0, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate([rows[0], *(row.values() for row in rows)] if rows else []):
                sheet.write_row(top + number, top, list(row))
    return path


def as_sqlite(path, **tables):
    with closing(sqlite3.connect(path)) as connection, connection:
        for name, rows in tables.items():
            connection.execute(f"CREATE TABLE {name} ({', '.join(rows[0])})")
            values = [[str(cell) if isinstance(cell, date) else cell for cell in row.values()] for row in rows]
            connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", values)
    return path


def network(kind=nx.DiGraph):
    graph = kind()
    for row in NODES:
        given = {key: cell for key, cell in row.items() if cell is not None and key != "id"}
        graph.add_node(row["id"], **given | {"opened": str(row["opened"])})
    graph.add_edges_from((row["source"], row["target"], {"paid": row["paid"]}) for row in EDGES)
    return graph


def as_spark(folder, rows, suffix, key=None):
    """Three parts in each folder, of which the last has no rows."""
    frame = pl.DataFrame(rows)
    groups = {f"{key}={value}": part.drop(key) for (value,), part in frame.group_by(key)} if key else {"": frame}
    for name, group in groups.items():
        (folder / name).mkdir(parents=True)
        for number, part in enumerate([group[:1], group[1:], group[:0]]):
            path = folder / name / f"part-0000{number}-c000.{suffix}"
            if suffix == "json":
                as_lines(path, part.to_dicts()) if len(part) else path.touch()
            else:
                part.write_parquet(path) if suffix == "parquet" else part.write_csv(path)
            path.with_name(f".{path.name}.crc").write_bytes(b"crc\0\0\0")
    (folder / "_SUCCESS").touch()
    (folder / "_temporary").mkdir()
    (folder / "_temporary" / "part-0").write_text("stale")
    return folder


def as_ogb(folder, arrays):
    for name, rows in arrays.items():
        path = folder / f"{name}.csv.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress("".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows).encode()))
    return folder

"""What the commands that make many runs share."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedgraph.config.compose import Job
from fedgraph.errors import InputError
from fedgraph.report.console import console
from fedgraph.report.run_folder import SUMMARY, locked
from fedgraph.runner.run import Run, open_run
from fedgraph.settings import Count, Natural

# They change where and how fast a run is made, and not its result.
INCIDENTAL = ("out", "resume", "overwrite", "device", "threads", "cache_mb", "tensorboard")

Seeds = Count | Annotated[tuple[Natural, ...], Field(min_length=1)]
Summary = dict[str, Any]


def listed_seeds(seeds: int | tuple[int, ...], first: int, job: Job) -> list[int]:
    if isinstance(seeds, int):
        return list(range(first, first + seeds))
    if job.mentions("seed"):
        raise InputError("seeds lists the seeds, so leave out seed.")
    return list(dict.fromkeys(seeds))


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Hold the folder's lock. A new one that stays empty is removed."""
    new = not out.exists()
    try:
        with locked(out):
            yield
    finally:
        if new:
            with suppress(OSError):
                out.rmdir()


@contextmanager
def _hushed() -> Iterator[None]:
    """A run's own lines would drown those of the series. A terminal keeps its bar."""
    names = ["fedgraph.report.run_folder", *(["fedgraph.report.progress"] * (not console.is_terminal))]
    for name in names:
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).setLevel(logging.NOTSET)


def finished(folder: Path) -> Summary | None:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary | {"out": str(folder)} if summary.get("status") == "finished" else None


def run_once(config: dict[str, Any], folder: Path, train: Callable[[Run], object]) -> Summary:
    """The summary of the run in `folder`, which is started or continued unless it has finished."""
    if summary := finished(folder):
        return summary
    config = config | {"out": str(folder), "resume": True, "overwrite": False}
    with _hushed(), open_run(Job(config, frozenset())) as opened:
        train(opened)
        return opened.folder.summary | {"out": str(folder)}

"""The commands as Python calls."""

import logging
import os
from typing import Any

from fedgraph.cli import jobs
from fedgraph.cli.commands import simulate as command
from fedgraph.report.console import showing_log


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, str | os.PathLike):
        return (
            jobs.quoted(os.fspath(value))
            if not str(value).isidentifier() or value in ("true", "false", "null")
            else str(value)
        )
    return "null" if value is None else str(value)


def as_overrides(settings: dict[str, Any]) -> list[str]:
    """`model={"name": "gat", "heads": 2}` is `model=gat model.heads=2`."""
    return [
        f"{key if key == 'data.name' else key.removesuffix('.name')}={_text(value)}"
        for key, value in jobs.flatten(settings).items()
    ]


def simulate(data: Any = None, *overrides: str, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Run `fedgraph simulate`, and return the run's summary with its folder under "out".

    `data` is a PyG `Data`, or the name of an option of the `data` group. The other arguments are the
    command's settings, as Hydra overrides or as keywords. `quiet` hides all but warnings.
    """
    named = [f"data={data}"] if isinstance(data, str) else []
    graph = None if isinstance(data, str) else data
    with showing_log(logging.WARNING if quiet else logging.INFO):
        (job,) = jobs.expand(
            "simulate",
            [*named, *(["data=object"] if graph is not None else []), *overrides, *as_overrides(settings)],
        )
        job.require_complete()
        return command.run(job, graph)

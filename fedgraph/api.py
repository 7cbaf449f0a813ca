"""The commands as Python calls."""

import logging
from pkgutil import resolve_name
from typing import Any

from fedgraph.config import compose
from fedgraph.report.console import showing_log


def _option(data: Any) -> str:
    """A list of `Data`, or a PyG data set, holds small graphs."""
    if isinstance(data, str):
        return data
    return "graphs" if isinstance(data, list | tuple) or hasattr(data, "index_select") else "object"


def _run(
    command: str, runner: str, data: Any, overrides: tuple[str, ...], settings: dict[str, Any], quiet: bool
) -> Any:
    named = [] if data is None else [f"data={_option(data)}"]
    with showing_log(logging.WARNING if quiet else logging.INFO):
        (job,) = compose.expand(command, [*named, *overrides, *compose.as_overrides(settings)])
        job.require_complete()
        return resolve_name(f"fedgraph.runner.{command}:{runner}")(job, None if isinstance(data, str) else data)


def simulate(data: Any = None, *overrides: str, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Run `fedgraph simulate`, and return the run's summary with its folder under "out".

    `data` is a PyG `Data`, a list of them, or the name of an option of the `data` group. The other arguments are the
    command's settings, as Hydra overrides or as keywords. `quiet` hides all but warnings.
    """
    return _run("simulate", "run_simulation", data, overrides, settings, quiet)


def compare(data: Any = None, *overrides: str, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Run `fedgraph compare`, and return what compare.json holds. The arguments are like those of `simulate`."""
    return _run("compare", "run_comparison", data, overrides, settings, quiet)


def predict(data: Any = None, *overrides: str, quiet: bool = False, **settings: Any) -> None:
    """Run `fedgraph predict`. The arguments are like those of `simulate`."""
    _run("predict", "run_prediction", data, overrides, settings, quiet)

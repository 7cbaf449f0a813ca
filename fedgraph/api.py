"""`simulate`, `compare`, `predict` and `explain` as Python calls (docs/api.md). Each imports only its own runner."""

import logging
from collections.abc import Callable
from typing import Any

from fedgraph.config.compose import as_overrides, expand
from fedgraph.machine import explaining_lack_of_memory
from fedgraph.report.console import showing_log


def simulate(data: Any = None, *overrides: str, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Train a federation of simulated clients in this process, as `fedgraph simulate` does.

    Args:
        data: A PyG `Data` or `HeteroData`, a list or PyG data set of small graphs, or the name of an option of the
            `data` group. None leaves the choice to the settings.
        *overrides: Settings as Hydra overrides, such as `"model=gat"`.
        quiet: Whether to hide all output but warnings.
        **settings: Settings as keywords, with a dictionary for a group, such as `model={"name": "gat", "heads": 2}`.

    Returns:
        What the run's summary.json holds, and the run's folder under "out".

    Raises:
        InputError: The data or the settings have a mistake.
        RunError: The run began and could not finish.
    """
    from fedgraph.runner.simulate import run_simulation

    return _run("simulate", run_simulation, data, [*overrides, *as_overrides(settings)], quiet)


def compare(data: Any = None, *overrides: str, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Train alone, without cut edges, federated and pooled, as `fedgraph compare` does.

    It raises the errors that `simulate` does.

    Args:
        data: A PyG graph, a set of small graphs or a `data` option's name, as for `simulate`.
        *overrides: Settings as Hydra overrides, such as `"model=gat"`.
        quiet: Whether to hide all output but warnings.
        **settings: Settings as keywords, with a dictionary for a group.

    Returns:
        What compare.json holds: the scores and runs of each arm, by its name.
    """
    from fedgraph.runner.compare import run_comparison

    return _run("compare", run_comparison, data, [*overrides, *as_overrides(settings)], quiet)


def predict(data: Any = None, *overrides: str, quiet: bool = False, **settings: Any) -> None:
    """Score data with the model in `run=`, and write the predictions to `out=`, as `fedgraph predict` does.

    It raises the errors that `simulate` does.

    Args:
        data: The graph or small graphs to score, in any form that `simulate` takes.
        *overrides: Settings as Hydra overrides, such as `"run=runs/cora"`.
        quiet: Whether to hide all output but warnings.
        **settings: Settings as keywords, with a dictionary for a group.
    """
    from fedgraph.runner.predict import run_prediction

    _run("predict", run_prediction, data, [*overrides, *as_overrides(settings)], quiet)


def explain(data: Any = None, *overrides: str, quiet: bool = False, **settings: Any) -> None:
    """Write the reasons for predictions of the model in `run=` to `out=`, as `fedgraph explain` does.

    It raises the errors that `simulate` does.

    Args:
        data: The graph to score, in any form that `simulate` takes.
        *overrides: Settings as Hydra overrides, such as `"run=runs/cora"`.
        quiet: Whether to hide all output but warnings.
        **settings: Settings as keywords, such as `ids=[7, 9]`.
    """
    from fedgraph.runner.explain import run_explanation

    _run("explain", run_explanation, data, [*overrides, *as_overrides(settings)], quiet)


def _run(command: str, runner: Callable[..., Any], data: Any, overrides: list[str], quiet: bool) -> Any:
    if isinstance(data, str):
        overrides = [f"data={data}", *overrides]
        data = None
    elif data is not None:
        small_graphs = isinstance(data, list | tuple) or hasattr(data, "index_select")  # a PyG data set has that
        overrides = ["data=graphs" if small_graphs else "data=object", *overrides]
    with showing_log(logging.WARNING if quiet else logging.INFO), explaining_lack_of_memory():
        (job,) = expand(command, overrides)
        job.require_complete()
        return runner(job, data)

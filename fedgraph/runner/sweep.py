"""The settings that a cell of a table tries. Every cell gets the same number, spread evenly over its own space."""

import hashlib
import json
import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from copy import deepcopy
from math import prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedgraph.config import compose
from fedgraph.config.compose import Job, flatten, new_run_folder
from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.files import folder_name
from fedgraph.graph.partition import Partition
from fedgraph.report.paper import Cell, write_table
from fedgraph.report.spread import with_spread
from fedgraph.runner.partition import Splitting
from fedgraph.runner.run import Run
from fedgraph.runner.series import INCIDENTAL, Seeds, Summary, claimed, finished, listed_seeds, run_once
from fedgraph.runner.simulate import train
from fedgraph.settings import Count, Settings, pick, suggest
from fedgraph.training.objectives.base import is_better

_MOST_DRAWS = 10_000


def _primes(count: int) -> list[int]:
    found: list[int] = []
    candidate = 2
    while len(found) < count:
        found += [candidate] * all(candidate % prime for prime in found)
        candidate += 1
    return found


def _halton(index: int, base: int) -> float:
    return (index % base + _halton(index // base, base)) / base if index else 0.0


def trials(
    around: Mapping[str, float], among: Mapping[str, Sequence[str]], reach: float, budget: int
) -> list[dict[str, str]]:
    """Up to `budget` distinct settings, from Halton's sequence. The first has the values as they stand.

    `around` are numbers to vary on a logarithmic scale, and whole ones stay whole. `among` are lists of values, the
    first of which stands.
    """
    bases = _primes(len(around) + len(among))
    budget = budget if around else min(budget, prod(len(set(values)) for values in among.values()))
    found: list[dict[str, str]] = []
    for index in range(_MOST_DRAWS):
        trial = {}
        for (key, value), base in zip(around.items(), bases, strict=False):
            place = (_halton(index + 1, base) - 1 / base + 0.5) % 1
            drawn = float(f"{value * reach ** (2 * place - 1):.2g}") if index else value
            trial[key] = repr(max(1, round(drawn)) if isinstance(value, int) else drawn)
        for (key, values), base in zip(among.items(), bases[len(around) :], strict=True):
            trial[key] = values[int(_halton(index, base) * len(values) + 1e-9)]
        found += [trial] * (trial not in found)
        if len(found) == budget:
            break
    return found


log = logging.getLogger(__name__)

_Entries = Annotated[tuple[str, ...], Field(min_length=1)]
_OURS = ("seed", "out", "resume", "overwrite")


class _Table(Settings):
    methods: _Entries
    datasets: _Entries
    seeds: Seeds
    trials: Count
    tuned: tuple[str, ...]
    reach: Annotated[float, Field(gt=1)]
    plugins: tuple[str, ...]
    out: str | None


def _entries(texts: tuple[str, ...], group: str) -> dict[str, list[str]]:
    """The overrides of each row or column, by its title."""
    entries = {}
    for text in texts:
        named = re.fullmatch(r"(.+?): +(.+)", text)
        title, line = named.groups() if named else (text, text)
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise InputError(f"Cannot read the entry {text!r}: {error}.") from None
        if title in entries or not words:
            raise InputError(f"The entry {title!r} is {'there twice' if words else 'empty'}. Remove it.")
        entries[title] = [
            f"{group}={word}" if not place and "=" not in word else word for place, word in enumerate(words)
        ]
    return entries


class _Runs:
    """A run's folder is named by its settings, so any later table with those finds it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: tuple[object, list[Partition]] | None = None

    def summary(self, job: Job, seed: int) -> Summary:
        config: dict[str, Any] = deepcopy(job.config) | {"seed": seed}
        deciding = json.dumps({key: value for key, value in config.items() if key not in INCIDENTAL}, sort_keys=True)
        data, digest = config["data"].get("name") or config["data"]["reader"], hashlib.sha256(deciding.encode())
        folder = self._folder / folder_name(f"{data:.40}-{config['strategy']['name']}-{seed}-{digest.hexdigest()[:10]}")
        return finished(folder) or run_once(config, folder, lambda opened: self._train(opened, job))

    def _train(self, opened: Run, job: Job) -> None:
        splitting = pick(Splitting, opened.config)
        if self._latest is None or self._latest[0] != splitting:
            self._latest = (splitting, splitting.partitions(Job(opened.config, job.given)))
        summary = train(opened, self._latest[1])
        score = with_spread(summary["val"].get(summary["metric"]), None)
        log.info("  Seed %d: val %s %s in %.1f s.", splitting.seed, summary["metric"], score, summary["seconds"])


def _why(error: Exception) -> str:
    if not isinstance(error, FedgraphError):
        log.warning("A run raised.", exc_info=error)
    return str(error) if isinstance(error, FedgraphError) else f"{type(error).__name__}: {error}"


def _trials(table: _Table, overrides: list[str], config_dir: str | None) -> list[tuple[dict[str, str], Job]]:
    """A later override of a key replaces an earlier one."""
    given = compose.alternatives(overrides)
    if ours := next((key for key in given if key.lstrip("+") in _OURS), None):
        raise InputError(f"The table sets {ours} for each run, so leave it out. It has seeds= and out=.")
    among = {key: values for key, values in given.items() if len(values) > 1}

    def job_for(trial: dict[str, str]) -> Job:
        values = {key: values[0] for key, values in given.items()} | trial
        (job,) = compose.expand("simulate", [f"{key}={value}" for key, value in values.items()], config_dir)
        job.require_complete()
        return job

    first = job_for({})
    flat = flatten(first.config)
    around = {key: flat[key] for key in table.tuned if key not in given and _is_positive(flat.get(key))}
    settings = trials(around, among, table.reach, table.trials)
    return [(trial, job_for(trial) if number else first) for number, trial in enumerate(settings)]


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def _check_tuned(tuned: tuple[str, ...], configs: list[dict[str, Any]]) -> None:
    known = {key for config in configs for key, value in flatten(config).items() if _is_positive(value)}
    if stray := next((key for key in tuned if key not in known), None):
        raise InputError(
            f"tuned lists {stray}, which no cell has as a number above 0.{suggest(stray, sorted(known))} "
            "Leave it out, and give any other values to tune among as key=a,b."
        )


def _tune(cell: Cell, trials: list[tuple[dict[str, str], Job]], seed: int, runs: _Runs) -> Job:
    """A trial that fails is spent. The cell fails if all do, or if its settings are refused as they stand."""
    best: tuple[float, Job] | None = None
    for settings, job in trials:
        trial: dict[str, Any] = {"settings": settings, "val": None, "error": None}
        cell.trials.append(trial)
        try:
            summary = runs.summary(job, seed)
        except FedgraphError as error:
            if isinstance(error, InputError) and len(cell.trials) == 1:
                raise
            trial["error"] = str(error)
            log.info("  The trial %s failed: %s", " ".join(map("=".join, settings.items())), error)
            continue
        trial["val"] = score = summary["val"].get(summary["metric"])
        if score is None and len(trials) > 1:
            raise InputError("There is no validation data to tune on. Give some, or set trials=1.")
        if best is None or is_better(summary["metric"], score, best[0]):
            best, cell.chosen = (score, job), settings
    if best is None:
        raise RunError(cell.trials[0]["error"])
    return best[1]


def run_table(job: Job) -> None:
    table = pick(_Table, job.config)
    seeds, out = listed_seeds(table.seeds, 0, job), Path(table.out).expanduser() if table.out else new_run_folder()
    shared = [*job.passed, f"plugins=[{','.join(map(compose.quoted, table.plugins))}]"]
    # A mistake in the settings stops the command before any run. A combination that is refused only fails its cell.
    cells = [
        (Cell(method, dataset), _trials(table, [*shared, *of_data, *of_method], job.config_dir))
        for method, of_method in _entries(table.methods, "strategy").items()
        for dataset, of_data in _entries(table.datasets, "data").items()
    ]
    if job.mentions("tuned"):
        _check_tuned(table.tuned, [trials[0][1].config for _, trials in cells])
    runs = _Runs(out / "runs")
    with claimed(out):
        for cell, trials in cells:
            log.info("%s on %s", cell.method, cell.dataset)
            try:
                chosen = _tune(cell, trials, seeds[0], runs)
                for seed in seeds:
                    cell.summaries[seed] = runs.summary(chosen, seed)
            except Exception as error:
                cell.error = _why(error)
                log.info("  Failed: %s", cell.error)
        text = write_table(out, [cell for cell, _ in cells], seeds)
    log.info("\n%s\nThe table is in %s, as Markdown, CSV, LaTeX and JSON.", text, out)
    if failed := sum(cell.error is not None for cell, _ in cells):
        raise RunError(f"{failed} of {len(cells)} cells failed. With out={out}, the command tries only those again.")

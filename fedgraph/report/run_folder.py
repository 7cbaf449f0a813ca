"""The server's output folder for one run: its config, metrics, checkpoint, models and report (docs/formats.md)."""

import fcntl
import importlib.metadata
import json
import logging
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from fedgraph.data.checks.telling import collecting, tell
from fedgraph.errors import InputError, RunError
from fedgraph.federation.config import RunConfig
from fedgraph.federation.model_file import BEST, CLIENTS, CONFIG, LAST, ModelFile
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.federation.state_files import run_folder
from fedgraph.files import check_format, make_folder, write_file, write_json, writing
from fedgraph.graph.array_files import group
from fedgraph.graph.schema import HELD_OUT
from fedgraph.report import ledger, page
from fedgraph.report.export import tensorboard
from fedgraph.report.progress import ProgressDisplay, outcome
from fedgraph.report.result.verdict import result_warnings
from fedgraph.report.summary import graph_counts, summarise
from fedgraph.settings import parse

log = logging.getLogger(__name__)

FORMAT = 1
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
CHECKPOINT = "checkpoint.safetensors"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
_CONTENTS = (SUMMARY, BEST, LAST, REPORT, CHECKPOINT, METRICS, CLIENTS, CONFIG)
_REPORTING_SHARE = 0.05
_PACKAGES = ("fedgraph-platform", "flwr", "torch", "torch-geometric", "numpy", "numba")


def stored_config(path: Path) -> dict[str, Any] | None:
    """Return the config of the run in the folder `path`, or None if it holds no run."""
    if not (path / CONFIG).is_file():
        return None
    try:
        config = yaml.safe_load((path / CONFIG).read_bytes())
        check_format(config.pop("format"), FORMAT, path / CONFIG)
        del config["versions"]
        config.pop("id", None)
    except (OSError, yaml.YAMLError, KeyError, AttributeError, TypeError):
        raise InputError(f"{path / CONFIG} is damaged, or not from fedgraph. Choose another out=.") from None
    return config


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Create the folder `path` and lock it within a `with` block. The lock ends with the process, however it dies.

    Raises:
        InputError: If another process holds the lock.
    """
    make_folder(path)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is using {path}. Stop it, or choose another out=.") from None
        except OSError:
            log.debug("The file system of %s has no locks.", path)
        yield
    finally:
        os.close(descriptor)


def _pooled_sums(checkpoint: Checkpoint) -> dict[str, Any]:
    return {split: sums for split in HELD_OUT if (sums := group(checkpoint.pooled_sums, split))}


class RunFolder:
    """Writes a run to its folder as it goes. It implements the server's `Journal`.

    Entering it locks and checks the folder. Nothing in the folder changes until the run has passed its checks and
    calls `begin`. From entering on, it collects the warnings about the data.

    Args:
        path: The folder.
        config: The run's whole config as plain data, which is stored in the folder.
        settings: The parsed config of the run.
        resume: Whether to continue a run that the folder holds.
        overwrite: Whether to replace such a run.

    Attributes:
        checkpoint: The checkpoint to resume from, if entering found one.
        summary: The content of `summary.json`, once the run has ended.
        sections: What the command adds to the summary, by key.
        watchers: Callbacks that get each new line of `metrics.jsonl`.
        live: Whether the report is kept up to date while the run goes on.
        sync_seconds: A round waits for the disk unless another has done so within this time.
    """

    def __init__(self, path: Path, config: dict[str, Any], settings: RunConfig, resume: bool, overwrite: bool) -> None:
        self.path = path
        self.summary: dict[str, Any] = {}
        self.sections: dict[str, Any] = {}
        self.watchers: list[Callable[[dict[str, Any]], None]] = []
        self.live = False
        self.sync_seconds = 0.0
        self._sync_due = 0.0
        self._report_due = 0.0
        self._config = config
        self._settings = settings
        self._resume = resume
        self._overwrite = overwrite
        self._tensorboard = parse(bool, config.get("tensorboard", False), "tensorboard")
        if self._tensorboard:
            tensorboard.require_library()
        self._stack = ExitStack()
        self._warnings: list[str] = []
        self._display: ProgressDisplay | None = None
        self.checkpoint: Checkpoint | None = None

    def __enter__(self) -> "RunFolder":
        with ExitStack() as stack:
            if not self.path.exists():
                stack.callback(self._remove_if_empty)
            stack.enter_context(locked(self.path))
            self._inspect()
            self._warnings = stack.enter_context(collecting())
            for sentence in self.checkpoint.warnings if self.checkpoint else ():
                tell(sentence)
            if not (self.path / CLIENTS).exists():
                stack.callback(self._remove_clients_unless_begun)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _inspect(self) -> None:
        """Load the checkpoint to resume, or refuse a folder that has something to lose.

        Only a run's own files are ever replaced. A run that never finished a round holds nothing to lose.
        """
        path = self.path
        found = [name for name in _CONTENTS if (path / name).exists()]
        if found and stored_config(path) is None:
            raise InputError(f"{path} holds {found[0]}, which no run wrote. Choose another out=.")
        if self._resume and CHECKPOINT in found:
            self.checkpoint = Checkpoint.load(path / CHECKPOINT)
            if (done := self.checkpoint.progress.round) > self._settings.rounds:
                raise InputError(f"{path} has trained {done} rounds, more than rounds={self._settings.rounds}.")
        elif self._resume and BEST in found:
            raise InputError(f"{path} has lost its checkpoint. Start from its model with init= and another out=.")
        elif not self._overwrite and {CHECKPOINT, BEST, LAST} & set(found):
            raise InputError(
                f"{path} already holds a run. Choose another out=, continue it with resume=true, "
                "or replace it with overwrite=true."
            )

    def begin(self, checkpoint: Checkpoint) -> None:
        """Prepare the folder for a run that starts from `checkpoint`, and start showing progress."""
        progress = checkpoint.progress
        with writing(self.path):
            self._remove_stale_files(progress.run)
            versions = {"python": platform.python_version()}
            versions |= {name: importlib.metadata.version(name) for name in _PACKAGES}
            config = {"format": FORMAT, "id": progress.run, **self._config, "versions": versions}
            write_file(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
            # Lines past the checkpoint are of a round that will be run again.
            written = (self.path / METRICS).read_bytes() if (self.path / METRICS).exists() else b""
            write_file(self.path / METRICS, b"".join(written.splitlines(keepends=True)[: progress.lines]))
        if self._tensorboard:
            writer = self._stack.enter_context(closing(tensorboard.EventWriter(self.path / TENSORBOARD)))
            for line in self._lines(progress.lines):
                writer.write(line)
            self.watchers.append(writer.write)
        counts = graph_counts(progress.descriptions)
        graphs = f"{counts['graphs']:,} graphs with " if "graphs" in counts else ""
        cut = counts.get("listed_cut_edges", counts["cut_edges"])
        of_which = ", counting any reverse ones" if cut is None else f", of which {cut:,} are cut edges"
        log.info(
            f"{len(progress.descriptions)} clients hold {graphs}{counts['nodes']:,} nodes and "
            f"{counts.get('listed_edges', counts['edges']):,} edges{of_which}."
        )
        if self.checkpoint is not None:
            log.info("Resuming %s after round %d.", self.path, progress.round)
        self._display = ProgressDisplay(progress.lines, self._settings.rounds, progress.metric)
        self._stack.callback(self._display.close)
        self.watchers.append(self._display.show)
        self._refresh_report(checkpoint)

    def record(self, checkpoint: Checkpoint, lines: list[dict[str, Any]]) -> None:
        """Append `lines` to `metrics.jsonl`, then store the `checkpoint`, then pass the lines to the watchers."""
        if sync := (now := time.monotonic()) >= self._sync_due:
            self._sync_due = now + self.sync_seconds
        with writing(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            file.write("".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode())
            file.flush()
            if sync:
                os.fsync(file.fileno())
        replace(checkpoint, warnings=tuple(self._warnings)).save(self.path / CHECKPOINT, sync)
        for line in lines:
            for watch in self.watchers:
                watch(line)
        self._refresh_report(checkpoint)

    def end(self, checkpoint: Checkpoint, best: ModelFile, last: ModelFile, problem: BaseException | None) -> None:
        """Write the models, the summary and the report, and log the outcome.

        Args:
            checkpoint: The state after the last finished round.
            best: The model of the best round.
            last: The model of the last round.
            problem: The error or interrupt that ended the run early, if any.
        """
        if self._display is not None:
            self._display.close()
        progress = checkpoint.progress
        pooled = _pooled_sums(checkpoint)
        self.summary = summarise(progress, pooled, self._settings, problem) | self.sections
        lines = []
        with suppress(InputError, OSError):  # the report says so if they are damaged
            lines = self._lines(progress.lines)
        guessing = self._settings.objective(progress.introduction.schema, progress.label_sums).guessing_loss
        about_result = result_warnings(self.summary, lines, pooled, personal=best.own is not None, guessing=guessing)
        self.summary["warnings"] = [*self._warnings, *about_result]
        # After a failure the disk may be full, and that failure is the one to report.
        with suppress(RunError) if problem else nullcontext():
            if (self.path / CHECKPOINT).exists():
                best.save(self.path / BEST)
                last.save(self.path / LAST)
            write_json(self.path / SUMMARY, self.summary)
        self._write_report(self.summary, progress.lines)
        if problem is None:
            log.info("%s\nThe run is in %s.", outcome(self.summary), self.path)
        elif not isinstance(problem, Exception):
            log.info("Stopped after round %d. resume=true out=%s continues the run.", progress.round, self.path)
        for sentence in about_result:
            log.warning("%s", sentence)
        if count := len(self._warnings):
            plural = "s" if count > 1 else ""
            log.info("It had %d warning%s about its data, above and in %s.", count, plural, REPORT)

    def _remove_stale_files(self, run_id: str) -> None:
        """Remove a resumed run's final outputs, or all that an earlier run left."""
        fresh = self.checkpoint is None
        stale = [self.path / name for name in (_CONTENTS if fresh else [SUMMARY, REPORT]) if name != CLIENTS]
        if fresh:
            # This run's clients have set up their folders already.
            kept = run_folder(self.path, run_id).name
            stale += [path for path in self.path.glob(f"{CLIENTS}/*/*") if path.name != kept]
        if fresh or self._tensorboard:
            stale += tensorboard.event_files(self.path / TENSORBOARD)
        for path in [*stale, *self.path.glob(".*.tmp")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if fresh:
            for path in self.path.glob(f"{CLIENTS}/*"):
                with suppress(OSError):
                    path.rmdir()

    def _lines(self, count: int) -> list[dict[str, Any]]:
        """The first `count` lines of `metrics.jsonl`."""
        try:
            return [json.loads(line) for line in (self.path / METRICS).read_bytes().splitlines()[:count]]
        except ValueError:
            raise InputError(f"{self.path / METRICS} is damaged. Restore it, or delete it.") from None

    def _refresh_report(self, checkpoint: Checkpoint) -> None:
        """Write a live run's report, unless that would take more than a small share of its time."""
        began = time.monotonic()
        if self.live and began >= self._report_due:
            summary = summarise(checkpoint.progress, _pooled_sums(checkpoint), self._settings, None)
            self._write_report(summary | {"status": "running", "warnings": self._warnings}, checkpoint.progress.lines)
            self._report_due = began + (time.monotonic() - began) / _REPORTING_SHARE

    def _write_report(self, summary: dict[str, Any], lines: int) -> None:
        """The run is complete without its report, so nothing that goes wrong here may fail it."""
        try:
            ledgers = ledger.of_simulation(self.path / CLIENTS)
            html = page.render(self.path.resolve().name, summary, self._lines(lines), ledgers)
            write_file(self.path / REPORT, html)
        except Exception as error:
            log.warning("The run is kept, but has no %s: %s", REPORT, error)
            log.debug("The report failed.", exc_info=True)

    def _remove_clients_unless_begun(self) -> None:
        if self._display is None:
            shutil.rmtree(self.path / CLIENTS, ignore_errors=True)

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

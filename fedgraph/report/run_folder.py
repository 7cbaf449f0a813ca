"""A run's folder (docs/formats.md)."""

import fcntl
import importlib.metadata
import json
import logging
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from fedgraph.errors import InputError, RunError
from fedgraph.federation.config import RunConfig
from fedgraph.federation.model_file import BEST, CLIENTS, CONFIG, LAST, ModelFile
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.federation.state_files import run_folder
from fedgraph.files import check_format, make_folder, write_file, write_json, writing
from fedgraph.report import ledger, page, tensorboard
from fedgraph.report.progress import Display, outcome
from fedgraph.report.summary import describe_labels, describe_protection, graph_counts, summarise
from fedgraph.settings import parse

log = logging.getLogger(__name__)

FORMAT = 1
METRICS, SUMMARY = "metrics.jsonl", "summary.json"
CHECKPOINT = "checkpoint.safetensors"
REPORT, TENSORBOARD = "report.html", "tensorboard"
_CONTENTS = (SUMMARY, BEST, LAST, REPORT, CHECKPOINT, METRICS, CLIENTS, CONFIG)
_PACKAGES = ("fedgraph-platform", "flwr", "torch", "torch-geometric", "numpy", "numba")


def stored_config(path: Path) -> dict[str, Any] | None:
    """The settings of the run in `path`, if it holds one."""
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
    """The lock ends with the process, however it dies."""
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


class RunFolder:
    """The server's `Journal`. Nothing in the folder changes until the run has passed its checks and begins."""

    def __init__(self, path: Path, config: dict[str, Any], settings: RunConfig, resume: bool, overwrite: bool) -> None:
        self.path = path
        self.summary: dict[str, Any] = {}
        self.watchers: list[Callable[[dict[str, Any]], None]] = []
        self._config, self._settings, self._resume, self._overwrite = config, settings, resume, overwrite
        self._tensorboard = parse(bool, config.get("tensorboard", False), "tensorboard")
        if self._tensorboard:
            tensorboard.require_library()
        self._stack = ExitStack()
        self._display: Display | None = None
        self.checkpoint: Checkpoint | None = None

    def __enter__(self) -> "RunFolder":
        with ExitStack() as stack:
            if not self.path.exists():
                stack.callback(self._remove_if_empty)
            stack.enter_context(locked(self.path))
            self._inspect()
            if not (self.path / CLIENTS).exists():
                stack.callback(self._remove_clients_unless_begun)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _inspect(self) -> None:
        """Only a run's own files are ever replaced. One that never finished a round holds nothing to lose."""
        path, found = self.path, [name for name in _CONTENTS if (self.path / name).exists()]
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
        progress = checkpoint.progress
        with writing(self.path):
            stale = [self.path / name for name in (_CONTENTS if self.checkpoint is None else [SUMMARY, REPORT])]
            if self.checkpoint is None:  # but for what this run's clients have set up already
                stale.remove(self.path / CLIENTS)
                kept = run_folder(self.path, progress.run).name
                stale += [path for path in self.path.glob(f"{CLIENTS}/*/*") if path.name != kept]
            if self.checkpoint is None or self._tensorboard:
                stale += tensorboard.event_files(self.path / TENSORBOARD)
            for path in [*stale, *self.path.glob(".*.tmp")]:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            for path in self.path.glob(f"{CLIENTS}/*") if self.checkpoint is None else ():
                with suppress(OSError):
                    path.rmdir()
            versions = {"python": platform.python_version()} | {
                name: importlib.metadata.version(name) for name in _PACKAGES
            }
            config = {"format": FORMAT, "id": progress.run, **self._config, "versions": versions}
            write_file(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
            # Lines past the checkpoint are of a round that will be run again.
            written = (self.path / METRICS).read_bytes() if (self.path / METRICS).exists() else b""
            write_file(self.path / METRICS, b"".join(written.splitlines(keepends=True)[: progress.lines]))
        if self._tensorboard:
            board = self._stack.enter_context(closing(tensorboard.Board(self.path / TENSORBOARD)))
            for line in self._lines(progress.lines):
                board.write(line)
            self.watchers.append(board.write)
        counts = graph_counts(progress.descriptions)
        graphs = f"{counts['graphs']:,} graphs with " if "graphs" in counts else ""
        log.info(
            f"{len(progress.descriptions)} clients hold {graphs}{counts['nodes']:,} nodes and "
            f"{counts['edges']:,} edges, of which {counts['cut_edges']:,} are cut edges."
        )
        if self.checkpoint is not None:
            log.info("Resuming %s after round %d.", self.path, progress.round)
        self._display = Display(progress.lines, self._settings.rounds, progress.metric)
        self._stack.callback(self._display.close)
        self.watchers.append(self._display.show)

    def record(self, checkpoint: Checkpoint, lines: list[dict[str, Any]]) -> None:
        with writing(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            file.write("".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode())
            file.flush()
            os.fsync(file.fileno())
        checkpoint.save(self.path / CHECKPOINT)
        for line in lines:
            for watch in self.watchers:
                watch(line)

    def end(self, checkpoint: Checkpoint, best: ModelFile, last: ModelFile, problem: BaseException | None) -> None:
        if self._display is not None:
            self._display.close()
        self.summary = summarise(checkpoint.progress, self._settings.eval.estimate, problem)
        self.summary |= describe_protection(checkpoint.progress, self._settings)
        self.summary["labels"] = describe_labels(checkpoint.progress, self._settings.task)
        # After a failure the disk may be full, and that failure is the one to report.
        with suppress(*([RunError] if problem else [])):
            if (self.path / CHECKPOINT).exists():
                best.save(self.path / BEST)
                last.save(self.path / LAST)
            write_json(self.path / SUMMARY, self.summary)
        self._write_report(checkpoint.progress.lines)
        if problem is None:
            log.info("%s\nThe run is in %s.", outcome(self.summary), self.path)
        elif not isinstance(problem, Exception):
            log.info(
                "Stopped after round %d. resume=true out=%s continues the run.", checkpoint.progress.round, self.path
            )

    def _lines(self, count: int) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in (self.path / METRICS).read_bytes().splitlines()[:count]]
        except ValueError:
            raise InputError(f"{self.path / METRICS} is damaged. Restore it, or delete it.") from None

    def _write_report(self, lines: int) -> None:
        """The run is complete without its report, so nothing that goes wrong here may fail it."""
        try:
            name, accounts = self.path.resolve().name, ledger.of_simulation(self.path / CLIENTS)
            write_file(self.path / REPORT, page.render(name, self.summary, self._lines(lines), accounts))
        except Exception as error:
            log.warning("The run is kept, but has no %s: %s", REPORT, error)
            log.debug("The report failed.", exc_info=True)

    def _remove_clients_unless_begun(self) -> None:
        if self._display is None:
            shutil.rmtree(self.path / CLIENTS, ignore_errors=True)

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

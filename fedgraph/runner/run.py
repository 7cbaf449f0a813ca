"""What `simulate` and `server` share: their settings, the run's folder, and where the run starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedgraph.config.compose import Job, flatten, new_run_folder
from fedgraph.errors import InputError
from fedgraph.federation.config import RunConfig
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.report.run_folder import CHECKPOINT, RunFolder, stored_config
from fedgraph.settings import Settings, pick
from fedgraph.training.hardware import Hardware

_HARDWARE = tuple(Hardware.__dataclass_fields__)
# A resumed run keeps these from its config.yaml, ...
_TERMS = ("allow", "policy", "policy_of")
_SPLITTING = ("data", "partition", "clients", "partition_seed", "split_seed", "split_file")
_KEPT = (*_SPLITTING, "init", "tensorboard", *_TERMS, *_HARDWARE, *RunConfig.__dataclass_fields__)
# ... and of those, only these may be given anew.
_CHANGEABLE = (
    "rounds",
    "patience",
    "tensorboard",
    "round.",
    "exchange.timeout",
    "exchange.on_failure",
    "eval.chunk_mb",
    "trainer.prefetch",
    "data.root",
    *_TERMS,
    *_HARDWARE,
)
_PATHS = {"data": ("root", "nodes", "edges", "schema", "file"), "partition": ("path",), "": ("split_file",)}


class Output(Settings):
    out: str | None
    resume: bool
    overwrite: bool
    init: str | None

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise InputError("Give resume=true or overwrite=true, not both.")
        if self.resume and not self.out:
            raise InputError("resume=true needs out=, the folder of the run to continue.")


@dataclass(frozen=True)
class Run:
    config: dict[str, Any]
    settings: RunConfig
    folder: RunFolder
    start: Checkpoint | ModelFile | None


def _absolute(path: Any) -> Any:
    if isinstance(path, dict):  # a table for each type
        return {name: _absolute(one) for name, one in path.items()}
    return str(Path(path).expanduser().absolute()) if isinstance(path, str) else path


def _resumed(job: Job, stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """The stored settings, with those that the user may change and did."""
    config = job.config | {key: stored[key] for key in _KEPT if key in stored and key in job.config}
    old, new = flatten(config), flatten(job.config)
    # A group is given by the name of its option, which stands in one of these keys.
    naming = [f"{key}.{field}" for key in job.given for field in ("reader", "name") if f"{key}.{field}" in new]
    # A recipe may have set anything, so with one the whole of the settings must agree.
    recipe = [
        key for key in new if "experiment" in job.given and new[key] is not None and not key.startswith(_CHANGEABLE)
    ]
    for key in [*naming, *sorted(job.given), *(key for key in recipe if not key.startswith(("data.", "clients")))]:
        if key not in new or old.get(key) == new[key]:
            continue
        if not key.startswith(_CHANGEABLE):
            raise InputError(
                f"The run in {path} has {key}={old.get(key)}, not {new[key]}. Leave that out to resume it, "
                f"or start a new run from its model with init={path}."
            )
        group, _, leaf = key.rpartition(".")
        (config[group] if group else config)[leaf] = new[key]
    return config


@contextmanager
def open_run(job: Job) -> Iterator[Run]:
    output = pick(Output, job.config)
    # So that the run can be resumed, and can predict, from any folder.
    for group, keys in _PATHS.items():
        section = (job.config.get(group) or {}) if group else job.config
        section |= {key: _absolute(section[key]) for key in keys if key in section}
    if job.config["strategy"]["name"] == "alone" and not job.mentions("exchange"):
        job.config["exchange"] = {"name": "none"}  # Hydra cannot say it: an exchange's config may choose the strategy
    path = Path(output.out).expanduser() if output.out else new_run_folder()
    stored = stored_config(path) if output.resume and (path / CHECKPOINT).exists() else None
    config = (_resumed(job, stored, path) if stored else job.config) | {"out": str(path)}
    settings = pick(RunConfig, config)
    if not settings.privacy.dp.on and (idle := sorted(job.given & {"privacy.dp.clip", "privacy.dp.delta"})):
        raise InputError(f"{idle[0]} does nothing without noise. Set privacy.dp.noise too.")
    if "exchange.delta" in job.given and not getattr(settings.exchange, "noise", True):
        raise InputError("exchange.delta does nothing without noise. Set exchange.noise and exchange.clip too.")
    with RunFolder(path, config, settings, output.resume, output.overwrite) as folder:
        start: Checkpoint | ModelFile | None = folder.checkpoint
        if start is None and config["init"]:
            start = ModelFile.load(Path(str(config["init"])).expanduser())
        yield Run(config, settings, folder, start)

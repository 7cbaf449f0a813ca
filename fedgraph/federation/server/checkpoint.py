"""Everything that the server needs to go on with a run, in one file that is replaced after each round."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fedgraph.federation.messages import Introduction, JoinSpec, PartitionStats
from fedgraph.graph.array_files import group, grouped, load_arrays, save_arrays
from fedgraph.settings import Settings, parse
from fedgraph.training.weights import Arrays, Weights

FORMAT = 1


class Best(Settings):
    """The evaluated round that leads on validation data. Without such data, the latest.

    `without` are the clients whose examples its scores lack. `rounds` is set if each client has a best of its own.
    """

    round: int
    score: float | None
    val: dict[str, Any]
    test: dict[str, Any]
    clients: dict[str, Any]
    without: tuple[str, ...]
    rounds: dict[str, int] | None = None

    def round_of(self, client: str) -> int:
        return (self.rounds or {}).get(client, self.round)


class Progress(Settings):
    """`round` rounds are trained. `line` is the last one's, and is `open` until its model has been evaluated.

    `evaluated` is the last round that was. `joint` is set for imported tables, and `delivery` once the
    clients have been handed the finished model. `updates` counts those that were taken from each client.
    """

    run: str
    introduction: Introduction
    joint: JoinSpec | None
    descriptions: dict[str, PartitionStats]
    label_sums: tuple[float, ...]
    metric: str
    round: int
    line: dict[str, Any]
    open: bool
    evaluated: int | None
    last_trained: dict[str, int]
    best: Best | None
    totals: dict[str, Any]
    flops: dict[str, dict[str, int]]
    delivery: dict[str, Any] | None
    updates: dict[str, int] = field(default_factory=dict)

    @property
    def lines(self) -> int:
        """How many lines of `metrics.jsonl` this checkpoint vouches for."""
        return max(0, self.round - self.open)


@dataclass(frozen=True)
class Checkpoint:
    """`held` is the `Downlink`'s. `best_sums` are each client's at its own best round."""

    progress: Progress
    weights: Weights
    best_weights: Weights
    strategy_state: Arrays
    held: Arrays = field(default_factory=dict)
    best_sums: Arrays = field(default_factory=dict)

    def with_progress(self, **changes: Any) -> Self:
        """Return a copy with some fields of `progress` replaced.

        Args:
            **changes: The new values.
        """
        return replace(self, progress=replace(self.progress, **changes))

    def save(self, path: Path) -> None:
        groups = {"strategy": self.strategy_state, "held": self.held, "best_sums": self.best_sums}
        for name, weights in (("last", self.weights), ("best", self.best_weights)):
            groups |= {f"{name}.parameters": weights.parameters, f"{name}.buffers": weights.buffers}
        header = {"progress": self.progress.plain(), "parameters": list(self.weights.parameters)}
        save_arrays(path, FORMAT, header, grouped(groups))

    @classmethod
    def load(cls, path: Path) -> Self:
        header, arrays = load_arrays(path, FORMAT)

        def weights(name: str) -> Weights:
            # Safetensors sorts its tensors, and Krum's distances depend on their order.
            parameters = {key: arrays[f"{name}.parameters/{key}"] for key in header["parameters"]}
            return Weights(parameters, group(arrays, f"{name}.buffers"))

        others = (group(arrays, name) for name in ("strategy", "held", "best_sums"))
        return cls(parse(Progress, header["progress"]), weights("last"), weights("best"), *others)

"""Everything that the server needs to go on with a run, in one file that is replaced after each round."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fedgraph.federation.messages import Introduction, JoinSpec, PartitionStats
from fedgraph.graph.array_files import group, grouped, load_arrays, save_arrays
from fedgraph.settings import Settings, parse
from fedgraph.training.weights import Arrays, Weights

FORMAT = 1


class Best(Settings):
    """The evaluated round that leads on validation data. Without such data, the latest.

    Attributes:
        round: Its number.
        score: Its deciding metric on validation data, if there is any.
        val: Its pooled validation scores.
        test: Its pooled test scores.
        clients: Each client's own scores, by split.
        without: The clients whose examples these scores lack.
        rounds: Each client's best round, if each has one of its own.
    """

    round: int
    score: float | None
    val: dict[str, Any]
    test: dict[str, Any]
    clients: dict[str, Any]
    without: tuple[str, ...]
    rounds: dict[str, int] | None = None

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The fields as each checkpoint holds them. It must not be changed."""
        return self.plain()

    def round_of(self, client: str) -> int:
        """Return a client's best round.

        Args:
            client: The client's name.
        """
        return (self.rounds or {}).get(client, self.round)


class Progress(Settings):
    """How far a run is: all of a checkpoint that is not arrays.

    Attributes:
        run: The run's id.
        introduction: The clients and their schema.
        joint: For imported tables, how they became one graph.
        descriptions: Each client's counts, from before the first round.
        label_sums: The pooled statistics of the training labels.
        metric: The metric that decides the best round.
        round: How many rounds are trained.
        line: The last one's line of metrics.
        open: Whether that line still waits for its model to be evaluated.
        evaluated: The last round whose model was.
        last_trained: The last round in which each client's update was taken.
        best: The best round so far.
        totals: The seconds, bytes, calls and faults of all rounds.
        flops: For each client, the operations of one `step` and its number of `steps`.
        delivery: What `deliver` returned, once the clients have been handed the finished model.
        updates: How many updates were taken from each client.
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

    @classmethod
    def first(
        cls,
        run: str,
        introduction: Introduction,
        joint: JoinSpec | None,
        descriptions: dict[str, PartitionStats],
        label_sums: tuple[float, ...],
        metric: str,
    ) -> Self:
        """Return the progress before round 1.

        `run`, `introduction`, `joint`, `descriptions`, `label_sums` and `metric` are as the set-up left them.
        """
        return cls(
            run=run,
            introduction=introduction,
            joint=joint,
            descriptions=descriptions,
            label_sums=label_sums,
            metric=metric,
            round=0,
            line={"round": 0},
            open=False,
            evaluated=None,
            last_trained={},
            best=None,
            totals={"seconds": 0.0, "bytes": {"model": 0, "exchange": 0}, "faults": {}},
            flops={},
            delivery=None,
        )

    def plain(self) -> dict[str, Any]:
        """Return the fields as plain data, without converting again what is plain or has not changed."""
        rest = replace(self, descriptions={}, best=None, flops={})
        unchanged = {name: stats.stored for name, stats in self.descriptions.items()}
        return Settings.plain(rest) | {
            "descriptions": unchanged,
            "best": self.best and self.best.stored,
            "flops": self.flops,
        }

    @property
    def lines(self) -> int:
        """How many lines of `metrics.jsonl` this checkpoint vouches for."""
        return max(0, self.round - self.open)


@dataclass(frozen=True)
class Checkpoint:
    """The server's state after a round.

    Attributes:
        progress: How far the run is.
        weights: The last model.
        best_weights: The best model, as the clients evaluated it.
        strategy_state: `Aggregator.state`.
        held: `Downlink.held`.
        best_sums: Each client's metric sums in its own best round, for a method with `own_best`.
        pooled_sums: The best round's metric sums over all clients, as `grouped` by split.
        warnings: The warnings about the data so far.
    """

    progress: Progress
    weights: Weights
    best_weights: Weights
    strategy_state: Arrays
    held: Arrays = field(default_factory=dict)
    best_sums: Arrays = field(default_factory=dict)
    pooled_sums: Arrays = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def with_progress(self, **changes: Any) -> Self:
        """Return a copy with some fields of `progress` replaced.

        Args:
            **changes: The new values.
        """
        return replace(self, progress=replace(self.progress, **changes))

    def save(self, path: Path, sync: bool = True) -> None:
        """Write the checkpoint. An earlier file is replaced whole or not at all.

        Args:
            path: The file.
            sync: Whether to wait for the disk.
        """
        groups = {"strategy": self.strategy_state, "held": self.held, "best_sums": self.best_sums}
        groups["pooled_sums"] = self.pooled_sums
        for name, weights in (("last", self.weights), ("best", self.best_weights)):
            groups |= {f"{name}.parameters": weights.parameters, f"{name}.buffers": weights.buffers}
        header = {"progress": self.progress.plain(), "parameters": list(self.weights.parameters)}
        header["warnings"] = list(self.warnings)
        save_arrays(path, FORMAT, header, grouped(groups), sync)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a checkpoint.

        Args:
            path: What `save` wrote.
        """
        header, arrays = load_arrays(path, FORMAT)

        def weights(name: str) -> Weights:
            # Safetensors sorts its tensors, and Krum's distances depend on their order.
            parameters = {key: arrays[f"{name}.parameters/{key}"] for key in header["parameters"]}
            return Weights(parameters, group(arrays, f"{name}.buffers"))

        return cls(
            parse(Progress, header["progress"]),
            weights("last"),
            weights("best"),
            strategy_state=group(arrays, "strategy"),
            held=group(arrays, "held"),
            best_sums=group(arrays, "best_sums"),
            pooled_sums=group(arrays, "pooled_sums"),
            warnings=parse(tuple[str, ...], header.get("warnings", ())),
        )

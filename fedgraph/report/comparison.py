"""What `fedgraph compare` shows: tables, notes and a chart of the arms (docs/comparing.md)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedgraph.federation.comparison import CENTRALISED, FEDERATED, LOCAL, NO_GRAPH, NONE, TITLES, gain_of
from fedgraph.files import write_file, write_json
from fedgraph.graph.partition import in_name_order
from fedgraph.report.charts import ticks
from fedgraph.report.page import template
from fedgraph.report.progress import megabytes
from fedgraph.report.spread import deviation, mean, with_spread
from fedgraph.report.text_tables import as_markdown
from fedgraph.training.objectives.base import is_better

FILES = ("compare.json", "compare.md", "compare.svg", "compare.html")

_COLOURS = {LOCAL: "#8a94a2", NO_GRAPH: "#cc79a7", NONE: "#e69f00", FEDERATED: "#0072b2", CENTRALISED: "#009e73"}
_LEFT, _RIGHT, _MOST_CLIENTS = 205, 555, 30

Json = dict[str, Any]


class Mark(NamedTuple):
    """A mean and one deviation to each side, in the units of the SVG."""

    colour: str
    at: float
    low: float
    high: float


def _score(summary: Json, metric: str, client: str | None) -> float | None:
    scored = summary if client is None else summary["clients"].get(client) or {}
    return (scored.get("test") or {}).get(metric)


@dataclass(frozen=True)
class Comparison:
    """`arms` are as `over_seeds` gives them."""

    arms: dict[str, Json]

    @property
    def metric(self) -> str:
        return self.arms[FEDERATED]["metric"]

    @property
    def clients(self) -> tuple[str, ...]:
        return in_name_order(self.arms[FEDERATED]["clients"])

    @property
    def caption(self) -> str:
        count, lower = len(self.arms[FEDERATED]["seeds"]), " (lower is better)" * is_better(self.metric, 0, 1)
        over = f"mean and deviation over {count} seeds" if count > 1 else "one seed"
        return f"Test {self.metric}{lower}, {over}"

    def score(self, arm: str, client: str | None = None) -> tuple[float | None, float | None]:
        return _score(self.arms[arm], self.metric, client), _score(self.arms[arm]["spread"], self.metric, client)

    def gain(self, client: str | None = None, over: str = LOCAL) -> tuple[float | None, float | None]:
        """Of the federated arm, seed by seed."""
        ours, theirs = (
            [_score(run, self.metric, client) for run in self.arms[arm]["runs"]] for arm in (FEDERATED, over)
        )
        gains = [
            gain_of(self.metric, a, b) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None
        ]
        return mean(gains), deviation(gains)

    def gain_text(self, client: str | None = None, over: str = LOCAL) -> str:
        return with_spread(*self.gain(client, over), "+", like=self.score(FEDERATED)[0])

    def overall(self) -> list[list[str]]:
        rows = [["arm", self.metric, "federated gains", "seconds", "models sent", "exchanged"]]
        for name, arm in self.arms.items():
            gain = "" if name == FEDERATED else self.gain_text(over=name)
            sent = [megabytes(arm["bytes"][kind]) for kind in ("model", "exchange")]
            rows.append([TITLES[name], with_spread(*self.score(name)), gain, f"{arm['seconds']:.1f}", *sent])
        return rows

    def by_client(self) -> list[list[str]]:
        return [["client", *map(TITLES.__getitem__, self.arms), "gain over alone"]] + [
            [name, *(with_spread(*self.score(arm, name)) for arm in self.arms), self.gain_text(name)]
            for name in self.clients
        ]

    def notes(self) -> list[str]:
        federated, notes = self.arms[FEDERATED], []
        if not federated["graph"]["cut_edges"]:
            notes.append("No edge runs between two clients, so dropping cut edges changes nothing.")
        if CENTRALISED not in self.arms:
            notes.append("Nobody holds the pooled data, so there is no pooled arm.")
        if federated["test"].get(self.metric) is None:
            notes.append("There is no test data to compare on. Check the labels and the split.")
        if federated["estimate"]:
            notes.append("The scores are estimates, made with eval.fanout.")
        tested = federated["test"].get("examples")
        notes += [
            f"{TITLES[name]} was tested on {count or 0:,} examples, and the federated arm on {tested or 0:,}."
            for name, arm in self.arms.items()
            if (count := arm["test"].get("examples")) != tested
        ]
        return notes

    def markdown(self) -> str:
        parts = [f"{self.caption}.\n", as_markdown(self.overall()), as_markdown(self.by_client())]
        return "\n".join(parts + [f"{note}\n" for note in self.notes()])

    def chart(self) -> Json:
        """What templates/compare.svg draws."""
        sizes = self.arms[FEDERATED]["clients"]
        clients = in_name_order(sorted(self.clients, key=lambda name: -sizes[name]["nodes"])[:_MOST_CLIENTS])
        scores = {client: [self.score(arm, client) for arm in self.arms] for client in (None, *clients)}
        known = [(value, spread or 0) for found in scores.values() for value, spread in found if value is not None]
        ends = [value + side * spread for value, spread in known for side in (-1, 1)] or [0, 1]
        axis = ticks(min(ends), max(ends))

        def across(value: float) -> float:
            return round(_LEFT + (_RIGHT - _LEFT) * (value - axis[0]) / (axis[-1] - axis[0]), 1)

        def marks(client: str | None) -> list[Mark | None]:
            return [
                None if value is None else Mark(_COLOURS[arm], *(across(value + k * (spread or 0)) for k in (0, -1, 1)))
                for arm, (value, spread) in zip(self.arms, scores[client], strict=True)
            ]

        sent = [megabytes(sum(arm["bytes"].values())) for arm in self.arms.values()]
        return {
            "caption": self.caption,
            "left": _LEFT,
            "right": _RIGHT,
            "ticks": [(across(value), f"{value:.6g}") for value in axis],
            "arms": list(zip(map(_COLOURS.get, self.arms), self.overall()[1:], sent, marks(None), strict=True)),
            "heading": "By client" if len(clients) == len(sizes) else f"The {len(clients)} largest clients",
            "clients": [(name, marks(name), self.gain_text(name)) for name in clients],
        }

    def write(self, folder: Path) -> None:
        data, text, picture, page = (folder / name for name in FILES)
        write_json(data, self.arms)
        write_file(text, self.markdown())
        write_file(picture, template("compare.svg").render(chart=self.chart()))
        write_file(page, template("compare.html").render(title=folder.resolve().name, found=self, chart=self.chart()))

"""The geometry of the report's charts. templates/charts.html draws it, and escapes every text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 250, 58, 464, 12, 212
SHADES = 8
_MOST_POINTS = 600

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class LineChart:
    """Positions are in the units of the SVG's view box. `mark` is that of the best round."""

    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    mark: float | None


def ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """A few round numbers that enclose the range."""
    if high - low <= 1e-6 * abs(high):
        margin = abs(high) / 10 or 1
        low, high = low - margin * (low != 0), high + margin
    rough = max((high - low) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _thinned(points: Points) -> Points:
    """Of a long curve, the ends and the lowest and highest point of each stretch, so that spikes survive."""
    if len(points) <= _MOST_POINTS:
        return points
    values, kept = np.array([y for _, y in points]), {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), _MOST_POINTS // 2):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return [points[index] for index in sorted(kept)]


def line_chart(
    title: str, series: Mapping[str, Points], mark: float | None = None, *, from_zero: bool = False
) -> LineChart | None:
    """The x axis counts rounds. None if no series has a point."""
    drawn = {name: _thinned(points) for name, points in series.items() if points}
    if not drawn:
        return None
    xs, ys = zip(*(point for points in drawn.values() for point in points), strict=True)
    x_ticks, y_ticks = ticks(0, max(xs), least_step=1), ticks(0 if from_zero else min(ys), max(ys))

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / x_ticks[-1], 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    return LineChart(
        title,
        [Curve(name, [(across(x), up(y)) for x, y in points]) for name, points in drawn.items()],
        [(across(x), f"{x:,.0f}") for x in x_ticks],
        [(up(y), f"{y:.7g}") for y in y_ticks],
        None if mark is None else across(mark),
    )


def shades(counts: np.ndarray) -> np.ndarray:
    """0 for no count, then 1 to `SHADES` in proportion to the largest."""
    return np.ceil(counts / max(counts.max(initial=0), 1) * SHADES).astype(int)


def cell_paths(counts: np.ndarray) -> dict[int, str]:
    """For each shade, one SVG path of unit squares. An element for each cell would be several times as large."""
    levels = shades(counts)
    return {
        level: "".join(f"M{column} {row}h1v1h-1z" for row, column in np.argwhere(levels == level).tolist())
        for level in np.unique(levels[levels > 0]).tolist()
    }

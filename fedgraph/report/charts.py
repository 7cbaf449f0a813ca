"""The layout of the report's SVG charts. templates/charts.html draws them, and escapes every text."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

# A line chart's view box, and the edges of the plot area within it.
WIDTH, HEIGHT = 480, 250
LEFT, RIGHT = 58, 464
TOP, BOTTOM = 12, 212
SHADES = 8  # of a heat map
_MAX_POINTS = 600

Points = Sequence[tuple[float, float]]


class Curve(NamedTuple):
    """One line of a chart.

    Attributes:
        name: The series' name, which is also its CSS class.
        points: Its (x, y) positions in the view box.
    """

    name: str
    points: list[tuple[float, float]]


class LineChart(NamedTuple):
    """A line chart that is ready to draw. Positions are in the units of the SVG's view box.

    Attributes:
        title: The caption.
        curves: The lines.
        x_ticks: The position and label of each tick of the x axis.
        y_ticks: Likewise for the y axis.
        mark: The x position of the best round, if it is marked.
        x_title: What the x axis shows.
    """

    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    mark: float | None
    x_title: str = "round"


def ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Return a few round numbers, at least `least_step` apart, that enclose the range from `low` to `high`."""
    if high - low <= 1e-6 * abs(high):
        margin = abs(high) / 10 or 1
        low = low - margin if low else 0
        high += margin
    rough = max((high - low) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _thinned(points: Points) -> Points:
    """Of a long curve, the ends and the lowest and highest point of each stretch, so that spikes survive."""
    if len(points) <= _MAX_POINTS:
        return points
    values = np.array([y for _, y in points])
    kept = {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), _MAX_POINTS // 2):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return [points[index] for index in sorted(kept)]


def line_chart(
    title: str, series: Mapping[str, Points], mark: float | None = None, *, from_zero: bool = False
) -> LineChart | None:
    """Lay out a chart of values by round, or return None if no series has a point.

    Args:
        title: The caption.
        series: The (round, value) points of each line, by name.
        mark: A round to mark.
        from_zero: Whether the y axis starts at 0.
    """
    drawn = {name: _thinned(points) for name, points in series.items() if points}
    if not drawn:
        return None
    xs, ys = zip(*(point for points in drawn.values() for point in points), strict=True)
    x_ticks = ticks(0, max(xs), least_step=1)
    y_ticks = ticks(0 if from_zero else min(ys), max(ys))

    def to_x(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / x_ticks[-1], 1)

    def to_y(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    return LineChart(
        title,
        [Curve(name, [(to_x(x), to_y(y)) for x, y in points]) for name, points in drawn.items()],
        [(to_x(x), f"{x:,.0f}") for x in x_ticks],
        [(to_y(y), f"{y:.7g}") for y in y_ticks],
        None if mark is None else to_x(mark),
    )


def unit_chart(title: str, x_title: str, series: Mapping[str, Points]) -> LineChart:
    """Lay out a chart whose axes both run from 0 to 1.

    Args:
        title: The caption, which says what the y axis shows.
        x_title: What the x axis shows.
        series: The (x, y) points of each line, by name.
    """

    def place(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * x, 1), round(BOTTOM - (BOTTOM - TOP) * y, 1)

    curves = [Curve(name, [place(*point) for point in points]) for name, points in series.items() if points]
    x_ticks = [(place(value, 0)[0], f"{value:.1g}") for value in ticks(0, 1)]
    y_ticks = [(place(0, value)[1], f"{value:.1g}") for value in ticks(0, 1)]
    return LineChart(title, curves, x_ticks, y_ticks, None, x_title)


def shades(counts: np.ndarray) -> np.ndarray:
    """Return the heat map shade of each of `counts`: 0 for none, then 1 to `SHADES` in proportion to the largest."""
    return np.ceil(counts / max(counts.max(initial=0), 1) * SHADES).astype(int)


def cell_paths(counts: np.ndarray) -> dict[int, str]:
    """Return a heat map of `counts` as one SVG path of unit squares a shade.

    An element per cell would be several times larger.
    """
    levels = shades(counts)
    return {
        level: "".join(f"M{column} {row}h1v1h-1z" for row, column in np.argwhere(levels == level).tolist())
        for level in np.unique(levels[levels > 0]).tolist()
    }

"""The layout of an explanation's drawing: what is explained on the left, and a column of nodes for each hop."""

from collections import Counter
from typing import NamedTuple

from fedgraph.attribution.results import Explanation, NamedEdge, NamedNode

WIDTH = 480
_MARGIN = 70
_ROW = 38
_RADIUS = 8
_BEND = 16  # between parallel edges
_MOST_EDGES = 12


class DrawnEdge(NamedTuple):
    """One curve of a drawing.

    Attributes:
        edge: The edge.
        contribution: Its contribution.
        path: Its SVG path.
        width: Its stroke's width, which grows with the size of the contribution.
    """

    edge: NamedEdge
    contribution: float
    path: str
    width: float


class Drawing(NamedTuple):
    """The strongest edges of one explanation, and their ends.

    Attributes:
        width: In pixels.
        height: In pixels.
        nodes: Each node's position.
        edges: The curves.
        owners: The names of the nodes' owners, sorted.
    """

    width: int
    height: int
    nodes: dict[NamedNode, tuple[float, float]]
    edges: list[DrawnEdge]
    owners: list[str]


def draw(explanation: Explanation) -> Drawing:
    """Lay out the strongest edges of `explanation`, with those that lead to them from what is explained."""
    edges = [(reason.edge, reason.contribution) for reason in explanation.reasons if reason.edge is not None]
    edges.sort(key=lambda pair: -abs(pair[1]))
    hops, leading = _walk(explanation.nodes, [edge for edge, _ in edges])
    shown = {edge for edge, _ in edges[:_MOST_EDGES]}
    nodes = {*explanation.nodes, *(end for edge in shown for end in (edge.source, edge.target))}
    for node in list(nodes):
        while node in leading:
            shown.add(leading[node])
            node = _other_end(leading[node], node)
            nodes.add(node)

    beyond = max(hops.values(), default=0) + 1  # for nodes that only a peer's edges lead to
    columns: dict[int, list[NamedNode]] = {}
    for node in sorted(nodes, key=lambda node: (hops.get(node, beyond), node.id, node.key)):
        columns.setdefault(hops.get(node, beyond), []).append(node)
    height = _ROW * (max(map(len, columns.values()), default=0) + 1)
    places: dict[NamedNode, tuple[float, float]] = {}
    for index, column in enumerate(columns.values()):
        column.sort(key=lambda node: places[_other_end(leading[node], node)][1] if node in leading else 0)
        x = _MARGIN + index * (WIDTH - 2 * _MARGIN) / max(len(columns) - 1, 1)
        places |= {node: (round(x), round(height * (row + 1) / (len(column) + 1))) for row, node in enumerate(column)}

    largest = max((abs(contribution) for _, contribution in edges), default=1)
    repeats: Counter[frozenset[NamedNode]] = Counter()
    drawn = []
    for edge, contribution in edges:
        if edge in shown:
            ends = frozenset((edge.source, edge.target))
            path = _curve(places[edge.source], places[edge.target], repeats[ends])
            repeats[ends] += 1
            drawn.append(DrawnEdge(edge, contribution, path, round(0.8 + 4.2 * abs(contribution) / largest, 1)))
    return Drawing(WIDTH, height, places, drawn, sorted({node.owner for node in places}))


def _other_end(edge: NamedEdge, node: NamedNode) -> NamedNode:
    return edge.source if edge.target == node else edge.target


def _walk(
    start: tuple[NamedNode, ...], edges: list[NamedEdge]
) -> tuple[dict[NamedNode, int], dict[NamedNode, NamedEdge]]:
    """Each node's distance from `start`, and the first of `edges` that leads one hop closer."""
    hops = dict.fromkeys(start, 0)
    leading: dict[NamedNode, NamedEdge] = {}
    hop = 0
    while hop in hops.values():
        for edge in edges:
            for near, far in ((edge.source, edge.target), (edge.target, edge.source)):
                if hops.get(near) == hop and far not in hops:
                    hops[far] = hop + 1
                    leading[far] = edge
        hop += 1
    return hops, leading


def _curve(source: tuple[float, float], target: tuple[float, float], repeat: int) -> str:
    """A path that stops at the target's rim. It bends within a column, and for each `repeat` between the same ends."""
    if source == target:
        size = 30 + _BEND * repeat
        return f"M{source[0]},{source[1]} c{-size},{-size} {-size},{size} {-_RADIUS},{_RADIUS / 2}"
    x, y = (source[0] + target[0]) / 2, (source[1] + target[1]) / 2
    if source[0] == target[0]:
        x -= 40 + _BEND * repeat
    else:
        y += _BEND * ((repeat + 1) // 2) * (-1) ** repeat
    share = (_RADIUS + 2) / abs(complex(target[0] - x, target[1] - y))
    end = (target[0] + (x - target[0]) * share, target[1] + (y - target[1]) * share)
    return f"M{source[0]},{source[1]} Q{x:.0f},{y:.0f} {end[0]:.1f},{end[1]:.1f}"

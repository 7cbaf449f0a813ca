"""What a user asks to have explained, and the explanations."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from fedgraph.errors import InputError


@dataclass(frozen=True)
class ExplainQuery:
    """Which predictions to explain.

    Attributes:
        ids: The ids of nodes or edges. None takes the highest alerts.
        alerts: How many of those to take.
    """

    ids: tuple[str, ...] | None = None
    alerts: int = 20

    @classmethod
    def of_ids(cls, given: object, setting: str) -> Self:
        """Return the query for one id or a list of them, which the user has `given` in `setting`."""
        ids = given if isinstance(given, list | tuple) else [given]
        if not ids or any(isinstance(name, list | dict) for name in ids):
            raise InputError(f"{setting} must list one id or more, as {setting}=[A7,A9].")
        return cls(tuple(dict.fromkeys(map(str, ids))))

    def missing(self, explanations: Iterable["Explanation"]) -> list[str]:
        """Return those of `ids` that none of the `explanations` has."""
        found = {one.id for one in explanations}
        return [name for name in self.ids or () if name not in found]


class NamedNode(NamedTuple):
    """A node as a drawing shows it.

    Attributes:
        key: Its key, which tells apart nodes with the same id.
        id: The user's id.
        owner: Its owner's name.
    """

    key: int
    id: str
    owner: str


class NamedEdge(NamedTuple):
    """An edge as the user's table lists it.

    Attributes:
        name: The user's id of the edge, or else its ends.
        source: One end.
        target: The other end.
        directed: Whether it runs from `source` to `target`.
    """

    name: str
    source: NamedNode
    target: NamedNode
    directed: bool


@dataclass
class Reason:
    """One column's, edge's or peer's part of a score.

    Attributes:
        kind: Which of the three it is.
        name: The user's name for it.
        contribution: Its part, which is positive where it speaks for the prediction.
        places: For a column, its contribution by whose values they are, such as the neighbours'.
        edge: For an edge, its ends.
    """

    kind: Literal["column", "edge", "owner"]
    name: str
    contribution: float = 0.0
    places: dict[str, float] = field(default_factory=dict)
    edge: NamedEdge | None = None


@dataclass(frozen=True)
class Explanation:
    """The reasons for one prediction. Their contributions add up to `score - baseline`.

    Attributes:
        id: The id of the node or edge.
        owner: Its owner's name.
        priority: Higher alerts have higher priorities.
        prediction: What was predicted, in words.
        quantity: What `score` measures, in words.
        score: The model's score.
        baseline: Its score for neutral columns and no edges.
        nodes: The node itself, or the two ends of the edge.
        reasons: The reasons, the strongest for the prediction first.
    """

    id: str
    owner: str
    priority: float
    prediction: str
    quantity: str
    score: float
    baseline: float
    nodes: tuple[NamedNode, ...]
    reasons: list[Reason]

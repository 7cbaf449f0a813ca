"""What the checks in `fedgraph.data.checks` found wrong with a graph. Its partitions carry that to their runs."""

from fedgraph.settings import Settings


class Finding(Settings):
    """One fault of the data.

    Attributes:
        text: The warning. It may name columns and classes and give counts, but holds no id, cell or path.
        column: The feature column that it is about, as `policy.columns` would list it.
    """

    text: str
    column: str | None = None


class Findings(Settings):
    """The result of checking a whole graph.

    Attributes:
        for_links: Whether it was checked for link prediction, whose examples are not the labelled rows.
        found: Its faults.
    """

    for_links: bool
    found: tuple[Finding, ...]

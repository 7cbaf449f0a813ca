"""What an owner demands beyond `allow` (docs/privacy.md)."""

from typing import Literal

from fedgraph.errors import InputError
from fedgraph.settings import Count, Natural, NonNegative, Settings

Demand = Literal["secure_aggregation", "dp", "encoder"]

SMALLEST_GROUP = 2  # a sum of one row is that row


class Policy(Settings):
    peers: str | tuple[str, ...] | None
    columns: str | tuple[str, ...] | None
    node_types: str | tuple[str, ...] | None
    max_rows: Natural | None
    confirm_ids: bool
    show_labels: bool
    show_metrics: bool | None
    min_group: Count | None
    min_noise: NonNegative
    require: Demand | tuple[Demand, ...]

    def __post_init__(self) -> None:
        if self.show_metrics and not self.show_labels:
            raise InputError(
                "policy.show_metrics=true would undo policy.show_labels=false, since scores count the labels "
                "by class. Leave out policy.show_metrics."
            )

    def listed(self, setting: str) -> tuple[str, ...] | None:
        value = getattr(self, setting)
        return (value,) if isinstance(value, str) else value

    def admits(self, setting: str, name: str) -> bool:
        return (names := self.listed(setting)) is None or name in names

    @property
    def demands(self) -> tuple[str, ...]:
        return self.listed("require") or ()

    @property
    def shows_metrics(self) -> bool:
        return self.show_labels if self.show_metrics is None else self.show_metrics

    def objection_to_sums(self, min_group: int, clip: float | None, noise: float) -> str | None:
        """Why sums on these terms may not leave, if they may not."""
        if min_group < (least := self.min_group or SMALLEST_GROUP):
            return (
                f"it sends no sum of fewer than {least} rows, and exchange.min_group is {min_group}. "
                f"Raise that, or start the client with policy.min_group={min_group}"
            )
        if self.min_noise and (clip is None or noise < self.min_noise):
            return f"it demands exchange.noise={self.min_noise:g} or more, with exchange.clip (policy.min_noise)"
        return None


# No demand at all.
OPEN = Policy(
    peers=None,
    columns=None,
    node_types=None,
    max_rows=None,
    confirm_ids=True,
    show_labels=True,
    show_metrics=None,
    min_group=1,
    min_noise=0,
    require=(),
)

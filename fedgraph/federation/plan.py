"""The settings of a run."""

import math
from typing import Annotated, Any

from pydantic import PlainValidator

from fedgraph.errors import InputError
from fedgraph.federation.strategies import Strategy, strategies
from fedgraph.settings import Count, Natural, Seconds, Settings, Share
from fedgraph.training.learning import Learning


class Plan(Learning):
    """The part that clients are sent."""


class RoundRules(Settings):
    """A round waits `timeout` seconds for its clients, and counts if the share `quorum` of them answered."""

    timeout: Seconds
    quorum: Share

    def needed(self, asked: int) -> int:
        return math.ceil(round(self.quorum * asked, 9))


class RunSettings(Plan):
    strategy: Annotated[Strategy, PlainValidator(strategies.parse)]
    rounds: Natural
    patience: Count | None
    round: RoundRules

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting, share in (("strategy.fraction", self.strategy.fraction), ("round.quorum", self.round.quorum)):
            if self.exchange.in_step and share < 1:
                raise InputError(
                    f"exchange={self.exchange.name} needs every client in every round. Set {setting}=1, not {share:g}."
                )

    def plan(self) -> dict[str, Any]:
        return {key: value for key, value in self.plain().items() if key in Plan.__dataclass_fields__}

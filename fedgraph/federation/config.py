"""The settings of a run."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from fedgraph.errors import InputError
from fedgraph.federation.strategies.base import Method, strategies
from fedgraph.settings import Count, Natural, Positive, Seconds, Settings, Share
from fedgraph.training.interfaces import TrainConfig


class DifferentialPrivacy(Settings):
    """Each update is clipped to the norm `clip`, and their sum gets Gaussian noise of `noise` times that."""

    noise: Positive | None
    clip: Positive
    delta: Annotated[float, Field(gt=0, lt=1)]

    @property
    def on(self) -> bool:
        return self.noise is not None


class Privacy(Settings):
    secure_aggregation: bool
    dp: DifferentialPrivacy

    @property
    def setting(self) -> str | None:
        """A protection that is on, as the user gave it."""
        if self.secure_aggregation:
            return "privacy.secure_aggregation=true"
        return f"privacy.dp.noise={self.dp.noise:g}" if self.dp.on else None


class Compression(Settings):
    model: Literal["none", "half", "int8"]
    features: Literal["none", "half"]


class ClientRunConfig(TrainConfig):
    """The part that clients are sent. One that names no protection or compression has none."""

    privacy: Privacy = Privacy(secure_aggregation=False, dp=DifferentialPrivacy(noise=None, clip=1, delta=1e-5))
    compression: Compression = Compression(model="none", features="none")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compression.features != "none" and not self.exchange.sends_rows:
            raise InputError(
                f"compression.features is for exchange=features, and exchange={self.exchange.name} sends no "
                "feature rows. Leave it out."
            )
        if self.privacy.secure_aggregation and self.compression.model != "none":
            raise InputError(
                "Masked updates cannot be compressed. Leave out compression.model or privacy.secure_aggregation."
            )
        if self.privacy.dp.on and self.exchange.in_step:
            raise InputError(
                f"Under exchange={self.exchange.name} one client's labels shape every client's gradient, so clipping "
                "its own update bounds nothing. Leave out privacy.dp.noise, or choose another exchange."
            )


class RoundConfig(Settings):
    """A round waits `timeout` seconds for its clients, and counts if the share `quorum` of them answered."""

    timeout: Seconds
    quorum: Share

    def needed(self, asked: int) -> int:
        return math.ceil(round(self.quorum * asked, 9))


class RunConfig(ClientRunConfig):
    strategy: Annotated[Method, PlainValidator(strategies.parse)]
    rounds: Natural
    patience: Count | None
    round: RoundConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting, share in (("strategy.fraction", self.strategy.fraction), ("round.quorum", self.round.quorum)):
            if self.exchange.in_step and share < 1:
                raise InputError(
                    f"exchange={self.exchange.name} needs every client in every round. Set {setting}=1, not {share:g}."
                )
        strategy = self.strategy
        if self.privacy.setting and strategy._needs_each_update():
            raise InputError(
                f"strategy={strategy.name} reads each client's update, and {self.privacy.setting} gives it only "
                "their mean. Choose a strategy that averages, such as fedavg, fedsgd or fedadam."
            )
        if strategy.own_best and self.exchange.services:
            raise InputError(
                f"Under strategy={strategy.name} each client stands by itself, so it calls no peer. Set exchange=none."
            )

    def plan(self) -> dict[str, Any]:
        return {key: value for key, value in self.plain().items() if key in ClientRunConfig.__dataclass_fields__}

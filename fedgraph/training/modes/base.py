"""What an exchange is written with: the decorator that registers it, and the base of those that call peers."""

from collections.abc import Callable
from typing import Literal, TypeVar

from fedgraph.exchange.privacy.gate import CONSENT
from fedgraph.settings import Seconds
from fedgraph.training.interfaces import ExchangeMode, exchanges

E = TypeVar("E", bound=type[ExchangeMode])


class CallingExchange(ExchangeMode):
    """An exchange in which clients call their peers.

    Attributes:
        timeout: The seconds for which a call is retried.
        on_failure: Whether a silent peer fails the round, or is skipped and counted.
    """

    timeout: Seconds
    on_failure: Literal["fail", "skip"]

    @property
    def skips(self) -> bool:
        return self.on_failure == "skip"


def register_exchange(name: str) -> Callable[[E], E]:
    """A class decorator that offers an `ExchangeMode` as `exchange=<name>`, and its services under `allow=<name>`.

    Args:
        name: The option's name, which owners also give to consent to it.
    """

    def add(mode: E) -> E:
        for kind in mode.services:
            CONSENT.setdefault(kind, []).append(name)
        return exchanges.register(name)(mode)

    return add

"""`exchange=secure`: three parties train `model=sign` on secret shares of all owners' data (docs/secure.md).

This is its config, and what it refuses. `fedgraph.secure` has the arithmetic.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.gate import SHARES, Policy
from fedgraph.exchange.services import shares  # noqa: F401  it registers the service
from fedgraph.exchange.services.join import MEET
from fedgraph.exchange.services.matching import MATCHING
from fedgraph.graph.schema import Schema
from fedgraph.models.base import Network
from fedgraph.models.conv.sign import Sign
from fedgraph.training.interfaces import TrainConfig
from fedgraph.training.modes.base import CallingExchange, register_exchange
from fedgraph.training.optimizers import Sgd
from fedgraph.transport.channel import SERVER_PARTY, Party

NEEDS_CERTIFICATES = (
    "exchange=secure refuses insecure=true: without certificates the server could pose as every party, and read all "
    "shares. Give certs=DIR, which `fedgraph certs` makes."
)


@register_exchange("secure")
class SecureExchange(CallingExchange):
    """The exchange in which no row, label, inner edge or weight is shown to anyone.

    Attributes:
        parties: The three computing parties: clients, `server`, or processes without data. None is the first two
            clients and the server, which the server fills in.
        release_model: Whether the finished model is opened. Every owner's policy must allow that.
    """

    parties: tuple[str, ...] | None
    release_model: bool

    services: ClassVar[tuple[str, ...]] = (MEET, MATCHING, SHARES)
    serves_by_run: ClassVar[bool] = True
    in_step: ClassVar[bool] = True
    exact: ClassVar[bool] = True
    on_shares: ClassVar[bool] = True

    def check_with(self, run: Any) -> None:
        if self.parties is not None and not len(self.parties) == len(set(self.parties) - {""}) == 3:
            raise InputError(
                f"exchange.parties=[{','.join(self.parties)}] must name three different parties: whoever is two of "
                "them can read everything."
            )
        strategy = getattr(run, "strategy", None)
        refusals = {
            f"model={run.model.name}": (not isinstance(run.model, Sign), "only model=sign is cheap enough on shares"),
            f"optimizer={run.optimizer.name}": (not isinstance(run.optimizer, Sgd), "only sgd runs on shares"),
            f"strategy={strategy and strategy.name}": (
                strategy is not None and strategy.name != "fedavg",
                "there is one shared model, and no update to aggregate",
            ),
            str(run.privacy.setting): (run.privacy.setting, "no client makes an update"),
            "compression.model": (run.compression.model != "none", "no model is sent"),
            "hooks": (run.hooks, "no party holds a model or a batch to show them"),
            "exchange.on_failure=skip": (self.skips, "every owner's rows are part of one computation"),
        }
        for setting, (refused, why) in refusals.items():
            if refused:
                raise InputError(f"exchange=secure cannot have {setting}: {why}. Leave it out.")
        if not (run.optimizer.lr <= 1e3 and run.optimizer.lr * run.optimizer.weight_decay < 1):
            raise InputError("These steps would overflow on shares. Lower optimizer.lr or optimizer.weight_decay.")

    def for_clients(self, clients: Sequence[str]) -> Self:
        """Return the exchange with its `parties` filled in, for a run with these `clients`."""
        if SERVER_PARTY.name in clients:
            raise InputError(f"Under exchange=secure no client can be named {SERVER_PARTY.name}. Rename it.")
        if self.parties is None and len(clients) < 2:
            raise InputError(
                "exchange=secure is for two or more clients. For one, model=sign with exchange=none trains the same "
                "model in the clear."
            )
        return replace(self, parties=self.parties or (*clients[:2], SERVER_PARTY.name))

    def computing(self, clients: Sequence[str]) -> tuple[Party, ...]:
        """Return the computing parties of a run with these `clients`. Any other name is a process without data."""
        names = self.for_clients(clients).parties or ()
        return tuple(Party(name, "client" if name in clients else "compute") for name in names)

    def objections(self, policy: Policy) -> Iterator[str]:
        if strangers := [name for name in self.parties or () if not policy.admits("parties", name)]:
            yield f"it does not trust {' or '.join(strangers)} to compute (policy.parties). Set exchange.parties"
        if self.release_model and not policy.release_model:
            yield (
                "it does not let the model be released. Leave out exchange.release_model, or start the client with "
                "policy.release_model=true"
            )

    def protection(self, withheld_edges: int) -> dict[str, Any]:
        return {"secure": {"parties": self.parties, "release_model": self.release_model}}

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        if run.task.target(schema).kind == "multilabel":
            raise InputError(
                "exchange=secure learns classes and numbers, and these examples have several yes-or-no labels. "
                "Train on one of them."
            )
        return run.task.network(run, schema)

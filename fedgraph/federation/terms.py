"""The terms on which an owner takes part, and what they say to a run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fedgraph.errors import InputError
from fedgraph.exchange import ACTIVATIONS, AGGREGATES, FEATURES, NONE, exchanges
from fedgraph.exchange.policy import OPEN, Policy
from fedgraph.graph.partition import Partition
from fedgraph.settings import Settings, suggest

if TYPE_CHECKING:
    from fedgraph.federation.plan import Plan

_ALONE = "alone"  # the strategy under which no update leaves, so that there is none to protect


class Terms(Settings):
    allow: str | tuple[str, ...]
    policy: Policy

    def __post_init__(self) -> None:
        known = exchanges.load()
        if unknown := [name for name in self.allowed if name not in known]:
            raise InputError(f"allow={unknown[0]} is unknown. Choose from {', '.join(known)}.")
        if NONE in self.allowed and len(set(self.allowed)) > 1:
            raise InputError("allow lists none beside an exchange. Give one or the other.")

    @property
    def allowed(self) -> tuple[str, ...]:
        return (self.allow,) if isinstance(self.allow, str) else self.allow

    def objections(self, plan: "Plan", strategy: object = None) -> Iterator[str]:
        """Why the policy refuses a run, from its settings alone. `strategy` is its name, if `plan` lacks that."""
        policy, exchange = self.policy, plan.exchange
        if exchange.name == NONE and _ALONE in (strategy, getattr(getattr(plan, "strategy", None), "name", None)):
            return
        if exchange.name == AGGREGATES:
            sums = exchange.plain()
            if why := policy.objection_to_sums(sums["min_group"], sums["clip"], sums["noise"]):
                yield why
        if exchange.name == FEATURES and not policy.confirm_ids:
            yield (
                "under exchange=features each row that it serves would confirm an id (policy.confirm_ids). "
                "Choose another exchange"
            )
        if "secure_aggregation" in policy.demands and not plan.privacy.secure_aggregation:
            yield "it takes part only under secure aggregation (policy.require). Set privacy.secure_aggregation=true"
        if "dp" in policy.demands and not plan.privacy.dp.on:
            yield "it takes part only under differential privacy (policy.require). Set privacy.dp.noise"
        if "encoder" in policy.demands and exchange.name == ACTIVATIONS and exchange.plain()["encoder"] != "nonlinear":
            yield "it sends activations only from a non-linear encoder (policy.require). Set exchange.encoder=nonlinear"


def check_names(terms: Terms, partition: Partition) -> None:
    """An imported partition does not know the other clients yet."""
    known = {"node_types": list(partition.nodes)} | ({} if partition.pending else {"peers": list(partition.clients)})
    for setting, names in known.items():
        for name in terms.policy.listed(setting) or ():
            if name not in names:
                raise InputError(
                    f"policy.{setting} lists {name}, which {partition.name}'s partition does not know."
                    f"{suggest(name, names)} Choose from {', '.join(names[:20])}."
                )


class SimulatedTerms(Settings):
    """Simulated clients consent to the run. Those in `policy_of`, or all, take `allow` and `policy`."""

    allow: str | tuple[str, ...] | None = None
    policy: Policy = OPEN
    policy_of: str | tuple[str, ...] | None = None

    def for_clients(self, names: list[str], plan: "Plan") -> list[Terms]:
        chosen = (self.policy_of,) if isinstance(self.policy_of, str) else self.policy_of
        for setting, listed in (("policy_of", chosen), ("policy.peers", self.policy.listed("peers"))):
            if unknown := [name for name in listed or () if name not in names]:
                raise InputError(f"{setting} lists {unknown[0]}, and the clients are {', '.join(names[:20])}.")
        policy = replace(self.policy, min_group=self.policy.min_group or 1)
        given = Terms(allow=plan.exchange.name if self.allow is None else self.allow, policy=policy)
        consenting = Terms(allow=plan.exchange.name, policy=OPEN)
        return [given if chosen is None or name in chosen else consenting for name in names]

    def blanking_only(self) -> "SimulatedTerms":
        """A model scores nodes on the columns that it was trained with."""
        if self.policy.columns is None:
            return CONSENTING
        return SimulatedTerms(policy=replace(OPEN, columns=self.policy.columns), policy_of=self.policy_of)


CONSENTING = SimulatedTerms()

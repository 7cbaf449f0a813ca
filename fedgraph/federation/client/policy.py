"""The terms on which an owner takes part, and what they say to a run.

The owner's agent in a client: it holds each run to the owner's terms, and decides what the server is shown.
"""

import hmac
import json
import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedgraph.errors import InputError
from fedgraph.exchange.privacy import ledger_file
from fedgraph.exchange.privacy.gate import OPEN, ROUND, Gate, Policy
from fedgraph.exchange.privacy.ledger import Ledger
from fedgraph.exchange.run_context import RunContext
from fedgraph.federation.client.blanking import blanked, withheld_columns
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.messages import PartitionStats, RoundRequest
from fedgraph.files import check_format, make_folder, write_file, write_json
from fedgraph.graph.partition import Partition
from fedgraph.settings import Settings, parse, suggest
from fedgraph.training.interfaces import HELD_OUT, ExchangeMode, TaskData, exchanges
from fedgraph.training.objectives.base import Objective, Sums
from fedgraph.transport.channel import SERVER, CallError, Fault, Party

_ALONE = "alone"  # the strategy under which no update leaves, so that there is none to protect


def check_allowed(allowed: tuple[str, ...]) -> None:
    """Raise `InputError` unless `allowed` is a valid value of the setting `allow`."""
    known = exchanges.load()
    if unknown := [name for name in allowed if name not in known]:
        raise InputError(f"allow={unknown[0]} is unknown. Choose from {', '.join(known)}.")
    if len(set(allowed)) > 1 and not all(known[name].services for name in allowed):
        raise InputError("allow lists none beside an exchange. Give one or the other.")


class Consent(Settings):
    allow: str | tuple[str, ...]
    policy: Policy

    def __post_init__(self) -> None:
        check_allowed(self.allowed)

    @property
    def allowed(self) -> tuple[str, ...]:
        return (self.allow,) if isinstance(self.allow, str) else self.allow

    def objections(self, plan: ClientRunConfig, strategy: object = None) -> Iterator[str]:
        """Why the policy refuses a run, from its settings alone. `strategy` is its name, if `plan` lacks that."""
        policy, exchange = self.policy, plan.exchange
        if not exchange.services and _ALONE in (strategy, getattr(getattr(plan, "strategy", None), "name", None)):
            return
        yield from exchange.objections(policy)
        if "secure_aggregation" in policy.demands and not plan.privacy.secure_aggregation:
            yield "it takes part only under secure aggregation (policy.require). Set privacy.secure_aggregation=true"
        if "dp" in policy.demands and not plan.privacy.dp.on:
            yield "it takes part only under differential privacy (policy.require). Set privacy.dp.noise"


def check_names(terms: Consent, partition: Partition) -> None:
    """An imported partition does not know the other clients yet."""
    known = {"node_types": list(partition.nodes)} | ({} if partition.pending else {"peers": list(partition.clients)})
    for setting, names in known.items():
        for name in terms.policy.listed(setting) or ():
            if name not in names:
                raise InputError(
                    f"policy.{setting} lists {name}, which {partition.name}'s partition does not know."
                    f"{suggest(name, names)} Choose from {', '.join(names[:20])}."
                )


class SimulatedConsent(Settings):
    """Simulated clients consent to the run. Those in `policy_of`, or all, take `allow` and `policy`."""

    allow: str | tuple[str, ...] | None = None
    policy: Policy = OPEN
    policy_of: str | tuple[str, ...] | None = None

    def for_clients(self, names: list[str], plan: ClientRunConfig) -> list[Consent]:
        chosen = (self.policy_of,) if isinstance(self.policy_of, str) else self.policy_of
        for setting, listed in (("policy_of", chosen), ("policy.peers", self.policy.listed("peers"))):
            if unknown := [name for name in listed or () if name not in names]:
                raise InputError(f"{setting} lists {unknown[0]}, and the clients are {', '.join(names[:20])}.")
        policy = replace(self.policy, min_group=self.policy.min_group or 1)
        given = Consent(allow=plan.exchange.name if self.allow is None else self.allow, policy=policy)
        consenting = Consent(allow=plan.exchange.name, policy=OPEN)
        return [given if chosen is None or name in chosen else consenting for name in names]

    def blanking_only(self) -> "SimulatedConsent":
        """A model scores nodes on the columns that it was trained with."""
        if self.policy.columns is None:
            return CONSENTING
        return SimulatedConsent(policy=replace(OPEN, columns=self.policy.columns), policy_of=self.policy_of)


CONSENTING = SimulatedConsent()


log = logging.getLogger(__name__)

FORMAT = 1
ACCEPTED, SECRET = "accepted.json", "noise.key"

_SECRET_BYTES = 32


class PolicyEnforcer:
    """`partition` is the one to use: the columns that the owner withholds are blank in it."""

    def __init__(
        self,
        partition: Partition,
        terms: Consent,
        folder: Path,
        restartable: bool,
        prepare_run: Callable[[RunContext], object] = lambda run: None,
    ) -> None:
        check_names(terms, partition)
        self.name, self._terms, self._policy = partition.name, terms, terms.policy
        self._path = folder / ACCEPTED if restartable else None
        self._accepted: dict[str, Any] | None = None
        self._folder, self._secret, self._lock = folder, b"", threading.Lock()
        self._prepare_run = prepare_run
        self.partition = blanked(partition, columns := self._policy.listed("columns"))
        self.ledger = Ledger(self.partition, folder / ledger_file.FOLDER, restartable, self._policy.max_rows)
        members = None if partition.pending else frozenset(map(Party, partition.clients))
        withheld = withheld_columns(partition.schema, columns)
        self.gate = Gate(self.partition, terms.allowed, self._policy, self.ledger, members, withheld)
        self.gate.enter(self._new_run(""))
        self._recall()

    def consent(self, plan: ClientRunConfig, strategy: object = None, run: RunContext | None = None) -> None:
        """Open the gate for this run, or close it and raise the reason. `run` is the current one by default."""
        run = run or self.gate.run
        try:
            if plan.exchange.services:
                self.gate.require(plan.exchange.name)
            if why := next(self._terms.objections(plan, strategy), None):
                raise CallError(Fault.FORBIDDEN, f"{self.name} refuses this run: {why}.")
        except CallError as error:
            run.refusal = (error.fault, str(error))
            raise InputError(str(error)) from None
        run.exchange = plan.exchange
        run.model = plan.model.name
        run.refusal = None

    def accept(self, order: RoundRequest, plan: ClientRunConfig) -> None:
        """Called for each message of the server, before anything is done for it. A new id ends the earlier run."""
        self.ledger.begin(order.run)
        run = self.gate.run
        if run.id != order.run:
            # Peers may hear of a run first, so what they sent while this client was in none belongs to it.
            run = self._new_run(order.run, None if run.id else run.state)
        run.round = order.round
        try:
            self.consent(plan, order.method and order.method.get("name"), run)
        finally:
            self.gate.enter(run)
        if self._path is not None and self._accepted != (accepted := {"run": order.run, "plan": order.plan}):
            make_folder(self._folder)
            write_json(self._path, {"format": FORMAT, **accepted})
            self._accepted = accepted

    def begin_custom_run(self, exchange: ExchangeMode) -> None:
        """Open the gate for a user's own training loop, for which no server sends a config."""
        run = replace(self._new_run(secrets.token_hex(8)), exchange=exchange, refusal=None)
        self.ledger.begin(run.id)
        self.gate.enter(run)

    def end_run(self) -> None:
        """Write the run's ledger and drop its state. The gate is then as it was before any run, restarts included."""
        self.gate.enter(self._new_run(""))
        self.ledger.begin("")
        self._accepted = None
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def release(self, reply: bytes) -> bytes:
        """Called with each reply to the server."""
        self.gate.release(ROUND, Party(SERVER), reply)
        if self._path is not None or self.gate.run.round:  # a simulation's folder is not touched before its first round
            self.ledger.flush()
        return reply

    def description(self, description: PartitionStats) -> PartitionStats:
        """A client that shows no scores counts no held-out examples, so the server asks it for none."""
        if not self._policy.shows_metrics:
            examples = description.examples | dict.fromkeys(HELD_OUT, 0)
            description = replace(description, examples=examples, withheld=("metrics",))
        if not self._policy.show_labels:
            description = replace(
                description, label_sums=(0,) * len(description.label_sums), withheld=("labels", "metrics")
            )
        return description

    def evaluation(self, sums: dict[str, Sums], objective: Objective) -> dict[str, Sums]:
        if self._policy.shows_metrics:
            return sums
        if self._path is not None:
            for split, found in sums.items():
                if (score := objective.scores(found).get(metric := objective.metrics[0])) is not None:
                    log.info(
                        "After round %d: %s's own %s %s is %.4f.",
                        self.gate.run.round - 1,
                        self.name,
                        split,
                        metric,
                        score,
                    )
        return {split: objective.empty_sums() for split in sums}

    def loss(self, loss: float | None) -> float | None:
        return loss if self._policy.shows_metrics else None

    def weight(self, weight: float, data: TaskData) -> float:
        """A share that is weighted by class would give the label counts away, so it is the plain count."""
        hidden = not self._policy.show_labels and data.run.task.class_weight is not None
        return float(len(data.examples["train"])) if hidden and weight else weight

    def _new_run(self, run_id: str, state: dict[type, Any] | None = None) -> RunContext:
        secret = partial(self._run_secret, "" if self._path is None else run_id)
        run = RunContext(run_id, secret=secret, state={} if state is None else state)
        # What this consent lets peers have depends on the run's config, so peers wait until it is known.
        waits = any(exchanges.option(name).serves_by_run for name in self._terms.allowed)
        if waits or self._policy.demands or not self._policy.confirm_ids:
            run.refusal = (Fault.BUSY, "it has not been told the run's settings yet")
        self._prepare_run(run)
        return run

    def _run_secret(self, run_id: str) -> bytes:
        """Noise that was drawn anew after a restart could be averaged away. A simulated client has one run."""
        with self._lock:
            if not self._secret:
                with suppress(FileNotFoundError):
                    self._secret = (self._folder / SECRET).read_bytes()
            if len(self._secret) != _SECRET_BYTES:
                make_folder(self._folder)
                write_file(self._folder / SECRET, secret := secrets.token_bytes(_SECRET_BYTES), mode=0o600)
                self._secret = secret
        return hmac.digest(self._secret, run_id.encode(errors="replace"), "sha256")

    def _recall(self) -> None:
        """After a restart, peers may call long before the server does."""
        if self._path is None or not self._path.exists():
            return
        try:
            stored = json.loads(self._path.read_bytes())
            check_format(stored["format"], FORMAT, self._path)
            run = self._new_run(str(stored["run"]))
            self.consent(parse(ClientRunConfig, stored["plan"]), run=run)
            self.gate.enter(run)
        except (InputError, OSError, ValueError, KeyError, TypeError) as error:
            log.debug("%s does not take up its last run's settings: %s", self.name, error)

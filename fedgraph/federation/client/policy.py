"""An owner's consent (`allow` and `policy`), and the enforcer that holds each run to it.

Consent to a whole run is checked here, in `PolicyEnforcer.open_gate`. Each payload is then checked by the gate, in
`fedgraph.exchange.privacy.gate`.
"""

import hmac
import json
import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from fedgraph.errors import InputError
from fedgraph.exchange.allow import check_allowed
from fedgraph.exchange.privacy import ledger_file
from fedgraph.exchange.privacy.gate import NO_CAP, OPEN, ROUND, Gate, Policy
from fedgraph.exchange.privacy.ledger import Ledger
from fedgraph.exchange.run_context import RunContext
from fedgraph.federation.client.blanking import blanked, is_blanked, withheld_columns
from fedgraph.federation.client.mandate import Mandate
from fedgraph.federation.config import ClientRunConfig, RunConfig
from fedgraph.federation.messages import PartitionStats, RoundRequest
from fedgraph.federation.strategies.base import Method
from fedgraph.files import check_format, make_folder, write_file, write_json
from fedgraph.graph.findings import Finding
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import HELD_OUT
from fedgraph.settings import Settings, parse, suggest
from fedgraph.training.interfaces import ExchangeMode, TaskData, exchanges
from fedgraph.training.objectives.base import Objective, Sums
from fedgraph.training.weights import Arrays
from fedgraph.transport.channel import SERVER, CallError, Fault, Party

log = logging.getLogger(__name__)

FORMAT = 1
ACCEPTED = "accepted.json"
SECRET = "noise.key"

_SECRET_BYTES = 32
_ALONE = "alone"  # the strategy under which no update leaves, so that there is none to protect


class Consent(Settings):
    """What an owner agrees to.

    Attributes:
        allow: The exchanges that it takes part in.
        policy: Its further demands.
    """

    allow: str | tuple[str, ...]
    policy: Policy

    def __post_init__(self) -> None:
        check_allowed(self.allowed, exchanges.load())

    @property
    def allowed(self) -> tuple[str, ...]:
        """`allow`, as a tuple."""
        return (self.allow,) if isinstance(self.allow, str) else self.allow

    @property
    def only_on_shares(self) -> bool:
        """Whether it allows nothing but training on secret shares."""
        return bool(self.allowed) and all(exchanges.option(name).on_shares for name in self.allowed)

    def objections(self, config: ClientRunConfig, strategy: object = None) -> Iterator[str]:
        """Yield each reason for which the policy refuses a run, from its config alone.

        Args:
            config: The run's config.
            strategy: The strategy's name, for a config that does not hold the strategy.
        """
        if isinstance(config, RunConfig):
            strategy = config.strategy.name
            if why := self.policy.objection_to_payload(config.strategy.name, config.strategy.discloses):
                yield why
        if self.only_on_shares and not config.exchange.on_shares:
            yield (
                f"it allows only exchange={self.allowed[0]}, and any other run shows the server its updates, label "
                f"counts or scores. Set exchange={self.allowed[0]}"
            )
        if not config.exchange.services and strategy == _ALONE:
            return
        yield from config.exchange.objections(self.policy)
        hidden = config.privacy.secure_aggregation or config.exchange.on_shares
        if "secure_aggregation" in self.policy.demands and not hidden:
            yield "it takes part only under secure aggregation (policy.require). Set privacy.secure_aggregation=true"
        if "dp" in self.policy.demands and not config.privacy.dp.on:
            yield "it takes part only under differential privacy (policy.require). Set privacy.dp.noise"


def check_names(consent: Consent, partition: Partition) -> None:
    """Raise `InputError` if the policy in `consent` lists a node type or a peer that `partition` does not know.

    An imported partition does not know the other clients yet, so its peers are not checked.
    """
    known = {"node_types": list(partition.nodes)} | ({} if partition.pending else {"peers": list(partition.clients)})
    for setting, names in known.items():
        for name in consent.policy.listed(setting) or ():
            if name not in names:
                raise InputError(
                    f"policy.{setting} lists {name}, which {partition.name}'s partition does not know."
                    f"{suggest(name, names)} Choose from {', '.join(names[:20])}."
                )


class SimulatedConsent(Settings):
    """The consent of a simulation's clients. By default, each allows the run's exchange and demands nothing.

    Attributes:
        allow: What the chosen clients allow. None is the run's exchange.
        policy: The policy of the chosen clients.
        policy_of: The names of the chosen clients. None is all.
    """

    allow: str | tuple[str, ...] | None = None
    policy: Policy = OPEN
    policy_of: str | tuple[str, ...] | None = None

    def for_clients(self, names: list[str], config: ClientRunConfig) -> list[Consent]:
        """Return the consent of each client in `names` to a run with this `config`."""
        chosen = (self.policy_of,) if isinstance(self.policy_of, str) else self.policy_of
        for setting, listed in (("policy_of", chosen), ("policy.peers", self.policy.listed("peers"))):
            if unknown := [name for name in listed or () if name not in names]:
                raise InputError(f"{setting} lists {unknown[0]}, and the clients are {', '.join(names[:20])}.")
        policy = replace(
            self.policy,
            min_group=self.policy.min_group or 1,
            release_model=self.policy.release_model is not False,
            show_features=self.policy.show_features is not False,
            match_ids=NO_CAP if self.policy.match_ids is None else self.policy.match_ids,
        )
        given = Consent(allow=config.exchange.name if self.allow is None else self.allow, policy=policy)
        consenting = Consent(allow=config.exchange.name, policy=OPEN)
        return [given if chosen is None or name in chosen else consenting for name in names]

    def blanking_only(self) -> "SimulatedConsent":
        """Return only the part that blanks columns, since a model scores nodes on those that it was trained with."""
        if self.policy.columns is None:
            return SimulatedConsent()
        return SimulatedConsent(policy=replace(OPEN, columns=self.policy.columns), policy_of=self.policy_of)


@lru_cache(maxsize=1)  # a simulation's clients share one set
def _parties(names: tuple[str, ...]) -> frozenset[Party]:
    return frozenset(map(Party, names))


@dataclass(eq=False)
class PolicyEnforcer:
    """Accepts or refuses each run for an owner, keeps the gate on the current one, and decides what the server sees.

    Attributes:
        partition: The owner's partition. The columns that it withholds are blanked, so use this one from then on.
        consent: What the owner agrees to.
        folder: The client's state folder.
        restartable: Whether the ledger is written ahead and the accepted run is stored, so that a new process takes it
            up. Such a client also logs the scores that it withholds.
        prepare_run: Called with each new `RunContext`, before peers can reach it.
        mandate: In a job of a standing server, what the owner approved. Only that job's clients are dealt with.
        ledger: The client's ledger.
        gate: The client's gate.
    """

    partition: Partition
    consent: Consent
    folder: Path
    restartable: bool
    prepare_run: Callable[[RunContext], object] = lambda run: None
    mandate: Mandate | None = None

    def __post_init__(self) -> None:
        check_names(self.consent, self.partition)
        if (trusted := self.consent.policy.listed("parties")) is not None:
            policy = replace(self.consent.policy, parties=(*trusted, self.partition.name))
            self.consent = replace(self.consent, policy=policy)
        self._policy = policy = self.consent.policy
        self.partition = partition = blanked(self.partition, policy.listed("columns"))
        ledgers = self.folder / ledger_file.FOLDER
        self.ledger = Ledger(partition, ledgers, self.restartable, policy.max_rows, policy.listed("columns"))
        named = self.mandate.clients if self.mandate else None if partition.pending else partition.clients
        members = None if named is None else _parties(tuple(named))
        withheld = withheld_columns(partition.schema, policy.listed("columns"))
        self.gate = Gate(partition, self.consent.allowed, policy, self.ledger, members, withheld, self._new_run(""))
        self._accepted: dict[str, Any] | None = None
        self._secret = b""
        self._lock = threading.Lock()
        self._recall()

    def open_gate(self, run: RunContext, config: ClientRunConfig, strategy: object = None) -> None:
        """Let peers be served in `run`, if the owner consents to its `config`. See `Consent.objections` for `strategy`.

        Raises:
            InputError: The owner refuses. Peers then get the same reason.
        """
        try:
            if config.exchange.services:
                self.gate.require(config.exchange.name)
            matching = self.gate.matches and config.exchange.services and self._policy.objection_to_matching()
            if why := next(self.consent.objections(config, strategy), matching):
                raise CallError(Fault.FORBIDDEN, f"{self.gate.name} refuses this run: {why}.")
        except CallError as error:
            run.refusal = (error.fault, str(error))
            raise InputError(str(error)) from None
        run.exchange = config.exchange
        run.model = config.model.name
        run.refusal = None

    def accept(self, request: RoundRequest, config: ClientRunConfig) -> None:
        """Enter the run and round of a message from the server, before anything is done for it.

        A new run id drops the earlier run's state.

        Args:
            request: The note in the message.
            config: The run's config, from that note.

        Raises:
            InputError: The owner refuses the run.
        """
        self.ledger.begin(request.run)
        run = self.gate.run
        if run.id != request.run:
            # Peers may hear of a run first, so what they sent while this client was in none belongs to it.
            run = self._new_run(request.run, None if run.id else run.state)
        run.round = request.round
        try:
            self.open_gate(run, config, request.method and request.method.get("name"))
        finally:
            self.gate.enter(run)
        accepted = {"run": request.run, "plan": request.plan} | ({"job": self.mandate.job} if self.mandate else {})
        if self.restartable and self._accepted != accepted:
            make_folder(self.folder)
            write_json(self.folder / ACCEPTED, {"format": FORMAT, **accepted})
            self._accepted = accepted

    def check_payload(self, method: Method) -> None:
        """Raise `InputError` if the owner's policy forbids what `method` sends beside its weights."""
        if why := self._policy.objection_to_payload(method.name, method.discloses):
            raise InputError(f"{self.gate.name} refuses this run: {why}.")

    def begin_custom_run(self, exchange: ExchangeMode) -> None:
        """Open the gate to `exchange` for a user's own training loop, for which no server sends a config."""
        run = replace(self._new_run(secrets.token_hex(8)), exchange=exchange, refusal=None)
        self.ledger.begin(run.id)
        self.gate.enter(run)

    def end_job(self) -> None:
        """Close the gate, and write and close the run's ledger."""
        self.gate.enter(self._new_run(""))
        self.ledger.begin("")

    def release(self, reply: bytes) -> bytes:
        """Pass a serialised `reply` to the server through the gate, and return it."""
        self.gate.release(ROUND, Party(SERVER), reply)
        if self.restartable:  # a simulation saves all its ledgers between rounds
            self.ledger.flush()
        return reply

    def description(self, stats: PartitionStats) -> PartitionStats:
        """Return the part of the partition's `stats` that the server may see.

        A client that shows no scores counts no held-out examples, so the server asks it for none.
        """
        if not self._policy.shows_metrics:
            stats = replace(stats, examples=stats.examples | dict.fromkeys(HELD_OUT, 0), withheld=("metrics",))
        if not self._policy.show_labels:
            stats = replace(stats, label_sums=(0,) * len(stats.label_sums), withheld=("labels", "metrics"))
        return stats

    def warnings(self, findings: list[Finding]) -> list[str]:
        """Return the texts of those `findings` that the server may see.

        They speak of labels and of held-out examples, so an owner that shows no scores tells none. Nor is a column
        named that the owner withholds.
        """
        if not self._policy.shows_metrics:
            return []
        listed = self._policy.listed("columns")
        return [one.text for one in findings if not is_blanked(self.partition.schema, listed, one.column)]

    def evaluation(self, sums: dict[str, Sums], objective: Objective) -> dict[str, Sums]:
        """Return the metric `sums` of each split, or the empty sums of `objective` if the owner shows no scores."""
        if self._policy.shows_metrics:
            return sums
        metric = objective.metrics[0]
        for split, found in sums.items():
            if self.restartable and (score := objective.scores(found).get(metric)) is not None:
                after = self.gate.run.round - 1
                log.info("After round %d: %s's own %s %s is %.4f.", after, self.gate.name, split, metric, score)
        return {split: objective.empty_sums() for split in sums}

    def decisions(self, counts: Arrays) -> Arrays:
        """Return the `counts` of decisions at the threshold, or none if the owner shows no scores."""
        return counts if self._policy.shows_metrics else {}

    def loss(self, loss: float | None) -> float | None:
        """Return the training `loss`, or None if the owner shows no scores."""
        return loss if self._policy.shows_metrics else None

    def weight(self, weight: float, data: TaskData) -> float:
        """Return the `weight` of the client's update, as the server may see it.

        One that is weighted by class would give hidden label counts away, so it becomes the number of training examples
        in `data`.
        """
        hidden = not self._policy.show_labels and data.run.task.class_weight is not None
        return float(len(data.examples["train"])) if hidden and weight else weight

    def _new_run(self, run_id: str, state: dict[type, Any] | None = None) -> RunContext:
        """A run to which the owner has not consented yet. The id "" stands for none."""
        secret = partial(self._run_secret, run_id if self.restartable else "")
        run = RunContext(run_id, secret=secret, state={} if state is None else state)
        # What this consent lets peers have depends on the run's config, so peers wait until it is known.
        waits = any(exchanges.option(name).serves_by_run for name in self.consent.allowed)
        if waits or self.mandate or self._policy.demands or not self._policy.confirm_ids:
            run.refusal = (Fault.BUSY, "it has not been told the run's settings yet")
        self.prepare_run(run)
        return run

    def _run_secret(self, run_id: str) -> bytes:
        """It outlasts a restart, as noise drawn anew could be averaged away. A simulated client has one run."""
        with self._lock:
            if not self._secret:
                with suppress(FileNotFoundError):
                    self._secret = (self.folder / SECRET).read_bytes()
            if len(self._secret) != _SECRET_BYTES:
                make_folder(self.folder)
                write_file(self.folder / SECRET, secret := secrets.token_bytes(_SECRET_BYTES), mode=0o600)
                self._secret = secret
        return hmac.digest(self._secret, run_id.encode(errors="replace"), "sha256")

    def _recall(self) -> None:
        """Enter the run that was last accepted. After a restart, peers may call long before the server does."""
        path = self.folder / ACCEPTED
        if not self.restartable or not path.exists():
            return
        try:
            stored = json.loads(path.read_bytes())
            check_format(stored["format"], FORMAT, path)
            if self.mandate and stored.get("job") != self.mandate.job:
                return
            run = self._new_run(str(stored["run"]))
            self.open_gate(run, parse(ClientRunConfig, stored["plan"]))
            self.gate.enter(run)
        except (InputError, OSError, ValueError, KeyError, TypeError) as error:
            log.debug("%s does not take up its last run's settings: %s", self.gate.name, error)

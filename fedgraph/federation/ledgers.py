"""The ledgers of simulated clients, which the run's report reads."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedgraph.errors import RunError
from fedgraph.federation.checkpoint import Checkpoint
from fedgraph.federation.client import Client
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server import Journal


@dataclass(frozen=True)
class WithLedgers:
    """A journal that has the ledgers written before it ends."""

    journal: Journal
    clients: Sequence[Client]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.journal, name)

    def begin(self, checkpoint: Checkpoint) -> None:
        self.journal.begin(checkpoint)
        for client in self.clients:
            client.steward.ledger.begin(checkpoint.progress.run)

    def end(self, checkpoint: Checkpoint, best: ModelFile, last: ModelFile, problem: BaseException | None) -> None:
        try:
            with suppress(*([RunError] if problem else [])):
                for client in self.clients:
                    client.steward.ledger.save()
        finally:
            self.journal.end(checkpoint, best, last, problem)

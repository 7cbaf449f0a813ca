"""How an exchange changes training. A module here that is named after one defines `MODE`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from torch import nn

from fedgraph.exchange import Exchange
from fedgraph.graph.schema import Schema
from fedgraph.models import Network
from fedgraph.training.workbench import Site, Workbench

if TYPE_CHECKING:
    from fedgraph.training.learning import Learning


class Mode:
    """This one leaves everything to the task."""

    def network(self, run: "Learning", schema: Schema) -> Network:
        return run.task.network(run, schema)

    def standalone(self, run: "Learning", schema: Schema) -> nn.Module:
        return run.task.standalone(run, schema)

    def workbench(self, run: "Learning", site: Site, network: Network) -> Workbench:
        return run.task.workbench(run, site, network)


def mode_of(exchange: Exchange) -> Mode:
    name = f"{__name__}.{exchange.name}"
    return import_module(name).MODE if find_spec(name) else Mode()

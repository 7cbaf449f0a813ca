"""The options of the `exchange` setting: what crosses cut edges, and how that changes training.

Each of `none.py`, `own.py`, `features.py`, `aggregates.py` and `activations.py` defines one `ExchangeMode`, and that
is the order to read them in. `halo_exchange.py` and `distributed_forward.py` compute the layers of `activations.py`.

To add an exchange:

1. Add a module here, where the registry finds it. Subclass `ExchangeMode`, or `CallingExchange` if clients call their
   peers, and decorate the class with `@register_exchange("name")` from `base.py`. Its fields are its settings.
2. Put their defaults in `conf/exchange/<name>.yaml`.
3. List in `services` the kinds of RPC that owners consent to with `allow=<name>`. A new kind is a `@service` function
   in `fedgraph/exchange/services/`.
4. Set the capability flags, and override what differs: `check_with` and `objections` refuse a run, `preview` describes
   it for `fedgraph audit`, and `visible`, `network` and `task_data` change training.

No other code needs to know the name.
"""

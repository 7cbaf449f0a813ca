"""`runtime=superlink`: the rounds travel over Flower's SuperLink and SuperNodes (docs/superlink.md).

Flower's programs run with `--isolation process`, so they start no app. The server and the clients take their own
tasks from them, which keeps one long-lived process for each party and executes nothing that was received.

Start with `protocol.py`, then read the server's side in `link.py` and the client's in `node.py`. `programs.py` and
`tether.py` run Flower's programs as child processes, and `fleet_proxy.py` guards the SuperLink's port.
"""

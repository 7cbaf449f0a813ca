"""`runtime=superlink`: the rounds travel over Flower's SuperLink and SuperNodes (docs/superlink.md).

Flower's programs run with `--isolation process`, so they start no app. The server and the clients take their own
tasks from them, which keeps one long-lived process for each party and executes nothing that was received.
"""

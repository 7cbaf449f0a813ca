"""The server's side of a run.

Start at app.py, which takes a run from start to end, and go on to rounds.py for one round. A round reaches its clients
through collector.py and client_manager.py, checks their answers in replies.py, and picks the best model in
selection.py. setup.py comes before the first round, and delivery.py after the last. checkpoint.py and costs.py are
what is recorded. host.py and admission.py make a process of it, which real clients can join.
"""

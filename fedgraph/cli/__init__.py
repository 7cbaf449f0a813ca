"""The command line, which only parses arguments, calls a function of `fedgraph.runner` and prints.

Start with `main.py`, whose `COMMANDS` names the function behind each command. `audit.py` formats the output of
`fedgraph audit`; the other commands report through the log.
"""

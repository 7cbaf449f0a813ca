"""Start one client. `python client.py key=value ...` is the same as `fedgraph client key=value ...`."""

from fedgraph.cli.main import main

if __name__ == "__main__":
    main("client")

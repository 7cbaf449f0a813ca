"""Start a federation's server. `python server.py key=value ...` is the same as `fedgraph server key=value ...`."""

from fedgraph.cli.main import main

if __name__ == "__main__":
    main("server")

"""The same as `fedgraph client`."""

from fedgraph.cli.main import main

if __name__ == "__main__":
    main("client")

"""The same as `fedgraph server`."""

from fedgraph.cli.main import main

if __name__ == "__main__":
    main("server")

"""`python -m fedgraph`, which is the same as the `fedgraph` command."""

from fedgraph.cli.main import main

main()

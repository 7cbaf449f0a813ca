from fedgraph.cli.main import main

main()

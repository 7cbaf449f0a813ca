"""Our speed beside that of PyG with pyg-lib. `make bench` runs it, and docs/performance.md gives the method."""

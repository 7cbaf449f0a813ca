"""All of Flower: the server's and the clients' apps, strategies, the grid, and checkpoints."""

"""The commands, and the only place that imports Hydra."""

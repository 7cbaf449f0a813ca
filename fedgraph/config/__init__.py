"""From Hydra overrides and the files in conf/ to plain settings. No other package imports Hydra.

Start with `compose.py`, whose `expand` turns a command line into the `Job` that a runner takes. `presets.py` handles
options that set values for other groups. `help.py` lists groups and settings without importing Hydra.
"""

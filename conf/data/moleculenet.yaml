# @package _global_
# Any of PyG's MoleculeNet data sets.
defaults:
  - override /task: graph

data:
  reader: moleculenet
  name: ???         # such as freesolv
  root: data        # the folder that PyG's MoleculeNet takes as its root; only what is missing is downloaded
  split: null       # [train, val, test] shares; null is 80/10/10
  split_by: random  # or scaffold: molecules with one scaffold stay in one part
  fraction: 1.0     # the share of the graphs to use
  coordinates: false  # give each molecule the 3-D coordinates of one conformer

# @package _global_
# Five random clients, with the task, model and trainer that the data set brings.
defaults:
  - override /partition: random

clients: 5
